//! A range in blocks, of which each backend owns one.

use std::net::SocketAddr;

use ulb_core::desired::{Affinity, Backend, BackendState, Balancer, PortBlocks, PortRange};
use ulb_layout::table::{Key, Value};
use ulb_layout::{DropReason, Port, TableUpdate, UpdateFlags};

use crate::proxy_protocol::proxied;
use crate::rig::scene::{self, HAND_OFF_PORT, PORT};
use crate::rig::test_run::Verdict;
use crate::rig::{Datagram, ETHERNET, FIRST_TICK, Family, Fate, Mode, Rig, in_each_mode, with_xdp};

/// Three whole blocks, and five ports more.
const BLOCKS: PortBlocks = PortBlocks { range: PortRange { first: 50000, last: 50034 }, size: 10 };

/// The backends get the server ids from 0.
fn numbered<const N: usize>(backends: [Backend; N]) -> [Backend; N] {
    let mut ids = 0..;
    backends.map(|backend| Backend { server_id: ids.next(), ..backend })
}

fn balancer(family: Family, backends: &[Backend]) -> Balancer {
    Balancer { ports: vec![PORT.into(), BLOCKS.range], own_ports: vec![BLOCKS], ..family.balancer(backends) }
}

fn vip(family: Family, port: u16) -> SocketAddr {
    (family.vip(0).ip(), port).into()
}

fn reaching(backend: &Backend, sent: &Datagram) -> Fate {
    Fate::reaching(&Backend { ports: vec![Some(sent.to.port())], ..backend.clone() }, 0, sent)
}

/// The second packet finds the caches filled.
#[track_caller]
fn assert_reaches(rig: &Rig, port: u16, backend: &Backend) {
    let sent = Datagram::new(rig.family.client(1), vip(rig.family, port));
    assert_eq!([rig.send(&sent), rig.send(&sent)], [0, 1].map(|_| reaching(backend, &sent)));
}

#[track_caller]
fn assert_unowned(rig: &Rig, port: u16) {
    let sent = Datagram::new(rig.family.client(1), vip(rig.family, port));
    assert_eq!(rig.send(&sent), Fate::Dropped(DropReason::NoBackendPort));
}

/// Whether the backend's packet leaves from that port of the VIP. If not, it must be left alone.
#[track_caller]
fn is_translated(rig: &Rig, backend: &Backend, port: u16, to: SocketAddr) -> bool {
    let sent = Datagram::new((backend.address, port).into(), to);
    let fate = rig.answer(backend, &sent);
    assert!(
        [Fate::leaving_from(vip(rig.family, port), &sent), Fate::Passed(sent)].contains(&fate),
        "{fate:?}"
    );
    matches!(fate, Fate::Sent(_))
}

#[test]
fn one_peer_reaches_each_owner_whatever_its_association() {
    in_each_mode(|rig, family| {
        let (pod, remote) = (family.local_pod(0), family.remote_pod(0));
        for backends in [[pod.clone(), remote.clone(), family.server(0)], [remote, family.local_pod(1), pod]]
        {
            let backends = numbered(backends);
            rig.program(&[balancer(family, &backends)]);
            rig.empty_tables();
            for has_association in [false, true] {
                for (backend, first) in backends.iter().zip([50000, 50010, 50020]) {
                    assert_reaches(rig, first, backend);
                    assert_reaches(rig, first + 9, backend);
                }
                assert_unowned(rig, 50030);
                assert_eq!(rig.associations().len(), usize::from(has_association));
                rig.send(&Datagram::new(family.client(1), family.vip(0)));
            }
            let outside = Datagram::new(family.client(1), vip(family, 50035));
            assert_eq!(rig.send(&outside), Fate::Passed(outside));
        }
    });
}

#[test]
fn an_owner_answers_those_who_wrote_to_that_port_and_those_it_may_speak_first_to() {
    in_each_mode(|rig, family| {
        let backends = numbered([family.local_pod(0), family.server(0)]);
        let [writer, target, stranger] = [1, 2, 3].map(|number| family.client(number));
        let server_initiated = vec![target.ip().into(), family.other_node().into()];
        rig.program(&[Balancer { server_initiated, ..balancer(family, &backends) }]);
        for (backend, port, foreign) in [(&backends[0], 50003, 50013), (&backends[1], 50013, 50003)] {
            assert!(!is_translated(rig, backend, port, writer));
            assert_reaches(rig, port, backend);
            assert!(is_translated(rig, backend, port, writer) && is_translated(rig, backend, port, target));
            assert!(!is_translated(rig, backend, port, stranger));
            assert!(!is_translated(rig, backend, port, (family.other_node(), 9).into()));
            assert!(!is_translated(rig, backend, port + 1, writer));
            assert!(
                !is_translated(rig, backend, foreign, writer)
                    && !is_translated(rig, backend, foreign, target)
            );
        }
        assert_eq!(rig.associations(), []);
    });
}

#[test]
fn a_block_follows_its_server_id_and_is_nobodys_meanwhile() {
    in_each_mode(|rig, family| {
        for other in [family.local_pod(0), family.server(0)] {
            let [other, old] = numbered([other, family.local_pod(1)]);
            let new = Backend { server_id: old.server_id, ..family.remote_pod(0) };
            let with_state = |state| Backend { state, ..old.clone() };
            let steps = [
                (vec![old.clone()], Some(&old)),
                (vec![with_state(BackendState::Draining)], Some(&old)),
                (vec![with_state(BackendState::Draining), new.clone()], Some(&new)),
                (vec![with_state(BackendState::Absent)], None),
                (vec![Backend { server_id: None, ..old.clone() }], None),
                (vec![Backend { server_id: Some(3), ..old.clone() }], None),
                (vec![], None),
                (vec![new.clone()], Some(&new)),
            ];
            for (backends, owner) in steps {
                rig.program(&[balancer(family, &[backends, vec![other.clone()]].concat())]);
                owner.map_or_else(|| assert_unowned(rig, 50010), |owner| assert_reaches(rig, 50010, owner));
                assert_unowned(rig, 50030);
                assert_reaches(rig, 50009, &other);
            }
        }
    });
}

#[test]
fn a_hand_off_reaches_no_pod_that_does_not_own_the_port() {
    with_xdp(|rig, family| {
        let [remote] = numbered([family.remote_pod(0)]);
        rig.program(&[balancer(family, std::slice::from_ref(&remote))]);
        let sent = Datagram::new(family.client(1), vip(family, 50005));
        let outer = Datagram::parse(&rig.arrive(&sent.frame()).frame);
        let arriving = outer.with_source(outer.to).with_destination((outer.from.ip(), HAND_OFF_PORT).into());
        let pod = Backend { identity: remote.identity, ..family.local_pod(0) };
        for (server_id, fate) in [
            (Some(0), reaching(&pod, &sent.after_a_hop())),
            (Some(1), Fate::Dropped(DropReason::NoBackendPort)),
            // TC holds it until this node learns the pod's id.
            (None, Fate::Passed(arriving.clone())),
        ] {
            rig.program(&[balancer(family, &[Backend { server_id, ..pod.clone() }])]);
            assert_eq!(rig.send(&arriving), fate);
        }
    });
}

#[test]
fn a_packet_between_own_ports_gets_the_vip_as_its_source_and_a_forged_one_is_dropped() {
    in_each_mode(|rig, family| {
        for sender in [family.local_pod(0), family.server(0)] {
            let backends = numbered([sender, family.remote_pod(0)]);
            for source_ranges in [None, Some(vec![family.client(1).ip().into()])] {
                rig.program(&[Balancer { source_ranges, ..balancer(family, &backends) }]);
                for port in [50001, 50011] {
                    assert_reaches(rig, port, &backends[usize::from(port == 50011)]);
                    let sent = Datagram::new((backends[0].address, 50000).into(), vip(family, port));
                    let turned = sent.with_source(vip(family, 50000));
                    let result = rig.come_from(&backends[0], &sent.frame()[ETHERNET..]);
                    assert_eq!(
                        (result.verdict, Datagram::parse(&result.frame)),
                        (Verdict::Redirect, turned.clone())
                    );
                    assert_eq!(rig.send(&turned), Fate::Dropped(DropReason::SourceRange));
                }
            }
        }
    });
}

#[test]
fn a_source_that_poses_as_another_of_the_vips_is_dropped() {
    in_each_mode(|rig, family| {
        let anyone = vec![ipnet::IpNet::new(family.gateway(), 0).unwrap().trunc()];
        let sibling = family.vip(1).ip();
        for owner in [family.local_pod(0), family.remote_pod(0), family.server(0)] {
            let backends = numbered([owner]);
            let mut both = Balancer { server_initiated: anyone.clone(), ..balancer(family, &backends) };
            both.vips.push(scene::vip(sibling));
            rig.program(&[both]);
            assert_reaches(rig, 50001, &backends[0]);
            for port in [50000, 50000, PORT, PORT] {
                let forged = Datagram::new((sibling, port).into(), vip(family, 50001));
                assert_eq!(rig.send(&forged), Fate::Dropped(DropReason::SourceRange));
            }
            // The sibling may be another node's address, whose sockets have its other ports.
            let sent = Datagram::new((sibling, 40000).into(), vip(family, 50001));
            assert_eq!(rig.send(&sent), reaching(&backends[0], &sent));
        }
    });
}

#[test]
fn a_port_of_the_vip_is_its_owners_even_if_the_sender_has_used_that_number_itself() {
    in_each_mode(|rig, family| {
        let backends = numbered([family.local_pod(0), family.remote_pod(0)]);
        rig.program(&[balancer(family, &backends)]);
        let as_client = Datagram::new((backends[0].address, 50011).into(), family.vip(0));
        assert_eq!(rig.depart(scene::POD_LINK, &as_client.frame()).verdict, Verdict::Redirect);
        assert_eq!(rig.maps().own_clients.table().unwrap().keys().unwrap(), [as_client.from.into()]);

        let sent = Datagram::new((backends[0].address, 50000).into(), vip(family, 50011));
        let result = rig.come_from(&backends[0], &sent.frame()[ETHERNET..]);
        assert_eq!(Datagram::parse(&result.frame), sent.with_source(vip(family, 50000)));
    });
}

#[test]
fn a_packet_to_another_balancers_own_port_is_no_hairpin() {
    const OTHERS: PortBlocks = PortBlocks { range: PortRange { first: 20000, last: 20009 }, size: 10 };
    in_each_mode(|rig, family| {
        let anyone = vec![ipnet::IpNet::new(family.gateway(), 0).unwrap().trunc()];
        let [pod] = numbered([family.local_pod(0)]);
        let own = Balancer { server_initiated: anyone, ..balancer(family, std::slice::from_ref(&pod)) };
        let other = Balancer {
            uid: "other".into(),
            name: "other".into(),
            vni: scene::VNI + 1,
            ports: vec![OTHERS.range],
            own_ports: vec![OTHERS],
            ..family.balancer(&numbered([family.remote_pod(0)]))
        };
        rig.program(&[own, other]);
        let sent = Datagram::new((pod.address, 50000).into(), vip(family, 20000));
        assert_eq!(rig.answer(&pod, &sent), Fate::Passed(sent.clone()));

        // The pod gets this record if it writes to its own port from port 20000.
        let (frontend, _) = (rig.maps().frontends.used().unwrap().into_iter())
            .find(|(_, frontend)| frontend.port == Port::new(50000))
            .unwrap();
        let key =
            Key::reply_record(pod.address.into(), Port::new(50000), sent.to.ip().into(), Port::new(20000));
        let record = Value::new(rig.backend_id(&pod), frontend as u16, FIRST_TICK, true);
        let update = TableUpdate::new(key, record).with(UpdateFlags::REPLY_RECORD);
        rig.dataplane().merger().unwrap().merge(&mut [update]).unwrap();
        // It is routed as any reply is, and a packet that arrives with this source is dropped.
        assert_eq!(rig.answer(&pod, &sent), Fate::leaving_from(vip(family, 50000), &sent));
        let arriving = sent.with_source(vip(family, 50000));
        assert_eq!(rig.send(&arriving), Fate::Dropped(DropReason::SourceRange));
    });
}

#[test]
fn outside_servers_that_may_write_to_anyone_need_no_records_and_still_reach_each_other() {
    with_xdp(|rig, family| {
        let anyone = vec![ipnet::IpNet::new(family.gateway(), 0).unwrap().trunc()];
        for (second, records) in [(family.server(1), 0), (family.server_on_second_uplink(), 1)] {
            let backends = numbered([family.server(0), second]);
            rig.program(&[Balancer { server_initiated: anyone.clone(), ..balancer(family, &backends) }]);
            assert_reaches(rig, 50010, &backends[1]);
            rig.empty_tables();
            assert_reaches(rig, 50010, &backends[1]);
            let mut count = 0;
            let note = |_: &_, _| {
                count += 1;
                Ok(())
            };
            rig.maps().reply_records.walk(note).unwrap();
            assert_eq!(count, records);
            assert!(is_translated(rig, &backends[1], 50010, family.client(1)));

            let sent = Datagram::new((backends[0].address, 50000).into(), vip(family, 50010));
            let turned = sent.with_source(vip(family, 50000));
            assert_eq!(Datagram::parse(&rig.arrive(&sent.frame()).frame), turned);
            assert_eq!(rig.send(&turned), Fate::Dropped(DropReason::SourceRange));
        }
    });
}

#[test]
fn a_reply_leaves_from_the_vip_that_the_peer_wrote_to() {
    in_each_mode(|rig, family| {
        let backends = numbered([family.local_pod(0), family.server(0)]);
        let vips = [0, 1].map(|number| family.vip(number).ip());
        rig.program(&[Balancer { vips: vips.map(scene::vip).into(), ..balancer(family, &backends) }]);
        for (backend, port) in backends.iter().zip([50000, 50010]) {
            for vip in [vips, vips].concat().into_iter().map(|vip| SocketAddr::new(vip, port)) {
                rig.send(&Datagram::new(family.client(1), vip));
                let answer = Datagram::new((backend.address, port).into(), family.client(1));
                assert_eq!(rig.answer(backend, &answer), Fate::leaving_from(vip, &answer));
            }
        }
    });
}

#[test]
fn the_hosts_own_flow_from_a_port_in_the_range_gets_its_answers() {
    in_each_mode(|rig, family| {
        let backends = numbered([family.remote_pod(0)]);
        rig.program(&[Balancer {
            vips: vec![scene::vip(family.this_node())],
            ..balancer(family, &backends)
        }]);
        let own = SocketAddr::new(family.this_node(), 50000);
        let (from_peer, answer) =
            (Datagram::new(family.client(1), own), Datagram::new(family.client(2), own));
        assert_eq!(rig.send(&from_peer), reaching(&backends[0], &from_peer));
        rig.leave(&Datagram::new(own, answer.from));
        assert_eq!(rig.send(&answer), Fate::Passed(answer));
        assert_eq!(rig.arrive(&from_peer.frame()).by_xdp, rig.mode == Mode::Xdp);
    });
}

#[test]
fn source_ranges_and_the_proxy_header_apply_and_an_icmp_error_reaches_the_owner() {
    in_each_mode(|rig, family| {
        let backends = numbered([family.server(0), family.server(1)]);
        let source_ranges = Some(vec![family.client(1).ip().into()]);
        let plain = Balancer { affinity: Affinity::None, source_ranges, ..balancer(family, &backends) };
        rig.program(std::slice::from_ref(&plain));
        let sent = Datagram::new(family.client(1), vip(family, 50010));
        assert_eq!(rig.send(&sent.with_source(family.client(2))), Fate::Dropped(DropReason::SourceRange));

        let lost = Datagram::new(sent.to, sent.from);
        let error = crate::rig::frame_on(scene::UPLINK, &lost.port_unreachable(sent.from.ip(), 64));
        let original = lost.with_source((backends[1].address, 50010).into());
        assert_eq!(rig.arrive(&error).raw_fate(), Fate::Sent(original.port_unreachable(sent.from.ip(), 63)));

        rig.program(&[Balancer { proxy_protocol: true, ..plain }]);
        assert_eq!(
            [rig.send(&sent), rig.send(&sent)],
            [0, 1].map(|_| reaching(&backends[1], &proxied(&sent)))
        );
    });
}

#[test]
fn a_peer_is_held_to_the_limit_on_each_client() {
    in_each_mode(|rig, family| {
        let mut limited = balancer(family, &numbered([family.local_pod(0)]));
        limited.limits.client_packets_per_second = Some(1);
        rig.program(&[limited]);
        let sent = Datagram::new(family.client(1), vip(family, 50000));
        assert!((0..1000).any(|_| rig.send(&sent) == Fate::Dropped(DropReason::ClientRate)));
    });
}

#[test]
fn dividing_a_range_and_restarting_the_agent_move_no_client() {
    with_xdp(|rig, family| {
        let backends = numbered([family.server(0), family.server(1)]);
        let divided = balancer(family, &backends);
        rig.program(&[Balancer { own_ports: Vec::new(), ..divided.clone() }]);
        let before = [1, 2].map(|number| rig.backend_of(family.client(number)));
        for _ in 0..2 {
            rig.program(std::slice::from_ref(&divided));
            assert_eq!([2, 1].map(|number| rig.backend_of(family.client(number))), [before[1], before[0]]);
            assert_reaches(rig, 50010, &backends[1]);
            rig.restart_planner();
        }
    });
}
