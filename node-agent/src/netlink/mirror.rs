//! Our copy of the kernel's tables, made by dumps and kept by events.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use anyhow::{Context, Result};
use rtnetlink::Handle;
use rtnetlink::packet_route::address::{AddressAttribute, AddressMessage};
use rtnetlink::packet_route::link::{
    LinkAttribute, LinkFlags, LinkInfo, LinkLayerType, LinkMessage, LinkXdp,
};
use rtnetlink::packet_route::route::{RouteHeader, RouteMessage};
use rtnetlink::packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use ulb_core::network::{Link, Mac, Network};

use super::neighbours::{self, Neighbour, NeighbourKey, Neighbours};
use super::nexthops::Nexthops;
use super::request::dump;
use super::routes::{RouteChange, Routes};

/// The dummy interface on which kube-proxy's IPVS mode parks the Services' addresses.
const IPVS_DEVICE: &str = "kube-ipvs0";

#[derive(Default)]
pub struct Mirror {
    links: BTreeMap<u32, Link>,
    /// Each address with its interface and prefix length, since the host may have one address several times.
    addresses: BTreeSet<(IpAddr, u32, u8)>,
    routes: Routes,
    nexthops: Nexthops,
    pub neighbours: Neighbours,
}

/// The work that a batch of events has made necessary.
#[derive(Default)]
pub struct Pending {
    pub publish: bool,
    pub dump_routes: bool,
    pub check_neighbours: bool,
}

impl Mirror {
    pub async fn dump(handle: &Handle) -> Result<Self> {
        let add = |mirror: &mut Self, message| mirror.apply(&message, &mut Pending::default());
        let links = dump(handle, Message::GetLink(LinkMessage::default()), add);
        let links = links.await.context("listing the interfaces")?.links;
        let addresses = dump(handle, Message::GetAddress(AddressMessage::default()), add);
        let addresses = addresses.await.context("listing the addresses")?.addresses;
        let mut mirror = Self { links, addresses, ..Self::default() };
        mirror.dump_routes(handle).await?;
        mirror.dump_neighbours(handle).await?;
        Ok(mirror)
    }

    pub async fn dump_routes(&mut self, handle: &Handle) -> Result<()> {
        self.nexthops = Nexthops::dump().context("listing the next-hop objects")?;
        let routes = dump(handle, Message::GetRoute(Default::default()), |routes: &mut Routes, message| {
            if let Message::NewRoute(route) = message
                && is_main(&route)
            {
                routes.push_dumped(&route, &self.nexthops);
            }
        });
        self.routes = routes.await.context("listing the routes")?;
        Ok(())
    }

    pub async fn dump_neighbours(&mut self, handle: &Handle) -> Result<()> {
        let table =
            dump(handle, Message::GetNeighbour(Default::default()), |table: &mut Neighbours, message| {
                if let Message::NewNeighbour(neighbour) = message {
                    table.extend(neighbours::parse(&neighbour));
                }
            });
        self.neighbours = table.await.context("listing the neighbours")?;
        Ok(())
    }

    pub fn apply(&mut self, event: &Message, pending: &mut Pending) {
        match event {
            // A bridge reports its ports in the same messages, under its own family.
            Message::NewLink(link) | Message::DelLink(link)
                if link.header.interface_family != AddressFamily::Unspec => {}
            Message::NewLink(message) => {
                if let Some(link) = parse_link(message) {
                    self.set_link(message.header.index, Some(link), pending);
                }
            }
            Message::DelLink(message) => self.set_link(message.header.index, None, pending),
            Message::NewAddress(message) => self.set_address(message, true, pending),
            Message::DelAddress(message) => self.set_address(message, false, pending),
            Message::NewRoute(route) if is_main(route) => {
                pending.note(self.routes.add(route, &self.nexthops))
            }
            Message::DelRoute(route) if is_main(route) => {
                pending.note(self.routes.remove(route, &self.nexthops))
            }
            Message::NewNeighbour(message) | Message::DelNeighbour(message) => {
                if let Some((key, entry)) = neighbours::parse(message) {
                    self.set_neighbour(
                        key,
                        matches!(event, Message::NewNeighbour(_)).then_some(entry),
                        pending,
                    );
                }
            }
            _ => {}
        }
    }

    fn set_link(&mut self, ifindex: u32, link: Option<Link>, pending: &mut Pending) {
        let old = self.links.remove(&ifindex);
        pending.publish |= old != link;
        let is_up = |link: &Option<Link>| link.as_ref().is_some_and(|link| link.up);
        pending.check_neighbours |= is_up(&link) && !is_up(&old);
        // The kernel removes a link's IPv4 routes without an event, but keeps them if only the carrier is
        // lost.
        pending.dump_routes |= (!is_up(&link) || !is_up(&old)) && self.routes.lead_through(ifindex);
        self.links.extend(link.map(|link| (ifindex, link)));
    }

    fn set_address(&mut self, message: &AddressMessage, present: bool, pending: &mut Pending) {
        let Some(address) = parse_address(message) else { return };
        let entry = (address, message.header.index, message.header.prefix_len);
        let changed = if present { self.addresses.insert(entry) } else { self.addresses.remove(&entry) };
        pending.publish |= changed;
        // It also removes IPv4 routes with their source address, and marks next hops dead while a link has
        // none.
        pending.dump_routes |= changed && address.is_ipv4();
    }

    fn set_neighbour(&mut self, key: NeighbourKey, entry: Option<Neighbour>, pending: &mut Pending) {
        let old = match entry {
            Some(entry) => self.neighbours.insert(key, entry),
            None => self.neighbours.remove(&key),
        };
        pending.publish |= old.and_then(|old| old.mac) != entry.and_then(|entry| entry.mac);
        pending.check_neighbours |=
            entry.is_none() || old.map(|old| old.owner) != entry.map(|entry| entry.owner);
    }

    pub fn is_up(&self, ifindex: u32) -> bool {
        self.links.get(&ifindex).is_some_and(|link| link.up)
    }

    pub fn network(&self) -> Network {
        let ipvs = self.links.iter().find(|(_, link)| link.name == IPVS_DEVICE).map(|(ifindex, _)| *ifindex);
        let addresses = self.addresses.iter().map(|&(address, ifindex, _)| (address, ifindex));
        let (parked, own): (Vec<_>, _) = addresses.partition(|(_, ifindex)| Some(*ifindex) == ipvs);
        let (mut routes, mut multipath) = (BTreeMap::new(), BTreeMap::new());
        for (prefix, paths) in self.routes.best(|ifindex| self.is_up(ifindex)) {
            routes.insert(prefix, paths.first().copied());
            multipath.extend((paths.len() > 1).then_some((prefix, paths)));
        }
        Network {
            links: self.links.clone(),
            addresses: own.into_iter().collect(),
            parked: parked.into_iter().map(|(address, _)| address).collect(),
            routes,
            multipath,
            outward: self.routes.outward(),
            linkless: self.routes.linkless(|ifindex| self.is_up(ifindex)),
            neighbours: self.neighbours.iter().filter_map(|(&key, entry)| Some((key, entry.mac?))).collect(),
            veths: BTreeMap::new(),
            claims: BTreeMap::new(),
        }
    }
}

impl Pending {
    fn note(&mut self, change: RouteChange) {
        match change {
            RouteChange::None => {}
            RouteChange::Changed => self.publish = true,
            RouteChange::Unclear => self.dump_routes = true,
        }
    }
}

fn is_main(route: &RouteMessage) -> bool {
    route.header.table == RouteHeader::RT_TABLE_MAIN
}

/// `None` for a wireless event, which describes no link.
pub fn parse_link(message: &LinkMessage) -> Option<Link> {
    let mut link =
        Link { up: message.header.flags.contains(LinkFlags::Up | LinkFlags::LowerUp), ..Link::default() };
    let mut is_parent_elsewhere = false;
    for attribute in &message.attributes {
        match attribute {
            LinkAttribute::Wireless(_) => return None,
            LinkAttribute::IfName(name) => link.name.clone_from(name),
            LinkAttribute::Mtu(mtu) => link.mtu = *mtu,
            LinkAttribute::Link(parent) => link.vlan_of = Some(*parent),
            LinkAttribute::LinkNetNsId(_) => is_parent_elsewhere = true,
            LinkAttribute::Controller(master) => link.master = Some(*master),
            LinkAttribute::Address(bytes) if message.header.link_layer_type == LinkLayerType::Ether => {
                link.mac = Mac::try_from(bytes.as_slice()).ok();
            }
            LinkAttribute::LinkInfo(infos) => {
                link.kind = infos.iter().find_map(|info| match info {
                    LinkInfo::Kind(kind) => Some(kind.to_string()),
                    _ => None,
                });
            }
            LinkAttribute::Xdp(infos) => {
                link.xdp_program = infos.iter().find_map(|info| match info {
                    LinkXdp::ProgId(id) | LinkXdp::DrvProgId(id) | LinkXdp::SkbProgId(id) => Some(*id),
                    _ => None,
                });
            }
            _ => {}
        }
    }
    link.vlan_of.take_if(|_| is_parent_elsewhere || link.kind.as_deref() != Some("vlan"));
    Some(link)
}

pub fn parse_address(message: &AddressMessage) -> Option<IpAddr> {
    let mut address = None;
    for attribute in &message.attributes {
        match attribute {
            // If both attributes are present, `Address` may be the far end of a point-to-point link.
            AddressAttribute::Local(local) => return Some(*local),
            AddressAttribute::Address(own) => address = Some(*own),
            _ => {}
        }
    }
    address
}
