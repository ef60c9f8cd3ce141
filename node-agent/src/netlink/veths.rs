//! Finds each pod's veth by the addresses of its other end, which works whatever the CNI attaches it to.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use anyhow::{Context, Result};
use rtnetlink::packet_core::NLM_F_DUMP;
use rtnetlink::packet_route::RouteNetlinkMessage as Message;
use rtnetlink::packet_route::address::{AddressAttribute, AddressMessage};
use rtnetlink::packet_route::link::{LinkAttribute, LinkMessage};
use ulb_core::network::Peer;

use super::blocking::{request, strict_request};
use super::mirror::{parse_address, parse_link};

/// The pod has just ended, or the peer lies outside this node's user namespace.
const OUT_OF_REACH: &[i32] = &[libc::EINVAL, libc::ENODEV, libc::EACCES, libc::EPERM];

/// An interface's index, its peer's namespace, and the peer's index there.
type Pair = (u32, i32, u32);

/// The index of each interface whose peer is in another namespace, by that peer's addresses.
pub fn veths_by_peer_address() -> Result<BTreeMap<IpAddr, u32>> {
    Ok(addresses_of_peers()?.into_iter().map(|(address, (ifindex, ..))| (address, ifindex)).collect())
}

/// The peer that has each of the `wanted` addresses, unless several have it.
pub fn peers_by_address(wanted: &BTreeSet<IpAddr>) -> Result<BTreeMap<IpAddr, Peer>> {
    let mut holders = BTreeMap::<_, BTreeSet<_>>::new();
    for (address, pair) in addresses_of_peers()?.into_iter().filter(|(address, _)| wanted.contains(address)) {
        holders.entry(address).or_default().insert(pair);
    }
    let mut peers = BTreeMap::new();
    for (address, pairs) in holders.into_iter().filter(|(_, pairs)| pairs.len() == 1) {
        for pair in pairs {
            peers.extend(read_peer(pair)?.map(|peer| (address, peer)));
        }
    }
    Ok(peers)
}

fn read_peer((veth, namespace, peer): Pair) -> Result<Option<Peer>> {
    let mut wanted = LinkMessage::default();
    wanted.header.index = peer;
    wanted.attributes.push(LinkAttribute::IfNetnsId(namespace));
    let answers = match request(Message::GetLink(wanted), 0) {
        Err(error) if error.is(OUT_OF_REACH) => return Ok(None),
        answers => answers.map_err(std::io::Error::from).context("reading a pod's interface")?,
    };
    Ok(answers.iter().find_map(|answer| {
        let Message::NewLink(message) = answer else { return None };
        let link = parse_link(message)?;
        Some(Peer { veth, mac: link.mac?, mtu: link.mtu })
    }))
}

fn addresses_of_peers() -> Result<Vec<(IpAddr, Pair)>> {
    let links = request(Message::GetLink(LinkMessage::default()), NLM_F_DUMP);
    let links = links.map_err(std::io::Error::from).context("listing the interfaces")?;
    let mut veths = Vec::new();
    for pair @ (_, namespace, peer) in links.iter().filter_map(peer_of) {
        let mut wanted = AddressMessage::default();
        wanted.header.index = peer;
        wanted.attributes.push(AddressAttribute::TargetNetNsId(namespace));
        let answers = match strict_request(Message::GetAddress(wanted), NLM_F_DUMP) {
            Err(error) if error.is(OUT_OF_REACH) => continue,
            answers => answers.map_err(std::io::Error::from).context("listing a pod's addresses")?,
        };
        veths.extend(answers.iter().filter_map(|answer| match answer {
            Message::NewAddress(address) => Some((parse_address(address)?, pair)),
            _ => None,
        }));
    }
    Ok(veths)
}

fn peer_of(message: &Message) -> Option<Pair> {
    let Message::NewLink(link) = message else { return None };
    let (mut namespace, mut peer) = (None, None);
    for attribute in &link.attributes {
        match attribute {
            LinkAttribute::LinkNetNsId(id) => namespace = Some(*id),
            LinkAttribute::Link(index) => peer = Some(*index),
            _ => {}
        }
    }
    Some((link.header.index, namespace?, peer?))
}
