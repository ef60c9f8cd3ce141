//! What a kind's status writer returns.

use serde_json::Value;

use crate::decide::event::Event;
use crate::world::BalancerId;

pub struct StatusPatch<Id = BalancerId> {
    /// A JSON merge patch for the resource's `status` subresource.
    pub body: Value,
    /// The Events to publish if the patch succeeds.
    pub events: Vec<Event<Id>>,
}
