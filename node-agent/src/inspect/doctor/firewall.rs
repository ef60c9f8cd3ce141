//! The policies of the chains on netfilter's forward hook, in nftables and in legacy iptables.

use std::collections::BTreeSet;
use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket};
use rtnetlink::packet_core::{
    NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer, NlasIterator,
};
use ulb_core::plan::Family;

const FORWARD: u32 = libc::NF_INET_FORWARD as u32;

// From linux/netfilter/nf_tables.h.
const GET_CHAINS: u16 = (libc::NFNL_SUBSYS_NFTABLES << 8 | libc::NFT_MSG_GETCHAIN) as u16;
const CHAIN_TABLE: u16 = 1;
const CHAIN_NAME: u16 = 3;
const CHAIN_HOOK: u16 = 4;
const CHAIN_POLICY: u16 = 5;
const HOOK_NUMBER: u16 = 1;

// From linux/netfilter_ipv4/ip_tables.h, and its twin for IPv6. Offsets and sizes are in bytes.
const GET_INFO: i32 = 64;
const GET_ENTRIES: i32 = 65;
const INFO_POLICIES: usize = 56;
const INFO_SIZE: usize = 80;
const ENTRIES_SIZE: usize = 32;
const ENTRIES_TABLE: usize = 40;
const TARGET_VERDICT: usize = 32;
const VERDICT_DROP: i32 = -libc::NF_DROP - 1;

pub fn dropping_chains(families: &BTreeSet<Family>) -> Result<Vec<String>> {
    let mut chains = in_nftables(families).context("reading nftables")?;
    for family in families {
        chains.extend(in_legacy_iptables(*family).context("reading legacy iptables")?);
    }
    Ok(chains)
}

fn in_nftables(families: &BTreeSet<Family>) -> Result<Vec<String>> {
    let protocol = SockProtocol::NetlinkNetFilter;
    let netlink = match socket(AddressFamily::Netlink, SockType::Raw, SockFlag::SOCK_CLOEXEC, protocol) {
        Err(Errno::EPROTONOSUPPORT) => return Ok(Vec::new()),
        other => other?,
    };
    // A header, and an `nfgenmsg` of zeroes, which asks for every family.
    let mut request = [0; 20];
    let mut header = NetlinkBuffer::new(&mut request);
    header.set_length(20);
    header.set_message_type(GET_CHAINS);
    header.set_flags(NLM_F_REQUEST | NLM_F_DUMP);
    send(netlink.as_raw_fd(), &request, MsgFlags::empty())?;

    let (mut chains, mut buffer) = (Vec::new(), vec![0; 1 << 16]);
    loop {
        let length = recv(netlink.as_raw_fd(), &mut buffer, MsgFlags::empty())?;
        let mut rest = &buffer[..length];
        while !rest.is_empty() {
            let message = NetlinkBuffer::new_checked(rest)?;
            match message.message_type() {
                NLMSG_DONE => return Ok(chains),
                NLMSG_ERROR => match Errno::from_raw(-i32::from_ne_bytes(bytes_at(message.payload(), 0)?)) {
                    // The kernel has no nftables.
                    Errno::EINVAL => return Ok(chains),
                    error => return Err(error.into()),
                },
                _ => chains.extend(dropping_chain(message.payload(), families)),
            }
            rest = rest.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

fn dropping_chain(payload: &[u8], families: &BTreeSet<Family>) -> Option<String> {
    let ([family, ..], chain) = payload.split_first_chunk::<4>()?;
    let family = match i32::from(*family) {
        libc::NFPROTO_INET => "inet",
        libc::NFPROTO_IPV4 if families.contains(&Family::V4) => "ip",
        libc::NFPROTO_IPV6 if families.contains(&Family::V6) => "ip6",
        _ => return None,
    };
    let text =
        |kind| Some(String::from_utf8_lossy(&attribute(chain, kind)?).trim_end_matches('\0').to_owned());
    let drops = attribute(&attribute(chain, CHAIN_HOOK)?, HOOK_NUMBER)? == FORWARD.to_be_bytes()
        && attribute(chain, CHAIN_POLICY)? == libc::NF_DROP.to_be_bytes();
    drops.then_some(format!("nftables {family} {} {}", text(CHAIN_TABLE)?, text(CHAIN_NAME)?))
}

fn attribute(attributes: &[u8], kind: u16) -> Option<Vec<u8>> {
    let mut attributes = NlasIterator::new(attributes).map_while(Result::ok);
    attributes.find(|attribute| attribute.kind() == kind).map(|attribute| attribute.value().to_vec())
}

fn in_legacy_iptables(family: Family) -> Result<Option<String>> {
    // The last is where an entry keeps the offset of its target.
    let (name, domain, level, target_offset) = match family {
        Family::V4 => ("ip", AddressFamily::Inet, libc::SOL_IP, 88),
        Family::V6 => ("ip6", AddressFamily::Inet6, libc::SOL_IPV6, 140),
    };
    // Asking for a table that is not in use would make the kernel set it up.
    let tables = std::fs::read_to_string(format!("/proc/thread-self/net/{name}_tables_names"));
    if !tables.is_ok_and(|tables| tables.lines().any(|table| table == "filter")) {
        return Ok(None);
    }
    let socket = socket(domain, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?;
    let info = ask_filter_table(&socket, level, GET_INFO, vec![0; INFO_SIZE + 4])?;
    let size = bytes_at(&info, INFO_SIZE)?;
    let mut question = vec![0; ENTRIES_TABLE + u32::from_ne_bytes(size) as usize];
    question[ENTRIES_SIZE..][..4].copy_from_slice(&size);
    let entries = ask_filter_table(&socket, level, GET_ENTRIES, question)?;

    let policy =
        ENTRIES_TABLE + u32::from_ne_bytes(bytes_at(&info, INFO_POLICIES + 4 * FORWARD as usize)?) as usize;
    let target = policy + usize::from(u16::from_ne_bytes(bytes_at(&entries, policy + target_offset)?));
    let verdict = i32::from_ne_bytes(bytes_at(&entries, target + TARGET_VERDICT)?);
    Ok((verdict == VERDICT_DROP).then(|| format!("{name}tables-legacy FORWARD")))
}

fn ask_filter_table(socket: &OwnedFd, level: i32, option: i32, mut buffer: Vec<u8>) -> Result<Vec<u8>> {
    buffer[..6].copy_from_slice(b"filter");
    let mut length = buffer.len() as libc::socklen_t;
    // SAFETY: the kernel reads and writes within `length` bytes of `buffer`.
    let result = unsafe {
        libc::getsockopt(socket.as_raw_fd(), level, option, buffer.as_mut_ptr().cast(), &raw mut length)
    };
    Errno::result(result)?;
    Ok(buffer)
}

fn bytes_at<const N: usize>(buffer: &[u8], offset: usize) -> Result<[u8; N]> {
    buffer.get(offset..).and_then(<[u8]>::first_chunk).copied().context("the kernel's answer is too short")
}
