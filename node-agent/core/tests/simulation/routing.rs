//! Which nodes have a route out for a routed address.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use ulb_core::desired::Routing;
use ulb_layout::MAX_HOMES;

use crate::world::{ROUTED, ROUTED_VIP, Simulation, balancer, name};

const SEEDS: std::ops::Range<u64> = 0..8;

impl Simulation {
    /// The router keeps an earlier agent's routes until the next agent says that it has sent all.
    pub fn send_routes(&mut self, index: usize) {
        let node = &mut self.nodes[index];
        let Some(agent) = &mut node.agent else { return };
        let routable = Arc::clone(&agent.election.result().routable);
        let sent = if node.lacks_session { BTreeSet::new() } else { routable.addresses.clone() };
        agent.election.set_routes_out(&sent);
        node.routes = if routable.is_complete { sent } else { &node.routes | &sent };
    }

    pub fn next_hops(&self, address: IpAddr) -> Vec<usize> {
        (0..self.nodes.len()).filter(|node| self.nodes[*node].routes.contains(&address)).collect()
    }

    /// Runs, and checks after each step that `node` has its route out.
    fn run_with_route_of(&mut self, node: usize, seconds: u32) {
        for _ in 0..seconds * 10 {
            self.run(0.1);
            assert!(self.next_hops(ROUTED_VIP).contains(&node));
        }
    }
}

#[test]
fn a_node_that_joins_announces_only_once_it_has_caught_up() {
    for seed in SEEDS {
        let mut world = Simulation::new(3, seed);
        world.cut_power(2);
        world.run(3.0);
        world.copies_are_held_up = true;
        world.start_agent(2);
        world.run(5.0);
        assert_eq!(world.next_hops(ROUTED_VIP), [0, 1]);
        world.copies_are_held_up = false;
        world.run(2.0);
        assert_eq!(world.next_hops(ROUTED_VIP), [0, 1, 2]);
    }
}

#[test]
fn a_route_outlasts_a_stop_a_crash_and_a_slow_catch_up() {
    for (seed, is_planned) in SEEDS.zip([true, false].into_iter().cycle()) {
        let mut world = Simulation::new(3, seed);
        if is_planned {
            world.agent(1).election.stop();
            world.run_with_route_of(1, 1);
        }
        world.nodes[1].agent = None;
        world.run(2.0);
        world.copies_are_held_up = true;
        world.start_agent(1);
        world.run_with_route_of(1, 3);
        world.copies_are_held_up = false;
        world.run_with_route_of(1, 3);
        assert!(world.agent(1).election.result().routable.is_complete);
    }
}

#[test]
fn a_drained_node_withdraws_only_once_another_nodes_route_is_out() {
    for seed in SEEDS {
        let mut world = Simulation::new(3, seed);
        (world.nodes[1].lacks_session, world.nodes[2].lacks_session) = (true, true);
        world.run(1.0);
        world.set_leaving([0]);
        world.run_with_route_of(0, 3);
        world.nodes[2].lacks_session = false;
        world.run(1.0);
        assert_eq!(world.next_hops(ROUTED_VIP), [2]);

        world.cut_power(2);
        world.run(3.0);
        assert_eq!(world.next_hops(ROUTED_VIP), [0]);
    }
}

#[test]
fn when_all_nodes_are_leaving_all_keep_their_routes() {
    let mut world = Simulation::new(3, 0);
    world.set_leaving(0..3);
    world.run_with_route_of(0, 3);
    assert_eq!(world.next_hops(ROUTED_VIP), [0, 1, 2]);
}

#[test]
fn a_change_of_all_ingress_nodes_leaves_no_moment_without_a_route() {
    for seed in SEEDS {
        let mut world = Simulation::new(4, seed);
        world.select([0, 1]);
        world.run(15.0);
        world.select([2, 3]);
        for _ in 0..30 {
            world.run(0.1);
            assert_ne!(world.next_hops(ROUTED_VIP), []);
        }
        assert_eq!(world.next_hops(ROUTED_VIP), [2, 3]);
    }
}

#[test]
fn a_shared_address_is_routed_by_the_nodes_that_serve_all_its_balancers() {
    let mut world = Simulation::new(3, 0);
    let (uid, mut second) = balancer("second", &[ROUTED_VIP], false);
    Arc::make_mut(&mut second).routing = Some(Routing::Kernel);
    Arc::make_mut(&mut second).ingress_nodes = Some([name(1), name(2)].into());
    world.reconfigure(|config| _ = config.balancers.insert(uid, second));
    world.run_with_route_of(1, 3);
    assert_eq!(world.next_hops(ROUTED_VIP), [1, 2]);
    assert_eq!(world.agreed_homes(ROUTED), [name(1), name(2)].into());
}

#[test]
fn ingress_nodes_beyond_the_homes_announce_too_and_can_be_drained() {
    let size = MAX_HOMES + 4;
    let mut world = Simulation::new(size, 0);
    assert_eq!(world.next_hops(ROUTED_VIP).len(), size);
    let homes = world.agreed_homes(ROUTED);
    let other = (0..size).find(|node| !homes.contains(&name(*node))).unwrap();
    world.set_leaving([other]);
    world.run(2.0);
    assert_eq!(world.next_hops(ROUTED_VIP), Vec::from_iter((0..size).filter(|node| *node != other)));
}

#[test]
fn the_few_nodes_with_a_session_are_homes_so_that_each_can_be_drained() {
    let size = MAX_HOMES + 2;
    let mut world = Simulation::new(size, 0);
    let homes = world.agreed_homes(ROUTED);
    let edge = Vec::from_iter((0..size).filter(|node| !homes.contains(&name(*node))));
    (0..size).for_each(|node| world.nodes[node].lacks_session = !edge.contains(&node));
    world.reconfigure(|config| {
        let balancer = Arc::make_mut(config.balancers.get_mut(ROUTED).unwrap());
        balancer.bgp_nodes = Some(edge.iter().copied().map(name).collect());
    });
    world.run(4.0);
    assert_eq!(world.next_hops(ROUTED_VIP), edge);
    world.set_leaving([edge[0]]);
    world.run(3.0);
    assert_eq!(world.next_hops(ROUTED_VIP), edge[1..]);
}

#[test]
fn a_new_agent_that_cannot_program_its_node_keeps_the_old_programs_route_only_if_no_other_is_out() {
    for (others_lack_sessions, expected) in [(true, vec![0]), (false, vec![1, 2])] {
        let mut world = Simulation::new(3, 0);
        (world.nodes[1].lacks_session, world.nodes[2].lacks_session) =
            (others_lack_sessions, others_lack_sessions);
        world.nodes[0].is_broken = true;
        world.start_agent(0);
        world.run(4.0);
        assert_eq!(world.next_hops(ROUTED_VIP), expected);
    }
}
