//! CPU time as the scheduler counts it, which leaves out what else the machine is doing.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::libc;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::{Pid, gettid};

/// A process's CPU time, which includes the softirqs that interrupted it.
pub fn of_process(pid: u32) -> Result<Duration> {
    let mut clock = 0;
    // SAFETY: it writes one clock id, where we have room for one.
    let error = unsafe { libc::clock_getcpuclockid(pid.try_into()?, &raw mut clock) };
    ensure!(error == 0, "process {pid} has ended");
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes one timespec, where we have room for one.
    Errno::result(unsafe { libc::clock_gettime(clock, &raw mut time) })?;
    Ok(Duration::new(time.tv_sec.try_into()?, time.tv_nsec.try_into()?))
}

/// Does some work. Returns its result, and for each group of processes the most CPU time that one took meanwhile.
pub fn most_during<T, const N: usize>(
    groups: [&[u32]; N],
    work: impl FnOnce() -> Result<T>,
) -> Result<(T, [Duration; N])> {
    let read = |group: &[u32]| group.iter().map(|&pid| of_process(pid)).collect::<Result<Vec<_>>>();
    let before = groups.into_iter().map(read).collect::<Result<Vec<_>>>()?;
    let (result, mut most) = (work()?, [Duration::ZERO; N]);
    for ((most, group), before) in most.iter_mut().zip(groups).zip(before) {
        *most = read(group)?
            .into_iter()
            .zip(before)
            .map(|(after, before)| after - before)
            .max()
            .unwrap_or_default();
    }
    Ok((result, most))
}

/// The core on which all the work of a measurement is done.
#[derive(Clone, Copy)]
pub struct Core(usize);

impl Core {
    /// Picks the last core, because the first tends to get the machine's interrupts.
    pub fn last() -> Result<Self> {
        Self::all()?.pop().context("there is no CPU")
    }

    pub fn all() -> Result<Vec<Self>> {
        let allowed = sched_getaffinity(Pid::from_raw(0))?;
        Ok((0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true)).map(Self).collect())
    }

    pub fn number(self) -> usize {
        self.0
    }

    /// Does the work on a thread of its own, which has taken this core.
    pub fn run<T: Send>(self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        std::thread::scope(|scope| scope.spawn(|| self.take(gettid()).and_then(|()| work())).join())
            .expect("the work does not panic")
    }

    /// Moves a thread here, in the lowest real-time class. Such threads run in turn, each until it
    /// waits or yields, and ordinary processes don't cut in.
    pub fn take(self, thread: Pid) -> Result<()> {
        let mut only = CpuSet::new();
        only.set(self.0)?;
        sched_setaffinity(thread, &only)?;
        let priority = libc::sched_param { sched_priority: 1 };
        // SAFETY: it only reads `priority`.
        let result =
            unsafe { libc::sched_setscheduler(thread.as_raw(), libc::SCHED_FIFO, &raw const priority) };
        Errno::result(result).map(drop).context("give a thread real-time priority")
    }
}

pub fn processes_named(prefix: &str) -> Result<Vec<u32>> {
    let all = fs::read_dir("/proc")?.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let named =
        |pid: &u32| fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|it| it.starts_with(prefix));
    Ok(all.filter(named).collect())
}
