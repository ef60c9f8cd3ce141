//! Where an agent listens, and whom each side trusts.
//!
//! An abstract socket needs no writable folder and leaves nothing behind. But it has no file mode:
//! anyone in the network namespace can bind or reach it, so both sides check the other.

use std::io;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use nix::sys::socket::{getsockopt, sockopt};

const PREFIX: &[u8] = b"ulb-agent:";
const LONGEST_NAME: usize = 107;

/// Named for the pin folder, which is what tells two agents on one host apart.
pub fn address(pin_dir: &Path) -> io::Result<SocketAddr> {
    let folder: PathBuf = std::path::absolute(pin_dir)?.components().collect();
    let folder = folder.as_os_str().as_bytes();
    let end = &folder[folder.len().saturating_sub(LONGEST_NAME - PREFIX.len())..];
    SocketAddr::from_abstract_name([PREFIX, end].concat())
}

pub fn check_client(stream: &impl AsFd) -> Result<()> {
    let peer = getsockopt(stream, sockopt::PeerCredentials)?;
    ensure!(peer.uid() == 0, "only root may ask the agent: use sudo");
    // The kernel gives 0 for a process outside our PID namespace, such as root in another pod that
    // has the host's network.
    ensure!(peer.pid() != 0, "the agent answers only inside its own container: use `kubectl ulb`");
    Ok(())
}

pub fn check_server(stream: &impl AsFd) -> Result<()> {
    let peer = getsockopt(stream, sockopt::PeerCredentials)?;
    ensure!(
        peer.uid() == 0,
        "the agent's socket is held by process {} of user {}, which is no agent: end that process",
        peer.pid(),
        peer.uid()
    );
    Ok(())
}
