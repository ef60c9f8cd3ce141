//! Clients' packets to outside servers and local pods, their replies, and what is not ulb's.

use std::net::SocketAddr;

use ulb_core::desired::Balancer;
use ulb_layout::UplinkMode;

use ulb_layout::DropReason;

use crate::rig::scene::{
    self, MTU, POD_LINK, PORT, SECOND_PORT, SECOND_UPLINK, UPLINK, link_mac, neighbour_mac, socket,
};
use crate::rig::test_run::Verdict;
use crate::rig::{Datagram, ETHERNET, FIRST_TICK, Family, Fate, SENDERS, in_each_mode, with_xdp};

#[test]
fn a_client_reaches_each_kind_of_backend_on_the_port_that_it_has_for_that_frontend() {
    in_each_mode(|rig, family| {
        for backend in [family.server(0), family.local_pod(0), family.remote_pod(0)] {
            rig.serve(std::slice::from_ref(&backend));
            for (index, port) in [PORT, SECOND_PORT].into_iter().enumerate() {
                let sent = Datagram::new(family.client(1), (family.vip(0).ip(), port).into());
                assert_eq!(rig.send(&sent), Fate::reaching(&backend, index, &sent));
            }
        }
    });
}

#[test]
fn an_answer_leaves_from_the_vip_and_each_packet_is_counted_once() {
    in_each_mode(|rig, family| {
        for backend in [family.server(0), family.unresolved_server(), family.local_pod(0)] {
            rig.serve(std::slice::from_ref(&backend));
            rig.backend_of(family.client(1));
            let answer =
                Datagram { payload: vec![1; 100], ..Datagram::new(socket(&backend), family.client(1)) };
            assert_eq!(rig.answer(&backend, &answer), Fate::leaving_from(family.vip(0), &answer));
            let (counted, headers) = (rig.backend_counters(&backend), family.header_length() as u64);
            assert_eq!((counted.packets_to, counted.bytes_to), (1, headers + 5));
            assert_eq!((counted.packets_from, counted.bytes_from), (1, headers + 100));
        }
    });
}

#[test]
fn xdp_sends_both_ways_by_itself_with_forwarding_on_or_off() {
    with_xdp(|rig, family| {
        let (server, client) = (family.server(0), family.client(1));
        rig.serve(std::slice::from_ref(&server));
        let legs = [
            (Datagram::new(client, family.vip(0)), server.address),
            (Datagram::new(socket(&server), client), family.gateway()),
        ];
        for forwarding in [true, false, false] {
            rig.set_forwarding(forwarding);
            for (datagram, next_hop) in &legs {
                let result = rig.arrive(&datagram.frame());
                assert_eq!((result.by_xdp, result.verdict), (true, Verdict::Transmit));
                assert_eq!(result.frame[..12], [neighbour_mac(*next_hop), link_mac(UPLINK)].concat());
            }
        }
    });
}

#[test]
fn xdp_redirects_only_to_an_uplink_of_its_own_mode() {
    with_xdp(|rig, family| {
        let (server, sent) =
            (family.server_on_second_uplink(), Datagram::new(family.client(1), family.vip(0)));
        rig.serve(std::slice::from_ref(&server));
        let alike = rig.arrive(&sent.frame());
        assert_eq!((alike.by_xdp, alike.verdict), (true, Verdict::Redirect));
        assert_eq!(alike.frame[..12], [neighbour_mac(server.address), link_mac(SECOND_UPLINK)].concat());

        rig.set_uplinks([UplinkMode::NATIVE, UplinkMode::GENERIC]);
        let unlike = rig.arrive(&sent.frame());
        assert_eq!((unlike.by_xdp, unlike.fate()), (false, Fate::reaching(&server, 0, &sent)));
    });
}

#[test]
fn tc_sends_the_first_packet_to_an_unresolved_server_and_it_counts_as_one() {
    with_xdp(|rig, family| {
        let (server, sent) = (family.unresolved_server(), Datagram::new(family.client(1), family.vip(0)));
        rig.serve(&[server.clone(), family.server(0)]);
        let result = rig.arrive(&sent.frame());
        assert_eq!((result.by_xdp, result.fate()), (false, Fate::reaching(&server, 0, &sent)));
        assert!(!rig.associations()[0].1.established());
    });
}

#[test]
fn what_exceeds_the_mtu_and_may_not_be_fragmented_gets_an_icmp_error() {
    in_each_mode(|rig, family| {
        let server = family.server(0);
        rig.serve(std::slice::from_ref(&server));
        let big = |from, to| Datagram {
            payload: vec![7; MTU - family.header_length() + 1],
            dont_fragment: true,
            ..Datagram::new(from, to)
        };
        let (sent, answer) = (big(family.client(1), family.vip(0)), big(socket(&server), family.client(1)));
        assert_eq!(rig.send(&sent), Fate::Dropped(DropReason::TooBig));
        assert_eq!(rig.send(&answer), Fate::Dropped(DropReason::TooBig));
    });
}

#[test]
fn an_answer_comes_from_the_vip_and_port_that_the_client_used_last() {
    in_each_mode(|rig, family| {
        for mut backend in [family.server(0), family.local_pod(0)] {
            backend.ports[1] = backend.ports[0];
            let mut balancer = family.balancer(std::slice::from_ref(&backend));
            balancer.vips.push(scene::vip(family.vip(1).ip()));
            rig.program(&[balancer]);
            let answer = Datagram::new(socket(&backend), family.client(1));
            for vip in [family.vip(1), family.vip(0), SocketAddr::new(family.vip(1).ip(), SECOND_PORT)] {
                rig.send(&Datagram::new(family.client(1), vip));
                assert_eq!(rig.answer(&backend, &answer), Fate::leaving_from(vip, &answer));
            }
        }
    });
}

#[test]
fn a_backend_of_two_balancers_answers_each_client_from_that_clients_vip() {
    in_each_mode(|rig, family| {
        for backend in [family.server(0), family.local_pod(0)] {
            let first = family.balancer(std::slice::from_ref(&backend));
            let vips = vec![scene::vip(family.vip(1).ip())];
            rig.program(&[Balancer { uid: "second".into(), vni: 2, vips, ..first.clone() }, first]);
            for number in [0, 1] {
                rig.send(&Datagram::new(family.client(number), family.vip(number)));
            }
            for number in [0, 1] {
                let answer = Datagram::new(socket(&backend), family.client(number));
                assert_eq!(rig.answer(&backend, &answer), Fate::leaving_from(family.vip(number), &answer));
            }
        }
    });
}

#[test]
fn a_host_network_pods_answer_is_rewritten_at_egress() {
    in_each_mode(|rig, family| {
        let mut pod = family.local_pod(0);
        pod.address = family.this_node();
        rig.serve(std::slice::from_ref(&pod));
        assert_eq!(rig.backend_of(family.client(1)), socket(&pod));
        let answer = Datagram::new(socket(&pod), family.client(1));
        assert_eq!(rig.leave(&answer), Fate::Passed(answer.with_source(family.vip(0))));
    });
}

#[test]
fn on_the_hosts_own_address_the_answer_to_its_own_flow_reaches_it_for_a_while() {
    in_each_mode(|rig, family| {
        let (pod, own) = (family.local_pod(0), SocketAddr::new(family.this_node(), PORT));
        rig.program(&[Balancer {
            vips: vec![scene::vip(own.ip())],
            ..family.balancer(std::slice::from_ref(&pod))
        }]);
        let (asked, answer) = (Datagram::new(own, family.client(1)), Datagram::new(family.client(1), own));
        assert_eq!(rig.leave(&asked), Fate::Passed(asked));
        assert_eq!(rig.send(&answer), Fate::Passed(answer.clone()));
        rig.maps().host.set_tick(FIRST_TICK + 3600);
        assert_eq!(rig.send(&answer), Fate::reaching(&pod, 0, &answer));
    });
}

#[test]
fn a_backends_packet_to_a_stranger_or_from_another_port_is_left_alone() {
    in_each_mode(|rig, family| {
        for backend in [family.server(0), family.local_pod(0)] {
            rig.serve(std::slice::from_ref(&backend));
            rig.backend_of(family.client(1));
            let to_stranger = Datagram::new(socket(&backend), family.client(2));
            let from_other_port = Datagram::new((backend.address, 53).into(), family.client(1));
            for datagram in [to_stranger, from_other_port] {
                assert_eq!(rig.answer(&backend, &datagram), Fate::Passed(datagram));
            }
        }
    });
}

#[test]
fn a_pods_address_is_not_believed_on_the_uplink() {
    in_each_mode(|rig, family| {
        rig.serve(&[family.local_pod(0)]);
        let forged = Datagram::new(rig.backend_of(family.client(1)), family.client(1));
        assert_eq!(rig.send(&forged), Fate::Passed(forged));
    });
}

#[test]
fn a_source_that_only_claims_to_be_the_nodes_or_the_pods_is_left_for_the_kernel_to_refuse() {
    in_each_mode(|rig, family| {
        let pod = family.local_pod(0);
        rig.serve(std::slice::from_ref(&pod));
        for source in [family.this_node(), pod.address] {
            let forged = Datagram::new((source, 40000).into(), family.vip(0));
            assert_eq!(rig.send(&forged), Fate::reaching(&pod, 0, &forged));
        }
    });
}

#[test]
fn other_traffic_passes_every_hook_untouched() {
    in_each_mode(|rig, family| {
        rig.serve(&[family.server(0), family.local_pod(0)]);
        let (client, vip) = (family.client(1), family.vip(0));
        let edited = |offset: usize, bytes: &[u8]| {
            let mut frame = Datagram::new(client, vip).frame();
            frame[offset..][..bytes.len()].copy_from_slice(bytes);
            frame
        };
        let mut tagged = Datagram::new(client, vip).frame();
        tagged.splice(12..12, [0x81, 0, 0, 5]);
        let frames = [
            ("another port", Datagram::new(client, (vip.ip(), 53).into()).frame()),
            ("another address", Datagram::new(client, family.vip(1)).frame()),
            ("TCP", edited(ETHERNET + if family == Family::V4 { 9 } else { 6 }, &[6])),
            ("another host's MAC address", edited(5, &[0x77])),
            ("another protocol than IP", edited(12, &[0x88, 0xcc])),
            ("another VLAN", tagged),
        ];
        for (what, frame) in frames {
            assert!(rig.arrive(&frame).left_alone(&frame), "{what}");
            assert!(rig.run_tc(&rig.programs().reply, POD_LINK, &frame).left_alone(&frame), "{what}");
            // That is how the host's own packet for the VIP looks as it leaves.
            let is_own_clients = what == "another host's MAC address";
            assert_eq!(rig.depart(0, &frame).left_alone(&frame), !is_own_clients, "{what}");
        }
        assert_eq!(rig.associations(), []);
    });
}

#[test]
fn a_removed_vip_and_one_that_takes_no_clients_here_are_left_alone() {
    in_each_mode(|rig, family| {
        let sent = Datagram::new(family.client(1), family.vip(0));
        let mut elsewhere = family.balancer(&[family.server(0)]);
        elsewhere.vips[0].ingress = false;
        for afterwards in [vec![elsewhere], vec![]] {
            rig.serve(&[family.server(0)]);
            assert_eq!(rig.backend_of(sent.from), socket(&family.server(0)));
            rig.program(&afterwards);
            assert!(rig.arrive(&sent.frame()).left_alone(&sent.frame()));
        }
    });
}

#[test]
fn a_server_can_be_replaced_while_all_room_for_backends_ports_is_taken() {
    with_xdp(|rig, family| {
        let ports: Vec<u16> = (PORT..PORT + 64).collect();
        for first in [0, 1] {
            let mut balancer =
                Balancer { ports: ports.iter().map(|&port| port.into()).collect(), ..family.balancer(&[]) };
            balancer
                .backends
                .extend((first..first + SENDERS / 64).map(|number| family.server(number).into()));
            balancer
                .backends
                .iter_mut()
                .for_each(|server| server.ports = ports.iter().copied().map(Some).collect());
            rig.program(&[balancer]);
        }
        assert_eq!(rig.backend_of(family.client(1)), (family.server(1).address, PORT).into());
    });
}
