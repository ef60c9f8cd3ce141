//! For which of a routed scope's addresses this node may draw packets.

use std::net::IpAddr;

use super::Election;
use super::standing::Standing;
use crate::desired::Homes;
use crate::election::rules::View;
use crate::election::scope::Scope;
use crate::election::status::{Candidacy, Fitness};

impl Election {
    /// A route goes only once a fitter node's is out. Stopping is no reason, since the kernel forwards on.
    pub(super) fn routable_in(
        &self,
        scope: &Scope,
        standing: &Standing,
        view: &View,
        own: &Candidacy,
        homes: &Homes,
    ) -> Vec<IpAddr> {
        let is_former_ingress = scope.uids().any(|uid| self.former_ingress.contains(uid));
        if !standing.can_forward() || !scope.is_ingress && !is_former_ingress {
            return Vec::new();
        }
        let fitness = if scope.is_ingress { standing.willingness(self.leaving) } else { Fitness::Unfit };
        // A node that is no candidate has no copies to wait for. It sends every client's packets to their home.
        let may_start = scope.is_ingress
            && if standing.is_candidate {
                own.ready
            } else {
                !standing.is_pending() && !homes.nodes.is_empty()
            };
        let is_routable = |address: &&IpAddr| {
            (may_start || self.result.routable.addresses.contains(address))
                && !view.is_routed_by_fitter(address, fitness)
        };
        scope.routed.iter().filter(is_routable).copied().collect()
    }
}
