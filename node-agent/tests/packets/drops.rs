//! Reasons for a drop. The rig checks that each drop, and nothing else, raises one counter by one.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use ulb_core::desired::{Algorithm, Backend, BackendState, Balancer, Service, Split};
use ulb_layout::DropReason;

use crate::rig::scene::{SECOND_PORT, socket};
use crate::rig::{Datagram, ETHERNET, Family, Fate, Mode, in_each_mode, test_in};

#[test]
fn with_no_backend_nothing_is_remembered_and_the_first_one_serves_at_once() {
    in_each_mode(|rig, family| {
        let mut lingering = family.server(1);
        lingering.state = BackendState::Lingering;
        let sent = Datagram::new(family.client(1), family.vip(0));
        for backends in [vec![], vec![lingering]] {
            rig.serve(&backends);
            assert_eq!(rig.send(&sent), Fate::Dropped(DropReason::NoBackend));
        }
        assert_eq!(rig.group_counters().drops[DropReason::NoBackend as usize], 2);
        assert_eq!(rig.associations(), []);
        rig.serve(&[family.server(0)]);
        assert_eq!(rig.send(&sent), Fate::reaching(&family.server(0), 0, &sent));
    });
}

#[test]
fn a_dropped_share_loses_the_same_clients_each_time_and_takes_none_that_has_a_backend() {
    in_each_mode(|rig, family| {
        let server = Backend { services: [0].into_iter().collect(), ..family.server(0) };
        let with_dropped_weight = |dropped_weight| {
            let services = vec![Service { name: "valid".into(), weight: 1 }];
            let split = Some(Split { services, dropped_weight, drops_unserved: true });
            [Balancer {
                split,
                algorithm: Algorithm::Maglev,
                ..family.balancer(std::slice::from_ref(&server))
            }]
        };
        let sent: Vec<_> =
            (0..200).map(|number| Datagram::new(family.client(number), family.vip(0))).collect();
        rig.program(&with_dropped_weight(4));
        let fates: Vec<_> = sent.iter().map(|datagram| rig.send(datagram)).collect();
        let dropped = fates.iter().filter(|fate| **fate == Fate::Dropped(DropReason::NoBackend)).count();
        assert!((140..=180).contains(&dropped), "{dropped} of 200 are dropped");
        assert_eq!(rig.associations().len(), 200 - dropped);
        assert_eq!(Vec::from_iter(sent.iter().map(|datagram| rig.send(datagram))), fates);

        rig.program(&with_dropped_weight(1_000_000));
        for (datagram, _) in sent.iter().zip(&fates).filter(|(_, fate)| !matches!(fate, Fate::Dropped(_))) {
            assert_eq!(rig.send(datagram), Fate::reaching(&server, 0, datagram));
        }
    });
}

#[test]
fn a_port_that_the_backend_lacks_is_dropped() {
    in_each_mode(|rig, family| {
        for mut backend in [family.server(0), family.local_pod(0)] {
            backend.ports[1] = None;
            rig.serve(&[backend]);
            let sent = Datagram::new(family.client(1), (family.vip(0).ip(), SECOND_PORT).into());
            assert_eq!(rig.send(&sent), Fate::Dropped(DropReason::NoBackendPort));
        }
    });
}

#[test]
fn source_ranges_admit_exactly_their_addresses_and_shut_out_an_associated_client() {
    in_each_mode(|rig, family| {
        let server = family.server(0);
        rig.serve(std::slice::from_ref(&server));
        rig.backend_of(family.client(32));
        let sixteen =
            IpNet::new(family.client(16).ip(), if family == Family::V4 { 28 } else { 124 }).unwrap();
        let all_of_the_other_family =
            if family == Family::V4 { "::/0" } else { "0.0.0.0/0" }.parse().unwrap();
        let source_ranges = Some(vec![sixteen, family.client(40).ip().into(), all_of_the_other_family]);
        rig.program(&[Balancer { source_ranges, ..family.balancer(std::slice::from_ref(&server)) }]);
        for number in 0..48 {
            let sent = Datagram::new(family.client(number), family.vip(0));
            let expected = match number {
                16..32 | 40 => Fate::reaching(&server, 0, &sent),
                _ => Fate::Dropped(DropReason::SourceRange),
            };
            assert_eq!(rig.send(&sent), expected);
        }
        assert_eq!(rig.associations().len(), 1 + 16 + 1);
    });
}

/// The datagram's frame, with each way in which its lengths can be wrong.
pub fn with_wrong_lengths(datagram: &Datagram, family: Family) -> Vec<Vec<u8>> {
    let whole = datagram.frame();
    let ip_length = ETHERNET + if family == Family::V4 { 2 } else { 4 };
    let udp_length = ETHERNET + family.header_length() - 4;
    let mut frames = vec![whole[..whole.len() - 1].to_vec()];
    for (offset, least) in [(ip_length, -1), (udp_length, -(datagram.payload.len() as i16) - 1)] {
        let right = u16::from_be_bytes([whole[offset], whole[offset + 1]]);
        for wrong in [0, right.wrapping_add_signed(least), right + 1, u16::MAX] {
            let mut frame = whole.clone();
            frame[offset..][..2].copy_from_slice(&wrong.to_be_bytes());
            frames.push(frame);
        }
    }
    frames
}

#[test]
fn lengths_that_contradict_each_other_make_no_association() {
    in_each_mode(|rig, family| {
        let server = family.server(0);
        rig.program(&[Balancer {
            server_initiated: vec!["0.0.0.0/0".parse().unwrap(), "::/0".parse().unwrap()],
            ..family.balancer(std::slice::from_ref(&server))
        }]);
        for frame in with_wrong_lengths(&Datagram::new(family.client(1), family.vip(0)), family) {
            assert_eq!(rig.arrive(&frame).dropped_for, Some(DropReason::Malformed), "{frame:02x?}");
        }
        for frame in with_wrong_lengths(&Datagram::new(socket(&server), family.client(1)), family) {
            assert!(rig.arrive(&frame).left_alone(&frame), "{frame:02x?}");
        }
        assert_eq!(rig.associations(), []);
    });
}

#[test]
fn a_cut_or_mislabelled_header_is_not_balanced() {
    in_each_mode(|rig, family| {
        rig.serve(&[family.server(0)]);
        let whole = Datagram::new(family.client(1), family.vip(0)).frame();
        let end = ETHERNET + family.header_length();
        // The kernel refuses a test run on less than an IP header.
        let cut = (end - 8..end).map(|length| whole[..length].to_vec());
        let mislabelled = [0x05, 0x44, 0x55, 0xf5].map(|first| {
            let mut frame = whole.clone();
            frame[ETHERNET] = first;
            frame
        });
        for frame in cut.chain(mislabelled) {
            let result = rig.arrive(&frame);
            assert!(
                result.left_alone(&frame) || result.dropped_for == Some(DropReason::Malformed),
                "{result:?}"
            );
        }
        assert_eq!(rig.associations(), []);
    });
}

#[test]
fn an_ipv6_packet_cannot_pass_for_an_ipv4_client() {
    for mode in [Mode::Xdp, Mode::TcOnly] {
        test_in(Family::V4, mode, |rig, family| {
            rig.serve(&[family.server(0)]);
            let mapped = |socket: SocketAddr| match socket.ip() {
                IpAddr::V4(v4) => SocketAddr::from((v4.to_ipv6_mapped(), socket.port())),
                IpAddr::V6(_) => socket,
            };
            let frame = Datagram::new(mapped(family.client(1)), mapped(family.vip(0))).frame();
            assert!(rig.arrive(&frame).left_alone(&frame));
        });
    }
}

#[test]
fn a_packet_with_no_hop_left_reaches_no_backend_and_makes_no_association() {
    in_each_mode(|rig, family| {
        rig.serve(&[family.server(0)]);
        rig.arrive(&Datagram { ttl: 0, ..Datagram::new(family.client(1), family.vip(0)) }.frame());
        assert_eq!(rig.backend_counters(&family.server(0)).packets_to, 0);
        assert_eq!(rig.associations(), []);
    });
}

#[test]
fn what_has_no_route_is_dropped() {
    in_each_mode(|rig, family| {
        let (mut server, mut pod) = (family.server(0), family.remote_pod(0));
        server.address = family.unreachable();
        pod.place = ulb_core::desired::Place::Node("unknown".into());
        for backend in [server, pod] {
            rig.serve(&[backend]);
            assert_eq!(
                rig.send(&Datagram::new(family.client(1), family.vip(0))),
                Fate::Dropped(DropReason::NoRoute)
            );
        }
        for backend in [family.server(1), family.local_pod(0)] {
            rig.serve(std::slice::from_ref(&backend));
            let client = SocketAddr::new(family.unreachable(), 40000);
            let answer = Datagram::new(rig.backend_of(client), client);
            assert_eq!(rig.answer(&backend, &answer), Fate::Dropped(DropReason::NoRoute));
        }
    });
}

#[test]
fn a_server_cannot_write_to_anothers_client() {
    in_each_mode(|rig, family| {
        rig.serve(&[family.server(0), family.server(1)]);
        assert_eq!(rig.backend_of(family.client(1)), socket(&family.server(0)));
        let intrusion = Datagram::new(socket(&family.server(1)), family.client(1));
        assert_eq!(rig.send(&intrusion), Fate::Dropped(DropReason::WrongBackend));
    });
}

#[test]
fn a_lock_that_stays_taken_holds_up_only_new_clients() {
    in_each_mode(|rig, family| {
        rig.serve(&[family.local_pod(0)]);
        let backend = rig.backend_of(family.client(1));
        rig.set_locks(true);
        assert_eq!(rig.backend_of(family.client(1)), backend);
        assert_eq!(
            rig.send(&Datagram::new(family.client(2), family.vip(0))),
            Fate::Dropped(DropReason::TableBusy)
        );
        rig.set_locks(false);
        assert_eq!(rig.backend_of(family.client(2)), backend);
    });
}

#[test]
fn a_wrong_ipv4_header_checksum_is_dropped_for_new_and_known_clients_alike() {
    for mode in [Mode::Xdp, Mode::TcOnly] {
        test_in(Family::V4, mode, |rig, family| {
            for (number, backend) in (1..).zip([family.server(0), family.local_pod(0), family.remote_pod(0)])
            {
                rig.serve(std::slice::from_ref(&backend));
                let sent = Datagram::new(family.client(number), family.vip(0));
                let mut damaged = sent.frame();
                damaged[ETHERNET + 10] ^= 1;

                let before = rig.associations();
                assert_eq!(rig.arrive(&damaged).dropped_for, Some(DropReason::Malformed));
                assert_eq!(rig.associations(), before);

                assert_eq!(rig.send(&sent), Fate::reaching(&backend, 0, &sent));
                let before = rig.associations();
                assert_eq!(rig.arrive(&damaged).dropped_for, Some(DropReason::Malformed));
                assert_eq!(rig.associations(), before);
            }
        });
    }
}
