//! A plan that works only on what has changed equals one that works everything out from nothing.

use std::collections::BTreeMap;
use std::sync::Arc;

use proptest::prelude::*;
use proptest::sample::{Index, select, subsequence};
use proptest::test_runner::RngSeed;
use ulb_core::desired::{
    Backend, BackendHealth, BackendState, Balancer, CheckedConfig, Cluster, Config, Desired, Homes,
    PortBlocks, PortRange, Roles, Routing, Vip,
};
use ulb_core::network::{Link, Network, Route};
use ulb_core::plan::{Capacity, Transfer};
use ulb_core::snat::{CommonPorts, PortShare};
use ulb_layout::connection_id::{IdFormat, IdProtocol};
use ulb_layout::{Endpoint, Port};

use crate::agent::Agent;
use crate::maps::Maps;
use crate::scene::{self, balancer, desired, ip, local_pod, remote_pod, server};

const UIDS: [&str; 4] = ["a", "b", "c", "d"];
/// So few that balancers refuse each other, swap them, and take them over.
const VIPS: [&str; 4] = ["203.0.113.1", "203.0.113.2", "2001:db8::1", scene::THIS_NODE];
const CLIENT: &str = "10.0.0.77";
const SNAT_ADDRESS: &str = "203.0.113.9";
/// A backend may have the first, and none has the second.
const LINK_LOCAL: [&str; 2] = ["fe80::7", "fe80::8"];
const VETH: u32 = 20;

#[derive(Clone, Debug)]
enum Change {
    Put(Box<Balancer>),
    /// Gives a balancer other backends, and keeps the rest.
    Backends(&'static str, Vec<Backend>),
    /// Of a balancer's backends, removes one, or adds this one there.
    Backend(&'static str, Index, Option<Backend>),
    Delete(&'static str),
    LoseConfig(&'static str),
    Homes(&'static str, Vec<&'static str>),
    /// The addresses that are announced, held back and admitted.
    Addresses([Vec<&'static str>; 3]),
    /// Of all neighbours, and of only the gateway and the pods' interface.
    Macs(u8, u8),
    /// The MAC address of one neighbour.
    Neighbour(&'static str, u8),
    /// The host gains the address, or loses it.
    OwnAddress(&'static str),
    Gateway(&'static str),
    /// The pod gains its veth, or loses it.
    Veth(&'static str),
    /// The other nodes' addresses, or `None` for a single host.
    Nodes(Option<Vec<&'static str>>),
    PortShare(&'static str, Vec<&'static str>, CommonPorts),
    /// The backends that fail their check, and whether they are being ejected.
    Health(&'static str, Vec<&'static str>, bool),
    Sweep,
}

impl Change {
    fn apply_to(self, wanted: &mut Desired, host: &mut Arc<Network>) {
        match self {
            Self::Put(balancer) => {
                wanted.unconfigured.remove(&balancer.uid);
                wanted.balancers.insert(balancer.uid.clone(), balancer.into());
            }
            Self::Backends(uid, backends) => {
                if let Some(balancer) = wanted.balancers.get_mut(uid).map(Arc::make_mut) {
                    set_backends(balancer, backends);
                }
            }
            Self::Backend(uid, place, added) => {
                let Some(balancer) = wanted.balancers.get_mut(uid).map(Arc::make_mut) else { return };
                let mut backends = Vec::from_iter(balancer.backends.iter().cloned());
                match added {
                    Some(backend) => backends.insert(place.index(backends.len() + 1), backend),
                    None if backends.is_empty() => {}
                    None => drop(backends.remove(place.index(backends.len()))),
                }
                set_backends(balancer, backends);
            }
            Self::Delete(uid) => drop((wanted.balancers.remove(uid), wanted.unconfigured.remove(uid))),
            Self::LoseConfig(uid) => *wanted = scene::without_config_of(uid, wanted),
            Self::Homes(uid, nodes) => {
                let homes = Homes { nodes: nodes.into_iter().map(Into::into).collect(), ..Homes::default() };
                Arc::make_mut(&mut wanted.roles).homes.insert(uid.into(), Arc::new(homes));
            }
            Self::Addresses(sets) => {
                let Roles { announced, held_back, admitted, .. } = Arc::make_mut(&mut wanted.roles);
                [*announced, *held_back, *admitted] = sets.map(|set| set.into_iter().map(ip).collect());
            }
            Self::Nodes(others) => wanted.cluster = others.map(|others| Arc::new(cluster(&others))),
            Self::PortShare(uid, nodes, common) => {
                let candidates = Arc::new(nodes.into_iter().map(Into::into).collect());
                let share = PortShare { candidates, has_leader: true, common };
                Arc::make_mut(&mut wanted.roles).port_shares.insert(uid.into(), share);
            }
            Self::Health(uid, failing, _) if failing.is_empty() => drop(wanted.health.remove(uid)),
            Self::Health(uid, failing, ejects) => {
                let mut health = BackendHealth::default();
                health.failing.extend(failing.into_iter().map(ip));
                health.ejecting.extend(health.failing.iter().filter(|_| ejects));
                wanted.health.insert(uid.into(), Arc::new(health));
            }
            Self::Macs(all, near) => *host = network(all, near),
            Self::Neighbour(address, mac) => {
                Arc::make_mut(host).neighbours.insert((scene::UPLINK, ip(address)), [mac; 6]);
            }
            Self::OwnAddress(address) => {
                let addresses = &mut Arc::make_mut(host).addresses;
                if addresses.remove(&ip(address)).is_none() {
                    addresses.insert(ip(address), scene::UPLINK);
                }
            }
            Self::Gateway(gateway) => {
                let route = Route { ifindex: scene::UPLINK, gateway: Some(ip(gateway)), mtu: None };
                let Network { routes, outward, .. } = Arc::make_mut(host);
                routes.insert("0.0.0.0/0".parse().unwrap(), Some(route));
                outward.retain(|(_, gateway)| gateway.is_some_and(|it| it.is_ipv6()));
                outward.insert((route.ifindex, route.gateway));
            }
            Self::Veth(pod) => toggle_veth(Arc::make_mut(host), pod),
            Self::Sweep => {}
        }
    }
}

fn cluster(others: &[&str]) -> Cluster {
    let mut cluster = Cluster::clone(&desired(&[]).cluster.unwrap());
    cluster.nodes.remove("other");
    cluster
        .nodes
        .extend(["other", "third"].iter().zip(others).map(|(name, it)| ((*name).into(), vec![ip(it)])));
    cluster
}

/// As in the kernel, the host's end has a link-local address.
fn toggle_veth(network: &mut Network, pod: &str) {
    let had = std::mem::take(&mut network.veths).contains_key(&ip(pod));
    network.links.remove(&VETH);
    network.addresses.retain(|_, ifindex| *ifindex != VETH);
    if !had {
        let (kind, master) = (Some("veth".into()), Some(scene::POD_LINK));
        network.links.insert(VETH, Link { kind, master, ..network.links[&scene::UPLINK].clone() });
        network.addresses.insert(ip("fe80::20"), VETH);
        network.veths.insert(ip(pod), VETH);
    }
}

/// The planner's input, in which failing backends are ejected.
fn join(wanted: &Desired, previous: &Desired) -> Desired {
    let Desired { balancers, unconfigured, cluster, health, roles, .. } = wanted.clone();
    let config = Arc::new(Config { balancers, unconfigured, cluster, ..Config::default() });
    Desired::join(&CheckedConfig { config, health }, &roles, previous)
}

fn set_backends(balancer: &mut Balancer, backends: Vec<Backend>) {
    let ports: Vec<_> = balancer.ports.iter().map(|ports| Some(ports.first)).collect();
    balancer.backends = backends.into_iter().map(|it| Backend { ports: ports.clone(), ..it }).collect();
}

fn backends() -> impl Strategy<Value = Vec<Backend>> {
    let all = vec![
        local_pod("10.1.0.1"),
        Backend { identity: "an earlier pod".into(), state: BackendState::Absent, ..local_pod("10.1.0.1") },
        Backend { state: BackendState::Draining, ..local_pod("10.1.0.2") },
        local_pod(scene::THIS_NODE),
        local_pod("fd00:1::1"),
        local_pod(LINK_LOCAL[0]),
        remote_pod("10.2.0.1"),
        server("192.0.2.1"),
    ];
    // So few that backends compete for them.
    let server_ids = [None, Some(0), Some(1)].into_iter().cycle();
    let all = all.into_iter().zip(server_ids).map(|(backend, server_id)| Backend { server_id, ..backend });
    subsequence(Vec::from_iter(all), 0..=4)
}

/// Settings under which a backend's entry depends on more than that backend.
#[derive(Clone, Copy, Debug)]
enum Feature {
    ServerIds,
    OwnPorts,
    Redirect,
    AwaitsBackends,
}

impl Feature {
    fn any() -> impl Strategy<Value = Self> {
        select(vec![Self::ServerIds, Self::OwnPorts, Self::Redirect, Self::AwaitsBackends])
    }

    fn add_to(self, balancer: &mut Balancer) {
        match self {
            Self::ServerIds => {
                let format =
                    IdFormat { protocol: IdProtocol::DTLS, length: 8, server_id_length: 2, config_id: 0 };
                balancer.connection_id = Some(format);
            }
            Self::OwnPorts => {
                balancer.own_ports =
                    balancer.ports.iter().map(|&range| PortBlocks { range, size: 1 }).collect();
            }
            Self::Redirect => balancer.redirects = true,
            Self::AwaitsBackends => balancer.awaits_backends = true,
        }
    }
}

fn balancers() -> impl Strategy<Value = Balancer> {
    let ports = vec![53.into(), 5683.into(), PortRange { first: 7000, last: 7002 }];
    let owner = prop::option::weighted(0.4, Just("a"));
    let shape = (select(&UIDS[..]), subsequence(&VIPS[..], 0..=2), subsequence(ports, 0..=2));
    let announcing = select(vec![(false, None), (true, None), (false, Some(Routing::Kernel))]);
    (shape, backends(), owner, prop::bool::weighted(0.9), announcing, prop::bool::weighted(0.15)).prop_map(
        |((uid, vips, ports), mut backends, owner, ingress, (announce, routing), has_snat)| {
            let takes_over = owner.filter(|owner| *owner != uid).map(Into::into);
            let mut balancer =
                Balancer { ports, takes_over, announce, routing, ..balancer(uid, &vips, &[], &[]) };
            if has_snat {
                balancer.snat.insert(ip(SNAT_ADDRESS));
                balancer.vips.push(Vip { address: ip(SNAT_ADDRESS), ingress });
                (balancer.takes_over, backends) = (None, vec![server("192.0.2.1")]);
            }
            balancer.vips.iter_mut().for_each(|vip| vip.ingress = ingress);
            set_backends(&mut balancer, backends);
            balancer
        },
    )
}

/// The changes of each plan, and where writing it fails, if it does.
fn histories() -> impl Strategy<Value = Vec<(Vec<Change>, Option<Index>)>> {
    let uid = || select(&UIDS[..]);
    let nodes = || subsequence(vec!["this", "other"], 0..=2);
    let own = vec![VIPS[0], SNAT_ADDRESS, "10.1.0.2", "fd00::2", LINK_LOCAL[0], LINK_LOCAL[0], LINK_LOCAL[1]];
    let others = subsequence(vec![scene::OTHER_NODE, "10.9.0.3", "192.0.2.1"], 0..=2);
    let common = select(vec![CommonPorts::None, CommonPorts::Lasting]);
    let failing = subsequence(vec!["10.1.0.1", "192.0.2.1"], 0..=2);
    let change = prop_oneof![
        2 => select(own).prop_map(Change::OwnAddress),
        1 => select(vec![scene::GATEWAY, CLIENT, VIPS[1]]).prop_map(Change::Gateway),
        2 => select(vec!["10.1.0.1", "10.1.0.2"]).prop_map(Change::Veth),
        1 => prop::option::weighted(0.7, others).prop_map(Change::Nodes),
        2 => (uid(), nodes(), common).prop_map(|(uid, nodes, common)| Change::PortShare(uid, nodes, common)),
        2 => (uid(), failing, any::<bool>()).prop_map(|(uid, failing, ejects)| Change::Health(uid, failing, ejects)),
        8 => balancers().prop_map(|balancer| Change::Put(Box::new(balancer))),
        6 => (balancers(), Feature::any()).prop_map(|(mut balancer, feature)| {
            feature.add_to(&mut balancer);
            Change::Put(Box::new(balancer))
        }),
        4 => (uid(), backends()).prop_map(|(uid, backends)| Change::Backends(uid, backends)),
        8 => (uid(), any::<Index>(), backends()).prop_map(|(uid, at, mut all)| Change::Backend(uid, at, all.pop())),
        2 => uid().prop_map(Change::Delete),
        1 => uid().prop_map(Change::LoseConfig),
        2 => (uid(), nodes()).prop_map(|(uid, nodes)| Change::Homes(uid, nodes)),
        2 => prop::array::uniform3(subsequence(&VIPS[..], 0..=3)).prop_map(Change::Addresses),
        2 => (1..3_u8, 1..4_u8).prop_map(|(all, near)| Change::Macs(all, near)),
        2 => (select(vec![CLIENT, scene::GATEWAY, scene::OTHER_NODE]), 1..4_u8).prop_map(|(it, mac)| Change::Neighbour(it, mac)),
        1 => Just(Change::Sweep),
    ];
    let plan = (prop::collection::vec(change, 1..3), prop::option::weighted(0.1, any::<Index>()));
    prop::collection::vec(plan, 1..24)
}

/// With a second address, under which a backend on the host is a sender too.
fn network(mac: u8, near_mac: u8) -> Arc<Network> {
    let mut network = Network::clone(&scene::network(mac));
    network.addresses.insert(ip("10.1.0.254"), scene::POD_LINK);
    network.neighbours.insert((scene::UPLINK, ip(scene::GATEWAY)), [near_mac; 6]);
    network.links.get_mut(&scene::POD_LINK).unwrap().mac = Some([near_mac; 6]);
    let on_link = Route { ifindex: scene::POD_LINK, gateway: None, mtu: None };
    network.routes.extend((near_mac == 2).then_some((ip(VIPS[0]).into(), Some(on_link))));
    Arc::new(network)
}

/// The maps after a new planner's first plan, which must refuse nothing.
fn first_plan(mut agent: Agent, wanted: &Desired) -> Maps {
    let plan = agent.plan(wanted);
    assert_eq!(plan.refused, BTreeMap::new());
    plan.writes.into_iter().for_each(|write| agent.write_quickly(write));
    agent.maps
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 96,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn after_any_history_an_incremental_plan_equals_a_plan_from_nothing(
        history in histories(),
        senders in select(vec![12, 4096]),
    ) {
        let mut agents = [(); 2].map(|()| Agent::with_capacity(Capacity { senders, ..scene::capacity() }));
        let [incremental, whole] = &mut agents;
        incremental.network = network(1, 1);
        let (mut unchecked, mut wanted) = (desired(&[]), desired(&[]));
        for (step, (changes, failure)) in history.into_iter().enumerate() {
            for change in changes {
                match change {
                    Change::Sweep => [&mut *incremental, whole].into_iter().for_each(Agent::sweep),
                    change => change.apply_to(&mut unchecked, &mut incremental.network),
                }
            }
            wanted = join(&unchecked, &wanted);
            let restarted = incremental.started_on(incremental.maps.clone());
            whole.network = Arc::clone(&incremental.network);
            // No balancer here has BFD's ports, but this change makes a planner place them all again. Unlike a new planner, it
            // still knows the last good configs.
            let flipped = Desired { runs_bfd: step % 2 == 0, ..wanted.clone() };
            let [mut ours, theirs] = [incremental.plan(&wanted), whole.plan(&flipped)];
            prop_assert_eq!((&ours.refused, &ours.needs, &ours.exits), (&theirs.refused, &theirs.needs, &theirs.exits));
            prop_assert!(ours.transfers.iter().map(Transfer::groups).eq(theirs.transfers.iter().map(Transfer::groups)));

            ours.writes.truncate(failure.map_or(usize::MAX, |at| at.index(ours.writes.len() + 1)));
            ours.writes.into_iter().for_each(|write| incremental.write_quickly(write));
            if failure.is_some() {
                whole.maps = incremental.maps.clone();
                [&mut *incremental, whole].into_iter().for_each(Agent::restart);
                continue;
            }
            theirs.writes.into_iter().for_each(|write| whole.write_quickly(write));
            let has_all_configs = ours.refused.is_empty() && wanted.unconfigured.is_empty();
            let (ours, theirs) = (&incremental.maps, &whole.maps);
            // Only the slot of a port that is taken over may differ, and no packet reads that.
            prop_assert_eq!((&ours.indexes, &ours.homes, ours.meaning()), (&theirs.indexes, &theirs.homes, theirs.meaning()));
            prop_assert_eq!(&ours.snat_pools, &theirs.snat_pools);
            let health = |agent: &Agent| Vec::from_iter(agent.all_placed().values().map(|it| Arc::clone(&it.health)));
            prop_assert_eq!(health(incremental), health(whole));
            if !has_all_configs {
                continue;
            }

            let theirs = first_plan(restarted, &wanted);
            prop_assert_eq!(ours.meaning(), theirs.meaning(), "after a restart");
            prop_assert!(ours.homes.len() == theirs.homes.len() && ours.snat_pools.len() == theirs.snat_pools.len());
            // A balancer that has lost its addresses keeps its backends, and which senders fit depends on who came first.
            // One that awaits backends keeps them too.
            if senders > 12 && wanted.balancers.values().all(|it| !it.vips.is_empty() && !it.awaits_backends) {
                let theirs = first_plan(incremental.started_on(Maps::default()), &wanted);
                prop_assert_eq!(ours.meaning(), theirs.meaning(), "on a new host");
            }
        }
    }
}

#[test]
fn a_new_backend_may_take_an_unchanged_ones_server_id_and_leaves_the_others_theirs() {
    let pod = |address, id, state| Backend { server_id: Some(id), state, ..remote_pod(address) };
    let pods = [pod("10.2.0.1", 0, BackendState::Ready), pod("10.2.0.2", 1, BackendState::Draining)];
    for feature in [Feature::ServerIds, Feature::OwnPorts] {
        let mut balancer = balancer("a", &[VIPS[0]], &[], &[]);
        balancer.ports = vec![PortRange { first: 7000, last: 7002 }];
        feature.add_to(&mut balancer);
        set_backends(&mut balancer, pods.to_vec());
        let (mut agent, mut wanted) = (Agent::new(), desired(&[&balancer]));
        let successor = [&pods[..], &[pod("10.2.0.3", 1, BackendState::Ready)]].concat();
        for backends in [pods.to_vec(), successor] {
            Change::Backends("a", backends).apply_to(&mut wanted, &mut agent.network);
            agent.plan(&wanted).writes.into_iter().for_each(|write| agent.write_quickly(write));
        }
        let from_nothing = first_plan(agent.started_on(Maps::default()), &wanted);
        assert_eq!(agent.maps.meaning(), from_nothing.meaning(), "{feature:?}");
    }
}

#[test]
fn a_change_of_one_balancers_backends_homes_or_pod_link_places_no_other_again() {
    let all = (0..100)
        .map(|n| balancer(&format!("{n}"), &[&format!("203.0.113.{n}")], &[53], &[remote_pod("10.2.0.1")]));
    let all = Vec::from_iter(all);
    let (mut agent, mut wanted) = (Agent::new(), desired(&Vec::from_iter(&all)));
    agent.network = network(1, 1);
    agent.plan(&wanted);
    for change in [
        Change::Backends("7", vec![local_pod("10.1.0.1")]),
        Change::Homes("7", vec!["other"]),
        Change::Macs(1, 3),
        Change::Veth("10.1.0.1"),
    ] {
        let before = agent.all_placed();
        change.apply_to(&mut wanted, &mut agent.network);
        assert!(!agent.plan(&wanted).writes.is_empty());
        assert!(agent.all_placed().changes_since(&before).map(|it| it.key).eq(["7"]));
    }

    let before = agent.all_placed();
    Change::Neighbour(CLIENT, 5).apply_to(&mut wanted, &mut agent.network);
    agent.plan(&wanted);
    assert_eq!(
        agent.all_placed().changes_since(&before).count(),
        0,
        "a client's neighbour entry is nobody's"
    );
}

#[test]
fn a_link_local_address_that_a_backend_has_makes_it_the_hosts() {
    let mut agent = Agent::new();
    let mut wanted = desired(&[&balancer("a", &[VIPS[2]], &[5683], &[local_pod(LINK_LOCAL[0])])]);
    Change::OwnAddress("fd00::2").apply_to(&mut wanted, &mut agent.network);
    for is_own in [false, true, false] {
        agent.reconcile(&wanted);
        assert_eq!(agent.maps.meaning(), first_plan(agent.started_on(Maps::default()), &wanted).meaning());
        let alias = Endpoint::new(ip("fd00::2").into(), Port::new(7000));
        assert_eq!(agent.maps.indexes.senders.contains_key(&alias), is_own);
        Change::OwnAddress(LINK_LOCAL[0]).apply_to(&mut wanted, &mut agent.network);
    }
}

#[test]
fn an_owner_gives_way_when_a_change_of_a_third_balancer_lets_its_refused_taker_in() {
    let pods = [remote_pod("10.2.0.1")];
    let [owner, third] =
        [("a", 5683), ("b", 5684)].map(|(uid, port)| balancer(uid, &VIPS[..1], &[port], &pods));
    let taker = Balancer { takes_over: Some("a".into()), ..balancer("c", &VIPS[..1], &[5683, 5684], &pods) };
    let (mut agent, mut wanted) = (Agent::serving(&[&owner, &third]), desired(&[&owner, &third, &taker]));
    assert!(agent.reconcile(&wanted).keys().eq(["c"]));
    wanted.balancers.remove("b");
    assert!(agent.reconcile(&wanted).is_empty());
    assert_eq!(agent.placed("a").taken_over, [5683.into()]);
}

#[test]
fn a_running_balancer_stays_refused_for_as_long_as_its_vip_is_the_gateway() {
    let (mut agent, mut wanted) = (Agent::new(), desired(&[&balancer("a", &VIPS[..1], &[5683], &[])]));
    for (gateway, refused) in [(scene::GATEWAY, 0), (VIPS[0], 1), (scene::GATEWAY, 0)] {
        Change::Gateway(gateway).apply_to(&mut wanted, &mut agent.network);
        assert_eq!([(); 2].map(|()| agent.reconcile(&wanted).len()), [refused; 2]);
    }
}

#[test]
fn a_change_of_one_backend_among_many_leaves_the_others_entries_where_they_are_in_memory() {
    let pods = Vec::from_iter((1..=200).map(|host| remote_pod(&format!("10.2.0.{host}"))));
    let mut large = balancer("a", &VIPS[..1], &[53], &pods);
    let mut agent = Agent::serving(&[&large]);
    let before = agent.groups();
    large.backends[100].state = BackendState::Absent;
    agent.serve(&[&large]);
    let after = agent.groups();
    let [old, new] = [&before, &after].map(|groups| groups.values().flat_map(|it| it.backends.values()));
    assert!(old.zip(new).filter(|(old, new)| std::ptr::eq(*old, *new)).count() > 100);
    let from_nothing = first_plan(agent.started_on(Maps::default()), &desired(&[&large]));
    assert_eq!(agent.maps.meaning(), from_nothing.meaning());
}
