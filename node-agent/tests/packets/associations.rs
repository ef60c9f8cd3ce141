//! Which backend a client gets, and for how long it keeps it.

use std::net::SocketAddr;

use ulb_core::desired::{Affinity, Algorithm, Backend, BackendState, Balancer};

use crate::rig::scene::{SECOND_PORT, socket};
use crate::rig::{Datagram, FIRST_TICK, Family, Fate, Rig, in_each_mode, with_xdp};

fn servers(family: Family, count: u16) -> Vec<Backend> {
    (0..count).map(|number| family.server(number)).collect()
}

fn backends_of(rig: &Rig, clients: std::ops::Range<u16>) -> Vec<SocketAddr> {
    clients.map(|number| rig.backend_of(rig.family.client(number))).collect()
}

#[test]
fn round_robin_gives_each_new_client_the_next_backend() {
    in_each_mode(|rig, family| {
        let servers = servers(family, 3);
        rig.serve(&servers);
        for number in 0..10 {
            let expected = socket(&servers[usize::from(number) % 3]);
            assert_eq!([0, 1].map(|_| rig.backend_of(family.client(number))), [expected; 2]);
        }
    });
}

#[test]
fn maglev_spreads_clients_evenly_and_picks_alike_whatever_the_ids_and_the_order() {
    with_xdp(|rig, family| {
        let mut balancer = Balancer { algorithm: Algorithm::Maglev, ..family.balancer(&servers(family, 4)) };
        rig.program(std::slice::from_ref(&balancer));
        let picks = backends_of(rig, 0..800);
        for server in balancer.backends.iter() {
            let share = picks.iter().filter(|pick| **pick == socket(server)).count();
            assert!((160..=240).contains(&share), "{share} of 800");
        }
        rig.program(&[]);
        rig.empty_tables();
        balancer.backends.reverse();
        rig.program(&[balancer]);
        assert_eq!(backends_of(rig, 0..800), picks);
    });
}

#[test]
fn affinity_by_address_ties_a_clients_ports_together() {
    for (affinity, backends) in [(Affinity::Address, [0, 0, 0]), (Affinity::AddressAndPort, [0, 1, 2])] {
        in_each_mode(|rig, family| {
            rig.program(&[Balancer { affinity, ..family.balancer(&servers(family, 3)) }]);
            for (port, backend) in (1000..).zip(backends) {
                let (client, server) = (SocketAddr::new(family.client(1).ip(), port), family.server(backend));
                assert_eq!(rig.backend_of(client), socket(&server));
                let answer = Datagram::new(socket(&server), client);
                assert_eq!(rig.send(&answer), Fate::leaving_from(family.vip(0), &answer));
            }
        });
    }
}

#[test]
fn one_association_covers_all_ports_and_is_established_by_a_second_packet() {
    in_each_mode(|rig, family| {
        rig.serve(&servers(family, 2));
        let state = |rig: &Rig| {
            rig.associations()
                .iter()
                .map(|(_, value)| (value.tick(), value.established()))
                .collect::<Vec<_>>()
        };
        rig.backend_of(family.client(1));
        assert_eq!(state(rig), [(FIRST_TICK, false)]);
        rig.maps().host.set_tick(FIRST_TICK + 5);
        let second = Datagram::new(family.client(1), (family.vip(0).ip(), SECOND_PORT).into());
        assert_eq!(rig.send(&second), Fate::reaching(&family.server(0), 1, &second));
        assert_eq!(state(rig), [(FIRST_TICK + 5, true)]);
    });
}

#[test]
fn no_association_outlasts_a_change_of_affinity_that_is_undone() {
    // A single host sees each change. A node whose agent was down sees only a later generation.
    let seen = |affinity| vec![(affinity, 0), (Affinity::AddressAndPort, 0)];
    for steps in [seen(Affinity::Address), seen(Affinity::None), vec![(Affinity::AddressAndPort, 3)]] {
        with_xdp(|rig, family| {
            let pods = [family.local_pod(0), family.local_pod(1)];
            rig.serve(&pods);
            assert_eq!(rig.backend_of(family.client(1)), socket(&pods[0]));
            for &(affinity, affinity_generation) in &steps {
                rig.program(&[Balancer { affinity, affinity_generation, ..family.balancer(&pods) }]);
            }
            assert_eq!(rig.backend_of(family.client(1)), socket(&pods[1]), "after {steps:?}");
            let late = Datagram::new(socket(&pods[0]), family.client(1));
            assert_eq!(rig.answer(&pods[0], &late), Fate::Dropped(ulb_layout::DropReason::WrongBackend));
        });
    }
}

#[test]
fn only_a_removed_backends_clients_move() {
    for algorithm in [Algorithm::Maglev, Algorithm::RoundRobin] {
        with_xdp(|rig, family| {
            let mut balancer = Balancer { algorithm, ..family.balancer(&servers(family, 3)) };
            rig.program(std::slice::from_ref(&balancer));
            let before = backends_of(rig, 0..100);

            balancer.backends.insert(0, family.server(3).into());
            rig.restart_planner();
            rig.program(std::slice::from_ref(&balancer));
            assert_eq!(backends_of(rig, 0..100), before);

            let gone = socket(&balancer.backends.remove(1));
            rig.program(&[balancer]);
            for (before, after) in before.into_iter().zip(backends_of(rig, 0..100)) {
                assert_eq!(before != after, before == gone);
            }
            assert_eq!((rig.associations().len(), rig.group_counters().made), (100, 100));
        });
    }
}

#[test]
fn a_backend_that_is_not_ready_keeps_its_clients_and_gets_no_new_ones() {
    for state in [BackendState::Draining, BackendState::Lingering] {
        in_each_mode(|rig, family| {
            let mut servers = servers(family, 2);
            rig.serve(&servers);
            assert_eq!(rig.backend_of(family.client(0)), socket(&servers[0]));
            servers[0].state = state;
            rig.serve(&servers);
            assert_eq!(backends_of(rig, 0..4), [0, 1, 1, 1].map(|index| socket(&servers[index])));
        });
    }
}

#[test]
fn a_new_pod_at_a_dead_pods_address_inherits_neither_clients_nor_reply_records() {
    in_each_mode(|rig, family| {
        let (old, other) = (family.local_pod(0), family.local_pod(1));
        rig.serve(std::slice::from_ref(&old));
        assert_eq!(rig.backend_of(family.client(1)), socket(&old));
        let new = Backend { identity: "new".into(), state: BackendState::Lingering, ..old };
        rig.serve(&[new.clone(), other.clone()]);
        let answer = Datagram::new(socket(&new), family.client(1));
        assert_eq!(rig.answer(&new, &answer), Fate::Passed(answer));
        assert_eq!(rig.backend_of(family.client(1)), socket(&other));
    });
}

#[test]
fn a_server_that_speaks_first_gets_the_client_unless_that_is_a_node_or_a_vip() {
    in_each_mode(|rig, family| {
        let servers = servers(family, 2);
        rig.program(&[Balancer {
            server_initiated: vec!["0.0.0.0/0".parse().unwrap(), "::/0".parse().unwrap()],
            ..family.balancer(&servers)
        }]);
        for node in [family.this_node(), family.other_node()] {
            let datagram = Datagram::new(socket(&servers[1]), (node, 40000).into());
            assert_eq!(rig.send(&datagram), Fate::Passed(datagram));
        }
        let first = Datagram::new(socket(&servers[1]), family.client(1));
        assert_eq!(rig.send(&first), Fate::leaving_from(family.vip(0), &first));
        assert!(matches!(rig.associations()[..], [(_, value)] if value.established()));
        assert_eq!(rig.backend_of(family.client(1)), socket(&servers[1]));

        let pod = family.local_pod(0);
        let server_initiated = vec!["0.0.0.0/0".parse().unwrap(), "::/0".parse().unwrap()];
        rig.program(&[Balancer { server_initiated, ..family.balancer(std::slice::from_ref(&pod)) }]);
        let to_vip = Datagram::new(socket(&pod), family.vip(0));
        assert_eq!(rig.answer(&pod, &to_vip), Fate::Passed(to_vip));
    });
}
