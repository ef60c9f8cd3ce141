//! A kernel thread that receives for each of a veth's queues. With it, packets are handled in batches, as from a
//! network card, and the time that they take is counted apart from the generator's.

use std::cmp::Reverse;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::unistd::Pid;
use ulb_testbed::Interface;

use crate::cpu::{self, Core, processes_named};

pub struct Receiver {
    pub threads: Vec<u32>,
    switch: PathBuf,
}

impl Receiver {
    /// `from` and `to` are the ends of a veth. Any XDP program must be on `to` already.
    pub fn new(from: &Interface, to: &Interface, core: Core) -> Result<Self> {
        Self::on_cores(from, to, &[core])
    }

    /// For a veth that has a queue for each core, in this order.
    pub fn on_cores(from: &Interface, to: &Interface, cores: &[Core]) -> Result<Self> {
        // Without XDP, a veth polls only with GRO on, and for a sender that has no offloads.
        from.set_checksum_offload(false)?;
        Self::on(to, cores)
    }

    /// For a veth whose other end has no checksum offload.
    pub fn on(to: &Interface, cores: &[Core]) -> Result<Self> {
        to.set_gro(true)?;

        // The kernel cuts a thread's name short.
        let name = format!("{:.15}", format!("napi/{}-", to.name()));
        let switch = to.host().path(&format!("/sys/class/net/{}/threaded", to.name()));
        let others = processes_named(&name)?;
        std::fs::write(&switch, "1").with_context(|| format!("write {}", switch.display()))?;
        let mut threads = processes_named(&name)?;
        threads.retain(|thread| !others.contains(thread));
        ensure!(
            threads.len() == cores.len(),
            "expected a new thread {name}* for each queue, and saw {threads:?}: run outside a container, one \
             bench at a time"
        );
        // The kernel starts them from the last queue to the first.
        threads.sort_unstable_by_key(|&thread| Reverse(thread));
        for (&thread, core) in threads.iter().zip(cores) {
            core.take(Pid::from_raw(thread.try_into()?))?;
        }
        Ok(Self { threads, switch })
    }

    /// The time that the threads have taken so far.
    pub fn cpu(&self) -> Result<Duration> {
        self.threads.iter().map(|&thread| cpu::of_process(thread)).sum()
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        // This fails only if the host is gone, and the thread with it.
        let _ = std::fs::write(&self.switch, "0");
    }
}
