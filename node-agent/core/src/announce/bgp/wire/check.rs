//! Finds the errors in a router's UPDATE that must end the session.
//!
//! For most errors in attributes, RFC 7606 says to drop the attribute or the routes. This speaker drops them
//! all anyway, so it looks only at what leads to the routes.

use super::{Code, Notification, take_sized, unicast_family};
use crate::family::Family;

const OPTIONAL: u8 = 0x80;
const EXTENDED_LENGTH: u8 = 0x10;
const MP_REACH: u8 = 14;
const MP_UNREACH: u8 = 15;

pub fn update(mut body: &[u8]) -> Result<(), Notification> {
    let withdrawn = take_sized(&mut body, true).ok_or(Code::MALFORMED_ATTRIBUTES)?;
    let mut attributes = take_sized(&mut body, true).ok_or(Code::MALFORMED_ATTRIBUTES)?;
    prefixes(withdrawn, Family::V4).and(prefixes(body, Family::V4)).ok_or(Code::BAD_NETWORK)?;

    let (mut reaches, mut unreaches) = (false, false);
    while !attributes.is_empty() {
        let start = attributes;
        let Some((flags, kind, value)) = take_attribute(&mut attributes) else {
            // Routes may hide in the rest, unless the message has shown some (section 5.2).
            let has_routes = reaches || !body.is_empty();
            return if has_routes { Ok(()) } else { Err(Code::MALFORMED_ATTRIBUTES.into()) };
        };
        let whole = &start[..start.len() - attributes.len()];
        match kind {
            MP_REACH | MP_UNREACH => {
                if std::mem::replace(if kind == MP_REACH { &mut reaches } else { &mut unreaches }, true) {
                    return Err(Code::MALFORMED_ATTRIBUTES.into());
                }
                multiprotocol(kind, value).ok_or_else(|| Code::BAD_OPTIONAL_ATTRIBUTE.with(whole))?;
            }
            // The attributes of the RFCs that this speaker follows. Wrong flags on one end no session.
            1..=10 | 16..=18 | 32 => {}
            _ if flags & OPTIONAL == 0 => return Err(Code::UNKNOWN_WELL_KNOWN.with(whole)),
            _ => {}
        }
    }
    Ok(())
}

fn take_attribute<'a>(bytes: &mut &'a [u8]) -> Option<(u8, u8, &'a [u8])> {
    let (flags, kind) = (*bytes.split_off_first()?, *bytes.split_off_first()?);
    Some((flags, kind, take_sized(bytes, flags & EXTENDED_LENGTH != 0)?))
}

/// `None` if the attribute is malformed.
fn multiprotocol(kind: u8, value: &[u8]) -> Option<()> {
    let (&[afi @ .., safi], mut rest) = value.split_first_chunk::<3>()?;
    let Some(family) = unicast_family(afi, safi) else { return Some(()) };
    if kind == MP_REACH {
        let next_hop = take_sized(&mut rest, false)?;
        matches!((family, next_hop.len()), (Family::V4, 4) | (_, 16 | 32)).then_some(())?;
        let _reserved = rest.split_off_first()?;
    }
    prefixes(rest, family)
}

/// `None` if the list is malformed.
fn prefixes(mut list: &[u8], family: Family) -> Option<()> {
    let longest = if family == Family::V4 { 32 } else { 128 };
    while let Some(&bits) = list.split_off_first() {
        list.split_off(..usize::from(bits).div_ceil(8)).filter(|_| bits <= longest)?;
    }
    Some(())
}
