//! The election without replication, and replication without an election.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ulb_core::desired::{Cluster, Config, HandOffKeys, Roles};
use ulb_core::election::{Election, RESTART_GRACE, Readiness};
use ulb_core::peer::Copied;
use ulb_core::portable::group_identities;
use ulb_core::replication::{ReplicatedGroups, Replicator};

use crate::kernel::SimulatedKernel;
use crate::world::{ANNOUNCED, VIP, balancer, name};

fn config(this_node: usize) -> Config {
    let cluster = Cluster {
        this_node: name(this_node),
        nodes: (0..2).map(|node| (name(node), Vec::new())).collect(),
        keys: HandOffKeys { current: [0; 16], other: None },
        inside: Vec::new(),
        leaving: BTreeSet::new(),
        without_agent: BTreeSet::new(),
        has_pods: true,
    };
    Config {
        balancers: [balancer(ANNOUNCED, &[VIP], true)].into(),
        cluster: Some(cluster.into()),
        ..Config::default()
    }
}

/// Lets the `running` nodes exchange heartbeats for three seconds. With nothing to copy, each copy that the
/// election asks for is complete at once.
fn run(elections: &mut [Election; 2], running: &[usize], now: &mut Instant) {
    for _ in 0..30 {
        *now += Duration::from_millis(100);
        for &node in running {
            let peer = 1 - node;
            if running.contains(&peer) {
                let status = Arc::clone(&elections[peer].result().status);
                elections[node].hear(&name(peer), &status, *now);
            }
            for (peer, source) in elections[node].result().sources.clone() {
                elections[node].note_copied(Copied {
                    peer,
                    epoch: source.epoch,
                    balancers: source.balancers,
                });
            }
            elections[node].step(*now);
        }
    }
}

#[test]
fn an_election_without_replication_has_one_leader_and_fails_over() {
    let mut now = Instant::now();
    let mut elections = [0, 1].map(|node| {
        let mut election = Election::new(name(node), Roles::default(), RESTART_GRACE, now);
        election.configure(&config(node));
        election.admit([VIP]);
        election.set_readiness([(ANNOUNCED.into(), Readiness::Programmed)].into(), now);
        election
    });
    let announces = |election: &Election| election.result().roles.announced.contains(&VIP);

    run(&mut elections, &[0, 1], &mut now);
    assert_ne!(announces(&elections[0]), announces(&elections[1]));

    let standby = usize::from(announces(&elections[0]));
    run(&mut elections, &[standby], &mut now);
    assert!(announces(&elections[standby]));
}

#[test]
fn replication_without_an_election_copies_a_table() {
    let [mut source, copy] =
        [0, 1].map(|_| SimulatedKernel { backends: [1, 2].into(), ..Default::default() });
    let groups = ReplicatedGroups::new(&config(0), &Roles::default());
    let ([group, _], tick) = (group_identities(ANNOUNCED), 1000);
    for port in 0..10 {
        source.forward((group, ([100, 64, 0, 1], port).into()), 1 + u64::from(port % 2), (tick, 3));
    }

    let sender = Replicator::default();
    let entries: Vec<_> = source.reports.iter().map(|(report, _)| sender.entry(*report, &groups)).collect();
    Replicator::default().receive(&entries, (&copy, &groups, tick)).unwrap();
    assert_eq!(copy.backends().len(), 10);
    assert_eq!(copy.backends(), source.backends());
}
