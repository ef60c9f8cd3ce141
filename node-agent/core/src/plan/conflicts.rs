//! Why a host won't program a balancer.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use ulb_layout::MAX_PORTS;

use super::draft::DraftContext;
use super::take_over::{TakeOvers, is_takers};
use crate::announce::bfd::{MULTIHOP_PORT, SINGLE_HOP_PORT};
use crate::desired::Balancer;
use crate::family::Family;
use crate::image::GroupImage;
use crate::network::Network;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("it has {0} ports, and the limit is {MAX_PORTS}: split it into several balancers")]
    TooManyPorts(usize),
    #[error("{0} belongs to another balancer: choose another address or port")]
    Taken(SocketAddr),
    #[error("{0} is this host's gateway: choose another address")]
    Gateway(IpAddr),
    #[error("BFD needs {0}, which is this host's own address: choose another address or port")]
    Bfd(SocketAddr),
    #[error("{0} is a node's own address, whose ports the node needs: give snat an unused address")]
    OwnSnatAddress(IpAddr),
    #[error("the server {0} is a node, and snat is for servers outside: remove the one or the other")]
    SnatToNode(IpAddr),
    #[error("this host has room for {limit} {what} in all: remove some")]
    NoRoom { what: &'static str, limit: usize },
}

/// Which group holds each address and port. A group holds them until its next config is placed.
#[derive(Default)]
pub(super) struct Reservations {
    held: BTreeMap<Start, Holding>,
    gateways: BTreeSet<IpAddr>,
    /// Whether they are all that the groups have, and so are good for the next plan too.
    pub are_complete: bool,
}

/// Whether the holder is a taker, the address, and the first port. Only a taker's ports overlap another's.
type Start = (bool, IpAddr, u16);

#[derive(Clone, Copy, PartialEq, Eq)]
struct Holding {
    last_port: u16,
    /// The group's identity.
    group: u64,
    vni: u32,
}

impl Reservations {
    pub fn new<'a>(groups: impl Iterator<Item = &'a GroupImage>, network: &Network) -> Self {
        let gateways = network.gateways().map(|(_, gateway)| gateway).collect();
        let mut reservations = Self { held: BTreeMap::new(), gateways, are_complete: true };
        groups.for_each(|group| reservations.hold(group));
        reservations
    }

    pub fn release(&mut self, group: &GroupImage) {
        for (start, holding) in holdings(group) {
            if self.held.get(&start) == Some(&holding) {
                self.held.remove(&start);
            }
        }
    }

    pub fn hold(&mut self, group: &GroupImage) {
        for (start, holding) in holdings(group) {
            // After a half-written plan, two groups may have one frontend.
            self.are_complete &= self.held.insert(start, holding).is_none();
        }
    }

    pub fn check(&self, balancer: &Balancer, take_overs: &TakeOvers) -> Result<(), Refusal> {
        if balancer.ports.len() > MAX_PORTS {
            return Err(Refusal::TooManyPorts(balancer.ports.len()));
        }
        if let Some(vip) =
            balancer.vips.iter().find(|vip| self.gateways.contains(&vip.address) && vip.ingress)
        {
            return Err(Refusal::Gateway(vip.address));
        }
        self.conflicts(balancer, take_overs)
            .next()
            .map_or(Ok(()), |(frontend, _)| Err(Refusal::Taken(frontend)))
    }

    /// What the balancer wants and other groups hold, with their identities.
    pub fn conflicts(
        &self,
        balancer: &Balancer,
        take_overs: &TakeOvers,
    ) -> impl Iterator<Item = (SocketAddr, u64)> {
        let own = Family::BOTH.map(|family| family.identity(&balancer.uid));
        let owners_vni = take_overs.owners_vni(balancer);
        // A taker and its owner have the same VNI.
        let partner = (owners_vni.is_none(), owners_vni.unwrap_or(balancer.vni));
        let searches = balancer.claims().flat_map(|wanted| [(false, wanted), (true, wanted)]);
        searches.flat_map(move |(is_taker, (address, ports))| {
            let before = self.held.range((is_taker, address, 0)..=(is_taker, address, ports.last)).rev();
            before
                .take_while(move |(_, held)| held.last_port >= ports.first)
                .filter(move |(_, held)| !own.contains(&held.group) && (is_taker, held.vni) != partner)
                .map(move |((.., first), held)| {
                    (SocketAddr::new(address, ports.first.max(*first)), held.group)
                })
        })
    }
}

/// Sessions may run on any of the host's addresses, of which a source knows only some.
pub(super) fn check_bfd_ports(balancer: &Balancer, network: &Network) -> Result<(), Refusal> {
    let has = |port: &u16| balancer.ports.iter().any(|ports| ports.contains(*port));
    let own = balancer.vips.iter().find(|vip| network.addresses.contains_key(&vip.address));
    let taken = own.zip([SINGLE_HOP_PORT, MULTIHOP_PORT].into_iter().find(has));
    taken.map_or(Ok(()), |(vip, port)| Err(Refusal::Bfd((vip.address, port).into())))
}

pub(super) fn check_snat(
    balancer: &Balancer,
    DraftContext { network, cluster, .. }: &DraftContext,
) -> Result<(), Refusal> {
    if balancer.snat.is_empty() {
        return Ok(());
    }
    let nodes = cluster.iter().flat_map(|cluster| cluster.nodes.values().flatten());
    let of_nodes: BTreeSet<_> = nodes.chain(network.addresses.keys()).copied().collect();
    let server = balancer.backends.iter().map(|it| it.address).find(|address| of_nodes.contains(address));
    let own = balancer.snat.intersection(&of_nodes).next().copied();
    own.map(Refusal::OwnSnatAddress).or(server.map(Refusal::SnatToNode)).map_or(Ok(()), Err)
}

fn holdings(group: &GroupImage) -> impl Iterator<Item = (Start, Holding)> {
    group.frontends.values().map(|frontend| {
        let first = frontend.port.number();
        let last_port = first.saturating_add(frontend.more_ports);
        let holding = Holding { last_port, group: group.group.identity, vni: frontend.vni };
        ((is_takers(frontend), frontend.address.into(), first), holding)
    })
}
