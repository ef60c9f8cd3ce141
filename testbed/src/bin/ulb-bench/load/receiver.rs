//! A kernel thread that receives for one veth. With it, packets are handled in batches, as from a
//! network card, and the time that they take is counted apart from the generator's.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use nix::unistd::Pid;
use ulb_testbed::Interface;

use crate::cpu::{Core, processes_named};

pub struct Receiver {
    pub(super) thread: u32,
    switch: PathBuf,
}

impl Receiver {
    /// `from` and `to` are the ends of a veth. Any XDP program must be on `to` already.
    pub fn new(from: &Interface, to: &Interface, core: Core) -> Result<Self> {
        // Without XDP, a veth polls only with GRO on, and for a sender that has no offloads.
        from.set_checksum_offload(false)?;
        to.set_gro(true)?;

        let name = format!("napi/{}-", to.name());
        let switch = to.host().path(&format!("/sys/class/net/{}/threaded", to.name()));
        let others = processes_named(&name)?;
        std::fs::write(&switch, "1").with_context(|| format!("write {}", switch.display()))?;
        let mut new = processes_named(&name)?;
        new.retain(|thread| !others.contains(thread));
        let [thread] = new[..] else {
            bail!(
                "expected one new thread {name}*, and saw {new:?}: run outside a container, one bench at a time"
            )
        };
        core.take(Pid::from_raw(thread.try_into()?))?;
        Ok(Self { thread, switch })
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        // This fails only if the host is gone, and the thread with it.
        let _ = std::fs::write(&self.switch, "0");
    }
}
