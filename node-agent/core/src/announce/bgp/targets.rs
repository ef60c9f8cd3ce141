//! The sessions that a host should run.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use ipnet::IpNet;

use super::PORT;
use crate::desired::{BgpPeer, PeerAddress};
use crate::family::Family;
use crate::network::Network;

/// A router. It takes one session from a host, so this also names the session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Endpoint {
    pub address: IpAddr,
    /// The interface of a link-local address.
    pub scope: Option<u32>,
}

impl Endpoint {
    fn new(address: IpAddr, ifindex: u32) -> Self {
        Self { address, scope: is_link_local(address).then_some(ifindex) }
    }

    pub fn socket_address(self) -> SocketAddr {
        match self.address {
            IpAddr::V4(_) => (self.address, PORT).into(),
            IpAddr::V6(address) => SocketAddrV6::new(address, PORT, 0, self.scope.unwrap_or(0)).into(),
        }
    }

    /// The interface on whose link the router is, if no gateway lies between.
    pub fn link(self, network: &Network) -> Option<u32> {
        let as_gateway = || {
            let mut gateways = network.outward.iter();
            gateways.find(|(_, gateway)| *gateway == Some(self.address)).map(|(ifindex, _)| *ifindex)
        };
        self.scope.or_else(|| network.on_link(self.address)).or_else(as_gateway)
    }
}

pub(super) fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    /// The `BgpPeer`'s name.
    pub name: String,
    pub peer: BgpPeer,
    pub endpoint: Endpoint,
    pub is_on_link: bool,
}

impl Target {
    pub fn is_internal(&self) -> bool {
        self.peer.asn == self.peer.local_asn
    }

    pub fn ttl(&self) -> u8 {
        if self.is_internal() { u8::MAX } else { self.peer.ebgp_multihop.unwrap_or(1) }
    }

    /// Which kind of BFD the router expects: that of RFC 5883, or else that of RFC 5881.
    pub fn is_multihop(&self) -> bool {
        self.endpoint.scope.is_none() && if self.is_internal() { !self.is_on_link } else { self.ttl() > 1 }
    }
}

/// A peer, or one of its gateways, with which there can be no session.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Unusable {
    pub name: String,
    pub endpoint: Option<Endpoint>,
    pub problem: String,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Targets {
    pub sessions: BTreeMap<Endpoint, Target>,
    pub unusable: Vec<Unusable>,
}

impl Targets {
    /// Of peers that lead to one router, one that names its address wins, and then the first by name.
    pub fn new(peers: &BTreeMap<String, BgpPeer>, network: &Network) -> Self {
        let mut peers: Vec<_> = peers.iter().collect();
        peers.sort_by_key(|(_, peer)| matches!(peer.address, PeerAddress::Gateway(_)));
        let mut targets = Self::default();
        for (name, peer) in peers {
            match endpoints(peer.address, network) {
                Ok(endpoints) => endpoints.into_iter().for_each(|endpoint| {
                    let is_on_link = endpoint.link(network).is_some();
                    targets.add(Target { name: name.clone(), peer: peer.clone(), endpoint, is_on_link });
                }),
                Err(problem) => {
                    targets.unusable.push(Unusable { name: name.clone(), endpoint: None, problem });
                }
            }
        }
        targets
    }

    fn add(&mut self, target: Target) {
        match self.sessions.entry(target.endpoint) {
            Entry::Vacant(place) => drop(place.insert(target)),
            // A route may name one gateway twice.
            Entry::Occupied(first) if first.get().name == target.name => {}
            Entry::Occupied(first) => {
                let problem = format!(
                    "the BgpPeer {} leads to the same router, which takes one session from a node: \
                     remove one of the two, or give them different nodes",
                    first.get().name
                );
                self.unusable.push(Unusable { name: target.name, endpoint: Some(target.endpoint), problem });
            }
        }
    }
}

fn endpoints(address: PeerAddress, network: &Network) -> Result<Vec<Endpoint>, String> {
    match address {
        PeerAddress::Fixed(address) if is_link_local(address) => {
            Err(format!("{address} is link-local, and so names no interface: use `gateway` instead"))
        }
        PeerAddress::Fixed(address) => Ok(vec![Endpoint { address, scope: None }]),
        PeerAddress::Gateway(family) => {
            let families = Family::BOTH.into_iter().filter(|it| family.is_none_or(|family| family == *it));
            families.map(|family| gateways(family, network)).find(|found| !found.is_empty()).ok_or_else(
                || {
                    let which = family.map_or(String::new(), |family| format!(" {}", name(family)));
                    format!(
                        "the node has no{which} default gateway: add one, or give the BgpPeer an `address`"
                    )
                },
            )
        }
    }
}

fn gateways(family: Family, network: &Network) -> Vec<Endpoint> {
    let default = match family {
        Family::V4 => IpNet::V4(Default::default()),
        Family::V6 => IpNet::V6(Default::default()),
    };
    let paths = network.paths(default).iter();
    paths.filter_map(|path| Some(Endpoint::new(path.gateway?, path.ifindex))).collect()
}

pub(super) fn name(family: Family) -> &'static str {
    match family {
        Family::V4 => "IPv4",
        Family::V6 => "IPv6",
    }
}
