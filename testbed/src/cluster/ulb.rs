//! Building ulb's image, and installing it.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use super::{Cluster, Pod};
use crate::{checkout, program};

pub const ULB_NAMESPACE: &str = "ulb-system";
/// Selects the agents' pods.
pub const AGENTS: &str = "app.kubernetes.io/name=ulb,app.kubernetes.io/component=agent";
/// Selects the operator's pods.
pub const OPERATORS: &str = "app.kubernetes.io/name=ulb,app.kubernetes.io/component=operator";
/// Runs `ulb-echo`, whose arguments are its ports. Every node has it.
pub const ECHO_IMAGE: &str = concat!("localhost/ulb-echo:", env!("CARGO_PKG_VERSION"));
/// Has this checkout's agent and operator.
pub const ULB_IMAGE: &str = concat!("localhost/ulb:", env!("CARGO_PKG_VERSION"));

/// The releases that this checkout must upgrade from, as commits or tags.
pub fn releases() -> impl Iterator<Item = &'static str> {
    include_str!("../../releases.txt").lines()
}

impl Cluster {
    /// Installs this checkout's chart and programs, with values such as `agent.xdpMode=native`.
    pub fn install_ulb(&self, values: &[&str]) -> Result<()> {
        self.load_programs(ULB_IMAGE, &["ulb-agent", "ulb-operator"])?;
        self.install_chart(&checkout().join("charts/ulb"), values)
    }

    /// Installs the chart and programs of one of the [`releases`].
    pub fn install_release(&self, release: &str, values: &[&str]) -> Result<()> {
        let folder = checkout().join(".tools/releases").join(release);
        ensure!(folder.exists(), "the release {release} is not built: run `scripts/build-releases.sh`");
        let programs = ["ulb-agent", "ulb-operator"].map(|name| folder.join(name));
        self.load_files(&format!("localhost/ulb:release-{release}"), &programs)?;
        self.install_chart(
            &folder.join("chart"),
            &[&[&*format!("image.tag=release-{release}")], values].concat(),
        )
    }

    /// Installs or upgrades the release `ulb`, and waits until there is a ready agent on each node.
    pub fn install_chart(&self, chart: &Path, values: &[&str]) -> Result<()> {
        let mut helm = self.command("helm");
        helm.args(["upgrade", "--install", "ulb", "--create-namespace", "--namespace", ULB_NAMESPACE])
            .arg(chart);
        self.control.run(helm.args(values.iter().flat_map(|value| ["--set", value])))?;
        self.wait_for_agents().map(drop).with_context(|| self.ulb_logs())
    }

    pub fn wait_for_agents(&self) -> Result<Vec<Pod>> {
        self.wait_for_pods(ULB_NAMESPACE, AGENTS, self.nodes.len())
    }

    /// Has the DaemonSet replace each agent in turn, as an upgrade does.
    pub fn roll_agents(&self) -> Result<()> {
        let rollout = format!("--namespace {ULB_NAMESPACE} rollout");
        let old = self.wait_for_agents()?;
        self.kubectl(&format!("{rollout} restart daemonset/ulb-agent"))?;
        self.kubectl(&format!("{rollout} status daemonset/ulb-agent --timeout 300s"))?;
        let new = self.wait_for_agents()?;
        ensure!(new.iter().all(|new| old.iter().all(|old| old.uid != new.uid)), "some stayed: {new:?}");
        Ok(())
    }

    /// Gives every node the image in an archive.
    pub fn load_image(&self, archive: &Path) -> Result<()> {
        let earlier = std::fs::read_dir(self.images())?.count();
        std::fs::copy(archive, self.images().join(format!("{earlier:03}.tar")))
            .with_context(|| format!("read {}", archive.display()))?;
        std::thread::scope(|scope| {
            let imports: Vec<_> =
                self.nodes.iter().map(|node| scope.spawn(|| node.load_image(archive))).collect();
            imports.into_iter().try_for_each(|import| import.join().expect("an import does not panic"))
        })
    }

    /// The archives that a node imports when it starts.
    pub(super) fn images(&self) -> PathBuf {
        self.lab().dir().join("images")
    }

    /// Gives every node an image of some of this workspace's programs.
    pub fn load_programs(&self, image: &str, programs: &[&str]) -> Result<()> {
        let programs = programs.iter().map(|name| program(name)).collect::<Result<Vec<PathBuf>>>()?;
        self.load_files(image, &programs)
    }

    /// Gives every node an image of the programs at these paths.
    pub fn load_files(&self, image: &str, programs: &[PathBuf]) -> Result<()> {
        let archive = tempfile::NamedTempFile::new_in(self.lab().dir())?;
        let mut pack = Command::new(checkout().join("deploy/image.sh"));
        let packed =
            pack.arg(image).arg(archive.path()).args(programs).env("TMPDIR", self.lab().dir()).output()?;
        ensure!(packed.status.success(), "pack {image}: {}", String::from_utf8_lossy(&packed.stderr));
        self.load_image(archive.path())
    }

    /// Fails if RBAC denied a request of ulb's. Other denials, as in a terminating namespace, are normal.
    pub fn ensure_roles_sufficed(&self) -> Result<()> {
        let (logs, account) = (self.ulb_logs(), format!("system:serviceaccount:{ULB_NAMESPACE}:"));
        let denial = logs.lines().find(|line| line.contains("is forbidden") && line.contains(&account));
        denial.map_or(Ok(()), |line| bail!("the chart's roles lack a rule: {line}"))
    }

    /// The state and latest log lines of ulb's pods, for a failure's message.
    pub fn ulb_logs(&self) -> String {
        let or_error = |text: Result<String>| text.unwrap_or_else(|error| format!("{error:#}\n"));
        let mut logs = or_error(self.kubectl(&format!("get pods --namespace {ULB_NAMESPACE} --output wide")));
        for pod in self.pods(ULB_NAMESPACE, "").unwrap_or_default() {
            for previous in [true, false].into_iter().filter(|previous| !previous || pod.restarts > 0) {
                let query = format!("tailLines=60&previous={previous}");
                let log = self
                    .get_text(&format!("/api/v1/namespaces/{ULB_NAMESPACE}/pods/{}/log?{query}", pod.name));
                let when = if previous { ", before its restart" } else { "" };
                let _ = write!(logs, "--- {} on {}{when}\n{}", pod.name, pod.node, or_error(log));
            }
        }
        let warnings = format!("events --namespace {ULB_NAMESPACE} --types Warning");
        logs + &or_error(self.kubectl(&warnings))
    }
}
