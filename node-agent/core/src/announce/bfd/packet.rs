//! The control packet (RFC 5880, section 4.1).

use std::time::Duration;

use bytes::{Buf, BufMut};

use super::BfdState;

const VERSION: u8 = 1;

const POLL: u8 = 1 << 5;
const FINAL: u8 = 1 << 4;
const CONTROL_PLANE_INDEPENDENT: u8 = 1 << 3;
const AUTHENTICATION: u8 = 1 << 2;
const DEMAND: u8 = 1 << 1;
const MULTIPOINT: u8 = 1;

/// Why the sender's state last changed. Five bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Diagnostic(u8);

impl Diagnostic {
    pub const NONE: Self = Self(0);
    pub const DETECTION_TIME_EXPIRED: Self = Self(1);
    pub const NEIGHBOR_SIGNALED_DOWN: Self = Self(3);
    pub const ADMINISTRATIVELY_DOWN: Self = Self(7);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ControlPacket {
    pub diagnostic: Diagnostic,
    pub state: BfdState,
    pub is_poll: bool,
    pub is_final: bool,
    pub is_control_plane_independent: bool,
    pub demand: bool,
    pub detect_multiplier: u8,
    pub my_discriminator: u32,
    /// 0 while the sender knows none.
    pub your_discriminator: u32,
    pub desired_min_tx: Duration,
    /// Zero asks for no periodic packets.
    pub required_min_rx: Duration,
}

/// Why a packet must be discarded (RFC 5880, section 6.8.6).
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Discard {
    #[error("they are not of version 1")]
    Version,
    #[error("their length is wrong")]
    Length,
    #[error("their multiplier is 0")]
    Multiplier,
    #[error("they are for a multipoint session")]
    Multipoint,
    #[error("they lack a discriminator")]
    Discriminator,
    #[error("they use authentication, which ulb lacks")]
    Authentication,
}

impl ControlPacket {
    pub const LENGTH: usize = 24;

    /// Makes every check that needs no session.
    pub fn decode(datagram: &[u8]) -> Result<Self, Discard> {
        let Some(&[first, flags, detect_multiplier, length, ref rest @ ..]) =
            datagram.first_chunk::<{ Self::LENGTH }>()
        else {
            return Err(Discard::Length);
        };
        let (mut rest, has) = (&rest[..], |flag| flags & flag != 0);
        let packet = Self {
            diagnostic: Diagnostic(first & 0x1f),
            state: match flags >> 6 {
                0 => BfdState::AdminDown,
                1 => BfdState::Down,
                2 => BfdState::Init,
                _ => BfdState::Up,
            },
            is_poll: has(POLL),
            is_final: has(FINAL),
            is_control_plane_independent: has(CONTROL_PLANE_INDEPENDENT),
            demand: has(DEMAND),
            detect_multiplier,
            my_discriminator: rest.get_u32(),
            your_discriminator: rest.get_u32(),
            desired_min_tx: Duration::from_micros(rest.get_u32().into()),
            required_min_rx: Duration::from_micros(rest.get_u32().into()),
        };
        let must_know_us = matches!(packet.state, BfdState::Init | BfdState::Up);
        let faults = [
            (first >> 5 != VERSION, Discard::Version),
            (!(Self::LENGTH..=datagram.len()).contains(&length.into()), Discard::Length),
            (detect_multiplier == 0, Discard::Multiplier),
            (has(MULTIPOINT), Discard::Multipoint),
            (packet.my_discriminator == 0, Discard::Discriminator),
            (packet.your_discriminator == 0 && must_know_us, Discard::Discriminator),
            (has(AUTHENTICATION), Discard::Authentication),
        ];
        faults.into_iter().find(|(applies, _)| *applies).map_or(Ok(packet), |(_, fault)| Err(fault))
    }

    pub fn encode(&self) -> [u8; Self::LENGTH] {
        let state = match self.state {
            BfdState::AdminDown => 0,
            BfdState::Down => 1,
            BfdState::Init => 2,
            BfdState::Up => 3,
        };
        let flag = |is_set, bit| if is_set { bit } else { 0 };
        let flags = flag(self.is_poll, POLL)
            | flag(self.is_final, FINAL)
            | flag(self.is_control_plane_independent, CONTROL_PLANE_INDEPENDENT)
            | flag(self.demand, DEMAND);
        // The last field stays 0, which refuses echo packets.
        let mut bytes = [0; Self::LENGTH];
        let mut rest = &mut bytes[..];
        rest.put_u8(VERSION << 5 | self.diagnostic.0);
        rest.put_u8(state << 6 | flags);
        rest.put_u8(self.detect_multiplier);
        rest.put_u8(Self::LENGTH as u8);
        rest.put_u32(self.my_discriminator);
        rest.put_u32(self.your_discriminator);
        for interval in [self.desired_min_tx, self.required_min_rx] {
            rest.put_u32(interval.as_micros().try_into().unwrap_or(u32::MAX));
        }
        bytes
    }
}
