//! OPEN, and the capabilities that matter to a speaker that only announces.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use netgauze_bgp_pkt::BgpMessage;
use netgauze_bgp_pkt::capabilities::{
    BgpCapability as Capability, ExtendedNextHopEncoding, ExtendedNextHopEncodingCapability,
    FourOctetAsCapability, GracefulRestartAddressFamily, GracefulRestartCapability,
    MultiProtocolExtensionsCapability,
};
use netgauze_bgp_pkt::open::{BGP_VERSION, BgpOpenMessage, BgpOpenMessageParameter};
use netgauze_iana::address_family::{AddressFamily, AddressType};
use netgauze_parse_utils::reader::SliceReader;
use netgauze_parse_utils::traits::ParseFrom;

use super::{AS_TRANS, Code, Notification, address_type, take_sized, write};
use crate::family::Family;

const CAPABILITIES_PARAMETER: u8 = 2;
const MULTIPROTOCOL: u8 = 1;
const GRACEFUL_RESTART: u8 = 64;
const FOUR_BYTE_AS: u8 = 65;
/// The field has twelve bits.
const MAX_RESTART_SECONDS: u64 = 4095;

/// What a router has said.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Open {
    pub asn: u32,
    pub hold_seconds: u16,
    pub id: Ipv4Addr,
    pub families: BTreeSet<Family>,
    pub four_byte_as: bool,
    /// Whether it takes IPv6 next hops for IPv4 routes.
    pub extended_next_hop: bool,
    pub graceful_restart: bool,
}

/// Our side of graceful restart (RFC 4724). The N bit of RFC 8538 stays clear, so that a router whose hold
/// timer expires drops a dead node's routes.
#[derive(Clone, Copy)]
pub struct Restart {
    pub seconds: u64,
    /// The R bit.
    pub has_restarted: bool,
    /// The F bit.
    pub has_kept_forwarding: bool,
}

impl Open {
    pub fn write(
        asn: u32,
        hold_seconds: u16,
        id: Ipv4Addr,
        over: Family,
        restart: Option<Restart>,
        output: &mut Vec<u8>,
    ) {
        let types = Family::BOTH.map(address_type);
        let mut offers = Vec::from(
            types.map(|it| Capability::MultiProtocolExtensions(MultiProtocolExtensionsCapability::new(it))),
        );
        offers.extend([Capability::RouteRefresh, Capability::FourOctetAs(FourOctetAsCapability::new(asn))]);
        if over == Family::V6 {
            let encoding = ExtendedNextHopEncoding::new(AddressType::Ipv4Unicast, AddressFamily::IPv6);
            offers.push(Capability::ExtendedNextHopEncoding(ExtendedNextHopEncodingCapability::new([
                encoding,
            ])));
        }
        offers.extend(restart.map(|restart| {
            let families = types.map(|it| GracefulRestartAddressFamily::new(restart.has_kept_forwarding, it));
            let seconds = restart.seconds.min(MAX_RESTART_SECONDS) as u16;
            let offer = GracefulRestartCapability::new(restart.has_restarted, false, seconds, families);
            Capability::GracefulRestartCapability(offer)
        }));
        let parameters = [BgpOpenMessageParameter::new_capabilities(offers)];
        let open = BgpOpenMessage::new(asn.try_into().unwrap_or(AS_TRANS), hold_seconds, id, parameters);
        write(&BgpMessage::Open(open), output);
    }

    /// RFC 4271, section 6.2.
    pub(super) fn read(body: &[u8]) -> Result<Self, Notification> {
        let (&[version, as_high, as_low, hold_high, hold_low, id @ ..], parameters) =
            body.split_first_chunk::<9>().ok_or(Code::MALFORMED_OPEN)?;
        let mut open = Self {
            asn: u16::from_be_bytes([as_high, as_low]).into(),
            hold_seconds: u16::from_be_bytes([hold_high, hold_low]),
            id: id.into(),
            families: BTreeSet::new(),
            four_byte_as: false,
            extended_next_hop: false,
            graceful_restart: false,
        };
        if version != BGP_VERSION {
            return Err(Code::BAD_VERSION.with(&[0, BGP_VERSION]));
        } else if matches!(open.hold_seconds, 1 | 2) {
            return Err(Code::BAD_HOLD_TIME.into());
        } else if open.id.is_unspecified() {
            return Err(Code::BAD_IDENTIFIER.into());
        }
        let capabilities = capabilities(parameters)?;
        if capabilities.iter().all(|capability| capability[0] != MULTIPROTOCOL) {
            open.families.insert(Family::V4);
        }
        capabilities.into_iter().try_for_each(|capability| open.note(capability))?;
        Ok(open)
    }

    /// A capability that we don't know is ignored (RFC 5492).
    fn note(&mut self, capability: &[u8]) -> Result<(), Code> {
        // Its list may name families that the crate does not know, and only its presence matters.
        self.graceful_restart |= capability[0] == GRACEFUL_RESTART;
        match Capability::parse(&mut SliceReader::new(capability)) {
            Ok(Capability::MultiProtocolExtensions(offer)) => {
                let is_offered = |family: &Family| address_type(*family) == offer.address_type();
                self.families.extend(Family::BOTH.into_iter().filter(is_offered));
            }
            Ok(Capability::FourOctetAs(offer)) => (self.asn, self.four_byte_as) = (offer.asn4(), true),
            Ok(Capability::ExtendedNextHopEncoding(offer)) => {
                let wanted = ExtendedNextHopEncoding::new(AddressType::Ipv4Unicast, AddressFamily::IPv6);
                self.extended_next_hop |= offer.encodings().contains(&wanted);
            }
            Err(_) if capability[0] == FOUR_BYTE_AS => return Err(Code::MALFORMED_OPEN),
            _ => {}
        }
        Ok(())
    }
}

/// Each with its code and length.
fn capabilities(bytes: &[u8]) -> Result<Vec<&[u8]>, Code> {
    // RFC 9072 marks lengths of two bytes in this way.
    let (mut bytes, is_wide) = match bytes {
        [1..=255, 255, rest @ ..] => (rest, true),
        _ => (bytes, false),
    };
    let parameters = take_sized(&mut bytes, is_wide).filter(|_| bytes.is_empty());
    let (mut parameters, mut found) = (parameters.ok_or(Code::MALFORMED_OPEN)?, Vec::new());
    while let Some(kind) = parameters.split_off_first() {
        let mut list = take_sized(&mut parameters, is_wide).ok_or(Code::MALFORMED_OPEN)?;
        if *kind != CAPABILITIES_PARAMETER {
            return Err(Code::UNSUPPORTED_PARAMETER);
        }
        while !list.is_empty() {
            let length = *list.get(1).ok_or(Code::MALFORMED_OPEN)?;
            found.push(list.split_off(..2 + usize::from(length)).ok_or(Code::MALFORMED_OPEN)?);
        }
    }
    Ok(found)
}
