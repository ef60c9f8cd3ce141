//! The steps of `delivery: Redirect` for a packet that XDP has left. They stand in for the kernel's forwarding.

use ulb_decide::{PacketFlags, Path};
use ulb_layout::{DropReason, PodLink};

use super::{Failure, Forwarder};
use crate::tc::action::TcAction;
use crate::tc::context::Kind;
use crate::tc::{delivery, pod_veth};

impl Forwarder<'_> {
    #[inline(always)]
    pub(super) fn check_redirect(&self, mtu: u16) -> Result<(), Failure> {
        // A hand-off has lost a hop since the ingress node looked.
        if self.ctx.packet.is(PacketFlags::TTL_EXCEEDED) {
            return Err(DropReason::Expired.into());
        }
        self.check_mtu(mtu.into())
    }

    #[inline(always)]
    pub(super) fn redirect_into_pod(&mut self, link: Option<&PodLink>) -> Result<TcAction, Failure> {
        self.dnat_with_hops(Path::Local(link), 1)?;
        if self.ctx.kind == Kind::Udp {
            delivery::ulb_note_arrival(self.skb, &mut self.ctx.packet.flow);
        }
        Ok(pod_veth::ulb_enter_pod(self.skb, self.ctx))
    }
}
