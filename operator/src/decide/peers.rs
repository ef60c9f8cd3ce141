//! Accepts or refuses each `BgpPeer`, and finds its nodes and its password. This comes before the balancers are
//! admitted, because BFD needs two ports.

mod bfd;
mod claims;
mod passwords;

use std::collections::BTreeMap;

use ulb_crds::config::{self, BgpPeerConfig};
use ulb_crds::{BgpPeerSpec, FaultReason};

use self::bfd::PortHolders;
pub use self::bfd::check_ports as check_bfd_ports;
use self::claims::Claims;
pub use self::passwords::secret_change as password_change;
use super::fault::{Fault, some_of};
use super::inputs::Inputs;
use super::plan::{Plan, PreviousConfigs};
use crate::world::{CachedPeer, Key, Password, World};

/// By the peer's name.
pub type PeerConfigs = BTreeMap<String, BgpPeerConfig>;

/// What is decided about the peers, beside the configs in the cluster's ConfigMap.
#[derive(Default)]
pub struct PeerPlan {
    /// Why a peer's current spec does not run.
    pub refusals: BTreeMap<String, Fault>,
    passwords: BTreeMap<String, Password>,
    /// Whether a peer waits for a port that a balancer's earlier config has. The plan that takes that config
    /// away does not yet accept the peer, so another must follow.
    pub awaits_port: bool,
}

pub fn admit(
    inputs: Inputs<'_>,
    last: Option<&Plan>,
    balancers: &PreviousConfigs<'_>,
) -> (PeerConfigs, PeerPlan) {
    let Inputs { world, namespace, .. } = inputs;
    let previous = last.map(|last| &last.cluster.bgp_peers).or_else(|| stored_configs(world, namespace));
    let previous = |name: &str| previous?.get(name);
    let mut peers = Vec::from_iter(world.bgp_peers.iter().map(|(key, peer)| (key.name.as_str(), peer)));
    // Of two that were made in the same second, the one that runs comes first.
    peers.sort_by_key(|&(name, peer)| (peer.created, previous(name).is_none()));

    let holders = PortHolders::new(balancers);
    let mut claims = Claims::new(world, peers.iter().filter_map(|&(name, _)| previous(name)));
    let mut plan = PeerPlan::default();
    for (name, peer) in peers {
        let before = previous(name);
        let mut accept = || {
            let (spec, config) = resolve(peer, inputs)?;
            claims.check(&config, before)?;
            holders.check(&config, before).inspect_err(|_| plan.awaits_port = true)?;
            let password = spec.password_secret.as_ref().map(|secret| passwords::read(secret, inputs));
            Ok((config, password.transpose()))
        };
        let (fault, fallback) = match accept() {
            Ok((config, Ok(password))) => {
                claims.insert(name, config, before);
                plan.passwords.extend(password.map(|password| (name.into(), password)));
                continue;
            }
            // A Secret that was deleted by mistake must not keep a new node from its router.
            Ok((config, Err(fault))) => {
                let is_same = |it: &&BgpPeerConfig| {
                    config == BgpPeerConfig { nodes: config.nodes.clone(), ..(*it).clone() }
                };
                (fault, before.filter(is_same).map(|_| &config).or(before).cloned())
            }
            Err(fault) => (fault, before.cloned()),
        };
        plan.refusals.insert(name.into(), fault);
        if let Some(config) = fallback.and_then(|config| claims.what_is_left(config)) {
            let password = passwords::previous(name, last, world).filter(|_| config.has_password);
            plan.passwords.extend(password.map(|password| (name.into(), password)));
            claims.insert(name, config, before);
        }
    }
    (claims.into_configs(), plan)
}

/// What the agents have been told.
fn stored_configs<'a>(world: &'a World, namespace: &str) -> Option<&'a PeerConfigs> {
    let map = world.config_maps.get(&Key::new(namespace, config::CLUSTER_NAME))?;
    Some(&map.cluster.as_ref()?.bgp_peers)
}

fn resolve<'a>(
    peer: &'a CachedPeer,
    Inputs { world, agents, .. }: Inputs<'_>,
) -> Result<(&'a BgpPeerSpec, BgpPeerConfig), Fault> {
    let invalid = |problems| Fault::new(FaultReason::Invalid, format!("{}.", some_of(problems, "; ")));
    let spec = peer.spec.as_ref().map_err(invalid)?;
    let nodes = spec.node_selector.as_ref().map(|selector| {
        let nodes = world.nodes.iter().filter(|(_, node)| selector.matches(&node.labels));
        nodes.map(|(key, _)| &key.name).filter(|name| agents.contains(name)).cloned().collect()
    });
    Ok((spec, BgpPeerConfig { nodes, ..spec.config() }))
}
