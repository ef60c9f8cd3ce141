//! Writes UPDATEs, with as many host routes in each as fit.

use std::net::IpAddr;

use netgauze_bgp_pkt::BgpMessage;
use netgauze_bgp_pkt::community::{Community, LargeCommunity};
use netgauze_bgp_pkt::nlri::{Ipv4Unicast, Ipv4UnicastAddress, Ipv6Unicast, Ipv6UnicastAddress};
use netgauze_bgp_pkt::path_attribute::{
    self as attribute, As2PathSegment, As4Path, As4PathSegment, AsPath, AsPathSegmentType, Communities,
    LargeCommunities, LocalPreference, MpReach, MpUnreach, Origin, PathAttribute,
    PathAttributeValue as Value,
};
use netgauze_bgp_pkt::update::BgpUpdateMessage;
use netgauze_parse_utils::WritablePdu;

use super::super::path::NextHop;
use super::{AS_TRANS, MAX_MESSAGE, write};
use crate::desired::PathAttributes;
use crate::family::Family;

const DEFAULT_LOCAL_PREFERENCE: u32 = 100;

/// What shapes a session's attributes.
#[derive(Clone, Copy)]
pub struct Sender {
    pub asn: u32,
    pub is_internal: bool,
    /// Whether the router takes AS numbers of four bytes.
    pub four_byte_as: bool,
}

impl Sender {
    /// Writes nothing, and returns false, if the attributes leave no room for a route.
    pub fn announce(
        self,
        family: Family,
        next_hop: NextHop,
        given: &PathAttributes,
        addresses: &[IpAddr],
        output: &mut Vec<u8>,
    ) -> bool {
        let common = self.attributes(next_hop, given);
        pack(family, addresses, output, |addresses| {
            let NextHop::V6 { global, link_local: next_hop_local } = next_hop else {
                return BgpUpdateMessage::new([], common.clone(), ipv4_routes(addresses));
            };
            let reach = match family {
                Family::V4 => MpReach::Ipv4Unicast {
                    next_hop: global.into(),
                    next_hop_local,
                    nlri: ipv4_routes(addresses),
                },
                Family::V6 => MpReach::Ipv6Unicast {
                    next_hop_global: global,
                    next_hop_local,
                    nlri: ipv6_routes(addresses),
                },
            };
            // RFC 7606, section 5.1, puts the routes first.
            BgpUpdateMessage::new([], [&[flagged(Value::MpReach(reach), true)], &common[..]].concat(), [])
        })
    }

    /// In the order of their type codes.
    fn attributes(self, next_hop: NextHop, given: &PathAttributes) -> Vec<PathAttribute> {
        let sequence = AsPathSegmentType::AsSequence;
        let (long, short) = ([As4PathSegment::new(sequence, [self.asn])], u16::try_from(self.asn));
        let path = match self {
            Self { is_internal: true, .. } => AsPath::as4_path_segments([]),
            Self { four_byte_as: true, .. } => AsPath::as4_path_segments(long.clone()),
            _ => AsPath::as2_path_segments([As2PathSegment::new(sequence, [short.unwrap_or(AS_TRANS)])]),
        };
        let mut list = vec![flagged(Value::Origin(Origin::IGP), false), flagged(Value::AsPath(path), false)];
        if let NextHop::V4(address) = next_hop {
            list.push(flagged(Value::NextHop(attribute::NextHop::new(address)), false));
        }
        if self.is_internal {
            let preference = given.local_preference.unwrap_or(DEFAULT_LOCAL_PREFERENCE);
            list.push(flagged(Value::LocalPreference(LocalPreference::new(preference)), false));
        }
        if !given.communities.is_empty() {
            let join = |&(asn, value)| Community::new(u32::from(asn) << 16 | u32::from(value));
            let all: Vec<_> = given.communities.iter().map(join).collect();
            let is_long = 4 * all.len() > 255;
            list.push(flagged(Value::Communities(Communities::new(all)), is_long));
        }
        if !self.is_internal && !self.four_byte_as && short.is_err() {
            list.push(flagged(Value::As4Path(As4Path::new(long)), false));
        }
        if !given.large_communities.is_empty() {
            let join = |&(asn, first, second)| LargeCommunity::new(asn, first, second);
            let all: Vec<_> = given.large_communities.iter().map(join).collect();
            let is_long = 12 * all.len() > 255;
            list.push(flagged(Value::LargeCommunities(LargeCommunities::new(all)), is_long));
        }
        list
    }
}

pub fn withdraw(family: Family, addresses: &[IpAddr], output: &mut Vec<u8>) {
    pack(family, addresses, output, |addresses| withdrawal(family, addresses));
}

/// RFC 4724, section 2: a withdrawal of nothing.
pub fn end_of_rib(family: Family, output: &mut Vec<u8>) {
    write(&BgpMessage::Update(withdrawal(family, &[])), output);
}

fn withdrawal(family: Family, addresses: &[IpAddr]) -> BgpUpdateMessage {
    match family {
        Family::V4 => BgpUpdateMessage::new(ipv4_routes(addresses), [], []),
        Family::V6 => {
            let unreach = Value::MpUnreach(MpUnreach::Ipv6Unicast { nlri: ipv6_routes(addresses) });
            BgpUpdateMessage::new([], [flagged(unreach, !addresses.is_empty())], [])
        }
    }
}

/// Returns false if not even one route fits.
fn pack(
    family: Family,
    addresses: &[IpAddr],
    output: &mut Vec<u8>,
    update: impl Fn(&[IpAddr]) -> BgpUpdateMessage,
) -> bool {
    let message = |addresses| BgpMessage::Update(update(addresses));
    let Some(first) = addresses.get(..1) else { return true };
    let Some(room) = MAX_MESSAGE.checked_sub(message(first).len()) else { return false };
    let route_bytes = if family == Family::V4 { 5 } else { 17 };
    addresses.chunks(1 + room / route_bytes).for_each(|chunk| write(&message(chunk), output));
    true
}

/// With the flags that its type demands. The crate does not work out `is_long`, a length of two bytes.
fn flagged(value: Value, is_long: bool) -> PathAttribute {
    let (optional, transitive) = (value.can_be_optional(), value.can_be_transitive());
    PathAttribute::from(optional == Some(true), transitive == Some(true), false, is_long, value)
        .expect("the flags are the type's own")
}

fn ipv4_routes(addresses: &[IpAddr]) -> Box<[Ipv4UnicastAddress]> {
    let route = |address: &IpAddr| match *address {
        IpAddr::V4(address) => Ipv4Unicast::from_net(address.into()).ok(),
        IpAddr::V6(_) => None,
    };
    addresses.iter().filter_map(route).map(Ipv4UnicastAddress::new_no_path_id).collect()
}

fn ipv6_routes(addresses: &[IpAddr]) -> Box<[Ipv6UnicastAddress]> {
    let route = |address: &IpAddr| match *address {
        IpAddr::V6(address) => Ipv6Unicast::from_net(address.into()).ok(),
        IpAddr::V4(_) => None,
    };
    addresses.iter().filter_map(route).map(|route| Ipv6UnicastAddress::new(None, route)).collect()
}
