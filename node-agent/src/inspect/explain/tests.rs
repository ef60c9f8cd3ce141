//! The cases that are hard to set up with real packets. The standalone and cluster tests have the rest.

use std::net::IpAddr;

use ulb_core::desired::{self, BackendState, Place};
use ulb_layout::{Backend, BackendId, Frontend, FrontendFlags, Hop, NodeRoute, Port, Scheduler};

use super::dry_run;
use super::facts::{ClientAssociation, ClientFacts, LiveBackend};
use super::learned_ids::IdLookup;
use super::payload::ServerId;

const NAMES: [&str; 3] = ["old", "new", "named"];

fn pod(name: &str) -> LiveBackend {
    let next_hop = Hop::resolved(2, 1500, [2; 6], [4; 6]);
    let (address, node) = (IpAddr::from([10, 244, 1, 2]), IpAddr::from([10, 0, 0, 2]));
    let mut entry = Backend::remote(address.into(), Some((node.into(), next_hop)));
    entry.ports[0] = Port::new(53);
    let config = desired::Backend {
        identity: name.into(),
        name: name.into(),
        address,
        place: Place::Node("node2".into()),
        state: BackendState::Ready,
        ports: vec![Some(53)],
        weight: 1,
        services: Default::default(),
        server_id: None,
        holder: None,
    };
    LiveBackend {
        id: 1 + NAMES.iter().position(|it| *it == name).unwrap() as BackendId,
        entry,
        node_route: Some(NodeRoute { ifindex: 2, mtu: 1500 }),
        config,
    }
}

fn associate(facts: &mut ClientFacts, backend: Option<LiveBackend>) {
    facts.association = Some(ClientAssociation { backend, idle: 3, established: true, mapped: None });
}

fn shut_out(facts: &mut ClientFacts) {
    facts.frontend.flags |= FrontendFlags::RESTRICTED;
    facts.is_in_source_ranges = false;
}

fn open_own_flow(facts: &mut ClientFacts) {
    facts.frontend.flags |= FrontendFlags::HOST_ADDRESS;
    facts.has_own_flow = true;
}

fn send_server_id(facts: &mut ClientFacts, named: Option<LiveBackend>) {
    facts.frontend.flags |= FrontendFlags::CONNECTION_ID;
    (facts.server_id, facts.named) = (ServerId::Found(9), named);
}

/// The facts for a client of `old`, after `change`.
fn facts(change: impl FnOnce(&mut ClientFacts)) -> ClientFacts {
    let mut facts = ClientFacts {
        frontend: Frontend::default(),
        is_in_source_ranges: true,
        has_own_flow: false,
        is_from_own_group: false,
        association: None,
        server_id: ServerId::NotGiven,
        learned_id: IdLookup::NotGiven,
        named: None,
        port_owner: None,
        other_home: None,
        scheduler: Scheduler::MAGLEV,
        client_rate: None,
        rate_limit: None,
        reached_limit: None,
        pick: Some(pod("new")),
        is_least_loaded: false,
        rebalance_rate: None,
        is_in_dropped_share: false,
        split: None,
    };
    associate(&mut facts, Some(pod("old")));
    change(&mut facts);
    facts
}

fn run(facts: &ClientFacts) -> dry_run::DryRun<'_> {
    dry_run::run(([10, 1, 0, 2], 4000).into(), ([203, 0, 113, 1], 53).into(), facts)
}

/// The decision, the drop's reason, the backend and what chose it, for those [`facts`].
fn explained(change: impl FnOnce(&mut ClientFacts)) -> String {
    let facts = facts(change);
    let run = run(&facts);
    assert!(!run.why.is_empty());
    assert_eq!(run.target.is_some(), run.result.is_ok() && run.backend.is_some());
    let result = run.result.map_or_else(|reason| format!("dropped {}", reason.name()), |it| it.name().into());
    let backend = run.backend.map(|backend| backend.config.name.as_str());
    [Some(result.as_str()), backend, run.decided_by].into_iter().flatten().collect::<Vec<_>>().join(" ")
}

#[test]
fn filters_come_before_the_association() {
    assert_eq!(explained(|_| {}), "handed_off old association");
    assert_eq!(explained(|facts| facts.frontend.flags = FrontendFlags::NOT_INGRESS), "untouched");
    assert_eq!(explained(shut_out), "dropped source_range");
}

#[test]
fn the_hosts_own_flow_counts_only_where_no_association_does() {
    assert_eq!(explained(open_own_flow), "handed_off old association");
    let from_outside_the_ranges = |facts: &mut ClientFacts| {
        open_own_flow(facts);
        shut_out(facts);
    };
    assert_eq!(explained(from_outside_the_ranges), "untouched");
}

#[test]
fn a_client_whose_backend_is_gone_gets_a_new_pick() {
    assert_eq!(explained(|facts| associate(facts, None)), "handed_off new pick");
    let with_no_backend_left = |facts: &mut ClientFacts| {
        associate(facts, None);
        facts.pick = None;
    };
    assert_eq!(explained(with_no_backend_left), "dropped no_backend");
}

#[test]
fn a_dropped_share_is_told_apart_from_having_no_backend() {
    for is_dropped in [false, true] {
        let facts = facts(|it| (it.association, it.pick, it.is_in_dropped_share) = (None, None, is_dropped));
        assert_eq!(run(&facts).why.concat().contains("invalid reference"), is_dropped);
    }
}

#[test]
fn a_backend_that_cannot_be_reached_is_named_with_the_drop() {
    let mut portless = pod("old");
    portless.entry.ports[0] = Port::NONE;
    let cases = [
        (portless, "no_backend_port"),
        (LiveBackend { node_route: Some(NodeRoute::NONE), ..pod("old") }, "no_route"),
        (LiveBackend { entry: Backend::absent(), ..pod("old") }, "backend_absent"),
    ];
    for (backend, reason) in cases {
        assert_eq!(
            explained(|facts| associate(facts, Some(backend))),
            format!("dropped {reason} old association")
        );
    }
}

#[test]
fn another_home_is_asked_only_for_a_new_association() {
    let with_other_home = |change: fn(&mut ClientFacts)| {
        explained(|facts| {
            facts.other_home = Some("node3".into());
            change(facts);
        })
    };
    assert_eq!(with_other_home(|_| {}), "handed_off old association");
    assert_eq!(with_other_home(|facts| facts.association = None), "passed_on");
    assert_eq!(
        with_other_home(|facts| facts.frontend.flags = FrontendFlags::PER_PACKET),
        "handed_off new pick"
    );
}

#[test]
fn a_connection_id_beats_the_association_and_the_pick_but_not_the_source_ranges() {
    let with_id = |change: fn(&mut ClientFacts)| {
        explained(|facts| {
            send_server_id(facts, Some(pod("named")));
            change(facts);
        })
    };
    assert_eq!(with_id(|_| {}), "handed_off named connection_id");
    assert_eq!(
        with_id(|facts| (facts.association, facts.pick) = (None, None)),
        "handed_off named connection_id"
    );
    assert_eq!(with_id(shut_out), "dropped source_range");
    assert_eq!(explained(|facts| send_server_id(facts, None)), "handed_off old association");
}

#[test]
fn the_proxy_header_is_named_only_where_the_balancer_adds_it() {
    let names_it = |flags| {
        let facts = facts(|facts| facts.frontend.flags = flags);
        run(&facts).why.iter().any(|sentence| sentence.contains("PROXY header of 32 bytes"))
    };
    assert!(names_it(FrontendFlags::PROXY_PROTOCOL) && !names_it(FrontendFlags::empty()));
}
