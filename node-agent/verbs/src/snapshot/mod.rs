//! The file in which an agent saves the associations of all its balancers.
//!
//! After a line with the version come frames: a kind, a length, the content, and a CRC-32 of those three. A *save* is
//! any frames up to an end frame. The first save has every association, and each later one what has changed.

mod reader;
mod record;
#[cfg(test)]
mod tests;
mod writer;

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

pub use self::reader::{SavedAssociation, SnapshotFile};
pub use self::record::Record;
pub use self::writer::SnapshotWriter;

pub(crate) const MAGIC: &[u8] = b"ulb-snapshot ";
const VERSION: u32 = 1;
/// A client may have sent for this many ticks after the one that was saved.
pub const LAG: u32 = 256;

/// [`Names`], as JSON.
const NAMES: u8 = 1;
const RECORDS: u8 = 2;
/// The tick of the save.
const END: u8 = 3;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SavedBackend {
    pub namespace: String,
    pub balancer: String,
    pub balancer_uid: String,
    /// As in [`Entry::backend`](crate::archive::Entry::backend).
    pub identity: String,
    /// What replication knows it by.
    pub digest: u64,
    pub name: String,
    pub address: IpAddr,
    /// `None` for an outside server.
    pub node: Option<String>,
}

/// Additions and corrections to what the numbers in records stand for. No number is used twice in a file.
#[derive(Default, Serialize, Deserialize)]
struct Names {
    /// `None` says that the backend is gone, and with it its associations.
    backends: BTreeMap<u32, Option<SavedBackend>>,
    vips: BTreeMap<u32, SocketAddr>,
}
