//! Associations by their slots' numbers, which they keep for as long as they last.

use ulb_layout::learned_ids::SlotNumber;
use ulb_layout::table::{CANDIDATES, Key, SLOTS, Value};

use super::{Associations, SlotRef};
use crate::maps::HostRef;
use crate::verifier::{non_null, opaque};

/// It lies past the end of any table.
pub const NO_SLOT: u32 = u32::MAX;

/// The [`SlotNumber`] of an association, or [`NO_SLOT`].
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ulb_find_slot(key: &mut Key<3>) -> u32 {
    let (Some(key), Some(host)) = (non_null(key), HostRef::get()) else { return NO_SLOT };
    let found = if key.is_v4() {
        Associations::find_slot(host, &key.narrow::<1>())
    } else {
        Associations::find_slot(host, key)
    };
    found.map_or(NO_SLOT, |slot| slot.0)
}

impl<const W: usize> Associations<W> {
    #[inline(always)]
    fn find_slot(host: HostRef, key: &Key<W>) -> Option<SlotNumber> {
        let hash = key.hash(host.secret());
        for candidate in 0..CANDIDATES {
            let bucket = Self::geometry().bucket(hash, candidate);
            if let Some((place, _, value)) = Self::find_in(bucket, key)
                && value.backend() != 0
            {
                return Some(SlotNumber::new(W == 1, bucket * SLOTS as u32 + place as u32));
            }
        }
        None
    }

    /// The key's place in the bucket, its slot, and its value, whose backend may be 0.
    #[inline(always)]
    pub fn find_in(bucket: u32, key: &Key<W>) -> Option<(usize, SlotRef<W>, Value)> {
        let (place, slot) = Self::bucket_at(bucket)?.prefetched().find(key)?;
        Some((place, slot, slot.read(key)?))
    }

    #[inline(always)]
    pub fn entry_at(number: SlotNumber) -> Option<(Key<W>, Value)> {
        let slot = Self::bucket_at(number.bucket())?.slot(opaque(number.0) as usize);
        let key = slot.key();
        Some((key, slot.read(&key).filter(|value| value.backend() != 0)?))
    }
}
