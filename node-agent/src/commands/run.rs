//! The agent on a Kubernetes node.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::supervise::{Stopping, supervise};
use crate::announce::{Announcer, Prober, RouteAnnouncer};
use crate::cli::Run;
use crate::cluster::{Gossip, Membership, MembershipOutputs};
use crate::engine::{Engine, EngineSettings, Sizes};
use crate::health::{Checker, port_unreachable};
use crate::http::{self, AgentHealth};
use crate::inspect::{self, Agent, Verbs};
use crate::metrics::{Exporter, MetricsInputs};
use crate::presence::{OwnPodsInputs, Roster, follow_own_pods};
use crate::source::kubernetes::{self, NodeSettings, ReportInputs};
use crate::{snapshots, thread};

pub async fn run(flags: Run, Stopping { handover, farewell }: Stopping) -> Result<()> {
    flags.dataplane.check(flags.max_associations)?;
    let client = kube::Client::try_default()
        .await
        // The error's text already holds its causes.
        .map_err(|error| anyhow!("{error}"))
        .context("can't find a cluster to talk to; for a single host, use `ulb-agent standalone`")?;
    let listener = http::listen(flags.http_port).await?;
    let mut engine = Engine::start(EngineSettings {
        interfaces: flags.interfaces,
        xdp_mode: flags.dataplane.xdp_mode,
        pin_dir: flags.dataplane.pin_dir.clone(),
        sizes: Sizes {
            initial_associations: flags.dataplane.initial_associations,
            ..Sizes::cluster(flags.max_associations)
        },
        demand: None,
        hand_off_port: Some(flags.hand_off_port),
    })
    .await?;

    let node = NodeSettings {
        node: flags.node_name,
        namespace: flags.namespace,
        not_serving_grace: Duration::from_secs(flags.not_serving_grace.into()),
    };
    let mut tasks = JoinSet::new();

    // The kubelet's and the kernel's word on this node's pods, for the source here and on other nodes.
    let (listing, listed) = watch::channel(None);
    let (closed, closed_ports) = watch::channel(Default::default());
    let (vouching, vouched) = watch::channel(Default::default());
    let (stating, own_pods) = watch::channel(None);
    let inputs = OwnPodsInputs { listed, network: engine.network(), closed_ports: closed_ports.clone() };
    tasks.spawn(follow_own_pods(inputs, stating, vouching));
    let (counters, name) = (engine.counters(), node.node.clone());
    tasks.spawn(port_unreachable::follow(counters, engine.snapshot(), vouched.clone(), name, closed));
    let roster = Roster::new(own_pods, engine.network());
    let (presence, silent_nodes) = (roster.presence(), roster.lost());

    // source ─▶ health checks ─▶ election ─▶ engine
    let (publisher, mut config) = watch::channel(None);
    let snapshot_metrics =
        snapshots::start(&mut engine, flags.dataplane.state_dir, &mut config, farewell.clone(), &mut tasks);
    let checker = Checker::new(config.clone(), node.not_serving_grace);
    let (checked, findings) = (checker.checked(), checker.findings());
    let (membership, outputs) =
        (Membership::new(&engine, flags.hand_off_port)?, MembershipOutputs::default());
    let (desired, contested) = (outputs.desired.subscribe(), outputs.contested.subscribe());
    let (is_catching_up, cluster_metrics) = (outputs.is_catching_up.subscribe(), membership.metrics());
    tasks.spawn(checker.run());
    let (prober, probes) = Prober::new(&engine);
    let (routable, table) = (outputs.routable.subscribe(), flags.dataplane.route_table);
    let routes = RouteAnnouncer::new(&engine, config, routable, table, farewell)?;
    let (bgp_sessions, routes_out, route_status) = (routes.sessions(), routes.routes_out(), routes.status());
    tasks.spawn(membership.run(
        checked,
        Gossip::Presence(roster),
        outputs,
        probes,
        routes_out.clone(),
        handover,
    ));
    tasks.spawn(routes.run());

    let (announcing, announced) = watch::channel(Default::default());
    let announcer = Announcer {
        snapshot: engine.snapshot(),
        programmed: engine.programmed(),
        contested,
        conflicts: prober.conflicts(),
        announced: announcing,
    };
    tasks.spawn(thread::run_alone("announcing", async {
        tokio::try_join!(announcer.run(), prober.run()).map(drop)
    }));

    // The verbs, the metrics and the health endpoints.
    let agent = Agent::new(&engine, desired.clone(), route_status.clone(), flags.dataplane.pin_dir);
    tasks.spawn(inspect::serve(Verbs::new(&engine, agent.clone())));
    let exporter = Exporter::new(
        MetricsInputs::new(&engine, desired.clone(), route_status),
        !flags.no_backend_metrics,
        move |registry| {
            cluster_metrics(registry);
            snapshot_metrics(registry);
        },
    )?;
    tasks.spawn(exporter.clone().follow());
    let (awaiting, awaited) = watch::channel(Vec::new());
    let health =
        AgentHealth { awaited, is_catching_up, desired: desired.clone(), programmed: engine.programmed() };
    tasks.spawn(http::serve(listener, health, exporter.route()));

    // The source, and the report to the operator.
    let (skewed, sole_named) = watch::channel(Default::default());
    tasks.spawn(inspect::follow_id_skews(agent.clone(), skewed));
    let (examined, obstacles) = watch::channel(Default::default());
    tasks.spawn(inspect::follow_obstacles(agent, examined));
    let (noticed, untranslated) = watch::channel(Default::default());
    tasks.spawn(inspect::follow_untranslated(engine.inspector(), noticed));
    let report = ReportInputs {
        programmed: engine.programmed(),
        obstacles,
        announced,
        routes_out,
        bgp_sessions,
        findings,
        closed_ports,
        untranslated,
        sole_named,
        vouched,
        silent_nodes,
    };
    tasks.spawn(async move {
        tokio::select! {
            () = kubernetes::follow(&client, &node, presence, &publisher, &awaiting) => bail!("the watches have ended"),
            () = kubernetes::list_own_pods(&client, &node.node, listing) => bail!("the watch of pods has ended"),
            () = kubernetes::report(&client, &node, report) => bail!("reporting has ended"),
        }
    });

    supervise(engine.run(desired), tasks).await?;
    bail!("the desired state has no source any more")
}
