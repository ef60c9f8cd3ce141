//! What a host won't program, and that the last good config then runs on.

use ulb_core::desired::Balancer;
use ulb_core::plan::Refusal;

use crate::agent::Agent;
use crate::scene::{self, GATEWAY, balancer, desired, ip, local_pod, server, socket};

const VIP: &str = "203.0.113.10";

fn echo(vips: &[&str], ports: &[u16], pods: u8) -> Balancer {
    let pods: Vec<_> = (1..=pods).map(|host| local_pod(&format!("10.1.0.{host}"))).collect();
    balancer("echo", vips, ports, &pods)
}

fn at(uid: &str, vip: &str, backend: &str) -> Balancer {
    balancer(uid, &[vip], &[5683], &[server(backend)])
}

fn small_agent() -> Agent {
    let mut capacity = scene::capacity();
    (capacity.groups, capacity.frontends, capacity.backends, capacity.senders) = (3, 6, 6, 8);
    Agent::with_capacity(capacity)
}

#[test]
fn a_refused_change_writes_nothing_and_its_cause_is_named() {
    let ports = |count: u16| (5683..5683 + count).collect::<Vec<_>>();
    let other = at("other", "203.0.113.11", "192.0.2.99");
    for (refused, cause) in [
        (echo(&[VIP], &ports(65), 1), "it has 65 ports, and the limit is 64"),
        (echo(&[VIP, GATEWAY], &ports(1), 1), "10.0.0.1 is this host's gateway"),
        (echo(&[VIP, "203.0.113.11"], &ports(1), 1), "203.0.113.11:5683 belongs to another balancer"),
        (echo(&[VIP, "2001:db8::10"], &ports(1), 2), "room for 2 balancers"),
        (echo(&[VIP], &ports(5), 1), "room for 5 pairs of address and port"),
        (echo(&[VIP], &ports(1), 5), "room for 5 backends"),
        (echo(&[VIP], &ports(2), 4), "room for 8 ports"),
    ] {
        let mut agent = small_agent();
        agent.serve(&[&echo(&[VIP], &ports(1), 1), &other]);
        let wanted = desired(&[&refused, &other]);
        for restart in [false, false, true] {
            let before = agent.maps.clone();
            if restart {
                agent.restart();
            }
            let refusals = agent.reconcile(&wanted);
            assert_eq!(refusals.keys().collect::<Vec<_>>(), ["echo"]);
            assert!(refusals["echo"].to_string().contains(cause), "{refusals:?}");
            assert!(agent.maps == before, "{cause}");
        }
    }
}

#[test]
fn the_last_good_config_follows_the_network() {
    let good = at("echo", VIP, "192.0.2.1");
    let (mut agent, mut reference) = (Agent::serving(&[&good]), Agent::new());
    (agent.network, reference.network) = (scene::network(2), scene::network(2));
    assert_eq!(
        agent.reconcile(&desired(&[&echo(&[GATEWAY], &[5683], 2)]))["echo"],
        Refusal::Gateway(ip(GATEWAY))
    );
    reference.serve(&[&good]);
    assert_eq!(agent.maps.meaning(), reference.maps.meaning());
}

#[test]
fn the_holder_of_a_frontend_keeps_it_frozen_or_not_until_it_is_deleted() {
    let (holder, rival) = (at("z", VIP, "192.0.2.1"), at("a", VIP, "192.0.2.2"));
    let (mut agent, both) = (Agent::serving(&[&holder]), desired(&[&holder, &rival]));
    for desired in [&both, &scene::without_config_of("z", &both)] {
        agent.restart();
        assert_eq!(
            agent.reconcile(desired),
            [("a".into(), Refusal::Taken(socket("203.0.113.10:5683")))].into()
        );
        assert_eq!(agent.maps.forwarding(), ["203.0.113.10:5683 -> {192.0.2.1:7000}"]);
    }
    agent.serve(&[&rival]);
    assert_eq!(agent.maps.forwarding(), ["203.0.113.10:5683 -> {192.0.2.2:7000}"]);
}

#[test]
fn two_balancers_can_swap_their_addresses() {
    let mut agent = Agent::serving(&[&at("a", VIP, "192.0.2.1"), &at("b", "203.0.113.11", "192.0.2.2")]);
    agent.serve(&[&at("a", "203.0.113.11", "192.0.2.1"), &at("b", VIP, "192.0.2.2")]);
    assert_eq!(
        agent.maps.forwarding(),
        ["203.0.113.10:5683 -> {192.0.2.2:7000}", "203.0.113.11:5683 -> {192.0.2.1:7000}"]
    );
}

#[test]
fn a_frontend_that_a_refused_balancer_still_holds_is_in_one_group_only() {
    let mut agent = Agent::serving(&[&at("b", "203.0.113.11", "192.0.2.2")]);
    agent.serve(&[&at("a", VIP, "192.0.2.1"), &at("b", "203.0.113.11", "192.0.2.2")]);
    let refusals = agent.reconcile(&desired(&[&at("a", GATEWAY, "192.0.2.1"), &at("b", VIP, "192.0.2.2")]));
    let owner = if refusals.contains_key("b") { "192.0.2.1" } else { "192.0.2.2" };
    assert_eq!(agent.maps.forwarding()[0], format!("203.0.113.10:5683 -> {{{owner}:7000}}"));
    assert_eq!(agent.maps.frontends.len(), agent.maps.indexes.frontends.len());
}

#[test]
fn a_balancer_that_lacks_ids_is_placed_after_the_sweep() {
    let mut agent = small_agent();
    agent.serve(&[&echo(&[VIP], &[5683], 5)]);
    let successor = desired(&[&at("successor", VIP, "192.0.2.99")]);
    assert!(matches!(agent.reconcile(&successor)["successor"], Refusal::NoRoom { .. }));
    agent.sweep();
    assert!(agent.reconcile(&successor).is_empty());
    assert_eq!(agent.maps.forwarding(), ["203.0.113.10:5683 -> {192.0.2.99:7000}"]);
}

#[test]
fn the_last_good_config_keeps_its_reply_records_whatever_the_refused_one_needs() {
    let mut agent =
        Agent::serving(&[&balancer("echo", &[VIP, "203.0.113.11"], &[5683], &[server("192.0.2.1")])]);
    assert_eq!(agent.reconcile(&desired(&[&at("echo", GATEWAY, "192.0.2.1")])).len(), 1);
    assert!(agent.maps.backend("203.0.113.11:5683", "192.0.2.1").needs_reply_record());
}

#[test]
fn bfd_keeps_its_ports_on_the_hosts_own_addresses() {
    let own = *Agent::new().network.addresses.keys().next().unwrap();
    let refusal = |vip: &str, runs_bfd| {
        let wanted = ulb_core::desired::Desired { runs_bfd, ..desired(&[&echo(&[vip], &[53, 4784], 2)]) };
        Agent::new().reconcile(&wanted).remove("echo")
    };
    assert_eq!(refusal(&own.to_string(), true), Some(Refusal::Bfd((own, 4784).into())));
    assert_eq!([refusal(&own.to_string(), false), refusal(VIP, true)], [None, None]);
}
