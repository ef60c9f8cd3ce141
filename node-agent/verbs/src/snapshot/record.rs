//! One association, in 19 bytes for IPv4 and 31 for IPv6. A SNAT mapping adds 10 or 22, and each learned id 9.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result};
use bytes::{Buf, BufMut};
use ulb_layout::learned_ids::{HELD, LearnedId, LearnedIds};

const IPV6: u8 = 1;
const ESTABLISHED: u8 = 1 << 1;
const SNAT: u8 = 1 << 2;
/// The two bits from here up count the learned ids.
const ID_COUNT_SHIFT: u8 = 3;
const _: () = assert!(HELD == 3);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    pub client: SocketAddr,
    pub backend: u32,
    /// See [`SnapshotWriter::number_vip`](super::SnapshotWriter::number_vip). 0 if there is none.
    pub vip: u32,
    pub tick: u32,
    pub established: bool,
    /// The mapped address and port, which are of the client's family, and the tick at which it got them.
    pub snat: Option<(SocketAddr, u32)>,
    pub ids: LearnedIds,
}

impl Record {
    pub(super) fn put(&self, out: &mut Vec<u8>) {
        let flag = |is_set, flag| if is_set { flag } else { 0 };
        out.put_u8(
            flag(self.client.is_ipv6(), IPV6)
                | flag(self.established, ESTABLISHED)
                | flag(self.snat.is_some(), SNAT)
                | (self.ids.iter().count() as u8) << ID_COUNT_SHIFT,
        );
        put_socket(self.client, out);
        [self.backend, self.vip, self.tick].into_iter().for_each(|number| out.put_u32(number));
        if let Some((mapped, made_at)) = self.snat {
            put_socket(mapped, out);
            out.put_u32(made_at);
        }
        for (id, is_contested) in self.ids.iter() {
            out.put_u8(is_contested.into());
            out.put_u64_le(id.word());
        }
    }

    pub(super) fn take(input: &mut &[u8]) -> Result<Self> {
        let flags = input.try_get_u8()?;
        Ok(Self {
            client: take_socket(flags, input)?,
            backend: input.try_get_u32()?,
            vip: input.try_get_u32()?,
            tick: input.try_get_u32()?,
            established: flags & ESTABLISHED != 0,
            snat: if flags & SNAT == 0 {
                None
            } else {
                Some((take_socket(flags, input)?, input.try_get_u32()?))
            },
            ids: take_ids(flags, input)?,
        })
    }
}

fn take_ids(flags: u8, input: &mut &[u8]) -> Result<LearnedIds> {
    let mut ids = [(LearnedId::NONE, false); HELD];
    for (id, is_contested) in ids.iter_mut().take(usize::from(flags >> ID_COUNT_SHIFT & 3)) {
        *is_contested = input.try_get_u8()? != 0;
        *id = LearnedId::new(input.try_get_u64_le()?).context("no id has these bytes")?;
    }
    Ok(LearnedIds::of(ids.into_iter()))
}

fn put_socket(socket: SocketAddr, out: &mut Vec<u8>) {
    match socket.ip() {
        IpAddr::V4(address) => out.put_u32(address.into()),
        IpAddr::V6(address) => out.put_u128(address.into()),
    }
    out.put_u16(socket.port());
}

fn take_socket(flags: u8, input: &mut &[u8]) -> Result<SocketAddr> {
    let address = match flags & IPV6 {
        0 => IpAddr::V4(input.try_get_u32()?.into()),
        _ => IpAddr::V6(input.try_get_u128()?.into()),
    };
    Ok((address, input.try_get_u16()?).into())
}
