//! The host routes of `announce.mode: Route`, which the host's own routing daemon exports.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;

use anyhow::{Context, Result};
use rtnetlink::Handle;
use rtnetlink::packet_core::{NLM_F_CREATE, NLM_F_EXCL};
use rtnetlink::packet_route::route::{RouteAttribute, RouteHeader, RouteMessage, RouteProtocol, RouteType};
use rtnetlink::packet_route::{AddressFamily, RouteNetlinkMessage as Message};

use super::request::{call, dump};
use super::routes::ip;

/// Marks our routes: `proto 119` in `ip route`.
const PROTOCOL: RouteProtocol = RouteProtocol::Other(119);

/// A blackhole, which needs no interface and outlasts the loss of any. No rule leads to its table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct HostRoute {
    pub table: u32,
    pub address: IpAddr,
}

/// Those of all tables, whichever process added them.
pub async fn list(handle: &Handle) -> Result<BTreeSet<HostRoute>> {
    let note = |routes: &mut BTreeSet<_>, message| routes.extend(ours(message));
    dump(handle, Message::GetRoute(RouteMessage::default()), note).await.context("listing the routes")
}

/// Succeeds if the table has such a route already.
pub async fn add(handle: &Handle, route: HostRoute) -> Result<()> {
    let added = call(handle, Message::NewRoute(message(route)), NLM_F_CREATE | NLM_F_EXCL).await;
    allowing(libc::EEXIST, added)
        .with_context(|| format!("can't add a route for {} to table {}", route.address, route.table))
}

pub async fn remove(handle: &Handle, route: HostRoute) -> Result<()> {
    allowing(libc::ESRCH, call(handle, Message::DelRoute(message(route)), 0).await)
        .with_context(|| format!("can't remove the route for {} from table {}", route.address, route.table))
}

fn allowing<T>(errno: i32, result: io::Result<T>) -> io::Result<()> {
    result.map(drop).or_else(|error| if error.raw_os_error() == Some(errno) { Ok(()) } else { Err(error) })
}

fn ours(message: Message) -> Option<HostRoute> {
    let Message::NewRoute(RouteMessage { header, attributes, .. }) = message else { return None };
    (header.protocol == PROTOCOL).then_some(())?;
    let (mut table, mut address) = (header.table.into(), None);
    for attribute in &attributes {
        match attribute {
            RouteAttribute::Table(number) => table = *number,
            RouteAttribute::Destination(destination) => address = ip(destination),
            _ => {}
        }
    }
    Some(HostRoute { table, address: address? })
}

fn message(HostRoute { table, address }: HostRoute) -> RouteMessage {
    let (family, length) =
        if address.is_ipv4() { (AddressFamily::Inet, 32) } else { (AddressFamily::Inet6, 128) };
    let mut message = RouteMessage::default();
    message.header = RouteHeader {
        address_family: family,
        destination_prefix_length: length,
        protocol: PROTOCOL,
        kind: RouteType::BlackHole,
        ..RouteHeader::default()
    };
    message.attributes = vec![RouteAttribute::Table(table), RouteAttribute::Destination(address.into())];
    message
}
