//! An association on its way to a peer.

use bytes::{Buf, BufMut};
use ulb_layout::learned_ids::{HELD, LearnedId, LearnedIds};

use super::groups::ReplicatedGroups;
use crate::peer::Protocol;
use crate::peer::codec::{Malformed, Wire, flags, put_all, take_flags};
use crate::portable::{Association, SnatMapping};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    /// In a removal, the tick is the time of the removal.
    pub association: Association,
    pub removed: bool,
    /// The sender is the client's home.
    pub by_home: bool,
    /// The sender has a tombstone for this association, so the client has returned since its removal.
    pub renewed: bool,
    /// The sender is not the home, and has not just seen the packet. So its frontend does not replace another
    /// of the same tick.
    pub yields: bool,
}

impl Entry {
    pub(super) fn removal(association: Association) -> Self {
        let association = Association { snat: None, ids: LearnedIds::NONE, ..association };
        Self { association, removed: true, by_home: false, renewed: false, yields: false }
    }

    /// As a peer that speaks `protocol` expects it.
    pub fn sent_in(mut self, protocol: Protocol, groups: &ReplicatedGroups) -> Self {
        if protocol == Protocol::V1 && !self.removed {
            (self.association.tick, self.yields) = (groups.period(&self.association), false);
        }
        self.association.snat.take_if(|_| protocol < Protocol::V3);
        if protocol < Protocol::V3 {
            self.association.ids = LearnedIds::NONE;
        }
        self
    }

    /// A tick that was rounded up would beat every later packet of its period, so it is set back to `now`.
    pub fn received_in(mut self, protocol: Protocol, groups: &ReplicatedGroups, now: u32) -> Self {
        let at_now = Association { tick: now, ..self.association };
        if protocol == Protocol::V1 && !self.removed && groups.period(&at_now) == self.association.tick {
            self.association = at_now;
        }
        self
    }
}

impl Wire for Entry {
    fn put(&self, out: &mut Vec<u8>) {
        let Association { group, client, backend, frontend, tick, established, snat, ids } =
            &self.association;
        let Self { removed, by_home, renewed, yields, .. } = *self;
        out.put_u8(flags([
            removed,
            by_home,
            renewed,
            *established,
            frontend.is_some(),
            yields,
            snat.is_some(),
            !ids.is_empty(),
        ]));
        out.put_u64(*group);
        out.put_u64(*backend);
        out.put_u32(*tick);
        client.put(out);
        put_all(frontend, out);
        put_all(snat, out);
        put_all((!ids.is_empty()).then_some(ids), out);
    }

    fn take(input: &mut &[u8]) -> Result<Self, Malformed> {
        let [removed, by_home, renewed, established, has_frontend, yields, has_snat, has_ids] =
            take_flags(input)?;
        let (group, backend, tick) = (input.try_get_u64()?, input.try_get_u64()?, input.try_get_u32()?);
        if tick >> 30 != 0 {
            return Err(Malformed);
        }
        let client = Wire::take(input)?;
        let frontend = has_frontend.then(|| Wire::take(input)).transpose()?;
        let snat = has_snat.then(|| Wire::take(input)).transpose()?;
        let ids = has_ids.then(|| Wire::take(input)).transpose()?.unwrap_or_default();
        let association = Association { group, client, backend, frontend, tick, established, snat, ids };
        Ok(Self { association, removed, by_home, renewed, yields })
    }
}

impl Wire for SnatMapping {
    fn put(&self, out: &mut Vec<u8>) {
        self.mapped.put(out);
        out.put_u32(self.made_at);
    }

    fn take(input: &mut &[u8]) -> Result<Self, Malformed> {
        Ok(Self { mapped: Wire::take(input)?, made_at: input.try_get_u32()? })
    }
}

/// Their number, and then each one's flag and bytes.
impl Wire for LearnedIds {
    fn put(&self, out: &mut Vec<u8>) {
        out.put_u8(self.iter().count() as u8);
        for (id, is_contested) in self.iter() {
            out.put_u8(flags([is_contested]));
            out.put_u64_le(id.word());
        }
    }

    fn take(input: &mut &[u8]) -> Result<Self, Malformed> {
        let mut ids = [(LearnedId::NONE, false); HELD];
        for place in ids.get_mut(..input.try_get_u8()?.into()).ok_or(Malformed)? {
            let [is_contested] = take_flags(input)?;
            *place = (LearnedId::new(input.try_get_u64_le()?).ok_or(Malformed)?, is_contested);
        }
        Ok(Self::of(ids.into_iter()))
    }
}
