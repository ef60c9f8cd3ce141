//! The agent on a single host.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::net::if_::if_nametoindex;
use tokio::sync::watch;
use tokio::task::JoinSet;
use ulb_core::desired::Desired;

use crate::cli::{BPFFS, Standalone};
use crate::engine::{self, Engine, Settings, Sizes};
use crate::health::Checker;
use crate::homes::announce::Announcer;
use crate::homes::no_outcome;
use crate::http::{self, Health};
use crate::inspect::{self, Agent};
use crate::logging::PacketLog;
use crate::metrics::Metrics;
use crate::source::file::{self, ConfigFile, Format, VirtualServer};

pub struct Config {
    desired: Desired,
    /// `None` if the flags say it all.
    file: Option<ConfigFile>,
}

impl Config {
    pub fn read(flags: &Standalone) -> Result<Self> {
        let (path, format) = match flags.virtual_server {
            None => (flags.file.as_ref().context("give --file or --virtual_server")?, Format::Manifests),
            Some(vip) => {
                let server = VirtualServer::new(vip, &flags.ports)?;
                let Some(path) = &flags.config_file else {
                    return Ok(Self { desired: server.with_real_servers(&flags.real_servers)?, file: None });
                };
                (path, Format::Ini(server))
            }
        };
        let (file, desired) = ConfigFile::open(path, format)?;
        Ok(Self { desired, file: Some(file) })
    }
}

pub fn check(flags: &Standalone) -> Result<()> {
    let Config { desired, .. } = Config::read(flags)?;
    let mut out = std::io::stdout().lock();
    for balancer in desired.balancers.values() {
        let vips = list(balancer.vips.iter().map(|vip| vip.address));
        let (ports, servers) =
            (list(&balancer.ports), list(balancer.backends.iter().map(|server| server.address)));
        writeln!(out, "{}: {vips} port {ports} -> {servers}", balancer.uid)?;
    }
    Ok(writeln!(out, "valid: {}", file::summary(&desired))?)
}

fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

pub async fn run(flags: Standalone, config: Config) -> Result<()> {
    prepare_host(&flags)?;
    let listener = match flags.http_port {
        Some(port) => Some(http::listen(port).await?),
        None => None,
    };
    let engine = Engine::start(Settings {
        interfaces: flags.interfaces,
        xdp_mode: flags.kernel.xdp_mode,
        pin_dir: flags.kernel.pin_dir.clone(),
        sizes: match flags.virtual_server {
            Some(vip) => Sizes::one_balancer(flags.max_associations, vip),
            None => Sizes::single_host(flags.max_associations),
        },
        hand_off_port: None,
    })
    .await?;

    let mut tasks = JoinSet::new();
    tasks.spawn(super::ready::announce(engine.programmed(), file::summary(&config.desired)));
    let (publisher, from_source) = watch::channel(Some(Arc::new(config.desired)));
    let checker = Checker::new(from_source, Duration::from_secs(flags.not_serving_grace.into()));
    let desired = checker.desired();
    tasks.spawn(checker.run());
    tasks.spawn(Announcer::new(&engine, no_outcome()).run());
    if let Some(file) = config.file {
        let publisher = publisher.clone();
        tasks.spawn(async move { file.follow(&publisher).await });
    }
    if let Some(log) = PacketLog::open(flags.packet_level, &engine) {
        tasks.spawn(log.run());
    }
    let agent = Agent::new(&engine, desired.clone(), flags.kernel.pin_dir);
    tasks.spawn(inspect::serve(agent.clone()));
    if let Some(listener) = listener {
        let metrics = Metrics::new(agent, !flags.no_backend_metrics, None)?;
        tasks.spawn(metrics.clone().follow());
        let (_, awaited) = watch::channel(Vec::new());
        let health = Health {
            awaited,
            outcome: no_outcome(),
            desired: desired.clone(),
            programmed: engine.programmed(),
        };
        tasks.spawn(http::serve(listener, health, metrics.route()));
    }
    super::supervise(engine.run(desired), tasks).await
}

fn prepare_host(flags: &Standalone) -> Result<()> {
    ensure!(nix::unistd::geteuid().is_root(), "loading programs into the kernel takes root: use sudo");
    for name in &flags.interfaces {
        ensure!(
            if_nametoindex(name.as_str()).is_ok(),
            "there is no interface {name:?}: `ip link` lists them"
        );
    }
    // sbulb needs no bpffs, so its hosts may have none.
    if flags.kernel.pin_dir.starts_with(BPFFS) {
        engine::mount_bpffs(BPFFS.as_ref())?;
    }
    Ok(())
}
