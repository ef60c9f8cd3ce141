//! The header of the PROXY protocol, version 2, which starts each datagram to a backend that asks for it.

use crate::Flow;

const SIGNATURE: [u8; 12] = *b"\r\n\r\n\0\r\nQUIT\n";
/// The signature, a command, a family and protocol, and the length of the rest.
const FIXED: usize = 16;
/// The version is in the high four bits of each command.
const LOCAL: u8 = 0x20;
const PROXY: u8 = 0x21;
const UNSPECIFIED: u8 = 0;
const UDP_OVER_V4: u8 = 0x12;
const UDP_OVER_V6: u8 = 0x22;
/// A NOOP TLV with one byte. It makes the header's length a multiple of 8, the unit of fragment offsets, so that
/// a datagram's later fragments keep their data.
const PADDING: [u8; 4] = [4, 0, 1, 0];

/// The header of a datagram that is no client's, such as a health check's.
pub const LOCAL_HEADER: [u8; FIXED] = fixed_part(LOCAL, UNSPECIFIED, FIXED as u32).to_le_bytes();

/// The length of a client's header.
#[inline(always)]
pub const fn length(is_v4: bool) -> u32 {
    if is_v4 { 32 } else { 56 }
}

/// A client's header, in words as they lie in memory. Those past its [`length`] are 0.
#[inline(always)]
pub fn header(is_v4: bool, Flow { source, destination }: &Flow) -> [u64; 7] {
    const V4: u128 = fixed_part(PROXY, UDP_OVER_V4, length(true));
    const V6: u128 = fixed_part(PROXY, UDP_OVER_V6, length(false));
    let ports = u64::from(source.port().0) | u64::from(destination.port().0) << 16;
    let last = ports | u64::from(u32::from_le_bytes(PADDING)) << 32;
    let (from, to) = (source.address, destination.address);
    if is_v4 {
        let addresses = u64::from(from.v4_word()) | u64::from(to.v4_word()) << 32;
        [V4 as u64, (V4 >> 64) as u64, addresses, last, 0, 0, 0]
    } else {
        [V6 as u64, (V6 >> 64) as u64, from.0[0], from.0[1], to.0[0], to.0[1], last]
    }
}

const fn fixed_part(command: u8, protocol: u8, length: u32) -> u128 {
    let [a, b, c, d, e, f, g, h, i, j, k, l] = SIGNATURE;
    let [high, low] = (length as u16 - FIXED as u16).to_be_bytes();
    u128::from_le_bytes([a, b, c, d, e, f, g, h, i, j, k, l, command, protocol, high, low])
}
