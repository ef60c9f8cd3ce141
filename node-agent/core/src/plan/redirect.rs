//! `delivery: Redirect`: through which veth a local pod gets its packets.

use std::net::IpAddr;

use ulb_layout::{Backend, PodVeth};

use super::host::own_mac;
use crate::image::GroupImage;
use crate::network::{Network, Peer, VethClaim};
use crate::presence::PodHash;

/// The pod's veth, and the MTU that the kernel's forwarding would apply. `None` if the pod has no veth of its own
/// that the host routes or bridges.
fn veth_of(pod: IpAddr, peer: &Peer, network: &Network) -> Option<(PodVeth, u16)> {
    let link = network.links.get(&peer.veth).filter(|link| link.kind.as_deref() == Some("veth"))?;
    let routed_by = network.on_link(pod);
    let gateway = match link.master {
        Some(bridge) if Some(bridge) == routed_by && network.is_bridge(bridge) => bridge,
        // Open vSwitch would take the replies to a packet that it has not seen for invalid.
        Some(_) => return None,
        // A pod can give itself any address, but not the route to it.
        None if routed_by.is_some_and(|other| other != peer.veth && leads_to_a_pod(other, network)) => {
            return None;
        }
        None => peer.veth,
    };
    let mtu = network.next_hop(pod).map_or(link.mtu, |hop| hop.mtu).min(link.mtu).min(peer.mtu);
    Some((PodVeth::new(peer.veth, own_mac(gateway, network), peer.mac), mtu.try_into().unwrap_or(u16::MAX)))
}

fn leads_to_a_pod(ifindex: u32, network: &Network) -> bool {
    network.outward.iter().all(|(uplink, _)| *uplink != ifindex)
        && network.veths.values().any(|veth| *veth == ifindex)
}

/// Gives a local pod's entry its veth. `old` is the group as the maps hold it.
pub(super) fn apply(entry: Backend, pod: PodHash, old: &GroupImage, network: &Network) -> Backend {
    let is_the_same = |old: &&Backend| (old.identity, old.address) == (entry.identity, entry.address);
    let kept = || old.backends.values().find(is_the_same).filter(|old| old.redirect().is_some());
    let as_before = || kept().map_or(entry, |old| entry.reached_as(old));
    match network.claims.get(&pod).filter(|_| entry.is_local()) {
        None | Some(VethClaim::NoVeth | VethClaim::Replaced) => entry,
        Some(VethClaim::Own(peer)) => match veth_of(entry.address.into(), peer, network) {
            Some((veth, mtu)) => entry.with_redirect(veth, mtu),
            // The route may lead to another pod by now.
            None if kept().and_then(Backend::redirect).is_some_and(|(old, _)| old.ifindex == peer.veth) => {
                as_before()
            }
            None => entry,
        },
        // No interface has index 0, so TC drops the packets. The stack would take them to whoever has the address.
        Some(VethClaim::Lost) => as_before().with_redirect(PodVeth::new(0, [0; 6], [0; 6]), u16::MAX),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::network::{Link, Route};
    use crate::plan::pod_link;

    const POD: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(10, 0, 0, 7));
    const BRIDGE: u32 = 3;
    const PEER: Peer = Peer { veth: 4, mac: [4; 6], mtu: 1450 };

    fn link(kind: &str, master: Option<u32>) -> Link {
        Link { kind: Some(kind.into()), master, mac: Some([2; 6]), mtu: 1500, ..Link::default() }
    }

    fn bridged(veth: u32) -> Network {
        Network {
            links: [(BRIDGE, link("bridge", None)), (veth, link("veth", Some(BRIDGE)))].into(),
            routes: [(POD.into(), Some(Route { ifindex: BRIDGE, gateway: None, mtu: None }))].into(),
            veths: [(POD, veth)].into(),
            ..Network::default()
        }
    }

    #[test]
    fn the_mtu_is_the_least_of_the_routes_and_both_ends() {
        let mut network = bridged(4);
        assert_eq!(veth_of(POD, &PEER, &network), Some((PodVeth::new(4, [2; 6], [4; 6]), 1450)));
        network.routes.insert(POD.into(), Some(Route { ifindex: BRIDGE, gateway: None, mtu: Some(1300) }));
        assert_eq!(veth_of(POD, &PEER, &network).unwrap().1, 1300);
    }

    #[test]
    fn netkit_a_port_of_open_vswitch_and_a_veth_with_anothers_address_do_not_serve() {
        for (ifindex, other) in [(4, link("netkit", None)), (BRIDGE, link("openvswitch", None))] {
            let mut network = bridged(4);
            network.links.insert(ifindex, other);
            assert_eq!(veth_of(POD, &PEER, &network), None);
        }
        let mut network = bridged(4);
        network.links = [(BRIDGE, link("veth", None)), (4, link("veth", None))].into();
        assert!(veth_of(POD, &PEER, &network).is_some());
        network.veths.insert([10, 0, 0, 8].into(), BRIDGE);
        assert_eq!(veth_of(POD, &PEER, &network), None);
    }

    #[test]
    fn packets_are_redirected_only_into_a_pods_own_veth_and_dropped_once_that_is_lost() {
        let pod = PodHash::of("a", POD);
        let plan = |claim: Option<VethClaim>, old: &GroupImage, network: Network| {
            let network = Network { claims: claim.map(|it| (pod, it)).into_iter().collect(), ..network };
            apply(Backend::local(POD.into(), pod_link::of(POD, &network)), pod, old, &network)
        };
        let (mut old, own) = (GroupImage::default(), Some(VethClaim::Own(PEER)));
        old.backends.insert(1, plan(own, &old, bridged(4)));
        let veth = |claim, network| plan(claim, &old, network).redirect().map(|(veth, _)| veth.ifindex);
        assert_eq!(veth(own, bridged(4)), Some(4));
        assert_eq!(veth(own, bridged(5)), Some(4));
        assert_eq!(veth(Some(VethClaim::Lost), Network::default()), Some(0));
        assert_eq!(veth(Some(VethClaim::Replaced), bridged(5)), None);
        assert_eq!(veth(None, bridged(5)), None);
    }
}
