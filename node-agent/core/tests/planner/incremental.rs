//! A plan that works only on what has changed equals one that works everything out from nothing.

use std::sync::Arc;

use proptest::prelude::*;
use proptest::sample::{Index, select, subsequence};
use proptest::test_runner::RngSeed;
use ulb_core::desired::{Backend, BackendState, Balancer, Desired, Homes, PortRange, Roles};
use ulb_core::network::{Network, Route};
use ulb_core::plan::{Capacity, Transfer};

use crate::agent::Agent;
use crate::scene::{self, balancer, desired, ip, local_pod, remote_pod, server};

const UIDS: [&str; 4] = ["a", "b", "c", "d"];
/// So few that balancers refuse each other, swap them, and take them over.
const VIPS: [&str; 4] = ["203.0.113.1", "203.0.113.2", "2001:db8::1", scene::THIS_NODE];
const CLIENT: &str = "10.0.0.77";

#[derive(Clone, Debug)]
enum Change {
    Put(Box<Balancer>),
    /// Gives a balancer other backends, and keeps the rest.
    Backends(&'static str, Vec<Backend>),
    Delete(&'static str),
    LoseConfig(&'static str),
    Homes(&'static str, Vec<&'static str>),
    /// The addresses that are announced, held back and admitted.
    Addresses([Vec<&'static str>; 3]),
    /// Of all neighbours, and of only the gateway and the pods' interface.
    Macs(u8, u8),
    /// The MAC address of one neighbour.
    Neighbour(&'static str, u8),
    Sweep,
}

impl Change {
    fn apply_to(self, wanted: &mut Desired) {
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
            Self::Macs(..) | Self::Neighbour(..) | Self::Sweep => {}
        }
    }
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
        remote_pod("10.2.0.1"),
        server("192.0.2.1"),
    ];
    subsequence(all, 0..=4)
}

fn balancers() -> impl Strategy<Value = Balancer> {
    let ports = vec![53.into(), 5683.into(), PortRange { first: 7000, last: 7002 }];
    let owner = prop::option::weighted(0.4, Just("a"));
    let shape = (select(&UIDS[..]), subsequence(&VIPS[..], 0..=2), subsequence(ports, 0..=2));
    (shape, backends(), owner, prop::bool::weighted(0.9)).prop_map(
        |((uid, vips, ports), backends, owner, ingress)| {
            let takes_over = owner.filter(|owner| *owner != uid).map(Into::into);
            let mut balancer = Balancer { ports, takes_over, ..balancer(uid, &vips, &[], &[]) };
            balancer.vips.iter_mut().for_each(|vip| vip.ingress = ingress);
            set_backends(&mut balancer, backends);
            balancer
        },
    )
}

/// The changes of each plan, and where writing it fails, if it does.
fn histories() -> impl Strategy<Value = Vec<(Vec<Change>, Option<Index>)>> {
    let uid = || select(&UIDS[..]);
    let change = prop_oneof![
        8 => balancers().prop_map(|balancer| Change::Put(Box::new(balancer))),
        4 => (uid(), backends()).prop_map(|(uid, backends)| Change::Backends(uid, backends)),
        2 => uid().prop_map(Change::Delete),
        1 => uid().prop_map(Change::LoseConfig),
        2 => (uid(), subsequence(vec!["this", "other"], 0..=2)).prop_map(|(uid, nodes)| Change::Homes(uid, nodes)),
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

fn set_neighbour(agent: &mut Agent, address: &str, mac: u8) {
    Arc::make_mut(&mut agent.network).neighbours.insert((scene::UPLINK, ip(address)), [mac; 6]);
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
        let mut wanted = desired(&[]);
        for (step, (changes, failure)) in history.into_iter().enumerate() {
            for change in changes {
                match change {
                    Change::Macs(all, near) => incremental.network = network(all, near),
                    Change::Neighbour(address, mac) => set_neighbour(incremental, address, mac),
                    Change::Sweep => [&mut *incremental, whole].into_iter().for_each(Agent::sweep),
                    change => change.apply_to(&mut wanted),
                }
            }
            whole.network = Arc::clone(&incremental.network);
            // No balancer here has BFD's ports, but after this change a planner keeps nothing that it has worked out.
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
            let (ours, theirs) = (&incremental.maps, &whole.maps);
            // Only the slot of a port that is taken over may differ, and no packet reads that.
            prop_assert_eq!((&ours.indexes, &ours.homes, ours.meaning()), (&theirs.indexes, &theirs.homes, theirs.meaning()));
        }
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
    ] {
        let before = agent.all_placed();
        match change {
            Change::Macs(all, near) => agent.network = network(all, near),
            change => change.apply_to(&mut wanted),
        }
        assert!(!agent.plan(&wanted).writes.is_empty());
        assert!(agent.all_placed().changes_since(&before).map(|it| it.key).eq(["7"]));
    }

    let before = agent.all_placed();
    set_neighbour(&mut agent, CLIENT, 5);
    agent.plan(&wanted);
    assert_eq!(
        agent.all_placed().changes_since(&before).count(),
        0,
        "a client's neighbour entry is nobody's"
    );
}
