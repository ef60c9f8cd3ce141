//! Our copy of the kernel's tables, made by dumps and kept by events.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use anyhow::{Context, Result};
use rtnetlink::Handle;
use rtnetlink::packet_route::address::{AddressAttribute, AddressMessage};
use rtnetlink::packet_route::link::{
    LinkAttribute, LinkFlags, LinkInfo, LinkLayerType, LinkMessage, LinkXdp,
};
use rtnetlink::packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use ulb_core::network::{Link, Mac, Network};

use super::neighbours::{self, Key, Neighbour, Neighbours};
use super::request::dump;
use super::routes::{Effect, Routes};

#[derive(Default)]
pub struct Mirror {
    links: BTreeMap<u32, Link>,
    /// With interface and prefix length, since the host may have one address several times.
    addresses: BTreeSet<(IpAddr, u32, u8)>,
    routes: Routes,
    pub neighbours: Neighbours,
}

/// What some events call for.
#[derive(Default)]
pub struct Consequences {
    pub publish: bool,
    pub dump_routes: bool,
    pub check_neighbours: bool,
}

impl Mirror {
    pub async fn dump(handle: &Handle) -> Result<Self> {
        let add = |mirror: &mut Self, message| mirror.apply(&message, &mut Consequences::default());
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
        let routes = dump(handle, Message::GetRoute(Default::default()), |routes: &mut Routes, message| {
            if let Message::NewRoute(route) = message {
                routes.push_dumped(&route);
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

    pub fn apply(&mut self, event: &Message, next: &mut Consequences) {
        match event {
            // A bridge reports its ports in the same messages, under its own family.
            Message::NewLink(link) | Message::DelLink(link)
                if link.header.interface_family != AddressFamily::Unspec => {}
            Message::NewLink(message) => {
                if let Some(link) = parse_link(message) {
                    self.set_link(message.header.index, Some(link), next);
                }
            }
            Message::DelLink(message) => self.set_link(message.header.index, None, next),
            Message::NewAddress(message) => self.set_address(message, true, next),
            Message::DelAddress(message) => self.set_address(message, false, next),
            Message::NewRoute(route) => next.note(self.routes.add(route)),
            Message::DelRoute(route) => next.note(self.routes.remove(route)),
            Message::NewNeighbour(message) | Message::DelNeighbour(message) => {
                if let Some((key, entry)) = neighbours::parse(message) {
                    self.set_neighbour(key, matches!(event, Message::NewNeighbour(_)).then_some(entry), next);
                }
            }
            _ => {}
        }
    }

    fn set_link(&mut self, ifindex: u32, link: Option<Link>, next: &mut Consequences) {
        let old = self.links.remove(&ifindex);
        next.publish |= old != link;
        let is_up = |link: &Option<Link>| link.as_ref().is_some_and(|link| link.up);
        next.check_neighbours |= is_up(&link) && !is_up(&old);
        // IPv4 routes go with their link, unannounced. Those of a link that only lost its carrier stay.
        next.dump_routes |= (!is_up(&link) || !is_up(&old)) && self.routes.lead_through(ifindex);
        self.links.extend(link.map(|link| (ifindex, link)));
    }

    fn set_address(&mut self, message: &AddressMessage, present: bool, next: &mut Consequences) {
        let Some(address) = parse_address(message) else { return };
        let entry = (address, message.header.index, message.header.prefix_len);
        let changed = if present { self.addresses.insert(entry) } else { self.addresses.remove(&entry) };
        next.publish |= changed;
        // IPv4 routes also go with their source address, and hops die and revive with a link's last one.
        next.dump_routes |= changed && address.is_ipv4();
    }

    fn set_neighbour(&mut self, key: Key, entry: Option<Neighbour>, next: &mut Consequences) {
        let old = match entry {
            Some(entry) => self.neighbours.insert(key, entry),
            None => self.neighbours.remove(&key),
        };
        next.publish |= old.and_then(|old| old.mac) != entry.and_then(|entry| entry.mac);
        next.check_neighbours |=
            entry.is_none() || old.map(|old| old.keeper) != entry.map(|entry| entry.keeper);
    }

    pub fn is_up(&self, ifindex: u32) -> bool {
        self.links.get(&ifindex).is_some_and(|link| link.up)
    }

    pub fn network(&self) -> Network {
        Network {
            links: self.links.clone(),
            addresses: self.addresses.iter().map(|&(address, ifindex, _)| (address, ifindex)).collect(),
            routes: self.routes.best(|ifindex| self.is_up(ifindex)),
            outward: self.routes.outward(),
            linkless: self.routes.linkless(|ifindex| self.is_up(ifindex)),
            neighbours: self.neighbours.iter().filter_map(|(&key, entry)| Some((key, entry.mac?))).collect(),
        }
    }
}

impl Consequences {
    fn note(&mut self, effect: Effect) {
        match effect {
            Effect::None => {}
            Effect::Changed => self.publish = true,
            Effect::Unclear => self.dump_routes = true,
        }
    }
}

/// `None` for a wireless event, which describes no link.
fn parse_link(message: &LinkMessage) -> Option<Link> {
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

fn parse_address(message: &AddressMessage) -> Option<IpAddr> {
    let mut address = None;
    for attribute in &message.attributes {
        match attribute {
            // Beside this one, the other is the far end of a point-to-point link.
            AddressAttribute::Local(local) => return Some(*local),
            AddressAttribute::Address(own) => address = Some(*own),
            _ => {}
        }
    }
    address
}
