//! Forwarding for a client that has one of this host's addresses. The kernel takes no packet from an uplink
//! that has such a source, and has no route to such a destination.

use ulb_decide::Path;
use ulb_layout::{Decision, DropReason, FrontendFlags, PodLink};

use super::{Failure, Forwarder};
use crate::own_client::ulb_is_own_client;
use crate::tc::action::TcAction;
use crate::tc::context::Kind;
use crate::tc::forwarding::Operation;
use crate::tc::fragments;
use crate::tc::skb::Mark;

impl Forwarder<'_> {
    /// A pod gets the packet past netfilter, where a masquerade would hide its reply from every hook.
    #[inline(always)]
    pub(super) fn deliver_from_this_host(&mut self, link: Option<&PodLink>) -> Result<TcAction, Failure> {
        self.check_mtu_of(link)?;
        self.dnat(Path::Local(link))?;
        Ok(match link {
            Some(link) => self.skb.redirect_to_neighbour(link.ifindex(), None),
            None => self.skb.redirect_to_host(),
        })
    }

    /// For a client that has the host's address on that interface. If the VIP is elsewhere, the reply comes
    /// in as from the network, so that conntrack undoes a masquerade and `rp_filter` passes it.
    #[inline(always)]
    pub(super) fn send_to_this_host(&mut self, interface: u32) -> Result<TcAction, Failure> {
        if self.host.uplink(interface).is_some() && !self.frontend.has(FrontendFlags::HOST_ADDRESS) {
            self.reverse_nat(Decision::Replied, 0)?;
            return Ok(self.skb.redirect_past_xdp(interface, Mark::DELIVERED));
        }
        // Firewalls trust loopback, so no forged client may lead a reply there, nor its later fragments.
        if self.ctx.kind != Kind::LaterFragment && !ulb_is_own_client(&mut self.ctx.packet.flow.destination) {
            if self.ctx.headers.is_fragment() {
                self.ctx.forwarding.operation = Operation::Drop;
                fragments::track(self.ctx);
            }
            return Err(DropReason::NoRoute.into());
        }
        self.reverse_nat(Decision::Replied, 0)?;
        Ok(self.skb.redirect_to_host())
    }
}
