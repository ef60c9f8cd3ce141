//! A table's *spill table*, which takes its new entries while the agent prepares a table of another size.
//!
//! A table's size is compiled into the programs, and the kernel takes about a second to verify new ones. A spill table
//! lies behind a pointer, so the running programs can use it at once.

use bytemuck::{Pod, Zeroable};

use crate::table::Geometry;

/// A table's index in `SPILLS`, and in the arrays that point to the spill tables.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TableId {
    AssociationsV4,
    AssociationsV6,
    ReplyRecords,
}

impl TableId {
    pub const ALL: [Self; 3] = [Self::AssociationsV4, Self::AssociationsV6, Self::ReplyRecords];
}

/// An entry of `SPILLS`. It is all zeroes while the table has no spill table.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Spill {
    pub geometry: Geometry,
    /// 1 while new entries go to the spill table, and 0 while the agent empties it.
    pub is_open: u32,
    /// The capacity that the table is to get. Only the agent reads it.
    pub target: u32,
}
