//! The result of TC's decision on a packet. It is stored for a fragmented datagram, so that all its
//! fragments go the same way.

use ulb_layout::{Address, BackendId, Endpoint, FrontendId};

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Forwarding {
    /// The other node, for the operations that name one.
    pub node: Address,
    /// Under SNAT, the new source of a client's packet, or the new destination of a reply. Otherwise its port is
    /// [`ulb_layout::Port::NONE`].
    pub translated: Endpoint,
    pub frontend: FrontendId,
    pub backend: BackendId,
    pub operation: Operation,
    /// Whether another node has added the packet to the backend's counters already.
    pub is_counted: bool,
    /// Whether a client's packet is known to come from this node or one of its pods.
    pub is_own: bool,
    /// Whether a client's packet has its PROXY header already, if its frontend wants one.
    pub has_proxy_header: bool,
}

#[repr(u8)]
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Operation {
    /// The packet is not ulb's.
    #[default]
    Pass,
    /// The packet is dropped, or used up. Whoever decided that has counted it, if it is a loss.
    Drop,
    /// Drop the packet, and send an ICMP "time exceeded" error.
    TtlExceeded,
    /// Send a client's packet to the backend, by DNAT or by a hand-off.
    ToBackend,
    /// Copy an ICMP error to each of the frontend's backends.
    FanOut,
    /// Reverse NAT, and straight to the client.
    ToClient,
    /// Reverse NAT, and a hand-off to the node, which sends the reply (`replyPath: ViaIngress`).
    ToClientViaNode,
    /// Hand a client's packet to the node, which is the client's home and decides.
    ClientToHome,
    /// The same, for a backend's packet to a client that this node does not know.
    BackendToHome,
    /// As the home, send such a packet back to the node, because it is not ulb's.
    ReturnToNode,
    /// The home has sent the packet back. Undo the reverse NAT, and let it go as the backend sent it.
    Release,
    AnswerPing,
    /// This node's own packet for a VIP is leaving. Have it come in again, as any client's does.
    TurnRound,
    /// A pod answers its own packet, which had the VIP as its source. Undo that too.
    ToItself,
    /// Reverse NAT, and turn the packet round, since it is for another of the backends' own ports.
    Hairpin,
}
