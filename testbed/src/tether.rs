use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};

/// A helper process that runs until its standard input closes. Only this process holds the other
/// end, so that happens on drop, and also when this process is killed.
pub(crate) struct Tether(Child);

impl Tether {
    pub fn start(command: &mut Command) -> Result<Self> {
        // In a process group of its own, it is not cut short by the Ctrl-C that it cleans up after.
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0).spawn();
        Ok(Self(child.with_context(|| format!("start {:?}", command.get_program()))?))
    }

    /// Runs a shell script at the end, with `path` as `$1`.
    pub fn finally(script: &str, path: &Path) -> Result<Self> {
        let script = format!("trap '' HUP INT TERM; read -r _; {script}");
        Self::start(Command::new("sh").args(["-c", &script, "ulb-lab-cleanup"]).arg(path))
    }

    pub fn first_line(&mut self) -> Result<String> {
        let mut line = String::new();
        BufReader::new(self.0.stdout.take().context("the line was already read")?).read_line(&mut line)?;
        ensure!(!line.is_empty(), "the helper process ended early");
        Ok(line.trim().to_owned())
    }
}

impl Drop for Tether {
    fn drop(&mut self) {
        // `wait` closes standard input first.
        let _ = self.0.wait();
    }
}
