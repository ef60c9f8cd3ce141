//! Which of a group's backends take new clients, and in which shares.

use crate::desired::{Backend, BackendState, Balancer};
use crate::picks::Share;

/// One share for each Service that takes new clients, and one without backends for each part that is dropped. A
/// balancer that is not split has one share. Each backend is given as its place in `backends`.
pub(super) fn of(balancer: &Balancer, backends: &[&Backend]) -> Vec<Share<usize>> {
    let weighted = || (0..backends.len()).filter(|&place| balancer.gives_weight_to(backends[place]));
    let best_of_all = best(weighted(), backends);
    let Some(split) = &balancer.split else { return vec![Share { weight: 1, backends: best_of_all }] };

    let mut shares = Vec::new();
    for (index, service) in split.services.iter().enumerate() {
        let is_listed = |&place: &usize| backends[place].services.contains(index);
        // A draining pod is worse than another Service's ready one, but better than a drop.
        let takers = if split.drops_unserved {
            best(weighted().filter(is_listed), backends)
        } else {
            best_of_all.iter().copied().filter(is_listed).collect()
        };
        if split.drops_unserved || !takers.is_empty() {
            shares.push(Share { weight: service.weight, backends: takers });
        }
    }
    shares.push(Share { weight: split.dropped_weight, backends: Vec::new() });
    shares.retain(|share| share.weight > 0);
    shares
}

/// The candidates of the best rank, so that draining backends, or those that lack a port, are used only when
/// there is nothing better.
fn best(candidates: impl Iterator<Item = usize> + Clone, backends: &[&Backend]) -> Vec<usize> {
    let best = candidates.clone().filter_map(|place| rank(backends[place])).min();
    candidates.filter(|&place| best.is_some() && rank(backends[place]) == best).collect()
}

/// Lower is better. `None` takes no new clients.
fn rank(backend: &Backend) -> Option<(BackendState, usize)> {
    let lacking = backend.ports.iter().filter(|port| port.is_none()).count();
    (backend.state < BackendState::Lingering && lacking < backend.ports.len())
        .then_some((backend.state, lacking))
}

#[cfg(test)]
mod tests {
    use BackendState::{Draining, Lingering, Ready};

    use super::*;
    use crate::desired::{Place, Service, Split};

    /// Takes each backend's state and Services. Returns each share's weight and backends.
    fn shares(split: Split, backends: &[(BackendState, &[usize])]) -> Vec<(u32, Vec<usize>)> {
        let backend = |&(state, services): &(_, &[usize])| Backend {
            identity: String::new(),
            name: String::new(),
            address: [10, 0, 0, 1].into(),
            place: Place::Outside,
            state,
            ports: vec![Some(53)],
            weight: 1,
            services: services.iter().copied().collect(),
            server_id: None,
            holder: None,
        };
        let backends: Vec<_> = backends.iter().map(backend).collect();
        let balancer = Balancer { split: Some(split), ..Balancer::default() };
        of(&balancer, &Vec::from_iter(&backends)).into_iter().map(|it| (it.weight, it.backends)).collect()
    }

    fn balancer(weights: [u32; 2]) -> Split {
        Split {
            services: weights.map(|weight| Service { name: String::new(), weight }).into(),
            ..Split::default()
        }
    }

    fn route(weights: [u32; 2], dropped_weight: u32) -> Split {
        Split { dropped_weight, drops_unserved: true, ..balancer(weights) }
    }

    #[test]
    fn a_pod_in_two_services_has_a_part_of_both_shares() {
        let found = shares(balancer([9, 1]), &[(Ready, &[0]), (Ready, &[0, 1])]);
        assert_eq!(found, [(9, vec![0, 1]), (1, vec![1])]);
    }

    #[test]
    fn a_service_with_no_ready_pod_leaves_its_share_to_the_others() {
        for state in [Draining, Lingering] {
            assert_eq!(shares(balancer([9, 1]), &[(state, &[0]), (Ready, &[1])]), [(1, vec![1])]);
        }
    }

    #[test]
    fn a_service_of_weight_0_is_no_substitute() {
        assert_eq!(shares(balancer([9, 0]), &[(Draining, &[0]), (Ready, &[1])]), [(9, vec![0])]);
        assert_eq!(shares(balancer([9, 0]), &[(Lingering, &[0]), (Ready, &[1])]), []);
    }

    #[test]
    fn a_route_drops_the_shares_that_no_pod_serves_but_uses_a_draining_pod() {
        let found = shares(route([7, 2], 1), &[(Lingering, &[0]), (Ready, &[1])]);
        assert_eq!(found, [(7, vec![]), (2, vec![1]), (1, vec![])]);
        assert_eq!(
            shares(route([7, 2], 0), &[(Draining, &[0]), (Ready, &[1])]),
            [(7, vec![0]), (2, vec![1])]
        );
    }
}
