//! Ingress nodes behind an FRR router, which hashes clients over them.

mod announcing;
mod gaps;
mod scaling;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use ulb_testbed::cluster::{Cluster, Edge};
use ulb_testbed::router::Daemon;

use crate::cpu::Core;
use crate::options::Options;
use crate::report::Findings;
use crate::{progress, stage};

const NAMESPACE: &str = "default";
const NODES: usize = 4;

pub fn run(options: &Options, core: Core) -> Result<Findings> {
    progress("Starting a Kubernetes cluster of four nodes");
    let mut cluster = Cluster::start(NODES as u16)?;
    let values = ["agent.xdpMode=native", r"operator.nodeSelector.kubernetes\.io/hostname=node4"];
    stage::install(options, &cluster, &values)?;
    let mut edge = Edge::attach(&cluster, &[Daemon::Frr])?;
    measure(options, core, &mut cluster, &mut edge).with_context(|| cluster.ulb_logs())
}

fn measure(options: &Options, core: Core, cluster: &mut Cluster, edge: &mut Edge) -> Result<Findings> {
    let mut findings = Findings::default();
    announcing::measure(cluster, edge, &mut findings)?;
    scaling::measure(options, core, cluster, edge, &mut findings)?;
    gaps::measure(cluster, edge, &mut findings)?;
    Ok(findings)
}

/// Selects the first `count` nodes.
fn first_nodes(count: usize) -> Value {
    let names = Vec::from_iter((1..=count).map(|number| format!("node{number}")));
    json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": names}]})
}

/// A balancer's fields, with which the first `count` nodes announce it.
fn announced_by(count: usize) -> Value {
    json!({"announce": {"mode": "Bgp"}, "ingressNodeSelector": first_nodes(count)})
}

fn wait_until_all_ready(cluster: &Cluster) -> Result<()> {
    cluster.kubectl("wait udpbalancers --all --for=condition=Ready --timeout=90s").map(drop)
}

fn delete_balancers(cluster: &Cluster) -> Result<()> {
    cluster.send("DELETE", stage::objects::BALANCERS, &Value::Null)
}
