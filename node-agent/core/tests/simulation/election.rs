//! Who announces, and who is a home.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ulb_core::election::RESTART_GRACE;
use ulb_layout::MAX_HOMES;

use crate::world::{ANNOUNCED, ROUTED, Simulation, VIP, balancer, name};

const SEEDS: std::ops::Range<u64> = 0..8;

impl Simulation {
    pub fn sole_announcer(&self) -> usize {
        let announcers = self.announcers(VIP);
        assert_eq!(announcers.len(), 1, "{announcers:?} announce");
        announcers[0]
    }

    /// The homes that all running agents have programmed.
    pub fn agreed_homes(&self, uid: &str) -> BTreeSet<String> {
        let running = self.nodes.iter().filter(|node| node.agent.is_some());
        let views: BTreeSet<_> =
            running.map(|it| &it.kernel.roles.as_ref().unwrap().homes[uid].nodes).collect();
        assert_eq!(views.len(), 1, "the nodes disagree on {uid}: {views:?}");
        views.into_iter().next().unwrap().clone()
    }
}

#[test]
fn five_hundred_nodes_listen_to_sixteen_and_follow_a_failover() {
    let mut world = Simulation::new(500, 0);
    // Among 8,000 links, some would be behind at any moment.
    world.quality.lost = 0;
    world.run(1.5);
    let (first, homes) = (world.sole_announcer(), world.agreed_homes(ROUTED));
    assert_eq!((homes.len(), world.agreed_homes(ANNOUNCED)), (MAX_HOMES, [name(first)].into()));
    assert!(
        (0..500).all(|node| world.agent(node).election.result().watched.keys().all(|it| homes.contains(it)))
    );
    world.run(1.0);

    world.traffic.1 = 0;
    world.run(1.0);
    world.cut_power(first);
    world.run(3.5);
    assert_eq!(world.agreed_homes(ANNOUNCED), [name(world.sole_announcer())].into());
    assert_eq!((world.agreed_homes(ROUTED), world.moves), (&homes - &[name(first)].into(), 0));
}

#[test]
fn an_agent_that_restarts_keeps_its_roles_and_no_client_moves() {
    for seed in SEEDS {
        let mut world = Simulation::new(3, seed);
        let (announcer, homes) = (world.sole_announcer(), world.agreed_homes(ROUTED));
        for killed in [vec![announcer], vec![0, 1, 2]] {
            killed.iter().for_each(|node| world.nodes[*node].agent = None);
            for node in killed {
                for step in 0..50 {
                    if step == 25 {
                        world.start_agent(node);
                    }
                    world.run(0.1);
                    assert_eq!(world.sole_announcer(), announcer);
                }
            }
            assert_eq!((world.agreed_homes(ROUTED), world.moves), (homes.clone(), 0));
        }
    }
}

#[test]
fn an_agent_that_stays_away_is_replaced_and_yields_from_its_first_plan() {
    let mut world = Simulation::new(3, 0);
    let first = world.sole_announcer();
    world.nodes[first].agent = None;
    world.run(RESTART_GRACE.as_secs_f64() + 1.0);
    let second = world.announcer.unwrap();
    assert_ne!(first, second);

    world.start_agent(first);
    while !world.agent(first).election.result().informed {
        world.run(0.1);
    }
    assert_eq!(world.sole_announcer(), second);
    assert!(!world.nodes[first].kernel.roles.as_ref().unwrap().homes[ROUTED].nodes.contains(&name(first)));
}

#[test]
fn after_a_loss_of_power_the_address_is_back_in_three_seconds_and_stays_there() {
    for seed in SEEDS {
        let mut world = Simulation::new(3 + seed as usize % 3, seed);
        world.run(3.0);
        world.traffic.1 = 0;
        world.run(1.0);
        for _ in 0..3 {
            let failed = world.sole_announcer();
            world.cut_power(failed);
            world.run(2.9);
            let successor = world.sole_announcer();
            // Its kernel is up before its agent, and has none of its old roles.
            world.nodes[failed].unpowered = false;
            world.run(1.0);
            assert!(!world.agreed_homes(ROUTED).contains(&name(failed)));
            world.start_agent(failed);
            world.run(3.0);
            assert_eq!((world.sole_announcer(), world.moves), (successor, 0));
            assert_eq!(world.nodes[failed].kernel.backends(), world.clients);
        }
    }
}

#[test]
fn a_node_that_leaves_or_stops_serves_until_it_has_a_successor() {
    for seed in SEEDS {
        let mut world = Simulation::new(3, seed);
        world.run(3.0);
        world.traffic.1 = 0;
        world.run(1.0);
        for stops in [false, true] {
            let first = world.sole_announcer();
            if stops {
                world.agent(first).election.stop()
            } else {
                world.set_leaving([first])
            }
            for _ in 0..15 {
                world.run(0.1);
                assert!(!world.announcers(VIP).is_empty());
            }
            assert_ne!(world.sole_announcer(), first);
            assert!(!world.agreed_homes(ROUTED).contains(&name(first)));
            assert!(!world.agent(first).election.result().replaceable);
        }
        assert_eq!(world.moves, 0);
    }
}

#[test]
fn when_all_nodes_are_leaving_one_still_announces() {
    let mut world = Simulation::new(3, 0);
    let first = world.sole_announcer();
    world.set_leaving(0..3);
    world.run(2.0);
    world.cut_power(world.sole_announcer());
    world.run(3.0);
    assert_ne!(world.sole_announcer(), first);
}

#[test]
fn a_node_without_a_link_resigns_at_once_and_does_not_take_the_address_back() {
    for seed in SEEDS {
        let mut world = Simulation::new(3, seed);
        let first = world.sole_announcer();
        world.nodes[first].link_down = true;
        world.run(0.1);
        assert_eq!(world.announcers(VIP), []);
        world.run(4.0);
        let second = world.sole_announcer();
        world.nodes[first].link_down = false;
        for _ in 0..40 {
            world.run(0.1);
            assert_eq!(world.sole_announcer(), second);
        }
    }
}

#[test]
fn an_agent_that_was_held_up_does_not_take_its_peers_for_dead() {
    let mut world = Simulation::new(3, 0);
    let announcer = world.sole_announcer();
    world.now += Duration::from_secs(10);
    for _ in 0..30 {
        world.run(0.1);
        assert_eq!(world.sole_announcer(), announcer);
    }
}

#[test]
fn balancers_that_share_an_address_share_an_announcer_among_their_ingress_nodes() {
    let mut world = Simulation::new(6, 0);
    let address = |number| IpAddr::from([198, 51, 100, number]);
    world.reconfigure(|config| {
        // A chain, in which each has an address in common with the next. And some that stand alone.
        for number in 0..24 {
            let addresses = [address(number), address(if number < 3 { number + 1 } else { number })];
            let (uid, mut balancer) = balancer(&number.to_string(), &addresses, true);
            let nodes = [Some(0..5), Some(4..6), None].get(usize::from(number)).cloned().flatten();
            Arc::make_mut(&mut balancer).ingress_nodes = nodes.map(|nodes| nodes.map(name).collect());
            config.balancers.insert(uid, balancer);
        }
    });
    world.run(3.0);
    assert!((0..4).all(|number| world.announcers(address(number)) == [4]));
    let alone: BTreeSet<_> = (4..24).map(|number| world.announcers(address(number))).collect();
    assert!(alone.len() > 2 && alone.iter().all(|announcers| announcers.len() == 1), "{alone:?}");
}

#[test]
fn new_ingress_nodes_catch_up_with_the_old_ones_before_they_take_over() {
    let mut world = Simulation::new(4, 0);
    let select = |world: &mut Simulation, nodes: [usize; 2]| {
        world.select(nodes);
        world.run(3.0);
        assert!(nodes.contains(&world.sole_announcer()));
    };
    world.traffic = (0, 0);
    select(&mut world, [0, 1]);
    world.traffic = (0, 3);
    world.run(2.0);
    world.traffic = (0, 0);
    select(&mut world, [2, 3]);
    assert_eq!(world.agreed_homes(ROUTED), [2, 3].map(name).into());
    assert!([2, 3].iter().all(|node| world.nodes[*node].kernel.backends() == world.clients));
}

/// As under `externalTrafficPolicy: Local`, where nothing is announced while no node has an endpoint.
#[test]
fn ingress_nodes_that_follow_a_services_endpoints_move_no_client() {
    let follow = |world: &mut Simulation, nodes: &[usize]| {
        world.edit(|balancer| {
            balancer.announce = !nodes.is_empty();
            balancer.ingress_nodes = balancer.announce.then(|| nodes.iter().copied().map(name).collect());
        });
    };
    for (seed, pause) in SEEDS.zip([0.1, 0.3, 1.0, 12.0].into_iter().cycle()) {
        let mut world = Simulation::new(4, seed);
        world.run(2.0);
        world.traffic.1 = 0;
        world.run(1.0);
        for (meanwhile, nodes) in [(&[0][..], &[1][..]), (&[], &[2]), (&[1, 3], &[0]), (&[], &[0, 3])] {
            follow(&mut world, meanwhile);
            world.run(pause);
            follow(&mut world, nodes);
            world.run(12.0);
            assert!(nodes.contains(&world.sole_announcer()));
            assert_eq!((world.moves, world.refused), (0, 0), "by way of {meanwhile:?} to {nodes:?}");
        }
    }
}

#[test]
fn a_former_candidate_yields_to_a_successor_that_never_heard_of_it() {
    for (old, new) in [(0, 1), (1, 0)] {
        let mut world = Simulation::new(2, 0);
        world.select([old]);
        world.run(2.0);
        world.cut_power(new);
        world.select([new]);
        world.run(4.0);
        assert_eq!(world.sole_announcer(), old);
        world.start_agent(new);
        world.run(3.0);
        assert_eq!(world.sole_announcer(), new);
    }
}

#[test]
fn nobody_waits_for_a_node_that_should_run_no_agent() {
    let mut world = Simulation::new(3, 0);
    (0..3).for_each(|node| world.cut_power(node));
    world.reconfigure(|config| {
        Arc::make_mut(config.cluster.as_mut().unwrap()).without_agent = [name(2)].into()
    });
    world.nodes[2].unpowered = false;
    (0..2).for_each(|node| world.start_agent(node));
    world.run(3.0);
    let announcer = world.sole_announcer();
    assert!(world.agent(announcer).election.result().missing.is_empty());
}

#[test]
fn an_announcer_that_restarts_without_a_config_keeps_the_address_until_another_has_it() {
    let mut world = Simulation::new(3, 0);
    let first = world.sole_announcer();
    // It has no other reason to listen to its peers.
    world.reconfigure(|config| _ = config.balancers.remove(ROUTED));
    world.traffic = (0, 0);
    let restart = |world: &mut Simulation, node: usize, unconfigured| {
        world.nodes[node].unconfigured = unconfigured;
        world.start_agent(node);
    };
    (0..3).for_each(|node| restart(&mut world, node, true));
    world.run(5.0);
    assert_eq!(world.sole_announcer(), first);

    let second = (first + 1) % 3;
    restart(&mut world, second, false);
    for _ in 0..30 {
        world.run(0.1);
        assert!(!world.announcers(VIP).is_empty());
    }
    assert_eq!(world.sole_announcer(), second);
}

#[test]
fn a_node_that_returns_empty_takes_no_role_until_it_has_caught_up() {
    let mut world = Simulation::new(3, 0);
    world.run(3.0);
    world.traffic = (0, 0);
    world.run(1.0);
    world.set_leaving([1, 2]);
    world.cut_power(0);
    world.run(4.0);

    world.copies_are_held_up = true;
    world.start_agent(0);
    world.run(5.0);
    assert_ne!(world.sole_announcer(), 0);
    assert!(!world.agreed_homes(ROUTED).contains(&name(0)));
    world.copies_are_held_up = false;
    world.run(2.0);
    assert_eq!((world.sole_announcer(), world.nodes[0].kernel.backends()), (0, world.clients.clone()));
}

#[test]
fn a_new_agent_stops_waiting_for_a_node_that_is_no_longer_a_candidate() {
    let mut world = Simulation::new(2, 0);
    (0..2).for_each(|node| world.cut_power(node));
    world.start_agent(0);
    world.run(0.5);
    world.select([0]);
    world.run(1.0);
    assert_eq!(world.sole_announcer(), 0);
}
