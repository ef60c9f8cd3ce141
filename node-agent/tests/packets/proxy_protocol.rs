//! The PROXY header: where it is added, and what it does to sizes, fragments and ICMP errors.

use std::net::IpAddr;

use etherparse::{IpNumber, Ipv4Header, Ipv6FragmentHeader, Ipv6Header};
use ulb_core::desired::{Backend, Balancer};
use ulb_layout::DropReason;

use crate::rig::scene::{MTU, UPLINK, socket};
use crate::rig::test_run::{self, Verdict};
use crate::rig::{Datagram, ETHERNET, Family, Fate, Mode, Rig, frame_on, in_each_mode};

pub fn serve(rig: &mut Rig, backend: &Backend) {
    rig.program(&[Balancer { proxy_protocol: true, ..rig.family.balancer(std::slice::from_ref(backend)) }]);
}

/// The datagram with its header, as section 2.2 of the protocol's specification has it.
pub fn proxied(sent: &Datagram) -> Datagram {
    let (protocol, addresses) = match (sent.from.ip(), sent.to.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => (0x12, [from.octets(), to.octets()].concat()),
        (IpAddr::V6(from), IpAddr::V6(to)) => (0x22, [from.octets(), to.octets()].concat()),
        _ => panic!("{sent:?} mixes families"),
    };
    let ports = [sent.from.port().to_be_bytes(), sent.to.port().to_be_bytes()].concat();
    let rest = [addresses, ports, vec![4, 0, 1, 0]].concat();
    let start = [13, 10, 13, 10, 0, 13, 10, 0x51, 0x55, 0x49, 0x54, 10, 0x21, protocol, 0, rest.len() as u8];
    Datagram { payload: [&start[..], &rest, &sent.payload].concat(), ..sent.clone() }
}

fn header_length(family: Family) -> usize {
    if family == Family::V4 { 32 } else { 56 }
}

fn of_size(family: Family, size: usize) -> Datagram {
    let payload = (0..size).map(|at| (at % 251) as u8).collect();
    Datagram { payload, ..Datagram::new(family.client(1), family.vip(0)) }
}

/// The MTU in a "too big" error.
fn mtu_in(family: Family, error: &[u8]) -> usize {
    u16::from_be_bytes([error[family.header_length() - 2], error[family.header_length() - 1]]).into()
}

#[test]
fn each_datagram_gets_the_header_in_xdp_where_a_plain_one_is_forwarded_there() {
    in_each_mode(|rig, family| {
        for backend in [family.server(0), family.remote_pod(0), family.local_pod(0)] {
            serve(rig, &backend);
            for (size, options, checksummed) in
                [(0, 0, true), (1, 0, true), (1001, 0, true), (9, 2, true), (9, 0, family == Family::V6)]
            {
                let sent = Datagram { options, checksummed, ..of_size(family, size) };
                let (result, expected) =
                    (rig.arrive(&sent.frame()), Fate::reaching(&backend, 0, &proxied(&sent)));
                assert_eq!(result.fate(), expected);
                if rig.mode == Mode::Xdp && options == 0 {
                    // TC has the last word on a delivery, so XDP runs alone.
                    let (_, by_xdp) = test_run::xdp(&rig.programs().xdp, UPLINK, &sent.frame());
                    assert!(by_xdp.ends_with(&proxied(&sent).payload), "XDP left it to TC");
                }
            }
        }
    });
}

#[test]
fn what_xdp_leaves_to_tc_gets_one_header() {
    in_each_mode(|rig, family| {
        for backend in [family.unresolved_server(), family.host_network_pod()] {
            serve(rig, &backend);
            let sent = of_size(family, 5);
            let result = rig.arrive(&sent.frame());
            assert_eq!((result.by_xdp, result.fate()), (false, Fate::reaching(&backend, 0, &proxied(&sent))));
        }
    });
}

#[test]
fn replies_and_errors_about_them_get_no_header() {
    in_each_mode(|rig, family| {
        let (server, client) = (family.server(0), family.client(1));
        serve(rig, &server);
        rig.backend_of(client);
        let answer = Datagram::new(socket(&server), client);
        assert_eq!(rig.answer(&server, &answer), Fate::leaving_from(family.vip(0), &answer));
        let error = answer.with_source(family.vip(0)).port_unreachable(client.ip(), 64);
        let translated = answer.port_unreachable(client.ip(), 63);
        assert_eq!(rig.arrive(&frame_on(UPLINK, &error)).raw_fate(), Fate::Sent(translated));
    });
}

#[test]
fn the_sender_of_a_datagram_that_the_header_makes_too_big_is_told_what_fits() {
    in_each_mode(|rig, family| {
        for backend in [family.server(0), family.local_pod(0)] {
            serve(rig, &backend);
            let mtu = MTU - header_length(family);
            let [fitting, big] = [0, 1].map(|more| of_size(family, mtu - family.header_length() + more));
            assert_eq!(rig.send(&fitting), Fate::reaching(&backend, 0, &proxied(&fitting)));
            let result = rig.arrive(&big.frame());
            let error = &result.frame[ETHERNET..];
            assert_eq!((result.dropped_for, mtu_in(family, error)), (Some(DropReason::TooBig), mtu));
            assert_eq!(error[family.header_length()..][..500], big.frame()[ETHERNET..][..500]);
        }
    });
}

/// A fragment's offset in bytes, and its data.
fn fragment(packet: &[u8]) -> (usize, Vec<u8>) {
    if let Ok((ip, data)) = Ipv4Header::from_slice(packet) {
        assert_eq!(
            (ip.header_checksum, usize::from(ip.total_len)),
            (ip.calc_header_checksum(), packet.len())
        );
        return (8 * usize::from(ip.fragment_offset.value()), data.to_vec());
    }
    let (ip, rest) = Ipv6Header::from_slice(packet).unwrap();
    assert_eq!(
        (ip.next_header, usize::from(ip.payload_length)),
        (IpNumber::IPV6_FRAGMENTATION_HEADER, rest.len())
    );
    let (header, data) = Ipv6FragmentHeader::from_slice(rest).unwrap();
    (8 * usize::from(header.fragment_offset.value()), data.to_vec())
}

#[test]
fn the_first_fragment_gets_the_header_and_the_later_ones_make_room() {
    in_each_mode(|rig, family| {
        let backends = [family.server(0), family.local_pod(0), family.remote_pod(0)];
        for (backend, options) in backends.iter().flat_map(|backend| [(backend, 0), (backend, 1)]) {
            serve(rig, backend);
            let sent = Datagram { options, ..of_size(family, 300) };
            let (mut data, expected) = (Vec::new(), Fate::reaching(backend, 0, &proxied(&sent)));
            for packet in sent.fragments() {
                let fate = rig.arrive(&frame_on(UPLINK, &packet)).raw_fate().map(|packet| {
                    let (offset, part) = fragment(&packet);
                    assert_eq!(offset, data.len());
                    data.extend(part);
                });
                assert_eq!(fate, expected.clone().map(drop));
            }
            expected.map(|whole| assert_eq!(data, whole.fragments().map(|it| fragment(&it).1).concat()));
        }
    });
}

#[test]
fn a_datagram_with_no_room_in_its_length_is_dropped_without_an_error() {
    in_each_mode(|rig, family| {
        serve(rig, &family.server(0));
        let longest = if family == Family::V4 { 65507 } else { 65527 } - header_length(family);
        let verdicts = [longest, longest + 1].map(|size| {
            let result = rig.arrive(&frame_on(UPLINK, &of_size(family, size).fragments()[0]));
            (result.verdict, result.dropped_for)
        });
        assert_eq!(verdicts, [(Verdict::Redirect, None), (Verdict::Drop, Some(DropReason::TooBig))]);
    });
}

#[test]
fn a_backends_error_quotes_the_datagram_as_the_client_sent_it() {
    in_each_mode(|rig, family| {
        for (backend, size) in [(family.server(0), 0), (family.server(0), 301), (family.local_pod(0), 5)] {
            serve(rig, &backend);
            let sent = of_size(family, size);
            rig.send(&sent);
            let error =
                proxied(&sent).with_destination(socket(&backend)).port_unreachable(backend.address, 64);
            assert_eq!(
                rig.come_from(&backend, &error).raw_fate(),
                Fate::Sent(sent.port_unreachable(sent.to.ip(), 63))
            );
        }
    });
}

#[test]
fn a_routers_too_big_leaves_room_for_the_header_however_little_it_quotes() {
    in_each_mode(|rig, family| {
        let (server, sent) = (family.server(0), of_size(family, 1400));
        serve(rig, &server);
        rig.send(&sent);
        let (forwarded, header) = (proxied(&sent).with_destination(socket(&server)), header_length(family));
        let translate = |mtu, quoted| {
            let error = forwarded.too_big(family.gateway(), 64, mtu, family.header_length() + quoted);
            rig.come_from(&server, &error).raw_fate()
        };
        let told = |about: &Datagram, mtu, quoted| {
            Fate::Sent(about.too_big(sent.to.ip(), 63, mtu, family.header_length() + quoted))
        };
        assert_eq!(translate(1400, header + 100), told(&sent, 1400 - header, 100));
        assert_eq!(translate(1400, 0), told(&proxied(&sent), 1400 - header, 0));
        let least = if family == Family::V4 { 1300 - header } else { 1280 };
        assert_eq!(translate(1300, header), told(&sent, least, 0));
    });
}
