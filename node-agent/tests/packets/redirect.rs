//! `delivery: Redirect`.

use std::process::Command;

use ulb_core::desired::Backend;
use ulb_core::image::Write;
use ulb_layout::{DropReason, PodVeth};

use crate::rig::scene::socket;
use crate::rig::{Datagram, ETHERNET, Family, Fate, Rig, in_each_mode};

const VETH: u32 = 40;
const MTU: usize = 1400;
const PODS_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
const OWN_MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];

fn ip(rig: &Rig, arguments: &str) {
    rig.enter_network();
    assert!(Command::new("ip").args(arguments.split(' ')).status().unwrap().success(), "ip {arguments}");
}

fn add_veth(rig: &Rig) {
    ip(rig, &format!("link add name pod index {VETH} type veth peer name pod-peer"));
}

/// Runs `test` with a local pod that gets its packets through [`VETH`].
fn with_pod(test: impl Fn(&mut Rig, Family, &Backend)) {
    in_each_mode(|rig, family| {
        let pod = family.local_pod(0);
        rig.serve(std::slice::from_ref(&pod));
        let id = rig.backend_id(&pod);
        let entry = rig.maps().backends.get(&id.into()).unwrap().unwrap();
        let entry = entry.with_redirect(PodVeth::new(VETH, OWN_MAC, PODS_MAC), MTU as u16);
        rig.maps().write(&Write::Backend(id, Some(Box::new(entry)))).unwrap();
        add_veth(rig);
        rig.maps().pod_veths.put(&id.into(), &[VETH, 0]).unwrap();
        test(rig, family, &pod);
        ip(rig, "link delete pod");
    });
}

fn of_length(family: Family, length: usize) -> Datagram {
    let payload = vec![7; length - family.header_length()];
    Datagram { payload, ..Datagram::new(family.client(0), family.vip(0)) }
}

#[test]
fn a_packet_enters_the_pod_as_if_routed_and_its_reply_leaves_from_the_vip() {
    with_pod(|rig, family, pod| {
        let sent = of_length(family, MTU);
        let result = rig.arrive(&sent.frame());
        assert_eq!(result.fate(), Fate::Sent(sent.with_destination(socket(pod)).after_a_hop()));
        assert_eq!(result.frame[..12], [PODS_MAC, OWN_MAC].concat());
        assert_eq!(rig.backend_counters(pod).packets_to, 1);
        let answer = Datagram::new(socket(pod), sent.from);
        assert_eq!(rig.answer(pod, &answer), Fate::leaving_from(sent.to, &answer));
    });
}

#[test]
fn the_error_about_a_packet_beyond_the_pods_mtu_quotes_it_as_it_was_sent() {
    with_pod(|rig, family, _| {
        let frame = of_length(family, MTU + 1).frame();
        let result = rig.arrive(&frame);
        assert_eq!(result.dropped_for, Some(DropReason::TooBig));
        assert_eq!(result.frame[ETHERNET + family.header_length()..][..100], frame[ETHERNET..][..100]);
    });
}

#[test]
fn a_packet_to_the_pods_own_address_goes_by_the_stack() {
    with_pod(|rig, family, pod| {
        rig.send(&Datagram::new(family.client(0), family.vip(0)));
        let frame = Datagram::new(family.client(1), socket(pod)).frame();
        assert!(rig.arrive(&frame).left_alone(&frame));
    });
}

#[test]
fn a_new_interface_with_the_same_index_gets_nothing() {
    with_pod(|rig, family, _| {
        let sent = Datagram::new(family.client(0), family.vip(0));
        assert!(matches!(rig.send(&sent), Fate::Sent(_)));
        ip(rig, "link delete pod");
        add_veth(rig);
        assert_eq!(rig.send(&sent), Fate::Dropped(DropReason::BackendAbsent));
    });
}
