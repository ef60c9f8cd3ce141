//! The maps of [`ulb_layout::spill`].

use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use ulb_layout::spill::{Spill, TableId};
use ulb_layout::table::Bucket;

use super::value_in_nth;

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

/// A bucket of the table's spill table.
#[inline(always)]
pub fn bucket<const W: usize>(table: u32, index: u32) -> Option<*mut Bucket<W>> {
    value_in_nth(if W == 1 { &NARROW_SPILL_AT } else { &WIDE_SPILL_AT }, table, index)
}
