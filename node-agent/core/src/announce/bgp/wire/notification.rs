//! NOTIFICATION, the last message of a session that fails.

use std::fmt;

use super::{HEADER, Kind, MARKER, MAX_MESSAGE};

/// The most that is shown of a router's text, in characters, and of other data, in bytes.
const TEXT_SHOWN: usize = 128;
const DATA_SHOWN: usize = 16;

/// An error code and its subcode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Code(pub u8, pub u8);

impl Code {
    pub const NOT_SYNCHRONIZED: Self = Self(1, 1);
    pub const BAD_LENGTH: Self = Self(1, 2);
    pub const BAD_TYPE: Self = Self(1, 3);
    pub const MALFORMED_OPEN: Self = Self(2, 0);
    pub const BAD_VERSION: Self = Self(2, 1);
    pub const BAD_PEER_AS: Self = Self(2, 2);
    pub const BAD_IDENTIFIER: Self = Self(2, 3);
    pub const UNSUPPORTED_PARAMETER: Self = Self(2, 4);
    pub const BAD_HOLD_TIME: Self = Self(2, 6);
    pub const UNSUPPORTED_CAPABILITY: Self = Self(2, 7);
    pub const ROLE_MISMATCH: Self = Self(2, 11);
    pub const MALFORMED_ATTRIBUTES: Self = Self(3, 1);
    pub const UNKNOWN_WELL_KNOWN: Self = Self(3, 2);
    pub const BAD_OPTIONAL_ATTRIBUTE: Self = Self(3, 9);
    pub const BAD_NETWORK: Self = Self(3, 10);
    pub const HOLD_TIMER: Self = Self(4, 0);
    pub const UNEXPECTED_IN_OPEN_SENT: Self = Self(5, 1);
    pub const UNEXPECTED_IN_OPEN_CONFIRM: Self = Self(5, 2);
    pub const UNEXPECTED_IN_ESTABLISHED: Self = Self(5, 3);
    pub const TOO_MANY_PREFIXES: Self = Self(6, 1);
    pub const SHUTDOWN: Self = Self(6, 2);
    pub const DECONFIGURED: Self = Self(6, 3);
    pub const RESET: Self = Self(6, 4);
    pub const REJECTED: Self = Self(6, 5);
    pub const RECONFIGURED: Self = Self(6, 6);
    pub const COLLISION: Self = Self(6, 7);
    pub const BFD_DOWN: Self = Self(6, 10);
    pub const SEND_HOLD_TIMER: Self = Self(8, 0);

    pub fn with(self, data: &[u8]) -> Notification {
        Notification { code: self, data: data[..data.len().min(MAX_MESSAGE - HEADER - 2)].to_vec() }
    }

    /// As in IANA's registry.
    fn name(self) -> &'static str {
        match self {
            Self::NOT_SYNCHRONIZED => "Connection Not Synchronized",
            Self::BAD_LENGTH => "Bad Message Length",
            Self::BAD_TYPE => "Bad Message Type",
            Self(1, _) => "Message Header Error",
            Self::BAD_VERSION => "Unsupported Version Number",
            Self::BAD_PEER_AS => "Bad Peer AS",
            Self::BAD_IDENTIFIER => "Bad BGP Identifier",
            Self::UNSUPPORTED_PARAMETER => "Unsupported Optional Parameter",
            Self::BAD_HOLD_TIME => "Unacceptable Hold Time",
            Self::UNSUPPORTED_CAPABILITY => "Unsupported Capability",
            Self::ROLE_MISMATCH => "Role Mismatch",
            Self(2, _) => "OPEN Message Error",
            Self::MALFORMED_ATTRIBUTES => "Malformed Attribute List",
            Self::UNKNOWN_WELL_KNOWN => "Unrecognized Well-known Attribute",
            Self(3, 8) => "Invalid NEXT_HOP Attribute",
            Self::BAD_OPTIONAL_ATTRIBUTE => "Optional Attribute Error",
            Self::BAD_NETWORK => "Invalid Network Field",
            Self(3, 11) => "Malformed AS_PATH",
            Self(3, _) => "UPDATE Message Error",
            Self(4, _) => "Hold Timer Expired",
            Self(5, _) => "Finite State Machine Error",
            Self::TOO_MANY_PREFIXES => "Maximum Number of Prefixes Reached",
            Self::SHUTDOWN => "Administrative Shutdown",
            Self::DECONFIGURED => "Peer De-configured",
            Self::RESET => "Administrative Reset",
            Self::REJECTED => "Connection Rejected",
            Self::RECONFIGURED => "Other Configuration Change",
            Self::COLLISION => "Connection Collision Resolution",
            Self(6, 8) => "Out of Resources",
            Self(6, 9) => "Hard Reset",
            Self::BFD_DOWN => "BFD Down",
            Self(6, _) => "Cease",
            Self(7, _) => "ROUTE-REFRESH Message Error",
            Self(8, _) => "Send Hold Timer Expired",
            Self(..) => "an unknown error",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Notification {
    pub code: Code,
    data: Vec<u8>,
}

impl From<Code> for Notification {
    fn from(code: Code) -> Self {
        code.with(&[])
    }
}

impl Notification {
    pub fn write(&self, output: &mut Vec<u8>) {
        output.extend(MARKER);
        output.extend(((HEADER + 2 + self.data.len()) as u16).to_be_bytes());
        output.extend([Kind::Notification as u8, self.code.0, self.code.1]);
        output.extend(&self.data);
    }

    /// What the router's operator wrote (RFC 9003).
    fn text(&self) -> Option<&str> {
        let (length, text) = self.data.split_first()?;
        let is_text = matches!(self.code, Code::SHUTDOWN | Code::RESET) && usize::from(*length) == text.len();
        str::from_utf8(text).ok().filter(|_| is_text)
    }
}

/// One short line, whatever the router has sent.
impl fmt::Display for Notification {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}/{}", self.code.name(), self.code.0, self.code.1)?;
        if let Some(text) = self.text() {
            let is_safe = |it: char| it == ' ' || it.is_ascii_graphic() || it.is_alphanumeric();
            let safe = text.chars().map(|it| if is_safe(it) { it } else { '?' });
            let shown: String = safe.take(TEXT_SHOWN).collect();
            if !shown.is_empty() {
                write!(f, ", {shown:?}{}", if text.chars().count() > TEXT_SHOWN { "..." } else { "" })?;
            }
        } else if !self.data.is_empty() {
            f.write_str(", data ")?;
            self.data.iter().take(DATA_SHOWN).try_for_each(|byte| write!(f, "{byte:02x}"))?;
            f.write_str(if self.data.len() > DATA_SHOWN { "..." } else { "" })?;
        }
        f.write_str(")")
    }
}
