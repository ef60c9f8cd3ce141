use std::path::PathBuf;
use std::process::{Child, ExitStatus};

use anyhow::{Context, Result, ensure};
pub use nix::sys::signal::Signal;
use nix::unistd::Pid;

use crate::{Host, wait_for};

/// A background process of a host. Dropping it kills it, and prints its log if a test is panicking.
pub struct Process {
    child: Child,
    log: PathBuf,
    /// A host can't end before its processes are reaped.
    host: Host,
}

impl Process {
    pub(crate) fn new(host: Host, child: Child, log: PathBuf) -> Self {
        Self { child, log, host }
    }

    /// Its id on the machine, as in `/proc`.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Its standard output and error so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    pub fn wait_for_log(&self, text: &str) -> Result<()> {
        wait_for(&format!("{text:?} in a log on {}", self.host.name()), || {
            let log = self.log();
            ensure!(log.contains(text), "the log is:\n{log}");
            Ok(())
        })
    }

    pub fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    pub fn signal(&mut self, signal: Signal) -> Result<()> {
        ensure!(self.is_running(), "the process has already ended:\n{}", self.log());
        Ok(nix::sys::signal::kill(Pid::from_raw(self.pid().try_into()?), signal)?)
    }

    /// Waits for it to end by itself.
    pub fn wait(&mut self) -> Result<ExitStatus> {
        wait_for("a process to end", || self.child.try_wait()?.with_context(|| self.log()))
    }

    /// Sends a signal, and waits for it to end.
    pub fn stop(&mut self, signal: Signal) -> Result<ExitStatus> {
        self.signal(signal)?;
        self.wait()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("--- {}\n{}", self.log.display(), self.log());
        }
    }
}
