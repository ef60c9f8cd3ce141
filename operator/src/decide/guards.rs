//! Keeps a balancer off the cluster's own traffic, and within its namespace's grant.

use std::fmt::Display;
use std::net::IpAddr;

use ipnet::IpNet;
use ulb_crds::config::{BackendsConfig, BalancerConfig};

use super::{Fault, some_of};
use crate::settings::{Grant, PortRange, Settings};
use crate::world::World;

pub struct Guards<'a> {
    settings: &'a Settings,
    /// Each with the words for it.
    reserved: [(Ranges, &'static str); 3],
}

impl<'a> Guards<'a> {
    pub fn new(world: &World, settings: &'a Settings) -> Self {
        let pods = world.nodes.values().flat_map(|node| &node.pod_ranges).copied();
        // Older clusters don't tell their Service ranges, only the addresses in use.
        let in_use =
            world.services.values().flat_map(|service| &service.cluster_addresses).map(|&a| a.into());
        let services = world.service_ranges.values().flat_map(|ranges| &ranges.0).copied().chain(in_use);
        let reserved = [
            (Ranges::new(pods), "the cluster's pods"),
            (Ranges::new(services), "the cluster's Services"),
            (Ranges::new(settings.reserved_ranges.iter().copied()), "the chart's reserved.ranges"),
        ];
        Self { settings, reserved }
    }

    pub fn check(&self, config: &BalancerConfig) -> Result<(), Fault> {
        if let Some(grant) = self.settings.grant(&config.namespace) {
            check_grant(config, grant)?;
        }
        // Where pods share the nodes' subnet, a node's own address lies in a reserved range.
        let mut vips = config.addresses.iter().filter(|address| !config.address_owners.contains_key(address));
        vips.try_for_each(|&address| self.check_address(address))?;
        self.check_node_ports(config)
    }

    fn check_address(&self, address: IpAddr) -> Result<(), Fault> {
        match self.reserved.iter().find_map(|(ranges, whose)| Some((ranges.find(address)?, whose))) {
            Some((range, whose)) => Err(Fault::new(
                "ReservedAddress",
                format!("{address} lies in {range}, which belongs to {whose}. Use an address outside it."),
            )),
            None => Ok(()),
        }
    }

    fn check_node_ports(&self, config: &BalancerConfig) -> Result<(), Fault> {
        let reserved = config.ports.iter().find_map(|port| {
            let lowest_shared = |range: &PortRange| {
                let candidate = port.port.max(*range.0.start());
                (range.0.contains(&candidate) && port.range().contains(&candidate)).then_some(candidate)
            };
            self.settings.reserved_node_ports.iter().filter_map(lowest_shared).min()
        });
        match config.address_owners.first_key_value().zip(reserved) {
            Some(((address, node), port)) => Err(Fault::new(
                "ReservedPort",
                format!(
                    "{address} is node {node}'s own address, where the cluster needs UDP port {port}. Use \
                     another port or address, or see the chart's reserved.nodePorts."
                ),
            )),
            None => Ok(()),
        }
    }
}

fn check_grant(config: &BalancerConfig, grant: &Grant) -> Result<(), Fault> {
    let servers = match &config.backends {
        BackendsConfig::Static(servers) => servers.as_slice(),
        BackendsConfig::Service { .. } => &[],
    };
    let namespace = &config.namespace;
    let refuse = |what: &dyn Display, granted: &[IpNet], field: &str| {
        let has = if granted.is_empty() { "none".into() } else { some_of(granted, ", ") };
        let message = format!(
            "{what} is not granted to namespace {namespace}, which has {has}. Ask an administrator to add \
             it to the chart's grants.{namespace}.{field}."
        );
        Err(Fault::new("NotGranted", message))
    };
    let check = |address: IpAddr, granted: &[IpNet], field: &str| {
        if granted.iter().any(|range| range.contains(&address)) {
            Ok(())
        } else {
            refuse(&address, granted, field)
        }
    };
    config.addresses.iter().try_for_each(|&address| check(address, &grant.addresses, "addresses"))?;
    servers.iter().try_for_each(|server| check(server.address, &grant.static_backends, "staticBackends"))?;
    // A range may span several granted ones.
    let targets = IpNet::aggregate(&grant.server_initiated);
    match config.server_initiated.iter().find(|&wanted| !targets.iter().any(|range| range.contains(wanted))) {
        Some(wanted) => refuse(wanted, &grant.server_initiated, "serverInitiated"),
        None => Ok(()),
    }
}

/// Sorted, and none inside another.
struct Ranges(Vec<IpNet>);

impl Ranges {
    fn new(ranges: impl Iterator<Item = IpNet>) -> Self {
        let mut ranges: Vec<_> = ranges.map(|range| range.trunc()).collect();
        ranges.sort_unstable_by_key(|range| (range.network(), range.prefix_len()));
        ranges.dedup_by(|later, earlier| earlier.contains(&*later));
        Self(ranges)
    }

    fn find(&self, address: IpAddr) -> Option<IpNet> {
        let after = self.0.partition_point(|range| range.network() <= address);
        self.0[..after].last().copied().filter(|range| range.contains(&address))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_search_finds_what_a_scan_would(ranges in prop::collection::vec((any::<u8>(), 25..=32u8), 0..12)) {
            let address = |last| IpAddr::from([10, 0, 0, last]);
            let ranges: Vec<_> = ranges.iter().map(|&(last, len)| IpNet::new(address(last), len).unwrap()).collect();
            let sorted = Ranges::new(ranges.iter().copied());
            for address in (0..=255).map(address) {
                prop_assert_eq!(sorted.find(address).is_some(), ranges.iter().any(|r| r.contains(&address)));
            }
        }
    }
}
