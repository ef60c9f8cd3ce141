//! Nothing that a router sends may make a BGP session panic, spin, write a broken message, or show more than one
//! short line of plain text.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ulb_core::announce::bgp::{Action, Endpoint, Path, Session, Target};
use ulb_core::desired::{BgpPeer, PeerAddress};

const MARKER: [u8; 16] = [0xff; 16];
const HEADER: usize = 19;
const OPEN: &[u8] = &[4, 0xfc, 0, 0, 90, 10, 0, 0, 9, 0];
const IPV4: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 1);
const IPV6: Ipv6Addr = Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, 1);

/// Each step of the input is a pause, a kind, a length and that many bytes. Most kinds get a valid header, which
/// the fuzzer would be slow to find.
pub fn messages(mut input: &[u8]) {
    let mut now = Instant::now();
    let mut session = new_session(now);
    while let Some(&[pause, kind, length]) = input.split_off(..3) {
        let body = input.split_off(..input.len().min(length.into())).unwrap_or_default();
        let bytes = match kind % 8 {
            0 => body.to_vec(),
            6 => [message(1, OPEN), message(4, &[])].concat(),
            7 => [&MARKER, body].concat(),
            kind => message(kind, body),
        };
        settle(&mut session, now);
        session.received(&bytes, now);
        settle(&mut session, now);
        now += Duration::from_millis(u64::from(pause).pow(2));
    }
}

fn message(kind: u8, body: &[u8]) -> Vec<u8> {
    [&MARKER[..], &((HEADER + body.len()) as u16).to_be_bytes(), &[kind], body].concat()
}

fn new_session(now: Instant) -> Session {
    let address = "fd00::9".parse().unwrap();
    let peer = BgpPeer {
        address: PeerAddress::Fixed(address),
        asn: 64512,
        local_asn: 4_200_000_000,
        password: None,
        hold_time: Duration::from_secs(9),
        restart_time: Duration::from_secs(30),
        ebgp_multihop: None,
        bfd: None,
    };
    let target =
        Target { name: "tor".into(), peer, endpoint: Endpoint { address, scope: None }, is_on_link: true };
    let mut session = Session::new(target, false, 0, now);
    let routes = ["192.0.2.1", "2001:db8::1"].map(|vip| (vip.parse::<IpAddr>().unwrap(), Arc::default()));
    session.set_routes(Arc::new(routes.into()), true);
    session
}

fn settle(session: &mut Session, now: Instant) {
    let path =
        Path { local: IPV6.into(), router_id: IPV4, ipv4: Some(IPV4), ipv6: Some(IPV6), link_local: None };
    for _ in 0..8 {
        match session.poll(now) {
            Some(Action::Connect) => session.connected(path, now),
            Some(Action::Close(last_words)) => assert_whole_messages(&last_words),
            None if session.output().is_empty() => {
                assert!(session.deadline().is_none_or(|deadline| deadline > now));
                let problem = session.problem().unwrap_or_default();
                assert!(problem.chars().count() < 512 && !problem.contains(char::is_control), "{problem:?}");
                return;
            }
            None => {
                assert_whole_messages(session.output());
                session.sent(session.output().len(), now);
            }
        }
    }
    panic!("the session does not come to rest");
}

fn assert_whole_messages(mut bytes: &[u8]) {
    while !bytes.is_empty() {
        let length = usize::from(u16::from_be_bytes([bytes[16], bytes[17]]));
        assert!(bytes.starts_with(&MARKER) && (HEADER..=4096).contains(&length), "{bytes:?}");
        bytes = &bytes[length..];
    }
}
