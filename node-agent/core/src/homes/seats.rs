//! What there is to elect, and who may stand.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use siphasher::sip::SipHasher13;
use ulb_layout::MAX_HOMES;

use crate::desired::{Balancer, Cluster, Desired};

/// A digest of a balancer's UID.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct BalancerId(pub u64);

impl BalancerId {
    pub fn of(uid: &str) -> Self {
        Self(digest(uid))
    }
}

/// Balancers that are linked by announced addresses, and so have one announcer. Or a single
/// balancer that is not announced.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Seat {
    /// With their UIDs. Never empty.
    pub balancers: Vec<(BalancerId, String)>,
    /// What to announce.
    pub addresses: BTreeSet<IpAddr>,
    pub candidates: Arc<BTreeSet<String>>,
}

impl Seat {
    pub fn ids(&self) -> impl Iterator<Item = BalancerId> {
        self.balancers.iter().map(|(id, _)| *id)
    }

    pub fn is_announced(&self) -> bool {
        !self.addresses.is_empty()
    }

    /// It differs from seat to seat, which spreads the addresses over the candidates.
    pub fn rank_of(&self, node: &str) -> u32 {
        ulb_layout::table::mix(self.balancers[0].0.0 ^ digest(node)) as u32
    }
}

/// Whether a change could matter to elections or replication. Most are of backends, and should not
/// wait for either.
pub fn concerns_homes(old: &Desired, new: &Desired) -> bool {
    fn outline(balancer: &Balancer) -> impl PartialEq {
        (&balancer.uid, &balancer.vips, balancer.announce, &balancer.ingress_nodes, balancer.period_shift())
    }
    let differ = |(old, new)| !Arc::ptr_eq(old, new) && outline(old) != outline(new);
    (&old.cluster, &old.frozen, old.balancers.len()) != (&new.cluster, &new.frozen, new.balancers.len())
        || old.balancers.values().zip(new.balancers.values()).any(differ)
}

pub(super) fn seats(desired: &Desired, cluster: &Cluster) -> Vec<Seat> {
    // One order for all balancers: however many there are, a node has few peers to hear from.
    let mut ranked: Vec<_> = cluster.nodes_with_agent().collect();
    ranked.sort_by_cached_key(|node| (cluster.leaving.contains(*node), digest(node)));
    let first = |admitted: &dyn Fn(&String) -> bool| -> BTreeSet<_> {
        ranked.iter().copied().filter(|node| admitted(node)).take(MAX_HOMES).cloned().collect()
    };
    let of_all_nodes = Arc::new(first(&|_| true));

    let seat = |(balancers, addresses): (Vec<&Balancer>, _)| {
        let selections: Vec<_> = balancers.iter().filter_map(|it| it.ingress_nodes.as_ref()).collect();
        let candidates = match selections.first() {
            None => Arc::clone(&of_all_nodes),
            Some(one) => {
                let common = first(&|node| selections.iter().all(|nodes| nodes.contains(node)));
                // With no node in common, it is better to serve one balancer than none.
                Arc::new(if common.is_empty() { first(&|node| one.contains(node)) } else { common })
            }
        };
        let balancers = balancers.iter().map(|it| (BalancerId::of(&it.uid), it.uid.clone())).collect();
        Seat { balancers, addresses, candidates }
    };
    linked_by_addresses(desired, cluster).into_iter().map(seat).collect()
}

fn linked_by_addresses<'a>(
    desired: &'a Desired,
    cluster: &Cluster,
) -> Vec<(Vec<&'a Balancer>, BTreeSet<IpAddr>)> {
    let of_nodes: BTreeSet<_> = cluster.nodes.values().flatten().collect();
    let announced = |balancer: &Balancer| -> Vec<_> {
        let addresses = balancer.vips.iter().map(|vip| vip.address);
        addresses.filter(|address| balancer.announce && !of_nodes.contains(address)).collect()
    };
    let mut users = BTreeMap::<_, Vec<&Balancer>>::new();
    for balancer in desired.balancers.values() {
        announced(balancer).into_iter().for_each(|address| users.entry(address).or_default().push(balancer));
    }

    let (mut groups, mut taken) = (Vec::new(), BTreeSet::new());
    for balancer in desired.balancers.values() {
        let (mut group, mut addresses, mut reached) = (Vec::new(), BTreeSet::new(), vec![&**balancer]);
        while let Some(next) = reached.pop() {
            if taken.insert(&next.uid) {
                group.push(next);
                for address in announced(next) {
                    addresses.insert(address);
                    reached.extend(users.remove(&address).unwrap_or_default());
                }
            }
        }
        if !group.is_empty() {
            groups.push((group, addresses));
        }
    }
    groups
}

fn digest(name: &str) -> u64 {
    SipHasher13::new().hash(name.as_bytes())
}
