//! The messages on a replication connection. The follower dials and sends [`Request`]s.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use bytes::{Buf, BufMut};

use super::digest::Digest;
use super::entry::Entry;
use crate::peer::BalancerHash;
use crate::peer::codec::{Malformed, Wire, put_list, take_list};
use crate::snat::RestingPort;

/// The most entries in a message.
pub const MAX_BATCH: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Request {
    /// From now on, send the changes of these balancers.
    Follow(BTreeSet<BalancerHash>),
    /// Send what a table with this digest lacks of these balancers, and then [`Response::CaughtUp`].
    CatchUp(BTreeSet<BalancerHash>, Digest),
    /// These associations have ended, so revoke their reply records, and answer [`Response::Revoking`]. It is
    /// sent to the backends' node, from version 2 on.
    Revoke(Vec<Entry>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Response {
    KeepAlive,
    /// The number is when the sender learned of the entries, in milliseconds since 1970.
    Entries(u64, Vec<Entry>),
    CaughtUp,
    /// The sender has dropped changes, so the follower must catch up again.
    Overrun,
    Revoking,
    /// A part of a catch-up, from version 3 on.
    Resting(Vec<RestingPort>),
}

impl Wire for Request {
    fn put(&self, out: &mut Vec<u8>) {
        match self {
            Self::Follow(balancers) => {
                out.put_u8(2);
                put_list(balancers, out);
            }
            Self::CatchUp(balancers, digest) => {
                out.put_u8(3);
                put_list(balancers, out);
                out.put_u64(digest.salt);
                put_list(&digest.sums, out);
            }
            Self::Revoke(entries) => {
                out.put_u8(4);
                put_list(entries, out);
            }
        }
    }

    fn take(input: &mut &[u8]) -> Result<Self, Malformed> {
        Ok(match input.try_get_u8()? {
            2 => Self::Follow(take_list(input)?),
            3 => Self::CatchUp(
                take_list(input)?,
                Digest { salt: input.try_get_u64()?, sums: take_list(input)? },
            ),
            4 => Self::Revoke(take_list(input)?),
            _ => return Err(Malformed),
        })
    }
}

impl Wire for Response {
    fn put(&self, out: &mut Vec<u8>) {
        match self {
            Self::KeepAlive => out.put_u8(1),
            Self::Entries(time, entries) => {
                out.put_u8(3);
                out.put_u64(*time);
                put_list(entries, out);
            }
            Self::CaughtUp => out.put_u8(4),
            Self::Overrun => out.put_u8(5),
            Self::Revoking => out.put_u8(6),
            Self::Resting(ports) => {
                out.put_u8(7);
                put_list(ports, out);
            }
        }
    }

    fn take(input: &mut &[u8]) -> Result<Self, Malformed> {
        Ok(match input.try_get_u8()? {
            1 => Self::KeepAlive,
            3 => Self::Entries(input.try_get_u64()?, take_list(input)?),
            4 => Self::CaughtUp,
            5 => Self::Overrun,
            6 => Self::Revoking,
            7 => Self::Resting(take_list(input)?),
            _ => return Err(Malformed),
        })
    }
}

impl Wire for RestingPort {
    fn put(&self, out: &mut Vec<u8>) {
        SocketAddr::new(self.server, 0).put(out);
        self.mapped.put(out);
        out.put_u32(self.since);
    }

    fn take(input: &mut &[u8]) -> Result<Self, Malformed> {
        Ok(Self {
            server: SocketAddr::take(input)?.ip(),
            mapped: Wire::take(input)?,
            since: input.try_get_u32()?,
        })
    }
}
