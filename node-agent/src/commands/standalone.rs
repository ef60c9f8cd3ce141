//! The agent on a single host.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::net::if_::if_nametoindex;
use tokio::sync::watch;
use tokio::task::JoinSet;
use ulb_core::desired::Config;

use super::ready;
use super::supervise::{Stopping, supervise};
use crate::announce::{Announcer, Gate, Prober, RouteAnnouncer, allow_all_routes};
use crate::channel::constant;
use crate::cli::{BPFFS, Standalone};
use crate::engine::{self, Engine, EngineSettings, Sizes};
use crate::health::Checker;
use crate::http::{self, AgentHealth};
use crate::inspect::{self, Agent, Verbs};
use crate::logging::PacketLog;
use crate::metrics::{Exporter, MetricsInputs};
use crate::snapshots;
use crate::source::file::{self, ConfigFile, Format, VirtualServer};

/// The config that the flags or the file give at the start.
pub struct Input {
    config: Config,
    /// `None` if the flags say it all.
    file: Option<ConfigFile>,
}

impl Input {
    pub fn read(flags: &Standalone) -> Result<Self> {
        let (path, format) = match flags.virtual_server {
            None => (flags.file.as_ref().context("give --file or --virtual_server")?, Format::Manifests),
            Some(vip) => {
                let server = VirtualServer::new(vip, &flags.ports)?;
                let Some(path) = &flags.config_file else {
                    return Ok(Self { config: server.with_real_servers(&flags.real_servers)?, file: None });
                };
                (path, Format::Ini(server))
            }
        };
        let (file, config) = ConfigFile::open(path, format)?;
        Ok(Self { config, file: Some(file) })
    }
}

pub fn check(flags: &Standalone) -> Result<()> {
    let Input { config, .. } = Input::read(flags)?;
    let mut out = std::io::stdout().lock();
    for balancer in config.balancers.values() {
        let vips = list(balancer.vips.iter().map(|vip| vip.address));
        let (ports, servers) =
            (list(&balancer.ports), list(balancer.backends.iter().map(|server| server.address)));
        writeln!(out, "{}: {vips} port {ports} -> {servers}", balancer.uid)?;
    }
    Ok(writeln!(out, "valid: {}", file::summary(&config))?)
}

fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

pub async fn run(flags: Standalone, input: Input, Stopping { handover, farewell }: Stopping) -> Result<()> {
    drop(handover);
    prepare_host(&flags)?;
    let listener = match flags.http_port {
        Some(port) => Some(http::listen(port).await?),
        None => None,
    };
    let mut engine = Engine::start(EngineSettings {
        interfaces: flags.interfaces,
        xdp_mode: flags.dataplane.xdp_mode,
        pin_dir: flags.dataplane.pin_dir.clone(),
        sizes: match flags.virtual_server {
            Some(vip) => VirtualServer::sizes(flags.max_associations, vip, flags.ports.len()),
            None => Sizes::single_host(flags.max_associations),
        },
        hand_off_port: None,
    })
    .await?;

    let mut tasks = JoinSet::new();
    let (prober, probes) = Prober::new(&engine);
    tasks.spawn(ready::notify(engine.programmed(), prober.conflicts(), file::summary(&input.config)));
    let (publisher, mut from_source) = watch::channel(Some(Arc::new(input.config)));
    let snapshot_metrics = snapshots::start(
        &mut engine,
        flags.dataplane.state_dir,
        &mut from_source,
        farewell.clone(),
        &mut tasks,
    );
    let checker = Checker::new(from_source.clone(), Duration::from_secs(flags.not_serving_grace.into()));
    let (joined, desired) = watch::channel(None);
    tasks.spawn(Gate::new(&engine, probes, flags.announce_force)?.run(checker.checked(), joined));
    tasks.spawn(checker.run());
    let announcer = Announcer {
        snapshot: engine.snapshot(),
        programmed: engine.programmed(),
        contested: constant(Default::default()),
        conflicts: prober.conflicts(),
        announced: Default::default(),
    };
    tasks.spawn(announcer.run());
    tasks.spawn(prober.run());
    let (allowing, routable) = watch::channel(Default::default());
    tasks.spawn(allow_all_routes(engine.snapshot(), engine.programmed(), allowing));
    let routes = RouteAnnouncer::new(&engine, from_source, routable, flags.dataplane.route_table, farewell)?;
    let route_status = routes.status();
    tasks.spawn(routes.run());
    if let Some(file) = input.file {
        let publisher = publisher.clone();
        tasks.spawn(async move { file.follow(&publisher).await });
    }
    if let Some(log) = PacketLog::open(flags.packet_level, &engine.tracer()) {
        tasks.spawn(log.run());
    }
    let agent = Agent::new(&engine, desired.clone(), route_status.clone(), flags.dataplane.pin_dir);
    tasks.spawn(inspect::follow_id_skews(agent.clone(), Default::default()));
    tasks.spawn(inspect::serve(Verbs::new(&engine, agent)));
    if let Some(listener) = listener {
        let inputs = MetricsInputs::new(&engine, desired.clone(), route_status);
        let exporter = Exporter::new(inputs, !flags.no_backend_metrics, snapshot_metrics)?;
        tasks.spawn(exporter.clone().follow());
        let health = AgentHealth {
            awaited: constant(Vec::new()),
            is_catching_up: constant(false),
            desired: desired.clone(),
            programmed: engine.programmed(),
        };
        tasks.spawn(http::serve(listener, health, exporter.route()));
    }
    supervise(engine.run(desired), tasks).await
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
    if flags.dataplane.pin_dir.starts_with(BPFFS) {
        engine::mount_bpffs(BPFFS.as_ref())?;
    }
    Ok(())
}
