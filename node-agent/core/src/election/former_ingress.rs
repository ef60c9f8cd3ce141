//! Addresses for which the config no longer makes this node an ingress node. Clients' packets keep coming
//! until another node has taken over and the network has heard of it, so this node takes them until then.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::desired::{Balancer, Config, Roles};

/// How long a former ingress node takes clients' packets after it has given up its roles.
pub const INGRESS_GRACE: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
pub(super) struct FormerIngress {
    /// By UID: the addresses for which the last config made this node an ingress node.
    current: BTreeMap<String, Vec<IpAddr>>,
    /// By UID.
    former: BTreeMap<String, Former>,
}

#[derive(Debug, PartialEq, Eq)]
struct Former {
    addresses: BTreeSet<IpAddr>,
    /// `None` until the grace begins.
    until: Option<Instant>,
}

/// By UID: the addresses for which this node takes clients' packets against the config.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ExtraIngress(BTreeMap<String, BTreeSet<IpAddr>>);

impl FormerIngress {
    /// `inherited` is this node's name and an earlier agent's roles, at the start. Returns whether anything changed.
    pub fn configure(&mut self, config: &Config, inherited: Option<(&str, &Roles)>) -> bool {
        let (mut current, mut former) = (BTreeMap::new(), BTreeMap::new());
        for (uid, balancer) in &config.balancers {
            let vips = |ingress| {
                balancer.vips.iter().filter(move |vip| vip.ingress == ingress).map(|vip| vip.address)
            };
            let before = self.former.get(uid);
            // The packets of a balancer that is taken over keep coming here too.
            let owner = balancer.takes_over.as_ref().and_then(|owner| self.current.get(owner));
            let was_taken = |address: &IpAddr| {
                self.current.get(uid).or(owner).is_some_and(|all| all.contains(address))
                    || before.is_some_and(|it| it.addresses.contains(address))
            };
            let is_inherited =
                inherited.is_some_and(|(node, roles)| serves_unselected(balancer, node, roles));
            let addresses: BTreeSet<_> =
                vips(false).filter(|address| is_inherited || was_taken(address)).collect();
            if !addresses.is_empty() {
                former.insert(uid.clone(), Former { addresses, until: before.and_then(|it| it.until) });
            }
            current.insert(uid.clone(), vips(true).collect());
        }
        self.current = current;
        std::mem::replace(&mut self.former, former) != self.former
    }

    pub fn contains(&self, uid: &str) -> bool {
        self.former.contains_key(uid)
    }

    pub fn expire(&mut self, now: Instant) {
        self.former.retain(|_, former| former.until.is_none_or(|until| now < until));
    }

    /// Starts the grace of each balancer, except those in which this node `awaits_successor`.
    pub fn start_graces(&mut self, awaits_successor: &BTreeSet<&str>, now: Instant) {
        for (uid, former) in &mut self.former {
            let until = former.until.unwrap_or(now + INGRESS_GRACE);
            former.until = (!awaits_successor.contains(uid.as_str())).then_some(until);
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.former.values().filter_map(|former| former.until).min()
    }

    pub fn extra(&self) -> ExtraIngress {
        ExtraIngress(
            self.former.iter().map(|(uid, former)| (uid.clone(), former.addresses.clone())).collect(),
        )
    }
}

/// Whether the node has a role in the balancer, although the selector has left it.
fn serves_unselected(balancer: &Balancer, node: &str, roles: &Roles) -> bool {
    let has_role = roles.homes.get(&balancer.uid).is_some_and(|homes| homes.nodes.contains(node))
        || balancer.vips.iter().any(|vip| roles.announced.contains(&vip.address));
    has_role && balancer.ingress_nodes.as_ref().is_some_and(|nodes| !nodes.contains(node))
}

impl ExtraIngress {
    /// The config to program.
    pub fn apply_to(&self, config: &Arc<Config>) -> Arc<Config> {
        let mut config = Arc::clone(config);
        for (uid, addresses) in &self.0 {
            let Some(balancer) = Arc::make_mut(&mut config).balancers.get_mut(uid) else { continue };
            for vip in &mut Arc::make_mut(balancer).vips {
                vip.ingress |= addresses.contains(&vip.address);
            }
        }
        config
    }
}
