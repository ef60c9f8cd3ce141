//! BFD sessions over UDP (RFC 5881 and 5883). [`ulb_core::announce::bfd`] has the state machine.

mod listener;
mod sender;
mod task;
#[cfg(test)]
mod tests;

use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::sync::{Arc, OnceLock};

use anyhow::{Result, anyhow};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use ulb_core::announce::bfd::{BfdState, MULTIHOP_PORT, SINGLE_HOP_PORT};
use ulb_core::desired::BfdTimers;

use self::listener::Listeners;
use self::task::Task;
use crate::channel::replace_if_changed;
use crate::thread::Thread;

/// Every packet leaves with this TTL, so one that still has it has crossed no router.
const TTL: u8 = 255;

/// What a session watches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BfdPath {
    pub local: IpAddr,
    pub peer: IpAddr,
    /// The index of the interface by which packets must leave. Link-local addresses need one.
    pub interface: Option<u32>,
    pub is_multihop: bool,
}

impl BfdPath {
    fn port(&self) -> u16 {
        if self.is_multihop { MULTIHOP_PORT } else { SINGLE_HOP_PORT }
    }

    fn socket_address(&self, address: IpAddr, port: u16) -> SocketAddr {
        match (address, self.interface) {
            (IpAddr::V6(address), Some(index)) if address.is_unicast_link_local() => {
                SocketAddrV6::new(address, port, 0, index).into()
            }
            _ => (address, port).into(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BfdStatus {
    pub state: BfdState,
    /// How often the session has left `Up` other than by `AdminDown`. A rise means that the path has failed. It is a
    /// count, so that a slow reader misses none.
    pub failures: u64,
    /// Why the session is not up, with the remedy. It takes a few seconds to appear.
    pub problem: Option<String>,
}

/// Runs sessions on a thread of their own, which starts with the first. They end when the last clone is dropped.
#[derive(Clone, Default)]
pub struct Bfd {
    thread: Arc<OnceLock<Thread>>,
    listeners: Listeners,
}

impl Bfd {
    /// A socket that can't be opened is no error: it shows in the status, and is tried again.
    pub fn open(&self, path: BfdPath, timers: BfdTimers) -> Result<BfdSession> {
        let thread = match self.thread.get() {
            Some(thread) => thread,
            None => Thread::start("bfd").map(|started| self.thread.get_or_init(|| started))?,
        };
        let (timers, wanted) = watch::channel(timers);
        let (published, status) =
            watch::channel(BfdStatus { state: BfdState::Down, failures: 0, problem: None });
        let task = Task { path, timers: wanted, status: published, listeners: self.listeners.clone() };
        let random = getrandom::u64().map_err(|error| anyhow!("can't pick a BFD discriminator: {error}"))?;
        Ok(BfdSession { timers, status, task: thread.handle().spawn(task.run(random)) })
    }
}

/// Dropping it does what [`BfdSession::close`] does, without waiting.
pub struct BfdSession {
    timers: watch::Sender<BfdTimers>,
    status: watch::Receiver<BfdStatus>,
    task: JoinHandle<()>,
}

impl BfdSession {
    pub fn status(&self) -> watch::Receiver<BfdStatus> {
        self.status.clone()
    }

    /// The session stays up through the change.
    pub fn set_timers(&self, timers: BfdTimers) {
        replace_if_changed(&self.timers, timers);
    }

    /// Says `AdminDown`, so that the router sees no failure. That takes 150 ms at most.
    pub async fn close(self) {
        drop(self.timers);
        // This fails only if the thread has ended, and then nothing can be sent.
        let _ = self.task.await;
    }
}
