//! What more ingress nodes cost. docs/bgp.md quotes these results.

use std::net::{Ipv4Addr, SocketAddr};

use ulb_core::portable::group_identities;
use ulb_layout::MAX_HOMES;

use crate::kernel::Client;
use crate::world::{ROUTED, Simulation, index};

const CLIENTS: u32 = 400;

impl Simulation {
    /// The share of these clients' packets that take a second hop to their home, if each reaches every node.
    fn second_hops(&self, clients: &[Client]) -> f64 {
        let is_passed_on = |node: usize, client: &Client| {
            let kernel = &self.nodes[node].kernel;
            kernel.get(*client).is_none()
                && kernel.home_of(ROUTED, client.1).is_some_and(|it| index(it) != node)
        };
        let of_node = |node| clients.iter().filter(|client| is_passed_on(node, client)).count();
        (0..self.nodes.len()).map(of_node).sum::<usize>() as f64 / (self.nodes.len() * clients.len()) as f64
    }
}

#[test]
fn known_clients_take_no_second_hop_up_to_sixteen_nodes_which_each_hold_every_client() {
    let [group, _] = group_identities(ROUTED);
    let clients =
        Vec::from_iter((1..=CLIENTS).map(|n| (group, SocketAddr::new(Ipv4Addr::from_bits(n).into(), 1))));
    for (size, share_of_known) in [(1, 0.0), (4, 0.0), (16, 0.0), (32, 0.5), (64, 0.75)] {
        let mut world = Simulation::new(size, 0);
        (world.traffic, world.quality.lost) = ((0, 0), 0);
        world.run(1.5);
        assert_eq!(world.second_hops(&clients), (size - 1) as f64 / size as f64, "new clients, {size} nodes");

        clients.iter().for_each(|client| assert!(world.send(*client).is_some()));
        world.run(1.0);
        assert_eq!(world.second_hops(&clients), share_of_known, "known clients, {size} nodes");
        let full = world.nodes.iter().filter(|node| node.kernel.backends().len() == clients.len());
        assert_eq!(full.count(), size.min(MAX_HOMES));
    }
}
