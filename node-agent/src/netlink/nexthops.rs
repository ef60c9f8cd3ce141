//! Next-hop objects (`ip nexthop`), which routes name by id. `netlink-packet-route` has no messages for them.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;

use rtnetlink::packet_core::{
    DecodeError, NLM_F_DUMP, NetlinkDeserializable, NetlinkHeader, NetlinkSerializable, NlasIterator,
    parse_u32,
};
use rtnetlink::sys::protocols::NETLINK_ROUTE;
use ulb_core::network::Route;

use super::blocking::request_on;

// From `linux/rtnetlink.h` and `linux/nexthop.h`.
pub const RTM_NEWNEXTHOP: u16 = 104;
pub const RTM_DELNEXTHOP: u16 = 105;
const RTM_GETNEXTHOP: u16 = 106;
const NHA_ID: u16 = 1;
const NHA_GROUP: u16 = 2;
const NHA_OIF: u16 = 5;
const NHA_GATEWAY: u16 = 6;
/// The size of `struct nhmsg`.
const HEADER: usize = 8;
/// The size of `struct nexthop_grp`, which starts with the member's id.
const MEMBER: usize = 8;

/// By id.
#[derive(Default)]
pub struct Nexthops(BTreeMap<u32, Nexthop>);

#[derive(Default)]
struct Nexthop {
    id: u32,
    /// `None` for a group or a blackhole.
    ifindex: Option<u32>,
    gateway: Option<IpAddr>,
    /// A group's members, which are no groups themselves.
    members: Vec<u32>,
}

impl Nexthops {
    pub fn dump() -> io::Result<Self> {
        let all = request_on(NETLINK_ROUTE, Nexthop::default(), NLM_F_DUMP, Some)?;
        Ok(Self(all.into_iter().map(|nexthop| (nexthop.id, nexthop)).collect()))
    }

    /// The hop that has this id, or those of the group that has it.
    pub fn paths(&self, id: u32) -> impl Iterator<Item = Route> {
        let named = self.0.get(&id);
        let members = named.into_iter().flat_map(|group| &group.members).filter_map(|id| self.0.get(id));
        (named.into_iter().chain(members))
            .filter_map(|hop| Some(Route { ifindex: hop.ifindex?, gateway: hop.gateway, mtu: None }))
    }
}

/// As a request, it asks for all.
impl NetlinkSerializable for Nexthop {
    fn message_type(&self) -> u16 {
        RTM_GETNEXTHOP
    }

    fn buffer_len(&self) -> usize {
        HEADER
    }

    fn serialize(&self, buffer: &mut [u8]) {
        buffer.fill(0);
    }
}

impl NetlinkDeserializable for Nexthop {
    type Error = DecodeError;

    fn deserialize(_: &NetlinkHeader, payload: &[u8]) -> Result<Self, DecodeError> {
        let mut nexthop = Self::default();
        for attribute in NlasIterator::new(payload.get(HEADER..).unwrap_or_default()) {
            let attribute = attribute?;
            let value = attribute.value();
            match attribute.kind() {
                NHA_ID => nexthop.id = parse_u32(value)?,
                NHA_OIF => nexthop.ifindex = Some(parse_u32(value)?),
                NHA_GATEWAY => {
                    let ipv4 = <[u8; 4]>::try_from(value).map(IpAddr::from);
                    nexthop.gateway = ipv4.or_else(|_| <[u8; 16]>::try_from(value).map(IpAddr::from)).ok();
                }
                NHA_GROUP => {
                    let ids = value.chunks_exact(MEMBER).map(|member| parse_u32(&member[..size_of::<u32>()]));
                    nexthop.members = ids.collect::<Result<_, _>>()?;
                }
                _ => {}
            }
        }
        Ok(nexthop)
    }
}
