//! A Kubernetes Event to publish on the resource that asked for a balancer, or on a `BgpPeer`.

use crate::world::BalancerId;

#[derive(Debug)]
pub struct Event<Id = BalancerId> {
    pub regarding: Id,
    /// The resource's UID, by which `kubectl describe` finds its Events.
    pub uid: String,
    pub type_: EventType,
    pub reason: String,
    pub message: String,
}

#[derive(Clone, Copy, Debug)]
pub enum EventType {
    Normal,
    Warning,
}

impl EventType {
    pub fn name(self) -> &'static str {
        match self {
            Self::Normal => "Normal",
            Self::Warning => "Warning",
        }
    }
}
