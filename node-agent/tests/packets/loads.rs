//! The programs' pick under `LeastAssociations`.

use std::collections::BTreeMap;
use std::ops::Range;

use ulb_core::desired::{Algorithm, Backend, BackendState, Balancer, Service, Split};
use ulb_core::level::Census;
use ulb_core::level::loads::{self, Pickers};
use ulb_layout::loads::LoadKey;

use crate::rig::{Datagram, Rig, in_each_mode, with_xdp};

fn least(rig: &Rig, backends: &[Backend]) -> Balancer {
    Balancer { algorithm: Algorithm::LeastAssociations, ..rig.family.balancer(backends) }
}

/// As the agent does, for backends that have these many clients.
fn write_loads(rig: &Rig, counts: &[(&Backend, usize)]) {
    let (placed, mut census) = (rig.placed(), Census::default());
    for (backend, count) in counts {
        (0..*count).for_each(|_| census.add(rig.backend_id(backend)));
    }
    let (group, shares) = (placed.groups[0].id, placed.shares(&placed.groups[0]));
    for (number, part) in (0..).zip(loads::parts(&shares, &census, Pickers { homes: 1, seed: 0 })) {
        rig.maps().loads.put(&LoadKey::new(group, loads::scheduler(&shares), number), &part).unwrap();
    }
}

/// How many of these clients each backend gets.
fn spread(rig: &Rig, clients: Range<u16>, backends: &[Backend]) -> Vec<usize> {
    rig.empty_tables();
    clients.for_each(|number| _ = rig.send(&Datagram::new(rig.family.client(number), rig.family.vip(0))));
    let mut counts = BTreeMap::<_, usize>::new();
    rig.associations().iter().for_each(|(_, value)| *counts.entry(value.backend()).or_default() += 1);
    backends.iter().map(|backend| counts.get(&rig.backend_id(backend)).copied().unwrap_or(0)).collect()
}

#[test]
fn the_least_of_many_is_found_and_loads_from_before_a_change_are_not_used() {
    in_each_mode(|rig, family| {
        let mut pods = Vec::from_iter((0..37).map(|number| family.remote_pod(number)));
        rig.program(&[least(rig, &pods)]);
        write_loads(rig, &Vec::from_iter(pods.iter().zip((0..37).map(|number| number % 3))));
        assert_eq!(spread(rig, 0..38, &pods), Vec::from_iter((0..37).map(|number| 2 - number % 3)));

        write_loads(rig, &Vec::from_iter(pods[1..].iter().map(|pod| (pod, 50))));
        pods[0].state = BackendState::Draining;
        rig.program(&[least(rig, &pods)]);
        assert_eq!(spread(rig, 0..36, &pods[1..]), [1; 36]);
    });
}

#[test]
fn each_service_keeps_its_share_of_new_clients() {
    with_xdp(|rig, family| {
        let pod = |(number, service)| Backend {
            services: [service].into_iter().collect(),
            ..family.remote_pod(number)
        };
        let pods = [(0, 0), (1, 0), (2, 1)].map(pod);
        let services = [9, 1].map(|weight| Service { name: weight.to_string(), weight }).into();
        rig.program(&[Balancer { split: Some(Split { services, ..Split::default() }), ..least(rig, &pods) }]);
        write_loads(rig, &[(&pods[0], 1000)]);
        let counts = spread(rig, 0..200, &pods);
        assert!(counts[0] == 0 && counts[2].abs_diff(20) <= 2, "{counts:?}");
    });
}
