//! `delivery: Redirect`: whether the veth behind a pod's address is that pod's.
//!
//! Kubernetes may list a pod as ready after another has taken its address, and the kernel can't tell that from the
//! same pod's new sandbox. So a pod is redirected only through the veth that it had when it was first seen ready.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use crate::desired::{BackendState, Desired, Place};
use crate::image::GroupImages;
use crate::network::{Peer, VethClaim};
use crate::presence::PodHash;

/// How long Kubernetes gets to say that a pod has ended, once another veth has its address.
const DOUBT: Duration = Duration::from_secs(10);
/// A pod leaves the backends when its veth goes, and returns when any veth has its address. So this many of those that
/// have left are remembered.
const MOST_DEPARTED: usize = 1024;

/// A local backend of the balancers that redirect.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ListedPod {
    pub address: IpAddr,
    pub is_ready: bool,
    /// The identities of its entries in the maps.
    pub digests: Vec<u64>,
}

pub type ListedPods = BTreeMap<PodHash, ListedPod>;

pub fn listed_pods(desired: &Desired) -> ListedPods {
    let mut pods = ListedPods::new();
    let Some(cluster) = &desired.cluster else { return pods };
    for balancer in desired.balancers.values().filter(|it| it.redirects) {
        let is_here = |place: &Place| matches!(place, Place::Node(node) if *node == cluster.this_node);
        for backend in balancer.backends.iter().filter(|it| is_here(&it.place) && !it.is_held()) {
            let address = backend.address;
            let blank = ListedPod { address, is_ready: false, digests: Vec::new() };
            let pod = pods.entry(backend.pod()).or_insert(blank);
            pod.is_ready |= backend.state == BackendState::Ready;
            pod.digests.push(balancer.backend_digest(crate::family::Family::of(address), &backend.identity));
        }
    }
    pods
}

/// What the kernel shows.
pub struct Sighting<'a> {
    /// The interface that alone has each address.
    pub peers: &'a BTreeMap<IpAddr, Peer>,
    /// Whether any interface has this index.
    pub exists: &'a dyn Fn(u32) -> bool,
    /// Whether `POD_VETHS` has this index, which proves that it has not been reused.
    pub is_bound: &'a dyn Fn(u32) -> bool,
}

#[derive(Clone, Copy)]
enum History {
    Had { own: Peer, other_since: Option<Instant> },
    Settled(VethClaim),
}

#[derive(Default)]
pub struct PodVeths {
    /// With the time at which each was last listed.
    known: BTreeMap<PodHash, (History, Instant)>,
    /// The veths that an earlier agent left in the maps, by identity and address.
    inherited: BTreeMap<(u64, IpAddr), Peer>,
}

impl PodVeths {
    pub fn inheriting(groups: &GroupImages) -> Self {
        let inherited = groups.values().flat_map(|group| group.backends.values()).filter_map(|entry| {
            let (veth, mtu) = entry.redirect()?;
            let peer = Peer { veth: veth.ifindex, mac: veth.pods_mac(), mtu: mtu.into() };
            Some(((entry.identity, entry.address.into()), peer))
        });
        Self { inherited: inherited.collect(), ..Self::default() }
    }

    /// A pod that has not yet been seen ready gets no claim.
    pub fn judge(
        &mut self,
        pods: &ListedPods,
        seen: &Sighting,
        now: Instant,
    ) -> BTreeMap<PodHash, VethClaim> {
        // An index that two pods have had may be bound for the later one, and so proves nothing.
        let reused = self.reused_indexes();
        let seen = &Sighting { is_bound: &|veth| !reused.contains(&veth) && (seen.is_bound)(veth), ..*seen };
        let mut claims = BTreeMap::new();
        for (&hash, pod) in pods {
            let peer = seen.peers.get(&pod.address).copied();
            let inherited = pod.digests.iter().filter_map(|it| self.inherited.remove(&(*it, pod.address)));
            let history = match (self.known.get(&hash), inherited.min_by_key(|it| it.veth), peer) {
                (Some((history, _)), ..) => *history,
                (None, Some(own), _) => History::Had { own, other_since: None },
                _ if !pod.is_ready => continue,
                (None, None, Some(own)) => History::Had { own, other_since: None },
                // A ready pod has its interface, so one that comes later may be another's.
                (None, None, None) => History::Settled(VethClaim::NoVeth),
            };
            let (history, claim) = history.next(peer, pod.is_ready, seen, now);
            self.known.insert(hash, (history, now));
            claims.insert(hash, claim);
        }
        let departed = self.known.iter().filter(|(hash, _)| !pods.contains_key(hash));
        let mut departed = Vec::from_iter(departed.map(|(hash, (_, listed))| (*listed, *hash)));
        departed.sort_unstable();
        for (_, hash) in departed.iter().rev().skip(MOST_DEPARTED) {
            self.known.remove(hash);
        }
        claims
    }

    /// A pod's addresses share a veth too, but also its MAC address.
    fn reused_indexes(&self) -> BTreeSet<u32> {
        let mut macs = BTreeMap::new();
        let veths = self.known.values().filter_map(|(history, _)| match history {
            History::Had { own, .. } => Some(own),
            History::Settled(_) => None,
        });
        veths.filter(|own| *macs.entry(own.veth).or_insert(own.mac) != own.mac).map(|own| own.veth).collect()
    }
}

impl History {
    fn next(self, peer: Option<Peer>, is_ready: bool, seen: &Sighting, now: Instant) -> (Self, VethClaim) {
        let (own, other_since) = match self {
            Self::Had { own, other_since } => (own, other_since),
            Self::Settled(claim) => return (self, claim),
        };
        match peer {
            Some(peer) if peer.veth == own.veth && (peer.mac == own.mac || (seen.is_bound)(own.veth)) => {
                (Self::Had { own: peer, other_since: None }, VethClaim::Own(peer))
            }
            Some(_) if is_ready && other_since.is_some_and(|since| now >= since + DOUBT) => {
                (Self::Settled(VethClaim::Replaced), VethClaim::Replaced)
            }
            Some(_) => (Self::Had { own, other_since: other_since.or(Some(now)) }, VethClaim::Lost),
            // Any pod can give itself the address too, which must not cut its owner off.
            None if (seen.exists)(own.veth) && (seen.is_bound)(own.veth) => (self, VethClaim::Own(own)),
            None => (Self::Had { own, other_since: None }, VethClaim::Lost),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::VethClaim::{Lost, NoVeth, Own, Replaced};
    use super::*;

    const ADDRESS: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(10, 0, 0, 7));
    const DIGEST: u64 = 1;
    const OLD: Peer = Peer { veth: 4, mac: [4; 6], mtu: 1500 };
    const NEW: Peer = Peer { veth: 5, mac: [5; 6], mtu: 1500 };
    const A: (&str, bool) = ("a", true);
    const UNREADY_A: (&str, bool) = ("a", false);

    struct Node {
        veths: PodVeths,
        start: Instant,
        bound: Option<u32>,
    }

    impl Node {
        fn new() -> Self {
            Self { veths: PodVeths::default(), start: Instant::now(), bound: None }
        }

        /// All `pods` have one address and, as under `holdFor`, one identity.
        fn at(&mut self, second: u64, pods: &[(&str, bool)], peer: Option<Peer>) -> Vec<Option<VethClaim>> {
            let hash = |uid| PodHash::of(uid, ADDRESS);
            let listed = |&(uid, is_ready)| {
                (hash(uid), ListedPod { address: ADDRESS, is_ready, digests: vec![DIGEST] })
            };
            let peers = peer.map(|peer| (ADDRESS, peer)).into_iter().collect();
            let is_bound = |veth| self.bound == Some(veth);
            let seen = Sighting { peers: &peers, exists: &is_bound, is_bound: &is_bound };
            let now = self.start + Duration::from_secs(second);
            let claims = self.veths.judge(&pods.iter().map(listed).collect(), &seen, now);
            pods.iter().map(|(uid, _)| claims.get(&hash(uid)).copied()).collect()
        }
    }

    #[test]
    fn a_pod_that_returns_behind_another_veth_is_never_redirected_into_it() {
        let mut node = Node::new();
        assert_eq!(node.at(0, &[A], Some(OLD)), [Some(Own(OLD))]);
        assert_eq!(node.at(1, &[A], None), [Some(Lost)]);
        node.at(2, &[], None);
        for (second, claim) in [(3600, Lost), (3609, Lost), (3610, Replaced), (9000, Replaced)] {
            assert_eq!(node.at(second, &[A], Some(NEW)), [Some(claim)]);
        }
    }

    #[test]
    fn the_wait_runs_from_the_new_veth_and_ends_only_for_a_ready_pod() {
        let mut node = Node::new();
        node.at(0, &[A], Some(OLD));
        assert_eq!(node.at(1, &[UNREADY_A], Some(OLD)), [Some(Own(OLD))]);
        assert_eq!(node.at(2, &[UNREADY_A], Some(NEW)), [Some(Lost)]);
        assert_eq!(node.at(60, &[UNREADY_A], Some(NEW)), [Some(Lost)]);
        assert_eq!(node.at(60, &[A], Some(NEW)), [Some(Replaced)]);
    }

    #[test]
    fn only_a_ready_pod_gets_a_first_veth_and_only_one_that_is_there() {
        let mut node = Node::new();
        assert_eq!(node.at(0, &[UNREADY_A], Some(NEW)), [None]);
        assert_eq!(node.at(1, &[A], None), [Some(NoVeth)]);
        assert_eq!(node.at(60, &[A], Some(NEW)), [Some(NoVeth)]);
    }

    #[test]
    fn a_successor_is_redirected_at_once_even_at_the_same_address() {
        let mut node = Node::new();
        node.at(0, &[A], Some(OLD));
        assert_eq!(node.at(1, &[A, ("b", true)], Some(NEW)), [Some(Lost), Some(Own(NEW))]);
    }

    #[test]
    fn a_new_agent_holds_a_pod_to_the_veth_in_the_maps() {
        for (pod, peer, claim) in [(UNREADY_A, OLD, Own(OLD)), (A, NEW, Lost)] {
            let mut node = Node::new();
            node.veths.inherited.insert((DIGEST, ADDRESS), OLD);
            assert_eq!(node.at(0, &[pod], Some(peer)), [Some(claim)]);
        }
    }

    #[test]
    fn a_veth_that_the_kernel_has_kept_survives_a_new_mac_address_and_a_shared_address() {
        let changed = Peer { mac: NEW.mac, ..OLD };
        for (bound, claim) in [(Some(OLD.veth), Own(changed)), (None, Lost)] {
            let mut node = Node { bound, ..Node::new() };
            node.at(0, &[A], Some(OLD));
            assert_eq!(node.at(1, &[A], Some(changed)), [Some(claim)]);
            assert_eq!(node.at(2, &[A], None), [Some(claim)]);
        }
    }

    #[test]
    fn a_pod_does_not_get_the_veth_of_a_successor_that_has_its_index() {
        let (mut node, reused, both) = (Node::new(), Peer { mac: NEW.mac, ..OLD }, [A, ("b", true)]);
        node.at(0, &[A], Some(OLD));
        assert_eq!(node.at(1, &both, Some(reused)), [Some(Lost), Some(Own(reused))]);
        node.bound = Some(reused.veth);
        assert_eq!(node.at(2, &both, Some(reused)), [Some(Lost), Some(Own(reused))]);
        assert_eq!(node.at(3, &[A], None), [Some(Lost)]);
    }

    #[test]
    fn only_the_latest_departed_pods_are_remembered() {
        let mut node = Node::new();
        let names = Vec::from_iter((0..MOST_DEPARTED).map(|it| it.to_string()));
        node.at(0, &Vec::from_iter(names.iter().map(|it| (it.as_str(), true))), Some(OLD));
        node.at(1, &[A], Some(OLD));
        node.at(2, &[], None);
        assert_eq!(node.veths.known.len(), MOST_DEPARTED);
        assert_eq!(node.at(3, &[A], Some(NEW)), [Some(Lost)]);
    }
}
