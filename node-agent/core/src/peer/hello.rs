//! The first message on a connection, sent by the node that dials.

use bytes::{Buf, BufMut};

use super::codec::{Malformed, Wire, put_all};

const TAG: u8 = 1;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hello {
    pub from: String,
    pub to: String,
    pub channel: Channel,
}

/// What a connection carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Channel {
    Heartbeats = 0,
    Replication = 1,
    /// From [`Protocol::V2`](super::Protocol::V2) on.
    Presence = 2,
    /// Only between standalone hosts.
    Outlines = 3,
}

impl Wire for Hello {
    fn put(&self, out: &mut Vec<u8>) {
        out.put_u8(TAG);
        put_all([&self.from, &self.to], out);
        out.put_u8(self.channel as u8);
    }

    fn take(input: &mut &[u8]) -> Result<Self, Malformed> {
        if input.try_get_u8()? != TAG {
            return Err(Malformed);
        }
        let (from, to) = (Wire::take(input)?, Wire::take(input)?);
        let channels = [Channel::Heartbeats, Channel::Replication, Channel::Presence, Channel::Outlines];
        let channel = *channels.get(usize::from(input.try_get_u8()?)).ok_or(Malformed)?;
        Ok(Self { from, to, channel })
    }
}
