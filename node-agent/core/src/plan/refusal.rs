//! Why a host won't program a balancer.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use ulb_layout::MAX_PORTS;

use crate::desired::{Balancer, Desired};
use crate::network::Network;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("it has {0} ports, and the limit is {MAX_PORTS}: split it into several balancers")]
    TooManyPorts(usize),
    #[error("{0} belongs to another balancer: choose another address or port")]
    Taken(SocketAddr),
    #[error("{0} is this host's gateway: choose another address")]
    Gateway(IpAddr),
    #[error("this host has room for {limit} {what} in all: remove some")]
    NoRoom { what: &'static str, limit: usize },
}

/// The checks that need no ids.
pub(super) struct Gate<'a> {
    owners: BTreeMap<SocketAddr, &'a str>,
    gateways: BTreeSet<IpAddr>,
}

fn frontends(balancer: &Balancer) -> impl Iterator<Item = SocketAddr> {
    balancer
        .vips
        .iter()
        .flat_map(|vip| balancer.ports.iter().map(|port| SocketAddr::new(vip.address, port.first)))
}

impl<'a> Gate<'a> {
    /// `held` gives the frontends that the maps hold for a UID. Who holds one, and is frozen or
    /// still wants it, keeps it.
    pub fn new<H: Iterator<Item = SocketAddr>>(
        desired: &'a Desired,
        network: &Network,
        held: impl Fn(&str) -> H,
    ) -> Self {
        let mut claims = Vec::new();
        for (uid, balancer) in desired.balancers.iter().rev() {
            claims.extend(frontends(balancer).map(|frontend| (frontend, uid.as_str())));
        }
        for (uid, balancer) in &desired.balancers {
            let wanted = |held: &SocketAddr| {
                balancer.ports.contains(&held.port().into())
                    && balancer.vips.iter().any(|vip| vip.address == held.ip())
            };
            claims.extend(held(uid).filter(wanted).map(|frontend| (frontend, uid.as_str())));
        }
        for uid in &desired.frozen {
            claims.extend(held(uid).map(|frontend| (frontend, uid.as_str())));
        }
        // The last claim to a frontend wins.
        Self {
            owners: claims.into_iter().collect(),
            gateways: network.gateways().map(|(_, gateway)| gateway).collect(),
        }
    }

    pub fn check(&self, balancer: &Balancer) -> Result<(), Refusal> {
        if balancer.ports.len() > MAX_PORTS {
            return Err(Refusal::TooManyPorts(balancer.ports.len()));
        }
        if let Some(vip) =
            balancer.vips.iter().find(|vip| self.gateways.contains(&vip.address) && vip.ingress)
        {
            return Err(Refusal::Gateway(vip.address));
        }
        let taken =
            frontends(balancer).find(|frontend| self.owners.get(frontend) != Some(&balancer.uid.as_str()));
        taken.map_or(Ok(()), |frontend| Err(Refusal::Taken(frontend)))
    }
}
