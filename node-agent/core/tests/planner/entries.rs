//! The entries that a desired state leads to, and the writes that a change takes.

use std::net::SocketAddr;

use ulb_core::desired::{Affinity, Algorithm, BackendState, Balancer};
use ulb_core::image::Write;
use ulb_layout::{Backend, FrontendFlags, Hop, Location, Port, Prefix};

use crate::agent::Agent;
use crate::scene::{
    self, OTHER_NODE, OWN_MAC, POD_LINK, THIS_NODE, UPLINK, balancer, desired, ip, local_pod, remote_pod,
    server,
};

const VIP: &str = "203.0.113.10";
const FRONTEND: &str = "203.0.113.10:5683";

fn one_of_each() -> Balancer {
    balancer("echo", &[VIP], &[5683], &[local_pod("10.1.0.1"), remote_pod("10.2.0.1"), server("192.0.2.1")])
}

/// By the uplink, to the neighbour whose MAC address is six times this byte.
fn hop_to(neighbour: u8) -> Hop {
    Hop::resolved(UPLINK, 1500, OWN_MAC, [neighbour; 6])
}

fn next_hop(backend: &Backend) -> Hop {
    match backend.location() {
        Location::Outside(next_hop) | Location::Remote { next_hop, .. } => *next_hop,
        other => panic!("{other:?} has no next hop"),
    }
}

#[test]
fn each_vip_and_port_leads_to_the_backends_of_its_family() {
    let backends = [local_pod("10.1.0.1"), local_pod("fd00:1::1"), server("192.0.2.1")];
    let agent = Agent::serving(&[&balancer("echo", &[VIP, "2001:db8::10"], &[5683, 5684], &backends)]);
    assert_eq!(
        agent.maps.forwarding(),
        [
            "203.0.113.10:5683 -> {10.1.0.1:7000, 192.0.2.1:7000}",
            "203.0.113.10:5684 -> {10.1.0.1:7001, 192.0.2.1:7001}",
            "[2001:db8::10]:5683 -> {[fd00:1::1]:7000}",
            "[2001:db8::10]:5684 -> {[fd00:1::1]:7001}",
        ]
    );
}

#[test]
fn a_backends_place_gives_its_path_hop_indexes_and_hooks() {
    let mut agent = Agent::new();
    let plan = agent.plan(&desired(&[&one_of_each()]));
    assert_eq!((plan.needs.toward_pods, plan.needs.toward_servers), ([POD_LINK].into(), [UPLINK].into()));
    agent.write(plan.writes);
    let maps = &agent.maps;
    let [local, remote, outside] =
        ["10.1.0.1", "10.2.0.1", "192.0.2.1"].map(|address| maps.backend(FRONTEND, address));
    assert!(matches!(local.location(), Location::Local(Some(link)) if link.ifindex() == POD_LINK));
    assert_eq!(remote.location(), Location::Remote { node: &ip(OTHER_NODE).into(), next_hop: &hop_to(1) });
    assert_eq!(outside.location(), Location::Outside(&hop_to(1)));
    assert_eq!((local.needs_reply_record(), outside.needs_reply_record()), (true, false));
    let senders: Vec<_> =
        maps.indexes.senders.keys().map(|sender| SocketAddr::from(*sender).to_string()).collect();
    assert_eq!(senders, ["10.1.0.1:0", "10.1.0.1:7000", "192.0.2.1:0", "192.0.2.1:7000"]);
    assert_eq!(maps.indexes.targets.len(), 3, "a hand-off may name any of them");
}

#[test]
fn a_balancers_settings_reach_its_frontend() {
    let source_ranges = Some(vec!["100.64.1.1/10".parse().unwrap(), "2001:db8::/32".parse().unwrap()]);
    let echo = Balancer {
        affinity: Affinity::Address,
        source_ranges,
        ..balancer("echo", &[THIS_NODE], &[5683], &[])
    };
    let agent = Agent::serving(&[&echo]);
    let frontend = agent.maps.frontend("10.0.0.2:5683");
    assert_eq!(
        (frontend.flags, frontend.client_port_mask),
        (FrontendFlags::RESTRICTED | FrontendFlags::HOST_ADDRESS, 0)
    );
    let range = Prefix::new(frontend.group.into(), ip("100.64.0.0").into(), true, 10);
    assert_eq!(agent.maps.ranges.keys().collect::<Vec<_>>(), [&range]);
}

#[test]
fn new_clients_go_to_ready_backends_or_else_to_draining_ones() {
    use BackendState::{Draining, Lingering, Ready};
    let (mut agent, mut echo) = (Agent::new(), one_of_each());
    for (states, eligible) in [
        ([Ready, Draining, Lingering], "{10.1.0.1:7000}"),
        ([Lingering, Draining, Lingering], "{10.2.0.1:7000}"),
        ([Lingering; 3], "{}"),
    ] {
        echo.backends.iter_mut().zip(states).for_each(|(backend, state)| backend.state = state);
        agent.serve(&[&echo]);
        assert_eq!(agent.maps.forwarding(), [format!("{FRONTEND} -> {eligible}")]);
        assert_eq!(agent.maps.backends.len(), 3);
    }
}

#[test]
fn an_unchanged_input_plans_no_write_and_a_restart_changes_no_entry() {
    let echo = Balancer { algorithm: Algorithm::Maglev, ..one_of_each() };
    let (mut agent, same) = (Agent::serving(&[&echo]), desired(&[&echo]));
    assert_eq!(agent.plan(&same).writes, []);
    assert_eq!(agent.plan(&same).writes, []);
    agent.network = scene::network(1);
    assert_eq!(agent.plan(&same).writes, []);

    let before = agent.maps.clone();
    agent.restart();
    for write in agent.plan(&same).writes {
        agent.write([write]);
        assert!(agent.maps == before);
    }
}

#[test]
fn a_new_pod_can_answer_before_it_can_be_picked_and_no_other_entry_is_written() {
    let echo = |pods: &[_]| balancer("echo", &[VIP], &[5683], pods);
    let other = balancer("other", &["203.0.113.11"], &[5683], &[local_pod("10.1.0.9")]);
    let mut agent = Agent::serving(&[&echo(&[local_pod("10.1.0.1")]), &other]);
    let mut writes =
        agent.plan(&desired(&[&echo(&[local_pod("10.1.0.1"), local_pod("10.1.0.2")]), &other])).writes;
    writes.retain(|write| !matches!(write, Write::ResetBackendCounters(_)));
    use Write::{Backend, BackendGroup, Page, Sender, Target};
    assert!(
        matches!(writes[..], [Backend(..), Sender(..), Sender(..), Target(..), Page(..), BackendGroup(..)]),
        "{writes:?}"
    );
}

#[test]
fn while_ports_change_no_frontend_leads_to_another_ports_backend_port() {
    let echo = |ports: &[u16]| balancer("echo", &[VIP], ports, &[local_pod("10.1.0.1")]);
    let mut agent = Agent::serving(&[&echo(&[5683, 5684])]);
    for write in agent.plan(&desired(&[&echo(&[5685, 5684])])).writes {
        agent.write([write]);
        for frontend in agent.maps.frontends.values() {
            let port = agent.maps.backends.values().next().unwrap().port_for(frontend, frontend.port);
            let dropped = frontend.port.number() == 5683 && port.is_none();
            assert!(
                dropped || port == Some(Port::new(frontend.port.number() - 5683 + 7000)),
                "{frontend:?}: {port:?}"
            );
        }
    }
}

#[test]
fn hops_follow_a_neighbours_new_mac_address() {
    let same = desired(&[&one_of_each()]);
    let mut agent = Agent::new();
    for mac in [1, 2] {
        agent.network = scene::network(mac);
        agent.reconcile(&same);
        for address in ["10.2.0.1", "192.0.2.1"] {
            assert_eq!(next_hop(agent.maps.backend(FRONTEND, address)), hop_to(mac));
        }
    }
}

#[test]
fn a_deleted_balancer_leaves_nothing() {
    let source_ranges = Some(vec!["100.64.0.0/10".parse().unwrap()]);
    let mut agent =
        Agent::serving(&[&Balancer { algorithm: Algorithm::Maglev, source_ranges, ..one_of_each() }]);
    agent.serve(&[]);
    assert_eq!(agent.maps, Agent::serving(&[]).maps);
}

#[test]
fn a_frozen_balancer_keeps_its_entries_through_a_restart() {
    let mut agent = Agent::serving(&[&one_of_each()]);
    let unconfigured = scene::without_config_of("echo", &desired(&[]));
    assert_eq!(agent.plan(&unconfigured).writes, []);
    agent.restart();
    assert_eq!(agent.plan(&unconfigured).writes, []);
}

#[test]
fn backends_keep_their_ids_through_a_restart_while_they_or_the_addresses_are_awaited() {
    let no_backends = Balancer { backends: Default::default(), awaits_backends: true, ..one_of_each() };
    let no_addresses = Balancer { vips: Vec::new(), ..one_of_each() };
    for lacking in [no_backends, no_addresses] {
        let mut agent = Agent::serving(&[&one_of_each()]);
        let ids = |agent: &Agent| {
            Vec::from_iter(
                agent
                    .maps
                    .image()
                    .groups
                    .into_values()
                    .flat_map(|it| it.backends.keys().copied().collect::<Vec<_>>()),
            )
        };
        let before = ids(&agent);
        agent.serve(&[&lacking]);
        agent.restart();
        agent.serve(&[&lacking]);
        assert!(
            agent.maps.forwarding().iter().all(|line| line.ends_with("{}")),
            "{:?}",
            agent.maps.forwarding()
        );
        assert_eq!(ids(&agent), before);
        agent.serve(&[&one_of_each()]);
        assert_eq!(ids(&agent), before);
    }
}

#[test]
fn a_thawed_balancer_has_the_network_as_it_is_now() {
    let (mut agent, configured) = (Agent::new(), desired(&[&one_of_each()]));
    agent.reconcile(&configured);
    agent.network = scene::network(2);
    agent.reconcile(&scene::without_config_of("echo", &configured));
    agent.reconcile(&configured);
    assert_eq!(next_hop(agent.maps.backend(FRONTEND, "192.0.2.1")), hop_to(2));
}

#[test]
fn a_server_that_two_balancers_share_needs_reply_records_while_one_is_frozen_too() {
    let [first, second] = [("first", "203.0.113.11"), ("second", VIP)]
        .map(|(uid, vip)| balancer(uid, &[vip], &[5683], &[server("192.0.2.1")]));
    let (mut agent, both) = (Agent::new(), desired(&[&first, &second]));
    for desired in [&both, &scene::without_config_of("first", &both)] {
        agent.reconcile(desired);
        assert!(agent.maps.backend(FRONTEND, "192.0.2.1").needs_reply_record(), "{:?}", desired.unconfigured);
    }
}
