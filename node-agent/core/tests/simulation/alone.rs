//! The election without replication, and replication without an election.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ulb_core::desired::{Cluster, Config, HandOffKeys, Roles};
use ulb_core::election::{Election, RESTART_GRACE, Readiness};
use ulb_core::peer::Copied;
use ulb_core::portable::{Association, SnatMapping, group_identities};
use ulb_core::replication::{ReplicatedGroups, Replicator};
use ulb_core::snat::CommonPorts;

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

fn start(config: &Config, now: Instant) -> Election {
    let this_node = config.cluster.as_ref().unwrap().this_node.clone();
    let mut election = Election::new(this_node, Roles::default(), RESTART_GRACE, now);
    election.configure(config);
    election.admit([VIP]);
    election.set_readiness([(ANNOUNCED.into(), Readiness::Programmed)].into(), now);
    election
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
    let mut elections = [0, 1].map(|node| start(&config(node), now));
    let announces = |election: &Election| election.result().roles.announced.contains(&VIP);

    run(&mut elections, &[0, 1], &mut now);
    assert_ne!(announces(&elections[0]), announces(&elections[1]));

    let standby = usize::from(announces(&elections[0]));
    run(&mut elections, &[standby], &mut now);
    assert!(announces(&elections[standby]));
}

#[test]
fn a_leader_keeps_the_lasting_ports_for_as_long_as_it_is_a_candidate() {
    let with_snat = |this_node, nodes| {
        let mut config = config(this_node);
        config.balancers.values_mut().for_each(|it| Arc::make_mut(it).snat = [VIP].into());
        let cluster = Arc::make_mut(config.cluster.as_mut().unwrap());
        cluster.nodes = (0..nodes).map(|node| (name(node), Vec::new())).collect();
        config
    };
    let mut now = Instant::now();
    let mut elections = [0, 1].map(|node| start(&with_snat(node, 2), now));
    let mut common_among = |nodes| {
        (0..2).for_each(|node| elections[node].configure(&with_snat(node, nodes)));
        (0..3).for_each(|_| run(&mut elections, &[0, 1], &mut now));
        BTreeSet::from_iter(elections.iter().map(|it| it.result().roles.port_shares[ANNOUNCED].common))
    };
    for (nodes, leaders) in [(2, CommonPorts::All), (3, CommonPorts::Lasting), (2, CommonPorts::All)] {
        assert_eq!(common_among(nodes), [CommonPorts::None, leaders].into(), "among {nodes}");
    }

    let common = |election: &Election| election.result().roles.port_shares[ANNOUNCED].common;
    let leader = usize::from(common(&elections[0]) == CommonPorts::None);
    let mut deselected = with_snat(leader, 2);
    let only_other = Some([name(1 - leader)].into());
    deselected.balancers.values_mut().for_each(|it| Arc::make_mut(it).ingress_nodes.clone_from(&only_other));
    for config in [deselected, with_snat(leader, 2)] {
        elections[leader].configure(&config);
        run(&mut elections, &[leader], &mut now);
        assert_eq!(common(&elections[leader]), CommonPorts::None);
    }
}

#[test]
fn a_copy_whose_snat_address_is_unknown_waits_and_then_gives_its_client_the_backend() {
    let mut copy = SimulatedKernel { backends: [1].into(), ..Default::default() };
    let groups = ReplicatedGroups::new(&config(0), &Roles::default());
    let client = (group_identities(ANNOUNCED)[0], ([100, 64, 0, 1], 7).into());
    copy.forward(client, 1, (1000, 3));
    let plain = copy.table.take()[&client];
    let snat = Some(SnatMapping { mapped: ([10, 0, 0, 200], 1024).into(), made_at: 1000 });

    let mut replicator = Replicator::default();
    let entry = replicator.entry(Association { snat, ..plain }, &groups);
    replicator.receive(&[entry], (&copy, &groups, 1000)).unwrap();
    for (tick, held) in [(1005, None), (1015, Some(plain))] {
        assert!(!replicator.retry((&copy, &groups, tick)).unwrap().catch_up_again);
        assert_eq!(copy.get(client), held);
    }
    copy.has_snat_address = true;
    assert!(replicator.retry((&copy, &groups, 1016)).unwrap().catch_up_again);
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
