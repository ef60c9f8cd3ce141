//! The agent without Kubernetes: on a single host, or on each of a pair.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::net::if_::if_nametoindex;
use tokio::sync::watch;
use tokio::task::JoinSet;
use ulb_core::desired::{Cluster, Config};
use ulb_core::room::Demand;

use super::ready;
use super::supervise::{Stopping, supervise};
use crate::announce::{Announcer, Gate, Prober, RouteAnnouncer, allow_all_routes};
use crate::channel::constant;
use crate::cli::{BPFFS, Standalone};
use crate::cluster::{Gossip, Membership, MembershipOutputs};
use crate::engine::{self, Engine, EngineSettings, Sizes};
use crate::health::Checker;
use crate::http::{self, AgentHealth};
use crate::inspect::{self, Agent, Verbs};
use crate::logging::PacketLog;
use crate::metrics::{Exporter, MetricsInputs};
use crate::pair::{self, Comparison};
use crate::snapshots;
use crate::source::file::{self, ConfigFile, Format, VirtualServer};

/// The config that the flags or the file give at the start.
pub struct Input {
    config: Config,
    /// `None` if the flags say it all.
    file: Option<ConfigFile>,
    /// `None` without peers.
    cluster: Option<Cluster>,
}

impl Input {
    pub fn read(flags: &Standalone) -> Result<Self> {
        flags.dataplane.check(flags.max_associations)?;
        let cluster = flags.key_file.as_ref().map(|path| pair::cluster(&flags.peers, path)).transpose()?;
        let (path, format) = match flags.virtual_server {
            None => (flags.file.as_ref().context("give --file or --virtual_server")?, Format::Manifests),
            Some(vip) => {
                let server = VirtualServer::new(vip, &flags.ports)?;
                let Some(path) = &flags.config_file else {
                    return Ok(Self {
                        config: server.with_real_servers(&flags.real_servers)?,
                        file: None,
                        cluster,
                    });
                };
                (path, Format::Ini(server))
            }
        };
        let (file, config) = ConfigFile::open(path, format)?;
        Ok(Self { config, file: Some(file), cluster })
    }
}

pub fn check(flags: &Standalone) -> Result<()> {
    let Input { config, .. } = Input::read(flags)?;
    let mut out = std::io::stdout().lock();
    for balancer in config.balancers.values() {
        let vips = list(balancer.client_vips().map(|vip| vip.address));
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
    prepare_host(&flags)?;
    let listener = match flags.http_port {
        Some(port) => Some(http::listen(port).await?),
        None => None,
    };
    let mut engine = Engine::start(engine_settings(&flags, &input)).await?;
    let (mut tasks, summary) = (JoinSet::new(), file::summary(&input.config));

    // file ─▶ the pair's additions ─▶ health checks
    let (publisher, mut config) = watch::channel(Some(Arc::new(input.config)));
    if let Some(file) = input.file {
        let publisher = publisher.clone();
        tasks.spawn(async move { file.follow(&publisher).await });
    }
    let snapshot_metrics =
        snapshots::start(&mut engine, flags.dataplane.state_dir, &mut config, farewell.clone(), &mut tasks);
    let comparison = input.cluster.map(|cluster| {
        let (output, paired) = watch::channel(None);
        let from_file = std::mem::replace(&mut config, paired);
        tasks.spawn(pair::join(cluster.into(), flags.announce_force, from_file, handover.clone(), output));
        Comparison::new(config.clone())
    });
    let checker = Checker::new(config.clone(), Duration::from_secs(flags.not_serving_grace.into()));
    let checked = checker.checked();
    tasks.spawn(checker.run());

    // ─▶ the election, or alone its stand-in ─▶ engine
    let (outputs, (prober, probes)) = (MembershipOutputs::default(), Prober::new(&engine));
    let (desired, contested) = (outputs.desired.subscribe(), outputs.contested.subscribe());
    let (is_catching_up, routable) = (outputs.is_catching_up.subscribe(), outputs.routable.subscribe());
    let routes = RouteAnnouncer::new(&engine, config, routable, flags.dataplane.route_table, farewell)?;
    let (route_status, mut pair_metrics) = (routes.status(), None);
    let mut agent = Agent::new(&engine, desired.clone(), route_status.clone(), flags.dataplane.pin_dir);
    if let Some(comparison) = comparison {
        let membership = Membership::new(&engine, flags.hand_off_port)?;
        agent = agent.with_peers(comparison.states());
        pair_metrics = Some((membership.metrics(), comparison.clone()));
        let gossip = Gossip::Outlines(comparison);
        tasks.spawn(membership.run(checked, gossip, outputs, probes, routes.routes_out(), handover));
    } else {
        drop(handover);
        tasks.spawn(Gate::new(&engine, probes, flags.announce_force)?.run(checked, outputs.desired));
        tasks.spawn(allow_all_routes(engine.snapshot(), engine.programmed(), outputs.routable));
    }
    tasks.spawn(routes.run());
    tasks.spawn(ready::notify(engine.programmed(), desired.clone(), prober.conflicts(), summary));
    let announcer = Announcer {
        snapshot: engine.snapshot(),
        programmed: engine.programmed(),
        contested,
        conflicts: prober.conflicts(),
        announced: Default::default(),
    };
    tasks.spawn(announcer.run());
    tasks.spawn(prober.run());

    // The log of packets, the verbs, the metrics and the health endpoints.
    if let Some(log) = PacketLog::open(flags.packet_level, &engine.tracer()) {
        tasks.spawn(log.run());
    }
    tasks.spawn(inspect::follow_id_skews(agent.clone(), Default::default()));
    tasks.spawn(inspect::serve(Verbs::new(&engine, agent)));
    if let Some(listener) = listener {
        let inputs = MetricsInputs::new(&engine, desired.clone(), route_status);
        let exporter = Exporter::new(inputs, !flags.no_backend_metrics, move |registry| {
            snapshot_metrics(registry);
            if let Some((cluster_metrics, comparison)) = &pair_metrics {
                cluster_metrics(registry);
                comparison.register(registry);
            }
        })?;
        tasks.spawn(exporter.clone().follow());
        let (awaited, programmed) = (constant(Vec::new()), engine.programmed());
        let health = AgentHealth { awaited, is_catching_up, desired: desired.clone(), programmed };
        tasks.spawn(http::serve(listener, health, exporter.route()));
    }
    supervise(engine.run(desired), tasks).await
}

fn engine_settings(flags: &Standalone, input: &Input) -> EngineSettings {
    let has_peers = input.cluster.is_some();
    let sizes = match flags.virtual_server {
        Some(vip) => VirtualServer::sizes(flags.max_associations, vip, flags.ports.len()),
        None => Sizes::single_host(flags.max_associations),
    };
    EngineSettings {
        interfaces: flags.interfaces.clone(),
        xdp_mode: flags.dataplane.xdp_mode,
        pin_dir: flags.dataplane.pin_dir.clone(),
        sizes: Sizes { has_peers, initial_associations: flags.dataplane.initial_associations, ..sizes },
        demand: Some(Demand::of(&input.config.balancers)),
        hand_off_port: has_peers.then_some(flags.hand_off_port),
    }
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
