//! Encapsulation and decapsulation. The one data plane plays the ingress node, and then the backend node.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use ulb_core::desired::{Backend, Balancer, HandOffKeys};
use ulb_layout::DropReason;
use ulb_layout::hand_off::VXLAN_HEADER;

use crate::proxy_protocol::{self, proxied};
use crate::rig::scene::{self, HAND_OFF_PORT, KEY, MTU, UPLINK, VNI, link_mac, neighbour_mac, socket};
use crate::rig::test_run::Verdict;
use crate::rig::{Datagram, ETHERNET, Family, Fate, Rig, with_xdp};

/// Places in the outer UDP payload.
const VNI_END: usize = 6;
const BACKEND_NAME: usize = VXLAN_HEADER;
const TAG: usize = BACKEND_NAME + 6;
const INNER_IP: usize = VXLAN_HEADER + ETHERNET;

/// For each family of the client, with each family between the nodes.
fn over_each_family(test: impl Fn(&mut Rig, Family, Datagram)) {
    for outer in Family::BOTH {
        with_xdp(|rig, family| {
            rig.cluster = scene::cluster(&[outer]);
            test(rig, outer, Datagram::new(family.client(1), family.vip(0)));
        });
    }
}

/// The outer datagram that this node makes of `sent`.
fn encap(rig: &mut Rig, sent: &Datagram) -> Datagram {
    rig.serve(&[rig.family.remote_pod(0)]);
    let result = rig.arrive(&sent.frame());
    assert_eq!((result.by_xdp, result.verdict), (true, Verdict::Transmit));
    Datagram::parse(&result.frame)
}

/// Makes this the node of the pod that [`encap`] sends to, and addresses the hand-off to it.
fn change_sides(rig: &mut Rig, encapsulated: &Datagram) -> (Backend, Datagram) {
    let pod = Backend { identity: rig.family.remote_pod(0).identity, ..rig.family.local_pod(0) };
    rig.serve(&[rig.family.local_pod(1), pod.clone()]);
    rig.empty_tables();
    let from = SocketAddr::new(encapsulated.to.ip(), encapsulated.from.port());
    (pod, encapsulated.with_source(from).with_destination((encapsulated.from.ip(), HAND_OFF_PORT).into()))
}

#[test]
fn a_hand_off_is_delivered_whichever_of_the_two_nodes_has_heard_of_a_take_over() {
    over_each_family(|rig, _, sent| {
        let encapsulated = encap(rig, &sent);
        let (pod, arriving) = change_sides(rig, &encapsulated);
        let with_taker = |rig: &mut Rig, backend: &Backend| {
            let owner = rig.family.balancer(std::slice::from_ref(backend));
            let backends = vec![Backend { ports: backend.ports[..1].to_vec(), ..backend.clone() }].into();
            let (takes_over, ports) = (Some(owner.uid.clone()), owner.ports[..1].to_vec());
            let taker =
                Balancer { uid: "taker".into(), vni: 1, takes_over, ports, backends, ..owner.clone() };
            assert!(owner.ports.len() > 1, "the owner keeps a port, and with it the pod's first key");
            rig.program(&[owner, taker]);
        };
        with_taker(rig, &pod);
        assert_eq!(rig.send(&arriving), Fate::reaching(&pod, 0, &sent.after_a_hop()));

        with_taker(rig, &rig.family.remote_pod(0));
        assert_eq!(Datagram::parse(&rig.arrive(&sent.frame()).frame).payload, encapsulated.payload);
    });
}

#[test]
fn a_hand_off_is_vxlan_to_the_backend_node_with_the_clients_dscp_and_df_clear() {
    over_each_family(|rig, outer, sent| {
        let sent = Datagram { class: 0xb8 | 0b01, ..sent };
        let encapsulated = encap(rig, &sent);
        assert_eq!(
            (encapsulated.from.ip(), encapsulated.to),
            (outer.this_node(), (outer.other_node(), HAND_OFF_PORT).into())
        );
        assert_eq!((encapsulated.class, encapsulated.dont_fragment), (0xb8, false));
        assert_eq!(encapsulated.payload[..VXLAN_HEADER], [[8, 0, 0, 0], (VNI << 8).to_be_bytes()].concat());
        assert_eq!(encapsulated.payload[INNER_IP - 2..], sent.after_a_hop().frame()[ETHERNET - 2..]);
        assert_eq!(
            rig.arrive(&sent.frame()).frame[..12],
            [neighbour_mac(outer.other_node()), link_mac(UPLINK)].concat()
        );
    });
}

#[test]
fn a_hand_off_brings_its_proxy_header_and_gets_no_second() {
    over_each_family(|rig, _, sent| {
        proxy_protocol::serve(rig, &rig.family.remote_pod(0));
        let encapsulated = Datagram::parse(&rig.arrive(&sent.frame()).frame);
        let (pod, arriving) = change_sides(rig, &encapsulated);
        proxy_protocol::serve(rig, &pod);
        assert_eq!(rig.send(&arriving), Fate::reaching(&pod, 0, &proxied(&sent).after_a_hop()));
    });
}

#[test]
fn a_hand_off_is_not_charged_to_its_client_again() {
    over_each_family(|rig, _, sent| {
        let encapsulated = encap(rig, &sent);
        let (pod, arriving) = change_sides(rig, &encapsulated);
        rig.program(&[crate::client_rate::limited(1, rig.family.balancer(std::slice::from_ref(&pod)))]);
        (0..10).for_each(|_| assert_eq!(rig.send(&arriving), Fate::reaching(&pod, 0, &sent.after_a_hop())));
    });
}

#[test]
fn each_flow_has_its_own_outer_port() {
    over_each_family(|rig, _, sent| {
        let mut port = |number| encap(rig, &sent.with_source(rig.family.client(number))).from.port();
        assert_eq!(port(1), port(1));
        let ports: BTreeSet<_> = (0..32).map(port).collect();
        assert!(ports.len() >= 28 && ports.iter().all(|port| *port >= 49152), "{ports:?}");
    });
}

#[test]
fn what_is_too_big_once_encapsulated_goes_by_tc_with_the_same_name_and_tag() {
    over_each_family(|rig, outer, sent| {
        let fitting = MTU - outer.header_length() - INNER_IP - rig.family.header_length();
        let encapsulated = encap(rig, &Datagram { payload: vec![1; fitting], ..sent.clone() });
        let big = Datagram { payload: vec![1; fitting + 1], ..sent };
        let result = rig.arrive(&big.frame());
        if outer == Family::V6 {
            // The kernel would not fragment it, so its sender is told.
            return assert_eq!(result.fate(), Fate::Dropped(DropReason::TooBig));
        }
        assert_eq!((result.by_xdp, result.fate()), (false, Fate::HandedOff(big.after_a_hop())));
        assert_eq!(result.frame[..12], encapsulated.payload[BACKEND_NAME..][..12]);
        assert_eq!(rig.backend_counters(&rig.family.remote_pod(0)).packets_to, 2);
    });
}

#[test]
fn the_backend_node_delivers_to_the_named_pod_whose_answer_leaves_from_the_vip() {
    over_each_family(|rig, _, sent| {
        let sent = Datagram { class: 0xb8 | 0b11, ..sent };
        let encapsulated = encap(rig, &sent);
        let (pod, hand_off) = change_sides(rig, &encapsulated);
        let result = rig.arrive(&hand_off.frame());
        assert_eq!(result.fate(), Fate::reaching(&pod, 0, &sent.after_a_hop()));
        assert_eq!(result.frame[..6], link_mac(UPLINK));
        assert_eq!(rig.backend_counters(&pod).packets_to, 1, "only the ingress node counts it");
        let answer = Datagram::new(socket(&pod), sent.from);
        assert_eq!(rig.answer(&pod, &answer), Fate::leaving_from(sent.to, &answer));
    });
}

#[test]
fn a_change_to_the_tag_or_to_anything_that_it_covers_is_dropped() {
    over_each_family(|rig, _, sent| {
        let encapsulated = encap(rig, &sent);
        let (pod, hand_off) = change_sides(rig, &encapsulated);
        let ports = INNER_IP + rig.family.header_length() - 8;
        let addresses = ports - if rig.family == Family::V4 { 8 } else { 32 };
        for offset in (VNI_END - 2..=VNI_END).chain(BACKEND_NAME + 1..TAG + 6).chain(addresses..ports + 4) {
            let mut changed = hand_off.clone();
            changed.payload[offset] ^= 0x10;
            assert_eq!(rig.send(&changed), Fate::Dropped(DropReason::HandOffBadTag), "byte {offset}");
        }
        let answer = Datagram::new(socket(&pod), sent.from);
        assert_eq!(rig.answer(&pod, &answer), Fate::Passed(answer), "no reply record was made");
    });
}

#[test]
fn both_keys_of_a_rotation_are_accepted_and_no_other() {
    over_each_family(|rig, _, sent| {
        rig.cluster.keys = HandOffKeys { current: KEY, other: Some([8; 16]) };
        let encapsulated = encap(rig, &sent);
        for (current, other, accepted) in [
            (KEY, None, true),
            ([8; 16], Some(KEY), true),
            ([8; 16], None, false),
            ([8; 16], Some([9; 16]), false),
        ] {
            rig.cluster.keys = HandOffKeys { current, other };
            let (pod, hand_off) = change_sides(rig, &encapsulated);
            let expected = match accepted {
                true => Fate::reaching(&pod, 0, &sent.after_a_hop()),
                false => Fate::Dropped(DropReason::HandOffBadTag),
            };
            assert_eq!(rig.send(&hand_off), expected);
        }
    });
}

#[test]
fn a_hand_off_from_anything_but_another_node_is_dropped() {
    over_each_family(|rig, outer, sent| {
        let encapsulated = encap(rig, &sent);
        let (_, hand_off) = change_sides(rig, &encapsulated);
        let strangers: [IpAddr; 2] = [outer.gateway(), outer.this_node()];
        for stranger in strangers {
            let forged = hand_off.with_source((stranger, 50000).into());
            assert_eq!(rig.send(&forged), Fate::Dropped(DropReason::HandOffNotFromNode));
        }
    });
}

#[test]
fn a_hand_off_that_is_cut_short_is_dropped_and_one_of_another_format_or_for_no_pod_here_is_left_to_tc() {
    over_each_family(|rig, _, sent| {
        let encapsulated = encap(rig, &sent);
        let (pod, hand_off) = change_sides(rig, &encapsulated);
        let (mut later_format, mut cut) = (hand_off.clone(), hand_off.clone());
        later_format.payload[BACKEND_NAME] += 4;
        cut.payload.pop();
        assert_eq!(rig.send(&later_format), Fate::Passed(later_format), "the VXLAN device's hook judges it");
        assert_eq!(rig.send(&cut), Fate::Dropped(DropReason::Malformed));
        // A new pod at the same address; the pod, but on another node, or without the port; no balancer.
        let family = rig.family;
        let portless = Backend { ports: vec![None, Some(7001)], ..pod };
        for balancers in [
            vec![family.balancer(&[family.local_pod(0)])],
            vec![family.balancer(&[family.remote_pod(0)])],
            vec![family.balancer(&[portless])],
            vec![],
        ] {
            rig.program(&balancers);
            assert_eq!(rig.send(&hand_off), Fate::Passed(hand_off.clone()));
        }
    });
}

#[test]
fn a_hand_off_for_a_pod_not_yet_known_is_left_to_tc_where_any_backend_will_do() {
    over_each_family(|rig, _, sent| {
        let encapsulated = encap(rig, &sent);
        let (_, hand_off) = change_sides(rig, &encapsulated);
        let mut balancer = rig.family.balancer(&[rig.family.local_pod(0)]);
        balancer.affinity = ulb_core::desired::Affinity::None;
        rig.program(&[balancer]);
        assert_eq!(rig.send(&hand_off), Fate::Passed(hand_off));
    });
}

/// A test run can't give a frame a tunnel key, so the hook's good path is left to the cluster tests.
#[test]
fn the_vxlan_devices_hook_drops_a_frame_that_has_no_tunnel_key() {
    with_xdp(|rig, family| {
        let encapsulated = encap(rig, &Datagram::new(family.client(1), family.vip(0)));
        change_sides(rig, &encapsulated);
        let result = rig.run_tc(&rig.programs().hand_off, UPLINK, &encapsulated.payload[VXLAN_HEADER..]);
        assert_eq!(result.fate(), Fate::Dropped(DropReason::KernelError));
    });
}
