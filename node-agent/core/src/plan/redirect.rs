//! `delivery: Redirect`: through which veth a local pod gets its packets.

use std::net::IpAddr;

use ulb_layout::{Backend, PodVeth};

use super::host::own_mac;
use crate::desired::BackendState;
use crate::image::GroupImage;
use crate::network::Network;

/// The pod's veth, and the MTU that the kernel's forwarding would apply. `None` if the pod has no veth of its own
/// that the host routes or bridges.
pub fn veth_of(pod: IpAddr, network: &Network) -> Option<(PodVeth, u16)> {
    let peer = network.peers.get(&pod)?;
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
///
/// The address of a pod that has ended may be another pod's by now. So a pod keeps the veth that it had, even one
/// that is gone, unless Kubernetes lists it as ready at an address that lies behind a new one.
pub(super) fn apply(entry: Backend, state: BackendState, old: &GroupImage, network: &Network) -> Backend {
    if !entry.is_local() {
        return entry;
    }
    let is_the_same = |old: &&Backend| (old.identity, old.address) == (entry.identity, entry.address);
    let kept = || old.backends.values().find(is_the_same).filter(|old| old.redirect().is_some());
    let found = veth_of(entry.address.into(), network);
    if let Some((veth, mtu)) = found
        && (state == BackendState::Ready
            || kept().and_then(Backend::redirect).is_none_or(|(old, _)| *old == veth))
    {
        return entry.with_redirect(veth, mtu);
    }
    kept().map_or(entry, |old| entry.reached_as(old))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::network::{Link, Peer, Route};
    use crate::plan::pod_link;

    const POD: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(10, 0, 0, 7));
    const BRIDGE: u32 = 3;

    fn link(kind: &str, master: Option<u32>) -> Link {
        Link { kind: Some(kind.into()), master, mac: Some([2; 6]), mtu: 1500, ..Link::default() }
    }

    fn bridged(veth: u32) -> Network {
        Network {
            links: [(BRIDGE, link("bridge", None)), (veth, link("veth", Some(BRIDGE)))].into(),
            routes: [(POD.into(), Some(Route { ifindex: BRIDGE, gateway: None, mtu: None }))].into(),
            veths: [(POD, veth)].into(),
            peers: [(POD, Peer { veth, mac: [veth as u8; 6], mtu: 1450 })].into(),
            ..Network::default()
        }
    }

    #[test]
    fn the_mtu_is_the_least_of_the_routes_and_both_ends() {
        let mut network = bridged(4);
        assert_eq!(veth_of(POD, &network), Some((PodVeth::new(4, [2; 6], [4; 6]), 1450)));
        network.routes.insert(POD.into(), Some(Route { ifindex: BRIDGE, gateway: None, mtu: Some(1300) }));
        assert_eq!(veth_of(POD, &network).unwrap().1, 1300);
    }

    #[test]
    fn netkit_a_port_of_open_vswitch_and_a_veth_with_anothers_address_do_not_serve() {
        for (ifindex, other) in [(4, link("netkit", None)), (BRIDGE, link("openvswitch", None))] {
            let mut network = bridged(4);
            network.links.insert(ifindex, other);
            assert_eq!(veth_of(POD, &network), None);
        }
        let mut network = bridged(4);
        network.links = [(BRIDGE, link("veth", None)), (4, link("veth", None))].into();
        assert!(veth_of(POD, &network).is_some());
        network.veths.insert([10, 0, 0, 8].into(), BRIDGE);
        assert_eq!(veth_of(POD, &network), None);
    }

    #[test]
    fn only_a_ready_pod_follows_its_address_to_a_new_veth() {
        let plan = |state, old: &GroupImage, network: &Network| {
            apply(Backend::local(POD.into(), pod_link::of(POD, network)), state, old, network)
        };
        let mut old = GroupImage::default();
        old.backends.insert(1, plan(BackendState::Draining, &old, &bridged(4)));
        let veth = |state, network| plan(state, &old, &network).redirect().map(|(veth, _)| veth.ifindex);
        assert_eq!(veth(BackendState::Ready, bridged(5)), Some(5));
        assert_eq!(veth(BackendState::Draining, bridged(5)), Some(4));
        assert_eq!(veth(BackendState::Ready, Network::default()), Some(4));
    }
}
