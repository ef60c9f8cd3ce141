//! The maps of [`ulb_layout::spill`].

use aya_ebpf::helpers::bpf_map_lookup_elem;
use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use ulb_layout::spill::{Spill, TableId};
use ulb_layout::table::Bucket;

#[map]
static SPILLS: Array<Spill> = Array::pinned(TableId::ALL.len() as u32, 0);
// Each is really an array of maps, as those of SNAT are: one for keys of one word, and one for keys of three.
#[map]
static NARROW_SPILL_AT: Array<u32> = Array::pinned(1, 0);
#[map]
static WIDE_SPILL_AT: Array<u32> = Array::pinned(1, 0);

/// `None` unless the table with this [`TableId`] has a spill table.
#[inline(always)]
pub fn of(table: u32) -> Option<&'static Spill> {
    SPILLS.get(table).filter(|spill| spill.geometry.main != 0)
}

/// A bucket of the table's spill table, or null.
#[inline(always)]
pub fn bucket<const W: usize>(table: u32, index: u32) -> *mut Bucket<W> {
    let Some(map) = (if W == 1 { &NARROW_SPILL_AT } else { &WIDE_SPILL_AT }).get_ptr_mut(table) else {
        return core::ptr::null_mut();
    };
    // SAFETY: the verifier checks that it is a map, and the size of its key.
    unsafe { bpf_map_lookup_elem(map.cast(), (&raw const index).cast()) }.cast()
}
