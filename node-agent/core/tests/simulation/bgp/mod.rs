//! A BGP session with a model router.

mod pair;
mod router;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ulb_core::announce::bgp::{Action, BfdReport, BfdState, Path, SessionState};

use self::pair::{HOLD_TIME, Link, PATH, Pair, SETTLE};
use self::router::Router;

const SEEDS: u64 = 50;
const SECOND: Duration = Duration::from_secs(1);
const NOW: Duration = Duration::ZERO;

#[test]
fn after_any_faults_the_routers_table_is_the_wanted_one_and_stays_so_in_silence() {
    for mut pair in (0..2 * SEEDS).map(Pair::up) {
        for _ in 0..40 {
            let (any, is_even) = (pair.roll(400), pair.roll(2) == 0);
            match pair.roll(12) {
                0 => pair.reset_connection(),
                1 => pair.restart_agent(is_even),
                2 => {
                    pair.reset_connection();
                    pair.router = Router::default();
                    (pair.router.rejects, pair.router.offers_no_hold_time) = (any < 100, is_even);
                }
                3 => pair.router.request_refresh(),
                4 => pair.reconfigure(|peer| peer.hold_time = SECOND * (3 + any as u32 % 20)),
                5 => pair.reconfigure(|peer| peer.restart_time = SECOND * 30 * u32::from(is_even)),
                6 => pair.link = [Link::Refusing, Link::Cut, Link::Clogged(any as usize)][any as usize % 3],
                7 | 8 => pair.link = Link::Good,
                _ => pair.edit_routes(),
            }
            let pause = pair.roll(150).pow(2);
            pair.run(Duration::from_millis(pause));
        }
        if std::mem::take(&mut pair.router.rejects) {
            pair.reset_connection();
        }
        pair.link = Link::Good;
        pair.publish_routes();
        pair.run(SETTLE);
        pair.assert_in_step();
        let before = (pair.tries.len(), pair.router.routes_heard);
        pair.run(SETTLE);
        assert_eq!((pair.tries.len(), pair.router.routes_heard), before, "seed {}", pair.seed);
    }
}

#[test]
fn a_successor_keeps_the_old_routes_until_it_is_complete_and_a_rebooted_host_does_not() {
    for mut pair in (0..SEEDS).map(Pair::up) {
        let (old, was_forwarding) = (pair.wanted_table(), pair.seed % 2 == 0);
        assert!(!pair.router.has_seen_restart && !old.is_empty());
        pair.restart_agent(was_forwarding);
        pair.run(4 * SETTLE);
        assert_eq!(pair.router.has_seen_restart, was_forwarding);
        assert_eq!(pair.router.table == old, was_forwarding, "seed {}", pair.seed);
        pair.edit_routes();
        pair.run(NOW);
        pair.assert_in_step();
    }
}

#[test]
fn an_edit_costs_routes_only_if_it_changes_an_as_number() {
    let mut pair = Pair::up(0);
    pair.reconfigure(|peer| peer.ebgp_multihop = Some(1));
    assert_eq!(pair.session.state(), SessionState::Established);
    pair.reconfigure(|peer| peer.hold_time *= 2);
    pair.run(NOW);
    assert_eq!((pair.session.state(), &pair.router.table), (SessionState::Down, &pair.wanted_table()));
    pair.run(SECOND);
    pair.assert_in_step();
    pair.reconfigure(|peer| peer.local_asn += 1);
    pair.run(SECOND);
    pair.assert_in_step();
    pair.router.receive(&pair.session.remove(), pair.now);
    assert_eq!(pair.router.notifications, [[6, 6], [6, 3]]);
}

#[test]
fn a_router_that_reads_again_gets_one_difference_however_many_edits_it_missed() {
    for mut pair in (0..SEEDS).map(Pair::up) {
        pair.link = Link::Clogged(0);
        // A keepalive is stuck by then.
        pair.run(HOLD_TIME / 3);
        let (announced, heard) = (pair.session.announced(), pair.router.routes_heard);
        for _ in 0..20 {
            pair.edit_routes();
            pair.router.request_refresh();
            pair.run(SECOND / 10);
        }
        assert_eq!((pair.session.output().len(), pair.session.announced()), (19, announced));
        pair.link = Link::Good;
        pair.run(NOW);
        pair.assert_in_step();
        assert_eq!(pair.router.routes_heard - heard, pair.wanted.len(), "seed {}", pair.seed);
    }
}

#[test]
fn a_router_that_stops_reading_in_mid_message_can_still_read_why_it_was_dropped() {
    for mut pair in (0..SEEDS).map(Pair::up) {
        pair.link = Link::Clogged(pair.roll(40) as usize);
        pair.router.request_refresh();
        pair.run(2 * HOLD_TIME - SECOND);
        assert_eq!(pair.session.state(), SessionState::Established);
        pair.run(SECOND);
        assert_eq!(pair.router.notifications, [[8, 0]], "seed {}", pair.seed);
        pair.assert_problem("stopped reading");
    }
}

#[test]
fn keepalives_come_within_a_third_of_the_hold_time_but_a_second_apart_and_silence_ends_the_session() {
    for seed in 0..SEEDS {
        let (mut pair, hold_time) = (Pair::new(seed), SECOND * (3 + seed as u32 % 9));
        pair.reconfigure(|peer| peer.hold_time = hold_time);
        pair.run(SETTLE);
        let gaps: Vec<_> = pair.router.keepalives.windows(2).map(|it| it[1] - it[0]).collect();
        assert!(gaps.len() > 5 && gaps.iter().all(|gap| (SECOND..=hold_time / 3).contains(gap)), "{gaps:?}");
        pair.link = Link::Cut;
        pair.run(hold_time - SECOND);
        assert_eq!(pair.session.state(), SessionState::Established);
        pair.run(SECOND);
        pair.assert_problem("the router fell silent");
    }
}

#[test]
fn retries_back_off_to_a_limit_and_start_afresh_after_a_stable_session() {
    for mut pair in (0..SEEDS).map(Pair::new) {
        let is_rejected = pair.seed % 2 == 0;
        for _ in 0..2 {
            pair.router.rejects = is_rejected;
            pair.link = if is_rejected { Link::Good } else { Link::Refusing };
            pair.reset_connection();
            pair.tries.clear();
            pair.run(4 * SETTLE);
            pair.assert_problem(if is_rejected { "Bad Peer AS" } else { "nothing listens" });
            let limit = SECOND * if is_rejected { 16 } else { 4 };
            let gaps: Vec<_> = pair.tries.windows(2).map(|it| it[1] - it[0]).collect();
            assert!(gaps[0] <= SECOND / 2 && gaps[..4].is_sorted(), "{gaps:?}");
            assert!(gaps[6..].iter().all(|gap| (limit * 3 / 4..=limit).contains(gap)), "{gaps:?}");
            (pair.router.rejects, pair.link) = (false, Link::Good);
            pair.run(2 * SETTLE);
            pair.assert_in_step();
        }
    }
}

#[test]
fn a_router_that_is_slow_to_open_is_not_taken_for_one_that_stopped_reading() {
    let mut pair = Pair::new(0);
    assert_eq!(pair.session.poll(pair.now), Some(Action::Connect));
    pair.session.connected(PATH, pair.now);
    pair.router.receive(pair.session.output(), pair.now);
    pair.session.sent(pair.session.output().len(), pair.now);
    pair.router.tick(pair.now);
    let late = pair.now + HOLD_TIME * 3;
    pair.session.received(&pair.router.output, late);
    assert_eq!((pair.session.poll(late), pair.session.state()), (None, SessionState::Established));
}

#[test]
fn only_a_failure_of_bfd_ends_the_session() {
    let mut pair = Pair::up(0);
    let report = |state, failures| Some(BfdReport { state, failures, problem: None });
    for report in [report(BfdState::Down, 0), report(BfdState::Up, 0), report(BfdState::Down, 0), None] {
        pair.session.set_bfd(report, pair.now);
        pair.assert_in_step();
    }
    pair.session.set_bfd(report(BfdState::Up, 1), pair.now);
    pair.run(SECOND);
    assert_eq!(pair.router.notifications, [[6, 10]]);
    pair.assert_in_step();
}

#[test]
fn routes_that_lose_their_next_hop_are_withdrawn_until_it_is_back() {
    let mut pair = Pair::up(0);
    pair.wanted.extend(["192.0.2.1", "2001:db8::1"].map(|vip| (vip.parse().unwrap(), Arc::default())));
    pair.publish_routes();
    pair.run(NOW);
    pair.session.set_path(Path { ipv6: None, ..PATH });
    pair.run(NOW);
    assert!(pair.router.table.keys().copied().eq(pair.wanted.keys().copied().filter(IpAddr::is_ipv4)));
    pair.assert_problem("IPv6 routes have no next hop");
    pair.session.set_path(PATH);
    pair.run(NOW);
    pair.assert_in_step();
}
