//! IP and UDP headers of either family: parsing, NAT, and building new ones.

mod build;
pub mod checksum;
mod header;
mod resize;
mod rewrite;

pub use self::build::DEFAULT_TTL;
pub use self::header::*;
