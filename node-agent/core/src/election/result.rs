//! The election's output.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use super::former_ingress::ExtraIngress;
use super::liveness::HeartbeatRate;
use super::status::PeerStatus;
use crate::desired::{Roles, Routable};
use crate::peer::CopySource;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ElectionResult {
    /// The roles to program, once `informed` is true.
    pub roles: Arc<Roles>,
    /// To program with the roles.
    pub extra_ingress: ExtraIngress,
    /// For announcing by routes.
    pub routable: Arc<Routable>,
    /// Whether every peer has had time to answer. Once true, it stays true.
    pub informed: bool,
    /// What this node sends in its heartbeats.
    pub status: Arc<PeerStatus>,
    /// The peers whose heartbeats this node listens to.
    pub watched: BTreeMap<String, HeartbeatRate>,
    /// The other candidates whose agent does not answer.
    pub missing: BTreeSet<String>,
    /// The peers whose associations this node must copy.
    pub sources: BTreeMap<String, CopySource>,
    /// The addresses that both this node and another announce.
    pub contested: BTreeSet<IpAddr>,
    /// By peer whose agent is down: a few addresses that its kernel should still answer for.
    pub witnesses: BTreeMap<String, BTreeSet<IpAddr>>,
    /// The UIDs of the balancers that this node could serve once it has caught up.
    pub catching_up: BTreeSet<String>,
    /// Whether this node has a role that another could take.
    pub replaceable: bool,
}
