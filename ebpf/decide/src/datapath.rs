//! What the decision asks of the node that it runs on.

use ulb_layout::table::Value;
use ulb_layout::{Address, BackendId, DropReason, Endpoint, Flow};

use crate::PacketContext;

/// One frontend's view of the node. The kernel programs answer from the maps, and write to them. `explain`
/// answers from a copy of the maps' entries, changes nothing, and puts each answer into words.
///
/// Every backend that an answer names is a live one of the frontend's group.
pub trait Datapath {
    /// The time, in ticks.
    fn now(&self) -> u32;

    fn is_in_source_ranges(&mut self, client: Address) -> bool;

    /// Whether the host itself recently sent the other way along this flow.
    fn has_own_flow(&mut self, flow: &Flow) -> bool;

    /// Whether the packet's source is within its rate. If so, it is charged for the packet.
    fn admit_packet(&mut self, packet: &mut PacketContext) -> bool;

    /// The backend that has the server id in the packet's connection id.
    fn backend_by_connection_id(&mut self, packet: &PacketContext) -> Option<BackendId>;

    fn association(&mut self, client: &Endpoint) -> Option<Value>;

    /// The backend of the association that holds the packet's connection id. The sender's own comes first.
    fn backend_by_learned_id(&mut self, packet: &mut PacketContext) -> Option<BackendId>;

    /// Gives the packet's connection id to its sender's association.
    fn learn_id(&mut self, packet: &mut PacketContext);

    /// Whether the client's home is another node. If so, `home` is set to that node's address.
    fn has_other_home(&mut self, client: &Endpoint, home: &mut Address) -> bool;

    /// Whether the limit on new clients lets one more in.
    fn admit_new_client(&mut self) -> bool;

    fn pick_for_client(&mut self, client: &Endpoint) -> Option<BackendId>;

    fn pick_for_packet(&mut self) -> Option<BackendId>;

    /// Makes or refreshes the client's association. Returns the backend that the client ends up with,
    /// which is another if another CPU was first, or `None` if the table was busy.
    fn associate(&mut self, client: &Endpoint, value: Value) -> Option<BackendId>;

    /// Notes that a client's packet came straight from the network, for `replyPath: ViaIngress`.
    fn note_arrival(&mut self);

    /// Notes that an associated client's connection id has named a backend: its own, or another.
    #[inline(always)]
    fn note_named(&mut self, _client: &Endpoint, _named: BackendId, _is_own: bool) {}

    fn count_drop(&mut self, packet: &mut PacketContext, reason: DropReason);

    /// Is told why the packet passes, or what chose its backend.
    #[inline(always)]
    fn note_reason(&mut self, _: Reason) {}

    /// Notes that a learned id has chosen the packet's backend.
    #[inline(always)]
    fn note_steered(&mut self, _: &mut PacketContext) {}
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    /// The packet passes, because this node takes no clients for the VIP.
    NotIngress,
    /// The packet passes, because it answers a flow that the host itself opened.
    OwnFlow,
    ConnectionId,
    Association,
    Pick,
}
