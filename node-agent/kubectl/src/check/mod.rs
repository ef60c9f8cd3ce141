//! `kubectl ulb check`: sends real datagrams through balancers of its own, and reports on each path.
//!
//! `plan` and `judge` decide. `objects` says what is made, `resources` makes and removes it, `wait` awaits
//! it, and `send` runs the senders.

mod judge;
mod objects;
mod plan;
mod resources;
mod send;
#[cfg(test)]
mod tests;
mod wait;

use std::io::{Write, stderr, stdout};
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use k8s_openapi::api::core::v1::Node;
use kube::{Api, Client};
use tokio::signal::unix::{SignalKind, signal};
use ulb_verbs::answers::Condition;
use ulb_verbs::check::{PathResult, Report};

use self::plan::{Fleet, Role};
use self::resources::{Resources, refused};
use crate::cli::{Announce, Check, Options};
use crate::{agents, cluster};

/// The least time that a sender waits for an answer.
const PATIENCE: Duration = Duration::from_secs(5);

pub async fn run(mut options: Options, flags: &Check) -> Result<()> {
    // The image's pull secrets are in ulb's namespace.
    options.namespace.get_or_insert_with(|| options.ulb_namespace.clone());
    let client = cluster::connect(&options).await?;
    let mut report = Report::default();
    let found = agents::find(&client, &Options { nodes: Vec::new(), ..options.clone() }).await?;
    ensure!(!found.agents.is_empty(), found.missing.unwrap_or_default());
    let nodes =
        Api::<Node>::all(client.clone()).list(&Default::default()).await.map_err(refused("list nodes"))?;
    let has_agent = |node: &str| found.agents.iter().any(|agent| agent.node == node);
    let announce = (!flags.addresses.is_empty()).then(|| flags.announce.unwrap_or(Announce::Layer2));
    let fleet =
        Fleet::new(&nodes.items, has_agent, &options.nodes, &mut report.skipped_nodes)?.with_vip(announce);

    let stop = stop_signal()?;
    let resources = Resources::new(&client)?;
    let work = async {
        let tried = try_paths(&client, &options, flags, &found.agents, &fleet, &resources).await;
        match tried {
            Ok(paths) => (report.paths, report.conditions) = (paths, false_conditions(&resources).await),
            Err(error) => report.problem = Some(format!("{error:#}")),
        }
    };
    let is_finished = tokio::select! {
        () = work => true,
        () = stop => false,
    };
    let removed = tokio::select! {
        removed = resources.remove() => removed,
        () = stop_signal()? => Err(anyhow::anyhow!("interrupted")),
    };
    if let Err(error) = removed {
        let (namespace, name) = (client.default_namespace(), &resources.name);
        say(format!(
            "warning: not all is removed ({error:#}). It goes when its Job expires, or with \
             `kubectl -n {namespace} delete job {name}`"
        ));
    }
    ensure!(is_finished, "interrupted");
    let printed = stdout().write_all(report.render(options.output)?.as_bytes());
    report.ensure_passed().and(printed.map_err(Into::into))
}

async fn try_paths(
    client: &Client,
    options: &Options,
    flags: &Check,
    agents: &[agents::AgentPod],
    fleet: &Fleet,
    resources: &Resources,
) -> Result<Vec<PathResult>> {
    let (name, timeout) = (&resources.name, Duration::from_secs(flags.timeout.into()));
    let port = match flags.port {
        Some(port) => port,
        None => resources.free_port().await?,
    };
    let is_own = |address: &&IpAddr| fleet.targets.iter().any(|node| node.addresses.contains(address));
    if let Some(address) = flags.addresses.iter().find(is_own) {
        bail!("{address} is a node's own address: leave out --address, and give --node");
    }
    say(format!("Starting {name} in the namespace {}, on UDP port {port}", client.default_namespace()));
    let balancers = fleet.balancers();
    let objects = resources.create_owner(timeout).await?;
    let families =
        resources.create_services((0..balancers.len()).map(|index| objects.service(index))).await?;
    if let Some(address) = flags.addresses.iter().find(|it| !families.contains(&plan::Family::of(**it))) {
        bail!("the cluster has no pods of the family of {address}");
    }
    let chosen = (!options.nodes.is_empty()).then_some(&fleet.targets[..]);
    let manifests = balancers.iter().enumerate().map(|(index, balancer)| {
        objects.balancer(index, flags, port, balancer.ingress.map(|it| &fleet.targets[it..=it]).or(chosen))
    });
    resources.create_balancers(manifests).await?;
    let refusals = resources.create_pods(&objects, fleet, &balancers, agents).await;

    let pods = wait::for_pods(resources, fleet, refusals, timeout).await?;
    let has_pod =
        |index: usize| matches!(pods.get(&(Role::Echo, fleet.targets[index].name.clone())), Some(Ok(_)));
    let statuses = wait::for_balancers(resources, &balancers, has_pod, timeout).await?;
    let mut paths = plan::paths(fleet, &pods, balancers.iter().zip(&statuses), &families, port);
    ensure!(!paths.is_empty(), "no node has an address of a family that pods have");
    wait::for_agents(resources, agents, &mut paths, timeout).await;

    say(format!("Sending on {} paths", paths.iter().filter(|path| path.obstacle.is_none()).count()));
    let patience = PATIENCE.max(Duration::from_secs(options.node_timeout.into()));
    let outcomes = send::send(&resources.pods, &mut paths, patience).await;
    let sightings = send::sightings(&resources.pods, &paths, &outcomes).await;
    Ok(paths.iter().map(|path| judge::judge(path, outcomes.get(&path.probe.path), &sightings)).collect())
}

/// One of each reason, since the balancers are alike.
async fn false_conditions(resources: &Resources) -> Vec<Condition> {
    let statuses = wait::statuses(resources).await.unwrap_or_default().into_values();
    let mut found: Vec<_> =
        statuses.flat_map(|status| status.conditions).filter(|it| it.status == "False").collect();
    found.sort_by(|a, b| (&a.type_, &a.reason).cmp(&(&b.type_, &b.reason)));
    found.dedup_by(|a, b| (&a.type_, &a.reason) == (&b.type_, &b.reason));
    (found.into_iter().map(|it| Condition {
        kind: it.type_,
        status: it.status,
        reason: it.reason,
        message: it.message,
    }))
    .collect()
}

/// The signals are caught from the call on, and not only once the future is polled.
fn stop_signal() -> Result<impl Future<Output = ()>> {
    let [interrupt, terminate, hangup] =
        [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()].map(signal);
    let (mut interrupt, mut terminate, mut hangup) = (interrupt?, terminate?, hangup?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = hangup.recv() => {}
        }
    })
}

/// Unlike `eprintln!`, it does not panic, and so skip the removal, once the terminal has closed.
fn say(line: String) {
    let _ = writeln!(stderr(), "{line}");
}
