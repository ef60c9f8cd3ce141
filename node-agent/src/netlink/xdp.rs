//! Why a driver refuses native XDP. A `bpf_link` gets only an error number, and netlink the words.

use std::os::fd::{AsRawFd, BorrowedFd};

use rtnetlink::packet_route::RouteNetlinkMessage as Message;
use rtnetlink::packet_route::link::{LinkAttribute, LinkMessage, LinkXdp};

use super::blocking::request;

const ONLY_IF_NONE: u32 = 1;
const NATIVE: u32 = 1 << 2;
const ONLY_IF_EXPECTED: u32 = 1 << 4;

/// Asks once more, after a refusal.
pub fn reason_against_native_xdp(ifindex: u32, program: BorrowedFd) -> Option<String> {
    let set = |settings: &[LinkXdp]| {
        let mut link = LinkMessage::default();
        link.header.index = ifindex;
        link.attributes.push(LinkAttribute::Xdp(settings.into()));
        request(Message::SetLink(link), 0)
    };
    let program = program.as_raw_fd();
    match set(&[LinkXdp::Fd(program), LinkXdp::Flags(NATIVE | ONLY_IF_NONE)]) {
        Err(refusal) => refusal.words,
        // The driver has changed its mind, but no pin would find this attachment again.
        Ok(_) => {
            let off = [
                LinkXdp::Fd(-1),
                LinkXdp::ExpectedFd(program as u32),
                LinkXdp::Flags(NATIVE | ONLY_IF_EXPECTED),
            ];
            set(&off).err().map(|refusal| refusal.to_string())
        }
    }
}
