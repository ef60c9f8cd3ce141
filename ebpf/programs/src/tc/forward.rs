//! Carrying out a forwarding, with the kernel's help: it resolves neighbours, segments GSO packets, and
//! encapsulates and fragments hand-offs.

mod hairpin;
mod proxy_protocol;
mod redirect;
mod snat;
mod this_host;

use ulb_decide::{Path, path_to, route_to_node};
use ulb_layout::hand_off::{OVERHEAD_V6, Purpose};
use ulb_layout::{
    Backend, Decision, DropReason, Endpoint, Frontend, FrontendFlags, Hop, LOOPBACK, Location, PodLink,
};

use super::action::TcAction;
use super::context::{Hook, Kind, SkbContext};
use super::forwarding::Operation;
use super::fragmenter::{Fragmenting, ulb_fragment};
use super::headers::with_ip_header;
use super::icmp::{self, IcmpError};
use super::skb::{Mark, Skb};
use super::stats::ulb_count_and_trace;
use super::{fan_out, nat, own_clients, ping};
use crate::fib::{self, FibLookup, FibResult};
use crate::hand_off::TunnelHeader;
use crate::ip::End;
use crate::maps::{self, Entry, HostRef};
use crate::own_client::own_interface;
use crate::verifier::non_null;
use crate::{observe, reply_record};

/// Why a packet can't go on as it is. This is no enum, because a variant's unused field would be left
/// undefined, and the verifier rejects a program that so much as moves such a value.
struct Failure {
    reason: DropReason,
    /// For [`DropReason::TooBig`], the longest packet that would do. Otherwise, or if none would, 0.
    mtu: u32,
}

impl From<DropReason> for Failure {
    #[inline(always)]
    fn from(reason: DropReason) -> Self {
        Self { reason, mtu: 0 }
    }
}

struct Forwarder<'a> {
    skb: &'a Skb,
    host: HostRef,
    ctx: &'a mut SkbContext,
    frontend: Entry<Frontend>,
    backend: Entry<Backend>,
}

#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ulb_forward(skb: &Skb, ctx: &mut SkbContext) -> TcAction {
    let (Some(ctx), Some(host)) = (non_null(ctx), HostRef::get()) else { return TcAction::Drop };
    let (Some(frontend), Some(backend)) =
        (Entry::at(&maps::FRONTENDS, ctx.forwarding.frontend), maps::backend(ctx.forwarding.backend))
    else {
        return TcAction::Drop;
    };
    (ctx.packet.frontend, ctx.packet.backend) = (frontend.id, backend.id);
    skb.remove_vlan_tag();
    let Failure { reason, mtu } = match (Forwarder { skb, host, ctx, frontend, backend }).run() {
        Ok(action) => return action,
        Err(failure) => failure,
    };
    if reason == DropReason::TooBig {
        match ulb_fragment(skb, ctx, mtu) {
            Fragmenting::NotPossible => {}
            Fragmenting::Failed => return TcAction::Drop,
            Fragmenting::Finished => return skb.redirect_to_ingress(ctx.ingress),
        }
    }
    observe::drop(&mut ctx.packet, reason);
    match reason {
        DropReason::Expired => icmp::ulb_send_error(skb, ctx, IcmpError::TimeExceeded, 0),
        DropReason::TooBig if mtu != 0 => icmp::ulb_send_error(skb, ctx, IcmpError::TooBig, mtu),
        _ => TcAction::Drop,
    }
}

impl Forwarder<'_> {
    #[inline(always)]
    fn run(&mut self) -> Result<TcAction, Failure> {
        let operation = self.ctx.forwarding.operation;
        let purpose = match operation {
            Operation::Pass => return Ok(TcAction::Next),
            Operation::Drop => return Ok(TcAction::Drop),
            Operation::TtlExceeded => return Err(DropReason::Expired.into()),
            // A later fragment may find the decision that was made once the first had been turned round.
            Operation::TurnRound | Operation::ToBackend | Operation::ClientToHome
                if matches!(self.ctx.hook, Hook::UplinkOut | Hook::FromPod) =>
            {
                return Ok(own_clients::turn_round(self.skb, self.host, self.ctx));
            }
            // A later fragment whose first has not come in, or was not ulb's after all.
            Operation::TurnRound => return Ok(TcAction::Drop),
            Operation::ToClient | Operation::ToItself => return self.send_to_client(),
            Operation::Hairpin => return self.hairpin(),
            Operation::AnswerPing => return Ok(ping::ulb_answer_ping(self.skb, self.ctx)),
            Operation::Release => return self.release(),
            // An error that was handed off is a copy already, for a backend that this node doesn't know.
            Operation::FanOut if self.ctx.hook == Hook::Tunnel => return Ok(TcAction::Drop),
            Operation::FanOut => {
                return Ok(fan_out::start(self.skb, self.host, self.ctx, self.frontend.group)?);
            }
            Operation::ToBackend if self.is_error_for_another_backend() => return Ok(TcAction::Drop),
            Operation::ToBackend => match path_to(self.backend.get())? {
                Path::Outside(next_hop) => return self.send_to_outside_server(next_hop),
                Path::Local(link) => return self.deliver(link),
                Path::HandOff { node, .. } => {
                    self.ctx.forwarding.node = *node;
                    Purpose::Deliver
                }
            },
            Operation::ToClientViaNode => Purpose::Reply,
            Operation::ClientToHome => Purpose::FromClient,
            Operation::BackendToHome => Purpose::FromBackend,
            Operation::ReturnToNode => Purpose::Returned,
        };
        self.encap(purpose)
    }

    /// Of the copies that [`fan_out`] makes, only those for backends that the client has used get through.
    /// For a remote pod, its own node knows that.
    #[inline(always)]
    fn is_error_for_another_backend(&mut self) -> bool {
        self.ctx.kind == Kind::IcmpError
            && self.frontend.has(FrontendFlags::PER_PACKET)
            && matches!(self.backend.location(), Location::Outside(_) | Location::Local(_))
            && !reply_record::ulb_has_reply_record(&mut self.ctx.packet)
    }

    #[inline(always)]
    fn send_to_outside_server(&mut self, hop: &Hop) -> Result<TcAction, Failure> {
        self.check_mtu(hop.mtu().into())?;
        self.add_proxy_header()?;
        self.dnat(Path::Outside(hop))?;
        self.snat()?;
        Ok(if hop.is_resolved() && self.skb.set_macs(*hop.macs()) {
            self.skb.redirect(hop.ifindex())
        } else {
            self.skb.redirect_to_neighbour(hop.ifindex(), None)
        })
    }

    #[inline(always)]
    fn deliver(&mut self, link: Option<&PodLink>) -> Result<TcAction, Failure> {
        if let Some((_, mtu)) = self.backend.redirect() {
            self.check_redirect(mtu)?;
            self.ctx.is_offloaded = self.skb.gso_size() != 0 || self.ctx.checksum_may_be_partial();
        } else if self.lacks_proxy_header() {
            self.check_mtu_of(link)?;
        }
        self.add_proxy_header()?;
        let is_own = self.ctx.forwarding.is_own;
        if is_own && link.is_some() && self.ctx.packet.flow.source.address == self.backend.address {
            // The pod would drop a packet from its own address.
            let port = self.ctx.packet.flow.source.port();
            self.rewrite(End::Source, Endpoint::new(self.ctx.datagram.destination, port), 0)?;
        }
        if self.backend.redirect().is_some() {
            return self.redirect_into_pod(link);
        }
        if is_own && own_interface(&self.ctx.packet.flow.source.address).is_some() {
            return self.deliver_from_this_host(link);
        }
        self.dnat(Path::Local(link))?;
        if self.ctx.kind == Kind::IcmpError
            && let Some(link) = link
        {
            // Conntrack never saw the reply that the error is about, and would drop the error as invalid.
            return Ok(self.skb.redirect_to_neighbour(link.ifindex(), None));
        }
        if self.ctx.hook != Hook::Tunnel {
            return Ok(TcAction::Next);
        }
        Ok(self.skb.redirect_past_xdp(self.ctx.ingress, Mark::DELIVERED))
    }

    #[inline(always)]
    fn send_to_client(&mut self) -> Result<TcAction, Failure> {
        self.address_flow_to_client();
        if self.ctx.forwarding.operation == Operation::ToItself {
            let itself = Endpoint::new(self.backend.address, self.ctx.packet.flow.destination.port());
            self.rewrite(End::Destination, itself, 0)?;
        } else if self.ctx.hook == Hook::UplinkOut && self.skb.ifindex() != LOOPBACK {
            self.reverse_nat(Decision::Replied, 0)?;
            return Ok(TcAction::Next);
        }
        // The lookup needs an interface with settings for IP, which a bridge has and its ports may lack.
        let from = match self.backend.reply_location() {
            Location::Local(Some(link)) if self.ctx.hook == Hook::FromPod => link.ifindex(),
            _ => self.ctx.ingress,
        };
        let (client, length) = (&self.ctx.packet.flow.destination, self.ctx.wire_length(self.skb));
        let mut route = FibLookup::new(self.frontend.address, self.frontend.port, client, from, length);
        match route.run(self.skb, client.address) {
            FibResult::NoRoute => {
                return self.send_to_this_host(own_interface(&client.address).ok_or(DropReason::NoRoute)?);
            }
            FibResult::TooBig => return Err(Failure { reason: DropReason::TooBig, mtu: route.mtu() }),
            FibResult::Resolved | FibResult::NoNeighbour => {}
        }
        self.reverse_nat(Decision::Replied, 1)?;
        Ok(self.skb.redirect_to_neighbour(route.ifindex(), route.neighbour()))
    }

    /// Hands the packet off to the forwarding's node.
    #[inline(always)]
    fn encap(&mut self, purpose: Purpose) -> Result<TcAction, Failure> {
        let route = route_to_node(maps::get(&maps::NODES, &self.ctx.forwarding.node))?;
        // The kernel fragments an IPv4 tunnel's packets, but not an IPv6 tunnel's.
        if !self.ctx.forwarding.node.is_v4() {
            let (node, outer_length) =
                (&self.ctx.forwarding.node, self.ctx.wire_length(self.skb) + self.growth() + OVERHEAD_V6);
            let path_mtu = fib::path_mtu(self.skb, self.host, node, route.ifindex, outer_length);
            let room = route.mtu.min(path_mtu).saturating_sub(OVERHEAD_V6);
            if self.ctx.kind == Kind::IcmpError && !self.ctx.headers.v4 {
                icmp::ulb_shorten_quote(self.skb, self.ctx, room);
            }
            self.check_mtu(room)?;
        }
        match purpose {
            Purpose::Deliver => {
                self.add_proxy_header()?;
                self.observe(Decision::HandedOff);
                // The destination stays the VIP. Only the TTL changes.
                self.rewrite(End::Destination, self.ctx.packet.flow.destination, 1)?;
            }
            Purpose::Reply => self.reverse_nat(Decision::Replied, 1)?,
            Purpose::FromBackend => self.reverse_nat(Decision::PassedOn, 0)?,
            Purpose::FromClient => self.observe(Decision::PassedOn),
            Purpose::Returned => {}
        }
        let header = TunnelHeader::signed(purpose, &self.frontend, &self.backend, &mut self.ctx.packet.flow);
        let (settings, node) = (self.host.hand_off(), self.ctx.forwarding.node);
        let local = if node.is_v4() { settings.address_v4 } else { settings.address_v6 };
        let dscp = with_ip_header!(self.ctx.headers, |ip| ip.dscp());
        if !self.skb.set_macs(header.macs()) || !self.skb.set_tunnel_key(header.vni, local, node, dscp) {
            return Err(DropReason::KernelError.into());
        }
        Ok(self.skb.redirect(settings.ifindex))
    }

    #[inline(always)]
    fn release(&mut self) -> Result<TcAction, Failure> {
        let port = self.backend.port_for(&self.frontend, self.ctx.packet.flow.source.port());
        self.rewrite(End::Source, Endpoint::new(self.backend.address, port.unwrap_or_default()), 0)?;
        if self.ctx.kind == Kind::Udp {
            if reply_record::ulb_has_lost_client(&mut self.ctx.packet) {
                return Err(DropReason::WrongBackend.into());
            }
            reply_record::note_homes_answer(self.host, &self.ctx.packet.flow, self.backend.id);
        }
        // It comes in again where the backend's own packets do.
        let (ifindex, mac) = match self.backend.reply_location() {
            Location::Local(Some(link)) => (link.inward_ifindex(), link.own_mac()),
            Location::Outside(hop) | Location::Remote { next_hop: hop, .. } if hop.has_route() => {
                (hop.ifindex(), hop.own_mac())
            }
            _ => return Ok(icmp::ulb_send_routed(self.skb, self.ctx)),
        };
        let is_readdressed = self.skb.set_destination_mac(mac);
        Ok(self.skb.redirect_to_ingress(ifindex).or_drop(is_readdressed))
    }

    #[inline(always)]
    fn check_mtu_of(&self, link: Option<&PodLink>) -> Result<(), Failure> {
        let Some(link) = link else { return Ok(()) };
        self.check_mtu(self.skb.mtu_of(link.ifindex()).ok_or(DropReason::NoRoute)?)
    }

    #[inline(always)]
    fn check_mtu(&self, mtu: u32) -> Result<(), Failure> {
        let mtu = mtu.saturating_sub(self.growth());
        if self.ctx.wire_length(self.skb) > mtu {
            Err(Failure { reason: DropReason::TooBig, mtu })
        } else {
            Ok(())
        }
    }

    #[inline(always)]
    fn dnat(&mut self, path: Path) -> Result<(), DropReason> {
        self.dnat_with_hops(path, path.hops())
    }

    #[inline(always)]
    fn dnat_with_hops(&mut self, path: Path, hops: u8) -> Result<(), DropReason> {
        let flow = &self.ctx.packet.flow;
        let port = if self.ctx.kind == Kind::Udp {
            let ends = (|| flow.source, flow.destination.port());
            reply_record::prepare_dnat(self.host, ends, self.frontend, self.backend)?
        } else {
            self.backend.port_for(&self.frontend, flow.destination.port()).unwrap_or_default()
        };
        self.observe(path.decision());
        self.rewrite(End::Destination, Endpoint::new(self.backend.address, port), hops)
    }

    #[inline(always)]
    fn reverse_nat(&mut self, decision: Decision, hops: u8) -> Result<(), DropReason> {
        self.observe(decision);
        self.hide_proxy_header(decision)?;
        self.reverse_snat()?;
        let port = self.frontend.port_for(self.ctx.packet.flow.source.port());
        self.rewrite(End::Source, Endpoint::new(self.frontend.address, port), hops)
    }

    #[inline(always)]
    fn rewrite(&mut self, end: End, to: Endpoint, hops: u8) -> Result<(), DropReason> {
        nat::rewrite(self.skb, self.ctx, end, to, hops).then_some(()).ok_or(DropReason::KernelError)
    }

    #[inline(always)]
    fn observe(&mut self, decision: Decision) {
        ulb_count_and_trace(self.skb, self.ctx, decision);
    }
}
