//! A backend on the host's network may answer from any of the host's addresses: if its socket is bound to
//! none, the routes choose one. So it is a sender under each of them, and its replies may leave by the
//! interface of any.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ulb_layout::Address;

use crate::network::{Network, is_routable};

pub(super) struct Aliases<'a> {
    network: &'a Network,
    sources: Vec<IpAddr>,
}

impl<'a> Aliases<'a> {
    pub fn new(network: &'a Network) -> Self {
        Self { network, sources: network.addresses.keys().copied().filter(is_routable).collect() }
    }

    /// The host's other addresses of the same family, if the backend has one of the host's.
    pub fn of(&self, backend: Address) -> impl Iterator<Item = Address> {
        let backend = IpAddr::from(backend);
        let sources = if self.network.addresses.contains_key(&backend) { &self.sources[..] } else { &[] };
        let others = sources.iter().filter(move |it| **it != backend && it.is_ipv4() == backend.is_ipv4());
        others.map(|address| (*address).into())
    }

    /// The Ethernet interfaces that have one of the addresses.
    pub fn interfaces(&self) -> BTreeSet<u32> {
        let carries_packets = |ifindex: &u32| {
            let link = self.network.links.get(ifindex);
            link.is_some_and(|link| link.mac.is_some() && link.kind.as_deref() != Some("dummy"))
        };
        self.sources.iter().map(|address| self.network.addresses[address]).filter(carries_packets).collect()
    }
}
