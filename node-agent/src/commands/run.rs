//! The agent on a Kubernetes node.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::cli::Run;
use crate::engine::{Engine, Settings, Sizes};
use crate::health::Checker;
use crate::homes::Homes;
use crate::homes::announce::Announcer;
use crate::http::{self, Health};
use crate::inspect::{self, Agent};
use crate::metrics::Metrics;
use crate::source::kubernetes;

pub async fn run(flags: Run, stopping: watch::Receiver<bool>) -> Result<()> {
    let client = kube::Client::try_default()
        .await
        // Its text already holds its causes.
        .map_err(|error| anyhow!("{error}"))
        .context("can't find a cluster to talk to; for a single host, use `ulb-agent standalone`")?;
    let listener = http::listen(flags.http_port).await?;
    let engine = Engine::start(Settings {
        interfaces: flags.interfaces,
        xdp_mode: flags.kernel.xdp_mode,
        pin_dir: flags.kernel.pin_dir.clone(),
        sizes: Sizes::cluster(flags.max_associations),
        hand_off_port: Some(flags.hand_off_port),
    })
    .await?;

    let node = kubernetes::Settings {
        node: flags.node_name,
        namespace: flags.namespace,
        not_serving_grace: Duration::from_secs(flags.not_serving_grace.into()),
    };
    let (publisher, from_source) = watch::channel(None);
    let checker = Checker::new(from_source, node.not_serving_grace);
    let (checked, findings) = (checker.desired(), checker.findings());
    let (homes, (with_roles, desired)) = (Homes::new(&engine, flags.hand_off_port)?, watch::channel(None));
    let (outcome, announcer) = (homes.outcome(), Announcer::new(&engine, homes.outcome()));
    let announced = announcer.vnis();
    let (awaiting, awaited) = watch::channel(Vec::new());
    let programmed = engine.programmed();
    let agent = Agent::new(&engine, desired.clone(), flags.kernel.pin_dir);
    let metrics = Metrics::new(agent.clone(), !flags.no_backend_metrics, Some(homes.metrics()))?;

    let mut tasks = JoinSet::new();
    tasks.spawn(checker.run());
    tasks.spawn(homes.run(checked, with_roles, stopping));
    tasks.spawn(announcer.run());
    let (examined, obstacles) = watch::channel(Default::default());
    tasks.spawn(inspect::follow_obstacles(agent.clone(), examined));
    let (refused, refusing) = watch::channel(Default::default());
    tasks.spawn(kubernetes::refusals::follow(engine.inspector(), node.node.clone(), refused));
    tasks.spawn(inspect::serve(agent));
    tasks.spawn(metrics.clone().follow());
    tasks.spawn(http::serve(
        listener,
        Health { awaited, outcome, desired: desired.clone(), programmed: programmed.clone() },
        metrics.route(),
    ));
    tasks.spawn(async move {
        tokio::select! {
            () = kubernetes::follow(&client, &node, &publisher, &awaiting) => bail!("the watches have ended"),
            () = kubernetes::report(&client, &node, programmed, obstacles, announced, findings, refusing) => bail!("reporting has ended"),
        }
    });
    super::supervise(engine.run(desired), tasks).await?;
    bail!("the desired state has no source any more")
}
