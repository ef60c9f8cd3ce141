//! Why a session is down, and what to do about it.

use std::time::{Duration, Instant};

use super::backoff::Setback;
use super::targets::Target;
use super::wire::{Code, Notification};

/// After an error, BIRD turns a neighbour away without a reason for up to five minutes.
const REASON_LASTS: Duration = Duration::from_secs(6 * 60);
const TURNED_AWAY: &str = "the router closes the connection at once: add this node as its neighbour. If the CNI \
    or another daemon has this node's session already, use the announce mode Route";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ConnectError {
    Refused,
    /// The router took the connection, and reset it before this host noticed.
    Reset,
    /// This host has no route.
    NoRoute,
    /// The router does not answer ARP or NDP, or a gateway has sent an error.
    Unreachable,
    Silence,
    /// The kernel's words.
    Other(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Failure {
    Connect(ConnectError),
    /// The router closed the connection before the session was up.
    TurnedAway,
    /// It did so later.
    Closed,
    /// The router's AS number.
    WrongAsn(u32),
    Sent(Notification),
    Received(Notification),
}

impl Failure {
    pub fn setback(&self) -> Setback {
        if matches!(self, Self::Connect(_)) { Setback::Unreachable } else { Setback::Rejected }
    }

    /// What the router is told.
    pub fn notification(&self) -> Option<Notification> {
        match self {
            Self::WrongAsn(_) => Some(Code::BAD_PEER_AS.into()),
            Self::Sent(notification) => Some(notification.clone()),
            _ => None,
        }
    }

    fn has_reason(&self) -> bool {
        matches!(self, Self::WrongAsn(_) | Self::Sent(_) | Self::Received(_))
    }

    pub fn describe(&self, target: &Target) -> String {
        match self {
            Self::Connect(error) => describe_connect(error, target),
            Self::TurnedAway => TURNED_AWAY.into(),
            Self::Closed => "the router closed the connection without a reason: see its log".into(),
            Self::WrongAsn(asn) => {
                format!("the router is in AS {asn}, not {}: correct the BgpPeer's `asn`", target.peer.asn)
            }
            Self::Sent(sent) => format!("ulb sent {sent}: {}", remedy_for_sent(sent.code)),
            Self::Received(received) => {
                format!("the router sent {received}: {}", remedy_for_received(received.code, target))
            }
        }
    }
}

fn describe_connect(error: &ConnectError, target: &Target) -> String {
    match error {
        ConnectError::Refused => {
            "nothing listens on the router's TCP port 179: start its BGP daemon, and let \
            it accept connections from this node"
                .into()
        }
        ConnectError::Reset => TURNED_AWAY.into(),
        ConnectError::NoRoute => "the node has no route to the router: add one, or correct `address`".into(),
        ConnectError::Unreachable | ConnectError::Silence if target.ttl() == 1 && !target.is_on_link => {
            "the router does not answer, and is not on the node's link: set `ebgpMultihop`".into()
        }
        ConnectError::Unreachable if target.is_on_link => {
            "the router can't be reached: check that it is up, and has this address".into()
        }
        ConnectError::Unreachable => {
            "the router can't be reached: check that it is up, and within `ebgpMultihop` hops".into()
        }
        // TCP drops a segment whose signature is wrong, missing or unexpected, and tells nobody.
        ConnectError::Silence if target.peer.password.is_some() => {
            "the router does not answer: check that it \
            has the same password as `passwordSecret`, that it is up, and that no firewall drops TCP port 179"
                .into()
        }
        ConnectError::Silence => "the router does not answer: if it wants a password, set `passwordSecret`. \
            Otherwise check that it is up, and that no firewall drops TCP port 179"
            .into(),
        ConnectError::Other(words) => format!("can't connect: {words}"),
    }
}

fn remedy_for_sent(code: Code) -> &'static str {
    match code {
        Code::HOLD_TIMER => "the router fell silent. Check it and the link, or raise `holdTime`",
        Code::SEND_HOLD_TIMER => "the router stopped reading. Check its load and its log",
        Code::BFD_DOWN => "the router's BFD packets stopped, or said that ours did. Check it and the link",
        Code::BAD_IDENTIFIER => "give the router an id that is neither 0 nor this node's",
        Code::BAD_HOLD_TIME => "set the router's hold time to 3 s or more",
        _ => "the router's message was malformed. Check that it speaks BGP 4, and update its software",
    }
}

fn remedy_for_received(code: Code, target: &Target) -> String {
    let remedy = match code {
        Code::BAD_PEER_AS => {
            let asn = target.peer.local_asn;
            return format!(
                "it does not expect AS {asn} here. Correct `localAsn`, or the router's neighbour"
            );
        }
        Code::BAD_IDENTIFIER => "another speaker has this node's router id, which is its IPv4 address",
        Code::BAD_HOLD_TIME => "raise `holdTime` to the router's minimum",
        Code::UNSUPPORTED_CAPABILITY | Code::UNSUPPORTED_PARAMETER => {
            "turn on IPv4 or IPv6 unicast for this neighbour, and demand no other capability"
        }
        Code::ROLE_MISMATCH => "ulb states no BGP role, so turn off strict mode for this neighbour",
        Code::HOLD_TIMER => "check the link and the node's load, or raise `holdTime`",
        Code::TOO_MANY_PREFIXES => "raise the router's limit for this neighbour",
        Code::SHUTDOWN => "enable the neighbour at the router",
        Code::DECONFIGURED => "add this node as its neighbour",
        Code::REJECTED | Code::COLLISION => {
            "add this node as its neighbour. If the CNI or another daemon has this node's session already, \
             use the announce mode Route"
        }
        Code::BFD_DOWN => "check the link and the node's load, or raise `bfd.interval`",
        _ => "see the router's log",
    };
    remedy.into()
}

/// The failure that the status shows. Each change of it is a write to the API server, and a router that
/// rejects a session often fails in several ways by turns.
#[derive(Default)]
pub(super) struct Diagnosis {
    /// With the time when it last happened.
    shown: Option<(Failure, Instant)>,
    latest: Option<Failure>,
}

impl Diagnosis {
    pub fn shown(&self) -> Option<&Failure> {
        self.shown.as_ref().map(|(failure, _)| failure)
    }

    pub fn note(&mut self, failure: Failure, now: Instant) {
        let is_repeated = self.latest.replace(failure.clone()).as_ref() == Some(&failure);
        let replaces = |(shown, when): &(Failure, Instant)| match (shown.has_reason(), failure.has_reason()) {
            _ if *shown == failure || *shown == Failure::Closed => true,
            (false, true) => true,
            (true, false) => now >= *when + REASON_LASTS,
            _ => is_repeated,
        };
        if self.shown.as_ref().is_none_or(replaces) {
            self.shown = Some((failure, now));
        }
    }
}
