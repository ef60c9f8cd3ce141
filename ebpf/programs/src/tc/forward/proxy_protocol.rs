//! The steps that `proxyProtocol` adds to forwarding.

use ulb_layout::{Decision, DropReason, FrontendFlags, proxy_protocol};

use super::{Failure, Forwarder};
use crate::tc::buffer::MAX_PACKET;
use crate::tc::context::Kind;
use crate::tc::forwarding::Operation;
use crate::tc::gso;
use crate::tc::proxy_protocol::{Insertion, ulb_add_proxy_header, ulb_hide_proxy_header};

impl Forwarder<'_> {
    #[inline(always)]
    pub(super) fn lacks_proxy_header(&self) -> bool {
        self.frontend.has(FrontendFlags::PROXY_PROTOCOL)
            && self.ctx.forwarding.operation == Operation::ToBackend
            && !self.ctx.forwarding.has_proxy_header
            && self.ctx.kind != Kind::IcmpError
    }

    /// How much longer the packet is yet to get.
    #[inline(always)]
    pub(super) fn growth(&self) -> u32 {
        let grows = self.lacks_proxy_header() && self.ctx.kind == Kind::Udp;
        if grows { proxy_protocol::length(self.ctx.headers.v4) } else { 0 }
    }

    /// Call this after the MTU check, so that fragments and ICMP errors are made of the client's own packet.
    #[inline(always)]
    pub(super) fn add_proxy_header(&mut self) -> Result<(), Failure> {
        if !self.lacks_proxy_header() {
            return Ok(());
        }
        self.check_mtu(MAX_PACKET as u32)?;
        // Each datagram of a GSO packet needs a header of its own.
        if self.skb.gso_size() != 0 && !gso::ulb_keep_next_segment(self.skb, self.ctx) {
            return Err(DropReason::KernelError.into());
        }
        self.ctx.forwarding.has_proxy_header = true;
        match ulb_add_proxy_header(self.skb, self.ctx) {
            Insertion::Done => Ok(()),
            Insertion::TooLong => Err(DropReason::TooBig.into()),
            Insertion::Failed => Err(DropReason::KernelError.into()),
        }
    }

    /// Of the nodes that an ICMP error passes on its way to the client, the one that counts it does this.
    #[inline(always)]
    pub(super) fn hide_proxy_header(&mut self, decision: Decision) -> Result<(), DropReason> {
        let quotes_it = self.ctx.kind == Kind::IcmpError
            && self.frontend.has(FrontendFlags::PROXY_PROTOCOL)
            && decision == Decision::Replied
            && !self.ctx.forwarding.is_counted;
        (!quotes_it || ulb_hide_proxy_header(self.skb, self.ctx)).then_some(()).ok_or(DropReason::KernelError)
    }
}
