//! BFD and a balancer can't both have a port of a node's own address. Whichever runs there keeps it, whatever its
//! age, so that no edit of one breaks the other's traffic.

use ulb_crds::FaultReason;
use ulb_crds::config::{BalancerConfig, BgpPeerConfig, PortConfig};

use super::PeerConfigs;
use crate::decide::allocate::Addresses;
use crate::decide::fault::Fault;
use crate::decide::plan::PreviousConfigs;

/// For one hop (RFC 5881), and for several (RFC 5883).
const PORTS: [u16; 2] = [3784, 4784];

/// The running balancers that have one of the ports on nodes' own addresses, each with that port.
pub struct PortHolders<'a>(Vec<(&'a BalancerConfig, u16)>);

impl<'a> PortHolders<'a> {
    pub fn new(balancers: &PreviousConfigs<'a>) -> Self {
        let on_nodes = balancers.values().filter(|config| !config.address_owners.is_empty());
        let mut holders = Vec::from_iter(on_nodes.filter_map(|&it| Some((it, bfd_port(&it.ports)?))));
        holders.sort_by_key(|(config, _)| &config.uid);
        Self(holders)
    }

    /// `before` is the config that this one would replace.
    pub fn check(&self, peer: &BgpPeerConfig, before: Option<&BgpPeerConfig>) -> Result<(), Fault> {
        let starts_on = |node: &&String| runs_bfd(peer, node) && !before.is_some_and(|it| runs_bfd(it, node));
        for (BalancerConfig { namespace, name, address_owners, .. }, port) in &self.0 {
            if let Some(node) = address_owners.values().find(starts_on) {
                let message = format!(
                    "BFD needs UDP port {port}, which the balancer {namespace}/{name} serves on node {node}'s own \
                     address. Give that balancer another port or address, or remove spec.bfd."
                );
                return Err(Fault::new(FaultReason::Conflict, message));
            }
        }
        Ok(())
    }
}

/// Refuses a balancer that asks for one of the ports on a node where BFD runs.
pub fn check_ports(peers: &PeerConfigs, addresses: &Addresses, ports: &[PortConfig]) -> Result<(), Fault> {
    let Some(port) = bfd_port(ports) else { return Ok(()) };
    for (address, node) in &addresses.node_owned {
        if let Some((peer, _)) = peers.iter().find(|(_, peer)| runs_bfd(peer, node)) {
            let message = format!(
                "{address} is node {node}'s own address, where BFD to the BgpPeer {peer} needs UDP port {port}. Use \
                 another port or address."
            );
            return Err(Fault::new(FaultReason::ReservedPort, message));
        }
    }
    Ok(())
}

fn bfd_port(ports: &[PortConfig]) -> Option<u16> {
    PORTS.into_iter().find(|wanted| ports.iter().any(|port| port.range().contains(wanted)))
}

fn runs_bfd(peer: &BgpPeerConfig, node: &str) -> bool {
    peer.bfd.is_some() && peer.selects(node)
}
