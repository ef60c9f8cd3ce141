//! What a card's driver can do, and does. The kernel tells that by generic netlink.

use std::convert::Infallible;

use rtnetlink::packet_core::{
    DefaultNla, Emitable, NLA_F_NESTED, NetlinkDeserializable, NetlinkHeader, NetlinkSerializable,
    NlasIterator,
};
use rtnetlink::sys::protocols::NETLINK_GENERIC;

use super::blocking::request_on;

// From the kernel's genetlink.h, netdev.h and ethtool_netlink.h.
const GENL_HEADER: usize = 4;
const NETDEV_CMD_DEV_GET: u8 = 1;
const NETDEV_A_DEV_IFINDEX: u16 = 1;
const NETDEV_A_DEV_XDP_FEATURES: u16 = 3;
const NETDEV_XDP_ACT_REDIRECT: u64 = 2;
const NETDEV_XDP_ACT_NDO_XMIT: u64 = 4;
const ETHTOOL_MSG_FEATURES_GET: u8 = 11;
const ETHTOOL_A_FEATURES_HEADER: u16 = 1;
const ETHTOOL_A_FEATURES_ACTIVE: u16 = 4;
const ETHTOOL_A_HEADER_DEV_INDEX: u16 = 1;
const ETHTOOL_A_BITSET_BITS: u16 = 3;
const ETHTOOL_A_BITSET_BIT_NAME: u16 = 2;

/// Whether native XDP can redirect both from and to the interface. Many drivers take redirected frames only
/// while they run a program. `None` before Linux 6.3.
pub fn can_redirect(ifindex: u32) -> Option<bool> {
    let question = attribute(NETDEV_A_DEV_IFINDEX, &ifindex.to_ne_bytes());
    let answer = ask(family(b"netdev\0")?, NETDEV_CMD_DEV_GET, question)?;
    let features = u64::from_ne_bytes(find(&answer, NETDEV_A_DEV_XDP_FEATURES)?.try_into().ok()?);
    let both = NETDEV_XDP_ACT_REDIRECT | NETDEV_XDP_ACT_NDO_XMIT;
    Some(features & both == both)
}

/// Whether `ethtool -k` would show `rx-vlan-offload: on`.
pub fn strips_vlan_tags(ifindex: u32) -> Option<bool> {
    let device = attribute(ETHTOOL_A_HEADER_DEV_INDEX, &ifindex.to_ne_bytes());
    let question = attribute(ETHTOOL_A_FEATURES_HEADER | NLA_F_NESTED, &device);
    let answer = ask(family(b"ethtool\0")?, ETHTOOL_MSG_FEATURES_GET, question)?;
    // This list has only the features that are on.
    let active = find(&find(&answer, ETHTOOL_A_FEATURES_ACTIVE)?, ETHTOOL_A_BITSET_BITS)?;
    let bits = NlasIterator::new(&active).map_while(Result::ok);
    Some(
        bits.filter_map(|bit| find(bit.value(), ETHTOOL_A_BITSET_BIT_NAME))
            .any(|name| name == b"rx-vlan-hw-parse\0"),
    )
}

fn family(name: &[u8]) -> Option<u16> {
    let question = attribute(libc::CTRL_ATTR_FAMILY_NAME as u16, name);
    let answer = ask(libc::GENL_ID_CTRL as u16, libc::CTRL_CMD_GETFAMILY as u8, question)?;
    Some(u16::from_ne_bytes(find(&answer, libc::CTRL_ATTR_FAMILY_ID as u16)?.try_into().ok()?))
}

/// Returns the answer's attributes.
fn ask(family: u16, command: u8, attributes: Vec<u8>) -> Option<Vec<u8>> {
    let version = 1;
    let question = Message { family, payload: [vec![command, version, 0, 0], attributes].concat() };
    Some(request_on(NETLINK_GENERIC, question, 0, Some).ok()?.pop()?.payload.get(GENL_HEADER..)?.to_vec())
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let attribute = DefaultNla::new(kind, value.to_vec());
    let mut bytes = vec![0; attribute.buffer_len()];
    attribute.emit(&mut bytes);
    bytes
}

fn find(attributes: &[u8], kind: u16) -> Option<Vec<u8>> {
    let mut attributes = NlasIterator::new(attributes).map_while(Result::ok);
    Some(attributes.find(|attribute| attribute.kind() == kind)?.value().to_vec())
}

struct Message {
    family: u16,
    payload: Vec<u8>,
}

impl NetlinkSerializable for Message {
    fn message_type(&self) -> u16 {
        self.family
    }

    fn buffer_len(&self) -> usize {
        self.payload.len()
    }

    fn serialize(&self, buffer: &mut [u8]) {
        buffer.copy_from_slice(&self.payload);
    }
}

impl NetlinkDeserializable for Message {
    type Error = Infallible;

    fn deserialize(header: &NetlinkHeader, payload: &[u8]) -> Result<Self, Infallible> {
        Ok(Self { family: header.message_type, payload: payload.to_vec() })
    }
}
