//! The host routes of `announce.mode: Route`, which the host's own routing daemon exports.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;

use anyhow::{Context, Result};
use ipnet::IpNet;
use rtnetlink::Handle;
use rtnetlink::packet_core::{NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE};
use rtnetlink::packet_route::route::{
    RouteAttribute, RouteFlags, RouteHeader, RouteMessage, RouteProtocol, RouteScope, RouteType, RouteVia,
};
use rtnetlink::packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use ulb_core::announce::kernel::{HostRoute, HostRouteKind};

use super::request::{call, dump};
use super::routes::{gateway, ip};

/// The protocol and metric that mark each kind. BIRD and FRR pass over routes of the protocol `kernel`.
const EXPORTED: (RouteProtocol, u32) = (RouteProtocol::Other(119), 1024);
const BYPASS: (RouteProtocol, u32) = (RouteProtocol::Kernel, 19);

/// Those of all tables, whichever process added them.
pub async fn list(handle: &Handle) -> Result<BTreeSet<HostRoute>> {
    let note = |routes: &mut BTreeSet<_>, message| {
        if let Message::NewRoute(route) = message {
            routes.extend(ours(&route));
        }
    };
    dump(handle, Message::GetRoute(RouteMessage::default()), note).await.context("listing the routes")
}

/// Succeeds if the table has such a route already.
pub async fn add(handle: &Handle, route: HostRoute) -> Result<()> {
    let mode = if route.kind == HostRouteKind::Exported { NLM_F_EXCL } else { NLM_F_REPLACE };
    allowing(libc::EEXIST, call(handle, Message::NewRoute(message(route)), NLM_F_CREATE | mode).await)
        .with_context(|| format!("can't add a route for {} to table {}", route.address, route.table))
}

pub async fn remove(handle: &Handle, route: HostRoute) -> Result<()> {
    allowing(libc::ESRCH, call(handle, Message::DelRoute(message(route)), 0).await)
        .with_context(|| format!("can't remove the route for {} from table {}", route.address, route.table))
}

fn allowing<T>(errno: i32, result: io::Result<T>) -> io::Result<()> {
    result.map(drop).or_else(|error| if error.raw_os_error() == Some(errno) { Ok(()) } else { Err(error) })
}

pub(super) fn ours(RouteMessage { header, attributes, .. }: &RouteMessage) -> Option<HostRoute> {
    let (mut table, mut address, mut metric, mut ifindex) = (header.table.into(), None, 0, 0);
    for attribute in attributes {
        match attribute {
            RouteAttribute::Table(number) => table = *number,
            RouteAttribute::Destination(destination) => address = ip(destination),
            RouteAttribute::Priority(priority) => metric = *priority,
            RouteAttribute::Oif(index) => ifindex = *index,
            _ => {}
        }
    }
    let kind = match (header.protocol, metric) {
        EXPORTED => HostRouteKind::Exported,
        BYPASS => HostRouteKind::Bypass { ifindex, gateway: gateway(attributes) },
        _ => return None,
    };
    let address = address.filter(|it| IpNet::from(*it).prefix_len() == header.destination_prefix_length)?;
    Some(HostRoute { table, kind, address })
}

fn message(HostRoute { table, kind, address }: HostRoute) -> RouteMessage {
    let mut message = RouteMessage::default();
    let RouteMessage { header, attributes, .. } = &mut message;
    let (protocol, metric) = if kind == HostRouteKind::Exported { EXPORTED } else { BYPASS };
    *header = RouteHeader {
        address_family: if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 },
        destination_prefix_length: IpNet::from(address).prefix_len(),
        protocol,
        kind: if kind == HostRouteKind::Exported { RouteType::BlackHole } else { RouteType::Unicast },
        ..RouteHeader::default()
    };
    *attributes = vec![
        RouteAttribute::Table(table),
        RouteAttribute::Destination(address.into()),
        RouteAttribute::Priority(metric),
    ];
    if let HostRouteKind::Bypass { ifindex, gateway } = kind {
        attributes.push(RouteAttribute::Oif(ifindex));
        match gateway {
            None => header.scope = RouteScope::Link,
            Some(IpAddr::V6(gateway)) if address.is_ipv4() => {
                attributes.push(RouteAttribute::Via(RouteVia::Inet6(gateway)));
            }
            Some(gateway) => {
                // The route that is copied may have this flag.
                header.flags = RouteFlags::Onlink;
                attributes.push(RouteAttribute::Gateway(gateway.into()));
            }
        }
    }
    message
}
