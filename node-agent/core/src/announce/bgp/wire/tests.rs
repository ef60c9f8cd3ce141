//! Messages byte for byte, as the RFCs lay them out.

use std::net::IpAddr;

use super::super::path::NextHop;
use super::*;
use crate::desired::PathAttributes;

const VIP: &str = "20 c0000201";
const VIP6: &str = "80 20010db8000000000000000000000001";
const HOP: NextHop = NextHop::V4(std::net::Ipv4Addr::new(10, 0, 0, 1));
const EXTERNAL: Sender = Sender { asn: 64513, is_internal: false, four_byte_as: true };

fn hex(text: &str) -> Vec<u8> {
    let digits = text.replace([' ', '\n'], "");
    (0..digits.len()).step_by(2).map(|at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap()).collect()
}

fn bodies(mut messages: &[u8]) -> Vec<Vec<u8>> {
    let bodies = std::iter::from_fn(|| Some(Frame::take(&mut messages).unwrap()?.body.to_vec())).collect();
    assert!(messages.is_empty());
    bodies
}

fn written(write: impl FnOnce(&mut Vec<u8>)) -> Vec<Vec<u8>> {
    let mut output = Vec::new();
    write(&mut output);
    bodies(&output)
}

fn announced(sender: Sender, hop: NextHop, given: &PathAttributes, vips: &[IpAddr]) -> Vec<Vec<u8>> {
    written(|output| assert!(sender.announce(Family::of(vips[0]), hop, given, vips, output)))
}

fn vip(family: Family) -> IpAddr {
    if family == Family::V4 { "192.0.2.1" } else { "2001:db8::1" }.parse().unwrap()
}

fn open(parameters: &str) -> Result<Open, Code> {
    Open::read(&hex(&format!("04 fc00 005a 0a000064 {parameters}"))).map_err(|it| it.code)
}

#[test]
fn our_open_offers_both_families_refresh_long_as_numbers_and_graceful_restart() {
    let restart = Restart { seconds: 30, has_restarted: true, has_kept_forwarding: true };
    let open =
        written(|it| Open::write(4_200_000_000, 9, [10, 0, 0, 1].into(), Family::V6, Some(restart), it));
    let expected = "04 5ba0 0009 0a000001 2a 0228 0104 00010001 0104 00020001 0200 4104 fa56ea00
                    0506 000100010002 400a 801e 00010180 00020180";
    assert_eq!(open, [hex(expected)]);
}

#[test]
fn an_open_may_have_no_capabilities_unknown_ones_or_long_parameters() {
    assert_eq!(open("00").unwrap().families, [Family::V4].into());
    let unknown = open("16 0214 0104 7777007f 0104 00020001 ee00 4104 fa56ea00").unwrap();
    assert_eq!((unknown.families, unknown.asn), ([Family::V6].into(), 4_200_000_000));
    let long = open("ff ff 000f 02 000c 4002 0078 0506 000100010002").unwrap();
    assert!(long.graceful_restart && long.extended_next_hop && !long.four_byte_as);
    // FRR and Cisco list labelled and VPN families too.
    assert!(open("16 0214 0512 000100040002 000100010002 000100800002").unwrap().extended_next_hop);
}

#[test]
fn a_broken_open_gets_its_subcode() {
    for parameters in ["01", "00 00", "02 0205", "03 0201 41", "06 0204 4102 fc00"] {
        assert_eq!(open(parameters), Err(Code::MALFORMED_OPEN), "{parameters}");
    }
    assert_eq!(open("02 0100"), Err(Code::UNSUPPORTED_PARAMETER));
    assert_eq!(Open::read(&hex("04 fc00 005a 00000000 00")), Err(Code::BAD_IDENTIFIER.into()));
}

#[test]
fn the_as_path_suits_the_kind_of_session() {
    let given = PathAttributes { local_preference: Some(200), ..PathAttributes::default() };
    let old = Sender { four_byte_as: false, ..EXTERNAL };
    let cases = [
        (EXTERNAL, "0014 40010100 400206 0201 0000fc01 400304 0a000001"),
        (old, "0012 40010100 400204 0201 fc01 400304 0a000001"),
        (Sender { asn: 70000, ..old }, "001b 40010100 400204 0201 5ba0 400304 0a000001 c01106 0201 00011170"),
        (Sender { is_internal: true, ..EXTERNAL }, "0015 40010100 400200 400304 0a000001 400504 000000c8"),
    ];
    for (sender, attributes) in cases {
        let expected = hex(&format!("0000 {attributes} {VIP}"));
        assert_eq!(announced(sender, HOP, &given, &[vip(Family::V4)]), [expected]);
    }
}

#[test]
fn an_ipv6_next_hop_goes_with_the_routes_before_the_communities() {
    let hop = NextHop::V6 { global: "fd00::1".parse().unwrap(), link_local: "fe80::1".parse().ok() };
    let given = PathAttributes {
        communities: [(64512, 100)].into(),
        large_communities: [(1, 2, 3)].into(),
        local_preference: None,
    };
    let hops = "20 fd000000000000000000000000000001 fe800000000000000000000000000001 00";
    let rest = "40010100 400206 0201 0000fc01 c00804 fc000064 c0200c 00000001 00000002 00000003";
    let cases = [(Family::V4, "0051 900e002a 000101", VIP), (Family::V6, "005d 900e0036 000201", VIP6)];
    for (family, start, route) in cases {
        let expected = hex(&format!("0000 {start} {hops} {route} {rest}"));
        assert_eq!(announced(EXTERNAL, hop, &given, &[vip(family)]), [expected]);
    }
}

#[test]
fn withdrawals_and_end_of_rib() {
    let withdrawal = |family| written(|it| withdraw(family, &[vip(family)], it));
    assert_eq!(withdrawal(Family::V4), [hex(&format!("0005 {VIP} 0000"))]);
    assert_eq!(withdrawal(Family::V6), [hex(&format!("0000 0018 900f0014 000201 {VIP6}"))]);
    assert!(written(|it| withdraw(Family::V4, &[], it)).is_empty());
    assert_eq!(written(|it| end_of_rib(Family::V4, it)), [hex("0000 0000")]);
    assert_eq!(written(|it| end_of_rib(Family::V6, it)), [hex("0000 0006 800f03 000201")]);
}

#[test]
fn updates_are_filled_to_the_limit_and_attributes_that_leave_no_room_are_refused() {
    let vips: Vec<IpAddr> =
        (0..2000).map(|it| std::net::Ipv4Addr::from_bits(0xc612_0000 + it).into()).collect();
    let with =
        |count| PathAttributes { communities: (0..count).map(|it| (1, it)).collect(), ..Default::default() };
    let updates = announced(EXTERNAL, HOP, &with(100), &vips);
    assert_eq!(updates.len(), 3);
    assert!(HEADER + updates[0].len() > MAX_MESSAGE - 5);
    assert!(updates.iter().all(|update| check::update(update).is_ok()));
    let mut output = Vec::new();
    assert!(!EXTERNAL.announce(Family::V4, HOP, &with(1020), &vips, &mut output) && output.is_empty());
}

#[test]
fn only_an_update_whose_routes_cannot_be_found_ends_the_session() {
    let cases = [
        ("0000 0000", None),
        ("0000 0004 40010109 18c00002", None),
        ("0000 0003 c06300", None),
        ("0000 0003 400109 18c00002", None),
        ("0000 0007 800f04 001946 ff", None),
        ("0009 0000", Some(Code::MALFORMED_ATTRIBUTES)),
        ("0000 0003 400109", Some(Code::MALFORMED_ATTRIBUTES)),
        ("0000 000c 800f03000201 800f03000201", Some(Code::MALFORMED_ATTRIBUTES)),
        ("0000 0003 406300", Some(Code::UNKNOWN_WELL_KNOWN)),
        ("0000 000c 800e09 000201 04 0a000001 00", Some(Code::BAD_OPTIONAL_ATTRIBUTE)),
        ("0000 0007 800f04 000201 81", Some(Code::BAD_OPTIONAL_ATTRIBUTE)),
        ("0000 0000 18c000", Some(Code::BAD_NETWORK)),
        ("0006 21c000020100 0000", Some(Code::BAD_NETWORK)),
    ];
    for (body, expected) in cases {
        assert_eq!(check::update(&hex(body)).err().map(|it| it.code), expected, "{body}");
    }
}

#[test]
fn a_length_must_suit_the_type_and_half_a_message_waits() {
    let take = |header: &str| {
        Frame::take(&mut &[&MARKER[..], &hex(header)].concat()[..]).map(|frame| frame.map(|it| it.kind))
    };
    for header in ["0012 04", "0014 04", "001c 01", "0016 02", "0014 03", "1001 02"] {
        assert_eq!(take(header), Err(Code::BAD_LENGTH.with(&hex(&header[..4]))));
    }
    assert_eq!(
        [take("0013"), take("0017 02 00"), take("0013 04")],
        [None, None, Some(Kind::Keepalive)].map(Ok)
    );
}

#[test]
fn a_notification_is_one_short_line() {
    let long = Code::SHUTDOWN.with(&[&[200][..], &[b'x'; 200]].concat());
    assert_eq!(long.to_string(), format!("Administrative Shutdown (6/2, \"{}\"...)", "x".repeat(128)));
    assert_eq!(Code::RESET.with(&[2, 0xff, 0xfe]).to_string(), "Administrative Reset (6/4, data 02fffe)");
    assert_eq!(
        Code(99, 1).with(&[0; 99]).to_string(),
        format!("an unknown error (99/1, data {}...)", "00".repeat(16))
    );
}
