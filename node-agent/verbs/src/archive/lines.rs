//! The kinds of line in the file, and writing them.

use std::io::{self, Write};
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::HeldId;

pub const FORMAT: &str = "ulb-associations";
pub const VERSION: u64 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Entry {
    /// The port is 0 where affinity is by address.
    pub client: SocketAddr,
    /// What the client is tied to: a pod's UID, its server id under `holdFor`, or an outside server's
    /// address.
    pub backend: String,
    /// The VIP and port last used.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vip: Option<SocketAddr>,
    #[serde(default)]
    pub idle_seconds: u32,
    #[serde(default)]
    pub established: bool,
    /// The address and port from which the backend sees the client, under `snat`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub snat: Option<SocketAddr>,
    /// The connection ids that ulb has learned from the client, the latest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub learned_ids: Vec<HeldId>,
}

#[derive(Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct Start {
    pub format: String,
    pub version: u64,
}

#[derive(Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct End {
    pub end: bool,
}

pub fn write_start(out: &mut impl Write) -> io::Result<()> {
    write_line(out, &Start { format: FORMAT.into(), version: VERSION })
}

pub fn write_entry(out: &mut impl Write, entry: &Entry) -> io::Result<()> {
    write_line(out, entry)
}

pub fn write_end(out: &mut impl Write) -> io::Result<()> {
    write_line(out, &End { end: true })
}

fn write_line(out: &mut impl Write, line: &impl Serialize) -> io::Result<()> {
    serde_json::to_writer(&mut *out, line)?;
    out.write_all(b"\n")
}
