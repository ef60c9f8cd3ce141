//! The fast path of a balancer that learns ids.

use ulb_decide::{PacketFlags, association_is_enough};
use ulb_layout::connection_id::Payload;
use ulb_layout::learned_ids::{LearnedId, cache, owner};
use ulb_layout::table::{Key, Value};
use ulb_layout::{Backend, Frontend, FrontendFlags};

use super::client;
use super::frame::Frame;
use crate::ethernet::ETHERNET;
use crate::ip::IpHeader;
use crate::maps::learned_ids::{IdBucketRef, RowRef, cache_word};
use crate::maps::{self, Entry, HostRef};
use crate::table::{Associations, SlotRef};

/// As [`client::fast_path`], for a packet that has no id, or one that its association holds.
#[inline(always)]
pub fn fast_path<const F: usize>(
    frame: &Frame,
    host: HostRef,
    ip: IpHeader<F>,
    frontend: Entry<Frontend>,
    flags: PacketFlags,
) -> Option<Entry<Backend>> {
    let plain =
        Frontend { flags: frontend.flags.difference(FrontendFlags::LEARNS_IDS), ..Frontend::default() };
    if !association_is_enough(&plain, flags) {
        return None;
    }
    let id = maps::GROUPS.get(frontend.group.into())?.connection_id.learned_id(&UdpPayload(frame, ip));
    let key = client::key(ip, frontend);
    let (hash, id) = (key.hash(host.secret()), id.unwrap_or(LearnedId::NONE));
    let (entry, cached) = (cache::entry(hash, id, host.tick()), cache_word(hash)?);
    if id == LearnedId::NONE || cached.load() == entry {
        return client::follow_association(host, ip, frontend);
    }
    let (row, slot, old) = match find_with_row(&key, hash, 0) {
        None => find_with_row(&key, hash, 1)?,
        Some(found) => found,
    };
    if !row.read().ids_of(owner(hash, old.backend())).contains(id) {
        return None;
    }
    cached.store(entry);
    client::refresh(host, ip, frontend, (slot, old))
}

/// Looks in one of the key's buckets.
#[inline(always)]
fn find_with_row<const F: usize>(
    key: &Key<F>,
    hash: u64,
    candidate: usize,
) -> Option<(RowRef, SlotRef<F>, Value)> {
    let bucket = Associations::<F>::geometry().bucket(hash, candidate);
    let rows = IdBucketRef::at(F == 1, bucket)?;
    rows.prefetch();
    let (place, slot, value) = Associations::<F>::find_in(bucket, key)?;
    Some((rows.row(place), slot, value))
}

/// Of a well-formed packet, all of which lies in the frame's linear part.
struct UdpPayload<'a, const F: usize>(&'a Frame, IpHeader<'a, F>);

impl<const F: usize> Payload for UdpPayload<'_, F> {
    #[inline(always)]
    fn word(&self, offset: usize) -> Option<u64> {
        let bytes = self.0.bytes::<8>(ETHERNET + IpHeader::<F>::WITH_UDP + offset)?;
        (self.1.payload_length() as usize >= offset + 8).then(|| bytes.read::<u64, 0>())
    }
}
