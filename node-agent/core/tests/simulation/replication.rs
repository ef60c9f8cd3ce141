//! Whether the tables come to agree.

use ulb_core::peer::Protocol;
use ulb_core::replication::MAX_BATCH;
use ulb_layout::learned_ids::{LearnedId, LearnedIds};

use crate::network::LinkQuality;
use crate::world::{ANNOUNCED, ROUTED, Simulation, name};

impl Simulation {
    /// Lets the clients fall silent, and checks that every home has the same backend for each.
    pub fn assert_converges(&mut self) {
        (self.quality, self.traffic) = (LinkQuality::GOOD, (0, 0));
        self.run(5.0);
        // Among hundreds of nodes, one would now and then lose enough heartbeats to take a home for dead.
        self.quality.lost = 0;
        self.run(3.0);
        self.quality = LinkQuality::GOOD;
        assert_eq!(self.agreed_homes(ANNOUNCED), [name(self.sole_announcer())].into());
        self.assert_each_address_has_one_announcer();
        let homes = self.agreed_homes(ROUTED);
        let selected = self.config.balancers[ROUTED].ingress_nodes.as_ref();
        assert_eq!(homes.len(), selected.map_or(self.nodes.len(), |nodes| nodes.len()).min(16));
        let tables: Vec<_> =
            homes.iter().map(|it| self.nodes[crate::world::index(it)].kernel.backends()).collect();
        assert!(tables[0].len() > 10);
        for table in &tables {
            let differs = |(client, backend): &(_, &u64)| tables[0].get(*client) != Some(*backend);
            assert_eq!((table.iter().find(differs), table.len()), (None, tables[0].len()));
        }
    }

    /// `pause` bounds the time after each fault, in tenths of a second.
    pub fn assert_recovers(&mut self, faults: usize, pause: u64) {
        for _ in 0..faults {
            self.inject_any_fault();
            self.run(self.roll(pause) as f64 / 10.0);
        }
        self.mend_all();
        self.run(3.0);
        self.assert_converges();
    }
}

#[test]
fn after_any_faults_there_is_one_announcer_and_one_backend_for_each_client() {
    // Raise it after a change to the rules.
    let seeds = std::env::var("ULB_TEST_SEEDS").map_or(24, |seeds| seeds.parse().unwrap());
    let mut moves = 0;
    for seed in 0..seeds {
        let mut world = Simulation::new(if seed == 0 { 20 } else { 2 + seed as usize % 4 }, seed);
        world.quality = if seed % 2 == 0 { LinkQuality::GOOD } else { LinkQuality::BAD };
        world.speaks_version_1 = (seed % 3 == 2).then_some(0);
        world.assert_recovers(10, 30);
        moves += world.moves;
    }
    assert!(moves > 0, "no two nodes ever disagreed, so nothing was tested");
}

#[test]
fn five_hundred_nodes_recover_from_faults_on_a_bad_network() {
    let mut world = Simulation::new(500, 1);
    world.quality = LinkQuality::BAD;
    world.assert_recovers(12, 8);
}

#[test]
fn healing_a_partition_moves_no_client_that_came_to_the_announced_address_meanwhile() {
    for seed in 0..8 {
        let mut world = Simulation::new(3, seed);
        let (announcer, cut_off) = (world.sole_announcer(), world.any_node());
        world.nodes[cut_off].side = 1;
        world.run(3.0);
        assert_eq!(world.announcers(crate::world::VIP).len(), 2);
        // The clients are with the node that announced first, which will lose.
        (world.announcer, world.traffic) = (Some(announcer), (0, 2));
        world.run(3.0);

        let [group, _] = ulb_core::portable::group_identities(ANNOUNCED);
        let meanwhile: Vec<_> = world.nodes[announcer].kernel.backends().into_iter().collect();
        let elsewhere = world.nodes.iter().find(|node| node.side != world.nodes[announcer].side).unwrap();
        let news: Vec<_> =
            meanwhile.iter().filter(|(it, _)| it.0 == group && elsewhere.kernel.get(*it).is_none()).collect();
        assert!(!news.is_empty());
        (world.nodes[cut_off].side, world.traffic) = (0, (0, 0));
        for _ in 0..30 {
            world.run(0.1);
            news.iter().for_each(|(client, backend)| assert_eq!(world.send(*client), Some(*backend)));
        }
        assert_eq!(world.announcer, Some(world.sole_announcer()));
        world.assert_converges();
    }
}

#[test]
fn a_backend_that_loses_its_client_to_a_conflict_or_to_forget_has_its_reply_records_revoked() {
    let mut world = Simulation::new(3, 0);
    (world.traffic, world.nodes[2].side) = ((0, 0), 1);
    world.run(3.0);
    let [group, _] = ulb_core::portable::group_identities(ROUTED);
    let client = (group, "100.64.0.1:7".parse().unwrap());
    let clock = (world.tick(), world.config.balancers[ROUTED].period_shift());
    let picks = [(0, 1), (2, 2)].map(|(node, pick)| world.nodes[node].kernel.forward(client, pick, clock));
    world.nodes[2].side = 0;
    world.run(8.0);
    let ended = |world: &Simulation| -> std::collections::BTreeSet<_> {
        world.nodes.iter().flat_map(|node| &node.kernel.ended).map(|it| it.backend).collect()
    };
    let winner = world.nodes[1].kernel.get(client).unwrap().backend;
    assert!(picks.iter().all(|pick| *pick == winner || ended(&world).contains(pick)));

    world.nodes.iter_mut().for_each(|node| node.kernel.ended.clear());
    world.forget(0, client);
    world.run(2.0);
    assert_eq!(ended(&world), [winner].into());
}

#[test]
fn a_node_that_missed_a_removal_does_not_bring_the_association_back() {
    let mut world = Simulation::new(3, 0);
    world.run(3.0);
    world.traffic = (0, 0);
    world.run(1.0);
    world.nodes[2].side = 1;
    world.run(3.0);
    let clients: Vec<_> = world.clients.keys().copied().collect();
    let (gone, back) = (clients[0], clients[1]);
    let backend = world.clients[&back];
    [gone, back].into_iter().for_each(|client| world.forget(0, client));
    world.run(1.0);
    // One of them returns at once, and gets the backend that it had.
    let clock = (world.tick(), world.config.balancers[ROUTED].period_shift());
    world.nodes[0].kernel.forward(back, backend, clock);

    world.nodes[2].side = 0;
    world.assert_converges();
    assert_eq!(
        [gone, back].map(|it| world.nodes[2].kernel.get(it).map(|it| it.backend)),
        [None, Some(backend)]
    );
}

#[test]
fn moves_reach_all_nodes_and_one_that_missed_them_does_not_undo_them() {
    let mut world = Simulation::new(3, 0);
    world.run(10.0);
    world.traffic = (0, 0);
    world.run(1.0);
    world.nodes[2].side = 1;
    world.run(0.3);
    // The second round takes each client back to a backend that has a tombstone for it.
    for _ in 0..2 {
        let mut wanted = world.nodes[0].kernel.backends();
        for (client, backend) in &mut wanted {
            *backend = 9 - *backend;
            world.move_client(0, *client, *backend);
        }
        world.run(3.0);
        let ended = std::mem::take(&mut world.nodes[1].kernel.ended).len();
        assert!(wanted.len() > 10 && ended >= wanted.len(), "{ended} of {} were revoked", wanted.len());
        world.nodes[2].side = 0;
        world.assert_converges();
        for node in &world.nodes {
            assert!(wanted.iter().all(|(client, backend)| node.kernel.backends()[client] == *backend));
        }
    }
}

#[test]
fn a_moved_clients_id_leads_to_its_new_backend_on_no_node() {
    let mut world = Simulation::new(3, 0);
    world.traffic = (0, 0);
    world.run(10.0);
    let [group, _] = ulb_core::portable::group_identities(ROUTED);
    let client = (group, ([100, 64, 0, 1], 1).into());
    let clock = (world.tick(), world.config.balancers[ROUTED].period_shift());
    let ids = |is_contested| LearnedIds::NONE.with(LearnedId::new(7).unwrap(), is_contested);
    world.nodes[0].kernel.forward(client, 3, clock);
    world.run(3.0);
    for node in &mut world.nodes {
        node.kernel.table.get_mut().get_mut(&client).unwrap().ids = ids(false);
    }
    world.move_client(0, client, 4);
    // The simulated network speaks a version that has no ids.
    for batch in world.removals_for_catch_up(0) {
        (1..3).for_each(|follower| world.receive(follower, &batch, Protocol::V3));
    }
    for node in &world.nodes {
        assert_eq!(node.kernel.get(client).map(|it| (it.backend, it.ids)), Some((4, ids(true))));
    }
}

#[test]
fn each_batch_of_a_catch_up_leaves_a_moved_client_on_its_old_backend_or_its_new_one() {
    let mut world = Simulation::new(2, 0);
    world.traffic = (0, 0);
    world.run(1.0);
    let [group, _] = ulb_core::portable::group_identities(ROUTED);
    let clients = Vec::from_iter((1..=600).map(|port| (group, ([100, 64, 0, 1], port).into())));
    let clock = (world.tick(), world.config.balancers[ROUTED].period_shift());
    for client in &clients {
        world.nodes[0].kernel.forward(*client, 3, clock);
        world.nodes[1].kernel.forward(*client, 3, clock);
        // Three tombstones for each, and the one for the follower's copy comes last.
        [1, 2, 4].into_iter().for_each(|backend| world.move_client(0, *client, backend));
    }
    let backend = |world: &Simulation, client| world.nodes[1].kernel.get(client).map(|it| it.backend);
    let batches = world.removals_for_catch_up(0);
    assert!(batches.len() > 1 && batches.iter().all(|batch| batch.len() <= MAX_BATCH));
    for batch in batches {
        world.receive(1, &batch, Protocol::V3);
        assert!(clients.iter().all(|client| matches!(backend(&world, *client), Some(3 | 4))));
        let mut named = batch.iter().map(|entry| (group, entry.association.client));
        assert!(named.all(|client| backend(&world, client) == Some(4)));
    }
    assert!(clients.iter().all(|client| backend(&world, *client) == Some(4)));
}

#[test]
fn a_removal_that_is_replayed_to_a_new_agent_does_not_take_a_client_that_has_returned() {
    let mut world = Simulation::new(2, 0);
    world.run(1.0);
    (world.quality.lost, world.traffic) = (0, (0, 0));
    world.run(1.0);
    let (&client, &backend) = world.clients.first_key_value().unwrap();
    world.forget(0, client);
    let clock = (world.tick(), world.config.balancers[ROUTED].period_shift());
    world.nodes[0].kernel.forward(client, backend, clock);
    world.run(1.0);

    world.start_agent(1);
    world.run(2.0);
    assert_eq!(world.nodes[1].kernel.backends(), world.clients);
}

#[test]
fn copies_wait_for_a_backend_that_the_node_learns_of_late() {
    for seconds in [2.0, 15.0] {
        let mut world = Simulation::new(3, 0);
        let late = (world.sole_announcer() + 1) % 3;
        world.set_leaving([late]);
        world.run(1.0);
        (world.quality.lost, world.traffic) = (0, (0, 3));
        world.nodes[late].kernel.backends.remove(&1);
        world.run(2.0);
        world.traffic = (0, 0);
        world.run(seconds);
        assert_ne!(world.nodes[late].kernel.backends(), world.clients);
        world.nodes[late].kernel.backends.insert(1);
        world.run(1.0);
        assert_eq!(world.nodes[late].kernel.backends(), world.clients);
    }
}

#[test]
fn a_catch_up_between_equal_tables_sends_nothing() {
    let mut world = Simulation::new(4, 0);
    world.run(20.0);
    (world.quality.lost, world.traffic) = (0, (0, 0));
    world.run(2.0);
    world.caught_up_entries.set(0);
    world.streams.clear();
    world.run(2.0);
    assert_eq!((world.streams.len(), world.caught_up_entries.get()), (12, 0));
}
