//! The fast path of a balancer that learns ids.

use ulb_decide::{PacketFlags, association_is_enough};
use ulb_layout::connection_id::Payload;
use ulb_layout::learned_ids::{LearnedId, cache, owner};
use ulb_layout::{Backend, Frontend, FrontendFlags};

use super::client;
use super::frame::Frame;
use crate::ethernet::ETHERNET;
use crate::ip::{End, IpHeader};
use crate::maps::learned_ids::{IdBucketRef, cache_word};
use crate::maps::{self, Entry, HostRef};
use crate::table::Associations;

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
    let key = frontend.association_key::<F>(ip.address(End::Source), ip.port(End::Source));
    let (hash, id) = (key.hash(host.secret()), id.unwrap_or(LearnedId::NONE));
    let (bucket, cached) = (Associations::<F>::geometry().bucket(hash, 0), cache_word(hash)?);
    let entry = cache::entry(hash, id, host.tick());
    if id == LearnedId::NONE || cached.load() == entry {
        let (_, slot, old) = Associations::<F>::find_in(bucket, &key)?;
        return client::refresh(host, ip, frontend, (slot, old));
    }
    let rows = IdBucketRef::at(F == 1, bucket)?;
    rows.prefetch();
    let (place, slot, old) = Associations::<F>::find_in(bucket, &key)?;
    if !rows.row(place).read().ids_of(owner(hash, old.backend())).contains(id) {
        return None;
    }
    cached.store(entry);
    client::refresh(host, ip, frontend, (slot, old))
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
