//! What `make demo`, `make lab-up` and `make lab-down` run.

#![forbid(unsafe_code)]

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tempfile::TempDir;
use ulb_testbed::{checkout, wait_for};

/// Runs `ulb-lab` apart from any other lab, so that what it leaves behind can be told.
struct Shell {
    scratch: TempDir,
    state: TempDir,
}

impl Shell {
    fn new() -> Result<Self> {
        Ok(Self { scratch: TempDir::new()?, state: TempDir::new()? })
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command =
            Command::new(ulb_testbed::program("ulb-lab").expect("cargo builds it for this test"));
        command.args(arguments.split(' ')).current_dir(checkout());
        command.env("TMPDIR", self.scratch.path()).env("ULB_LAB_STATE", self.state.path().join("lab.json"));
        command
    }

    fn run(&self, arguments: &str) -> Result<String> {
        let output = self.command(arguments).output()?;
        let text = String::from_utf8([output.stdout, output.stderr].concat())?;
        ensure!(output.status.success(), "ulb-lab {arguments}: {}\n{text}", output.status);
        Ok(text)
    }

    /// The folder, processes and cgroups of a running lab of one node.
    fn traces(&self) -> Result<Vec<PathBuf>> {
        let folder = std::fs::read_dir(self.scratch.path())?.next().context("there is no lab")??;
        let name = folder.file_name().display().to_string();
        let cgroups = Command::new("find")
            .args(["/sys/fs/cgroup", "-maxdepth", "2", "-name", &format!("{name}-*")])
            .output()?;
        let cgroups: Vec<_> = String::from_utf8(cgroups.stdout)?.lines().map(PathBuf::from).collect();
        let scratch = self.scratch.path().display().to_string();
        let processes: Vec<_> = (std::fs::read_dir("/proc")?.flatten().map(|process| process.path()))
            .filter(|process| {
                let environment = std::fs::read(process.join("environ")).unwrap_or_default();
                String::from_utf8_lossy(&environment).contains(&scratch)
            })
            .map(|process| process.join("ns/net"))
            .collect();
        ensure!(cgroups.len() == 1 && processes.len() > 10, "too few: {cgroups:?} {processes:?}");
        Ok([vec![folder.path()], cgroups, processes].concat())
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        let _ = self.run("down");
    }
}

fn wait_until_gone(traces: &[PathBuf]) -> Result<()> {
    wait_for("the lab to go", || {
        let left: Vec<_> = traces.iter().filter(|trace| trace.exists()).collect();
        ensure!(left.is_empty(), "these are left: {left:?}");
        Ok(())
    })
}

#[test]
fn the_demo_passes_and_leaves_no_file() -> Result<()> {
    let shell = Shell::new()?;
    assert!(shell.run("demo")?.contains("The demo passed"));
    assert_eq!(std::fs::read_dir(shell.scratch.path())?.count(), 0);
    Ok(())
}

#[test]
fn ctrl_c_in_the_demo_leaves_no_process_cgroup_or_file() -> Result<()> {
    let shell = Shell::new()?;
    let mut demo = shell.command("demo --nodes 1").stdout(Stdio::piped()).process_group(0).spawn()?;
    let mut lines = BufReader::new(demo.stdout.take().context("no pipe")?).lines().map_while(Result::ok);
    let started = lines.any(|line| line.contains("Installing ulb"));
    let traces = shell.traces();

    killpg(Pid::from_raw(demo.id().try_into()?), Signal::SIGINT)?;
    assert!(!demo.wait()?.success() && started);
    wait_until_gone(&traces?)
}

#[test]
fn a_lab_serves_the_example_from_up_until_down() -> Result<()> {
    let shell = Shell::new()?;
    shell.run("up --nodes 1")?;
    shell.run("kubectl apply -f deploy/examples/balancer.yaml")?;
    shell.run("kubectl wait --for=condition=Ready udpbalancer/echo --timeout 90s")?;
    for frontend in ["203.0.113.10:5683", "[2001:db8::10]:5683"] {
        // The command waits only 3 s.
        let answer = wait_for("an answer", || shell.run(&format!("ask {frontend}")))?;
        assert!(answer.starts_with("echo-"), "{answer}");
    }

    let traces = shell.traces()?;
    shell.run("down")?;
    assert!(shell.run("kubectl get nodes").is_err_and(|error| error.to_string().contains("make lab-up")));
    wait_until_gone(&traces)
}
