//! Forward chains in nftables, which include those of `iptables-nft`.

use std::collections::BTreeSet;
use std::io;

use netlink_packet_netfilter::nftables::{
    ChainAttribute, ChainMessage, Hook, InetHookNumber, NfTablesMessage,
};
use netlink_packet_netfilter::{
    NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily,
};
use rtnetlink::packet_core::NLM_F_DUMP;
use rtnetlink::sys::protocols::NETLINK_NETFILTER;
use ulb_core::plan::Family;

use crate::netlink::blocking::request_on;

pub fn dropping_chains(families: &BTreeSet<Family>) -> io::Result<Vec<String>> {
    let every_family = NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, 0);
    let every_chain = NfTablesMessage::GetChain(ChainMessage { attributes: Vec::new() });
    let pick = |chain| dropping_chain(&chain, families);
    match request_on(NETLINK_NETFILTER, NetfilterMessage::new(every_family, every_chain), NLM_F_DUMP, pick) {
        Ok(chains) => Ok(chains),
        // The kernel has no netfilter netlink, or no nftables.
        Err(error) if error.is(&[libc::EPROTONOSUPPORT, libc::EINVAL]) => Ok(Vec::new()),
        Err(error) => Err(error.into()),
    }
}

fn dropping_chain(message: &NetfilterMessage, families: &BTreeSet<Family>) -> Option<String> {
    let NetfilterMessageInner::NfTables(NfTablesMessage::NewChain(chain)) = &message.inner else {
        return None;
    };
    let family = match message.header.family {
        NetfilterProtoFamily::Inet => "inet",
        NetfilterProtoFamily::IPv4 if families.contains(&Family::V4) => "ip",
        NetfilterProtoFamily::IPv6 if families.contains(&Family::V6) => "ip6",
        _ => return None,
    };
    let (mut table, mut name, mut forwards, mut drops) = (None, None, false, false);
    for attribute in &chain.attributes {
        match attribute {
            ChainAttribute::Table(text) => table = Some(text),
            ChainAttribute::Name(text) => name = Some(text),
            ChainAttribute::Hook(hook) => {
                forwards = hook.contains(&Hook::Number(InetHookNumber::Forward.into()))
            }
            ChainAttribute::Policy(policy) => drops = *policy == libc::NF_DROP as u32,
            _ => {}
        }
    }
    (forwards && drops).then_some(format!("nftables {family} {} {}", table?, name?))
}
