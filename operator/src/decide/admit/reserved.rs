//! Keeps a balancer off the addresses and ports that the cluster itself uses.

use std::net::IpAddr;

use ipnet::IpNet;
use ulb_crds::FaultReason;
use ulb_crds::config::PortConfig;

use crate::decide::allocate::Addresses;
use crate::decide::fault::Fault;
use crate::decide::reserved::ReservedRanges;
use crate::settings::PortRange;
use crate::world::World;

pub fn check_addresses(reserved: &ReservedRanges, addresses: &Addresses) -> Result<(), Fault> {
    // A node's own address is exempt: it lies in a reserved range where pods share the nodes' subnet.
    match addresses
        .floating()
        .find_map(|address| Some((address, reserved.find(IpNet::from(address).into())?)))
    {
        Some((address, (range, whose))) => Err(Fault::new(
            FaultReason::ReservedAddress,
            format!("{address} lies in {range}, which belongs to {whose}. Use an address outside it."),
        )),
        None => Ok(()),
    }
}

/// SNAT takes all of an address's ports.
pub fn check_snat(world: &World, addresses: &[IpAddr]) -> Result<(), Fault> {
    let owner = |address| world.nodes.iter().find(|(_, node)| node.addresses.contains(address));
    match addresses.iter().find_map(|address| Some((address, &owner(address)?.0.name))) {
        Some((address, node)) => Err(Fault::new(
            FaultReason::ReservedAddress,
            format!("{address} is node {node}'s own address. Give snat an unused one."),
        )),
        None => Ok(()),
    }
}

pub fn check_node_ports(
    reserved: &[PortRange],
    addresses: &Addresses,
    ports: &[PortConfig],
) -> Result<(), Fault> {
    let reserved = ports.iter().find_map(|port| {
        let lowest_shared = |range: &PortRange| {
            let candidate = port.port.max(*range.0.start());
            (range.0.contains(&candidate) && port.range().contains(&candidate)).then_some(candidate)
        };
        reserved.iter().filter_map(lowest_shared).min()
    });
    match addresses.node_owned.first_key_value().zip(reserved) {
        Some(((address, node), port)) => Err(Fault::new(
            FaultReason::ReservedPort,
            format!(
                "{address} is node {node}'s own address, where the cluster needs UDP port {port}. Use \
                 another port or address, or see the chart's reserved.nodePorts."
            ),
        )),
        None => Ok(()),
    }
}
