//! Stage 3: accepts or refuses each balancer, by its namespace's grant, by what the cluster reserves,
//! by what the agents can run, and by its conflicts with older balancers.

mod conflicts;
mod features;
mod grants;
mod reserved;
mod sharing;

use ulb_crds::config::{BalancerConfig, Feature};

use self::conflicts::Claims;
use self::features::MissingFeatures;
use self::sharing::Owners;
use super::allocate::{Addresses, Allocation};
use super::fault::Fault;
use super::inputs::Inputs;
use super::intent::{BalancerSpec, Intent};
use super::peers::{PeerConfigs, check_bfd_ports};
use super::plan::Assignment;
use super::reserved::ReservedRanges;

pub struct Admission<'a> {
    pub intent: &'a Intent,
    pub vni: u32,
    pub assignment: Option<Assignment>,
    pub result: AdmissionResult<'a>,
}

pub enum AdmissionResult<'a> {
    Accepted(&'a BalancerSpec, Addresses),
    /// The current spec is refused. The config that ran before goes on if it still passes every check.
    Refused {
        fault: Fault,
        fallback: Option<(&'a BalancerConfig, Addresses)>,
    },
}

/// Of two allocations that conflict, the earlier one in the list wins.
pub fn admit<'a>(
    allocations: Vec<Allocation<'a>>,
    reserved: &ReservedRanges,
    peers: &PeerConfigs,
    Inputs { world, settings, agents, .. }: Inputs<'_>,
) -> Vec<Admission<'a>> {
    let missing = MissingFeatures::new(world, agents);
    let mut owners = Owners::new(&allocations);
    let mut claims = Claims::default();
    let mut check =
        |intent: &'a Intent, config: &BalancerConfig, other_ports: &'a [_], addresses: &Addresses| {
            grants::check(settings, intent.is_tenant, addresses, config)?;
            reserved::check_addresses(reserved, addresses)?;
            reserved::check_node_ports(&settings.reserved_node_ports, addresses, &config.ports)?;
            check_bfd_ports(peers, addresses, &config.ports)?;
            // Neither a pool nor a node lends a SNAT address.
            let all = config.snat_addresses.iter().copied().collect();
            let snat = Addresses { all, namespace: config.namespace.clone(), ..Addresses::default() };
            grants::check_snat(settings, intent.is_tenant, &snat)?;
            reserved::check_addresses(reserved, &snat)?;
            reserved::check_snat(world, &snat.all)?;
            claims.claim(intent, addresses, &config.ports, other_ports, &snat)
        };
    let admission = |allocation| {
        let Allocation { intent, vni, assignment, requested, fallback } = owners.complete(allocation);
        let accepted = requested.and_then(|(spec, addresses)| {
            let for_addresses = [
                intent.pool_request().map(|_| Feature::Pools),
                addresses.takes_over.as_ref().map(|_| Feature::TakeOver),
                addresses.placement.routing().map(|_| Feature::Routing),
            ];
            missing.check(spec.draft.features().chain(for_addresses.into_iter().flatten()))?;
            check(intent, &spec.draft, &spec.other_ports, &addresses)?;
            Ok(AdmissionResult::Accepted(spec, addresses))
        });
        let fallback = fallback.map(|(config, mut addresses)| {
            // An earlier config follows its pool, but not into a mode that an agent would not announce.
            if missing.check(addresses.placement.routing().map(|_| Feature::Routing).into_iter()).is_err() {
                addresses.placement.announce = Some(config.announcement());
            }
            (config, addresses)
        });
        let result = accepted.unwrap_or_else(|fault| AdmissionResult::Refused {
            fault,
            fallback: fallback.filter(|(config, addresses)| check(intent, config, &[], addresses).is_ok()),
        });
        let admission = Admission { intent, vni, assignment, result };
        owners.note(&admission);
        admission
    };
    allocations.into_iter().map(admission).collect()
}
