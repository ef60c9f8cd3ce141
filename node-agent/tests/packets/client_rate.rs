//! `limits.perClient`.

use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use ulb_core::desired::{Affinity, Backend, Balancer, Limits};
use ulb_layout::DropReason;
use ulb_layout::client_rate::{BUCKETS, SLOTS};

use crate::homes::set_homes;
use crate::rig::scene::{self, UPLINK};
use crate::rig::test_run::{self, Verdict};
use crate::rig::{Datagram, Family, Fate, Mode, Rig, frame_on, in_each_mode, test_in, with_xdp};

const RATE: u32 = 20;
const DROPPED: Fate = Fate::Dropped(DropReason::ClientRate);

pub fn limited(rate: u32, balancer: Balancer) -> Balancer {
    Balancer { limits: Limits { client_packets_per_second: Some(rate), ..Limits::default() }, ..balancer }
}

/// An address, or the first of a /64, that no other number has.
fn source(family: Family, number: u32) -> SocketAddr {
    let address: IpAddr = match family {
        Family::V4 => (100 << 24 | number).to_be_bytes().into(),
        Family::V6 => [0x2001, 0xdb9, (number >> 16) as u16, number as u16, 0, 0, 0, 1].into(),
    };
    (address, 40000).into()
}

/// Sends ten seconds' worth at once. One second's must pass, and no more than the time taken adds.
#[track_caller]
fn assert_cut_to_rate(mut passes: impl FnMut(u32) -> bool) {
    let started = Instant::now();
    let passed = (0..10 * RATE).filter(|number| passes(*number)).count() as u32;
    let most = f64::from(RATE) * (1.0 + started.elapsed().as_secs_f64()) + 1.0;
    assert!(passed >= RATE && f64::from(passed) <= most, "{passed} of at most {most}");
}

fn passes(rig: &Rig, from: SocketAddr) -> bool {
    rig.send(&Datagram::new(from, rig.family.vip(0))) != DROPPED
}

#[test]
fn a_source_is_charged_once_on_each_path_and_no_other_pays_for_it() {
    in_each_mode(|rig, family| {
        let mut sources = (0..).map(|number| source(family, number));
        let mut check = |rig: &mut Rig, affinity, backend: Backend| {
            rig.program(&[limited(RATE, Balancer { affinity, ..family.balancer(&[backend]) })]);
            let (loud, quiet) = (sources.next().unwrap(), sources.next().unwrap());
            assert_cut_to_rate(|_| passes(rig, loud));
            assert!((0..RATE).all(|_| passes(rig, quiet)));
        };
        // XDP decides on the last two, and then leaves them to TC.
        for backend in [
            family.server(0),
            family.local_pod(0),
            family.remote_pod(0),
            family.host_network_pod(),
            family.unresolved_server(),
        ] {
            check(rig, Affinity::AddressAndPort, backend);
        }
        check(rig, Affinity::None, family.server(0));
        set_homes(rig, &["other"], true);
        check(rig, Affinity::AddressAndPort, family.server(0));
    });
}

#[test]
fn all_ports_of_an_address_and_all_addresses_of_a_64_are_one_source_for_one_balancer() {
    with_xdp(|rig, family| {
        let vips = vec![scene::vip(family.vip(1).ip())];
        let other = Balancer { uid: "other".into(), vni: 1, vips, ..family.balancer(&[family.server(1)]) };
        rig.program(&[limited(RATE, family.balancer(&[family.server(0)])), limited(RATE, other)]);
        let sender = |number: u32| {
            let host = if family == Family::V4 { 1 } else { number as u16 };
            SocketAddr::new(family.client(host).ip(), 1000 + number as u16)
        };
        assert_cut_to_rate(|number| passes(rig, sender(number)));
        let dropped = rig.group_counters().drops[DropReason::ClientRate as usize];
        assert_eq!(rig.associations().len() as u64 + dropped, u64::from(10 * RATE));
        assert_cut_to_rate(|number| rig.send(&Datagram::new(sender(number), family.vip(1))) != DROPPED);
    });
}

#[test]
fn an_error_about_a_reply_is_not_charged() {
    with_xdp(|rig, family| {
        rig.program(&[limited(1, family.balancer(&[family.server(0)]))]);
        assert!(passes(rig, family.client(1)));
        let error = Datagram::new(family.vip(0), family.client(1)).port_unreachable(family.gateway(), 64);
        assert!((0..10).all(|_| rig.arrive(&frame_on(UPLINK, &error)).verdict == Verdict::Redirect));
    });
}

#[test]
fn more_sources_than_slots_lose_nothing_and_do_not_free_a_loud_one() {
    test_in(Family::V4, Mode::Xdp, |rig, family| {
        rig.program(&[limited(RATE, family.balancer(&[family.server(0)]))]);
        let passes = |number| {
            let frame = Datagram::new(source(family, number), family.vip(0)).frame();
            test_run::xdp(&rig.programs().xdp, UPLINK, &frame).0 != Verdict::Drop
        };
        let (started, sources, mut loud) = (Instant::now(), BUCKETS * SLOTS as u32 * 5 / 4, 0);
        for number in 1..sources {
            assert!(passes(number), "{number}");
            loud += u32::from(number % 16 == 0 && passes(0));
        }
        let most = f64::from(RATE) * (1.0 + started.elapsed().as_secs_f64()) + 1.0;
        assert!(f64::from(loud) <= most, "{loud} of at most {most}");
    });
}

#[test]
fn the_table_lasts_through_a_restart_and_goes_with_the_last_limit() {
    with_xdp(|rig, family| {
        let plain = family.balancer(&[family.server(0)]);
        let has_table = |rig: &Rig| rig.maps().client_rates.has_table().unwrap();
        assert!(!has_table(rig));
        assert_cut_to_rate(|number| {
            if number % 50 == 0 {
                rig.restart_planner();
                rig.program(&[limited(RATE, plain.clone())]);
            }
            passes(rig, family.client(1))
        });
        assert!(has_table(rig));
        rig.restart_planner();
        rig.program(&[plain]);
        assert!(!has_table(rig) && (0..10 * RATE).all(|_| passes(rig, family.client(1))));
    });
}
