//! What the speaker says about a session, for the report, the verbs and the metrics.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::SystemTime;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SessionStatus {
    /// The `BgpPeer`'s name. One that follows the default route may have several sessions.
    pub peer: String,
    /// The router's address. `None` if the host has no default gateway.
    pub address: Option<IpAddr>,
    /// The interface of a link-local address, which routers on several links may share.
    pub interface: Option<String>,
    pub state: SessionState,
    /// When the session came up or went down, or when it was first tried.
    pub since: SystemTime,
    /// How often it has come up since this agent started.
    pub times_established: u64,
    /// Why the session is down or holds routes back, with the remedy.
    pub problem: Option<String>,
    /// The addresses whose routes have been sent.
    pub announced: Arc<BTreeSet<IpAddr>>,
    /// `None` without BFD.
    pub bfd: Option<BfdState>,
}

impl SessionStatus {
    /// The router's address, with the interface of a link-local one, as in `fe80::1%eth0`.
    pub fn router(&self) -> Option<String> {
        let zone = self.interface.as_ref().map(|name| format!("%{name}"));
        Some(format!("{}{}", self.address?, zone.unwrap_or_default()))
    }
}

/// A session stays `Down` through its retries, so that they cause no writes to the API server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum SessionState {
    Down,
    Established,
}

/// RFC 5880, section 4.1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum BfdState {
    AdminDown,
    Down,
    Init,
    Up,
}
