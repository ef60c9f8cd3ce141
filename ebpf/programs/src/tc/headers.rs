//! A copy of a packet's IP header and of the transport header, without the options or extension headers
//! between them.

use core::cell::Cell;

use super::skb::Skb;
use crate::ethernet::ETHERNET;
use crate::ip::{IpHeader, PROTOCOL_FRAGMENT, PROTOCOL_ICMP_V4, PROTOCOL_ICMP_V6, PROTOCOL_UDP, V4, V6};
use crate::verifier::non_null;

const HOP_BY_HOP: u8 = 0;
const ROUTING: u8 = 43;
/// Also stands for a transport header that is cut short.
const NO_NEXT_HEADER: u8 = 59;
const DESTINATION_OPTIONS: u8 = 60;
/// RFC 8200 has five kinds of extension header before UDP, and only one of them may come twice.
const MAX_EXTENSIONS: usize = 8;

#[repr(C)]
pub struct Headers {
    words: [Cell<u32>; IpHeader::<V6>::WITH_UDP / 4],
    /// Where in the frame the IP header starts.
    pub start: u32,
    /// Where the transport header starts, or a later fragment's data.
    pub transport: u32,
    /// Where the part of the packet starts that is fragmented. IPv6 options may lie there, before UDP.
    pub data: u32,
    /// The IP id of a fragment.
    pub id: u32,
    /// A fragment's offset in bytes, and [`Self::MORE`].
    pub fragment: u16,
    pub protocol: u8,
    /// The protocol of the header at `data` in the first fragment.
    pub data_protocol: u8,
    pub v4: bool,
}

/// Runs `$body` with `$ip` as the copy's [`IpHeader`], of whichever family it is.
macro_rules! with_ip_header {
    ($headers:expr, |$ip:ident| $body:expr) => {
        if $headers.v4 {
            let $ip = $headers.ip::<{ $crate::ip::V4 }>();
            $body
        } else {
            let $ip = $headers.ip::<{ $crate::ip::V6 }>();
            $body
        }
    };
}
pub(super) use with_ip_header;

impl Headers {
    pub const MORE: u16 = 1;

    #[inline(always)]
    pub fn ip<const F: usize>(&self) -> IpHeader<'_, F> {
        // SAFETY: the cells have room for either family's headers, and stay borrowed.
        unsafe { IpHeader::new(self.words.as_ptr().cast_mut().cast()) }
    }

    #[inline(always)]
    pub fn is_fragment(&self) -> bool {
        self.fragment != 0
    }

    #[inline(always)]
    pub fn is_later_fragment(&self) -> bool {
        self.fragment > Self::MORE
    }

    #[inline(always)]
    pub fn is_icmp(&self) -> bool {
        self.protocol == if self.v4 { PROTOCOL_ICMP_V4 } else { PROTOCOL_ICMP_V6 }
    }

    /// An ICMP message's type and code.
    #[inline(always)]
    pub fn type_and_code(&self) -> [u8; 2] {
        const V4_WORD: usize = IpHeader::<V4>::LENGTH / 4;
        const V6_WORD: usize = IpHeader::<V6>::LENGTH / 4;
        let word = if self.v4 { self.words[V4_WORD].get() } else { self.words[V6_WORD].get() };
        (word as u16).to_le_bytes()
    }

    /// Whether an ICMP message is "unreachable", "time exceeded", "parameter problem" or IPv6's "too big".
    #[inline(always)]
    pub fn is_icmp_error(&self) -> bool {
        matches!((self.v4, self.type_and_code()), (true, [3 | 11 | 12, _]) | (false, [1..=4, _]))
    }

    #[inline(always)]
    pub fn is_too_big(&self) -> bool {
        matches!((self.v4, self.type_and_code()), (true, [3, 4]) | (false, [2, _]))
    }

    #[inline(always)]
    pub fn is_port_unreachable(&self) -> bool {
        matches!((self.v4, self.type_and_code()), (true, [3, 3]) | (false, [1, 4]))
    }

    /// The one's complement sum of the whole copy.
    #[inline(never)]
    pub fn sum(&self) -> u64 {
        // SAFETY: a cell's own pointer. With plain loads, the compiler would pass all the words as arguments.
        self.words.iter().map(|word| u64::from(unsafe { word.as_ptr().read_volatile() })).sum()
    }

    #[inline(always)]
    fn peek<const F: usize>(&self, skb: &Skb) -> bool {
        if F == V4 {
            skb.peek_at_ip::<{ IpHeader::<V4>::WITH_UDP / 4 }>(&self.words)
        } else {
            skb.peek_at_ip::<{ IpHeader::<V6>::WITH_UDP / 4 }>(&self.words)
        }
    }

    #[inline(always)]
    fn read<const F: usize>(&mut self, skb: &Skb) -> Option<()> {
        if self.start == ETHERNET as u32 && self.peek::<F>(skb) && self.ip::<F>().is_plain_udp() {
            let transport = (ETHERNET + IpHeader::<F>::LENGTH) as u32;
            (self.transport, self.data, self.fragment) = (transport, transport, 0);
            (self.protocol, self.data_protocol) = (PROTOCOL_UDP, PROTOCOL_UDP);
            if F == V4 {
                self.id = self.ip::<F>().fragment_fields().0.into();
            }
            return Some(());
        }
        let ip = self.ip::<F>();
        skb.load_header(self.start, ip.ip_bytes()).then_some(())?;
        (self.protocol, self.transport) = (ip.protocol()?, self.start + ip.header_length());
        if F == V4 {
            let (id, field) = self.ip::<F>().fragment_fields();
            (self.id, self.fragment) = (id.into(), field << 3 | field >> 13 & Self::MORE);
        } else {
            self.fragment = 0;
            self.skip_extensions(skb)?;
        }
        if F == V4 || !self.is_fragment() {
            (self.data, self.data_protocol) = (self.transport, self.protocol);
        }
        let is_wanted = !self.is_later_fragment() && (self.protocol == PROTOCOL_UDP || self.is_icmp());
        if is_wanted && !skb.load_header(self.transport, self.ip::<F>().transport_bytes()) {
            self.protocol = NO_NEXT_HEADER;
        }
        Some(())
    }

    #[inline(always)]
    fn skip_extensions(&mut self, skb: &Skb) -> Option<()> {
        for _ in 0..MAX_EXTENSIONS {
            if !matches!(self.protocol, HOP_BY_HOP | ROUTING | PROTOCOL_FRAGMENT | DESTINATION_OPTIONS) {
                break;
            }
            let mut header = 0_u64;
            skb.load(self.transport, &mut header).then_some(())?;
            let [next, length, offset, last, ..] = header.to_le_bytes();
            // With segments left, the destination is only a stop on the packet's way.
            if self.protocol == ROUTING && last != 0 {
                break;
            }
            if self.protocol == PROTOCOL_FRAGMENT {
                (self.id, self.fragment) =
                    ((header >> 32) as u32, u16::from_be_bytes([offset, last]) & !0b110);
                self.transport += 8;
                (self.data, self.data_protocol) = (self.transport, next);
            } else {
                self.transport += 8 * (u32::from(length) + 1);
            }
            self.protocol = next;
            if self.is_later_fragment() {
                // Only the first fragment shows what follows the options, so UDP is assumed.
                self.protocol = if next == DESTINATION_OPTIONS { PROTOCOL_UDP } else { next };
                break;
            }
        }
        Some(())
    }
}

/// Fills in the copy, whose `start` and `v4` must be set. Returns whether an IP header lies there.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ulb_read_headers(skb: &Skb, headers: &mut Headers) -> bool {
    let Some(headers) = non_null(headers) else { return false };
    if headers.v4 { headers.read::<V4>(skb) } else { headers.read::<V6>(skb) }.is_some()
}
