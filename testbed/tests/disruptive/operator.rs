//! The operator and the chart, and what their tests share.

mod allocation;
mod argo_cd;
mod drift;
mod gateway_api;
mod grants;
mod growing;
mod leadership;
mod oldest;
mod release;
mod resizing;
mod rival;
mod startup;
mod unclassed;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use ulb_testbed::cluster::{Cluster, OPERATORS, Pod, Tenant, ULB_NAMESPACE};
use ulb_testbed::{Traffic, checkout, wait_for};

const DAEMON_SET: &str = "/apis/apps/v1/namespaces/ulb-system/daemonsets/ulb-agent";
const KEY_SECRET: &str = "/api/v1/namespaces/ulb-system/secrets/ulb-hand-off";

/// Runs kubectl in ulb's namespace.
fn kubectl(cluster: &Cluster, arguments: &str) -> Result<String> {
    cluster.kubectl(&format!("--namespace {ULB_NAMESPACE} {arguments}"))
}

/// Upgrades the release to these values, and waits until its operator and all its agents run with them.
fn upgrade(cluster: &Cluster, values: &[&str]) -> Result<()> {
    let mut helm = cluster.command("helm");
    helm.args(["upgrade", "--install", "--reset-values", "ulb", "--namespace", ULB_NAMESPACE]);
    helm.arg(checkout().join("charts/ulb")).args(values.iter().flat_map(|value| ["--set", value]));
    cluster.control.run(&mut helm)?;
    wait_until_rolled_out(cluster)
}

fn wait_until_rolled_out(cluster: &Cluster) -> Result<()> {
    kubectl(cluster, "rollout status deployment/ulb-operator --timeout=90s")?;
    wait_for("the leader to finish a pass", || {
        ensure!(cluster.pods(ULB_NAMESPACE, OPERATORS)?.iter().all(|pod| pod.ready), "an old one still runs");
        let metrics = metrics(cluster, &leader(cluster)?)?;
        ensure!(total(&metrics, "ulb_operator_reconcile_duration_seconds_count") > 0, "it has not");
        Ok(())
    })?;
    kubectl(cluster, "rollout status daemonset/ulb-agent --timeout=90s").map(drop)
}

fn leader(cluster: &Cluster) -> Result<Pod> {
    wait_for("a ready leader", || {
        let lease = cluster.get("/apis/coordination.k8s.io/v1/namespaces/ulb-system/leases/ulb-operator")?;
        let holder = &lease["spec"]["holderIdentity"];
        let mut pods = cluster.pods(ULB_NAMESPACE, OPERATORS)?.into_iter();
        pods.find(|pod| pod.ready && *holder == pod.name).with_context(|| format!("{holder} is no ready pod"))
    })
}

fn metrics(cluster: &Cluster, operator: &Pod) -> Result<String> {
    let (status, text) = cluster.control.http_get((operator.addresses[0], 8080).into(), "/metrics")?;
    ensure!(status == 200, "{status} {text}");
    Ok(text)
}

/// The sum of the series that start with `prefix`.
fn total(metrics: &str, prefix: &str) -> u64 {
    let series = metrics.lines().filter(|line| line.starts_with(prefix));
    series.filter_map(|line| line.rsplit(' ').next()?.parse::<u64>().ok()).sum()
}

fn keys(cluster: &Cluster) -> Result<Value> {
    Ok(cluster.get(KEY_SECRET)?["data"].take())
}

/// Clients of a pod on each node, so that most are handed off. Round robin would not pick the same
/// pod again, so a lost association shows.
fn steady_traffic(tenant: &Tenant) -> Result<Traffic> {
    tenant.balance_echo(tenant.cluster.nodes.len(), json!({"algorithm": "RoundRobin"}))?;
    let clients = tenant.clients(7)?;
    clients.associate_in_reverse()?;
    let traffic = Traffic::start(clients, Duration::from_millis(20));
    traffic.wait_for_answers(2)?;
    Ok(traffic)
}

fn assert_undisturbed(traffic: Traffic) -> Result<()> {
    traffic.wait_for_answers(5)?;
    let (_, mut disturbed) = traffic.stop()?;
    disturbed.retain(|history| history.moved() || history.lost() > 0);
    assert!(disturbed.is_empty(), "{disturbed:?}");
    Ok(())
}
