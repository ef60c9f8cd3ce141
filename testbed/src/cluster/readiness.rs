//! What a test waits for before it sends a datagram that must not be lost.
//!
//! `Ready` says only that every node runs the balancer's spec. Each agent follows the endpoints by itself,
//! the homes are elected afterwards, and a pod without a readiness probe is ready before it listens.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::{Cluster, Pod, condition};
use crate::{program, wait_for};

/// Which nodes a balancer's announce mode makes its homes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExpectedHomes {
    /// With `Layer2`, the default.
    Announcer,
    /// With `None`, `Bgp` or `Route`.
    AllNodes,
    /// This many, of which none announces.
    Selected(usize),
}

/// Stands in a node's `Ready` condition until its kubelet next looks.
const UNCONFIRMED: &str = "a test waits for the kubelet";

impl Cluster {
    /// Waits until every node is Ready, and has no taint but a cordon's.
    pub(super) fn wait_for_ready_nodes(&self) -> Result<()> {
        wait_for("the nodes to be Ready", || {
            for node in self.list("/api/v1/nodes")? {
                let (ready, taints) = (condition(&node, "Ready"), &node["spec"]["taints"]);
                let is_cordon = |taint: &Value| taint["key"] == "node.kubernetes.io/unschedulable";
                let is_untainted = taints.as_array().into_iter().flatten().all(is_cordon);
                let is_ready = ready["status"] == "True" && ready["message"] != UNCONFIRMED;
                ensure!(is_ready && is_untainted, "{ready}, with the taints {taints}");
            }
            Ok(())
        })
    }

    /// For after a long pause of the kubelets. One that has not heard its runtime for 30 s may report its node unready
    /// as it wakes, so only a later report counts.
    pub fn wait_for_kubelets(&self) -> Result<()> {
        let patch =
            json!({"status": {"conditions": [{"type": "Ready", "message": UNCONFIRMED}]}}).to_string();
        for node in &self.nodes {
            let arguments = ["patch", "node", node.name(), "--subresource=status", "--patch", &patch];
            self.control.run(self.command("kubectl").args(arguments))?;
        }
        self.wait_for_ready_nodes()
    }

    /// Waits until the pods listen, and are the balancer's only backends on every node.
    pub fn wait_for_backends(&self, namespace: &str, balancer: &str, pods: &[Pod]) -> Result<()> {
        self.wait_until_listening(pods)?;
        self.nodes.iter().try_for_each(|node| node.wait_for_backends(namespace, balancer, pods))
    }

    /// Waits until every node counts equally many associations under these labels.
    pub fn wait_for_copies(&self, labels: &[&str]) -> Result<()> {
        wait_for("every node to have every association", || {
            let counts = self.nodes.iter().map(|node| node.metric("ulb_associations", labels));
            let counts = counts.collect::<Result<Vec<_>>>()?;
            ensure!(counts.iter().all(|count| *count == counts[0]), "they have {counts:?}");
            Ok(())
        })
    }

    pub fn wait_until_listening(&self, pods: &[Pod]) -> Result<()> {
        pods.iter().try_for_each(|pod| {
            wait_for(&format!("{} to listen", pod.name), || {
                ensure!(self.node_of(pod)?.is_listening(pod)?, "it has no UDP socket");
                Ok(())
            })
        })
    }

    /// Waits until every node's kernel has the same homes for the balancers of these VIPs. Before that, two
    /// nodes can pick different backends for one client, and an outside server's reply can miss its home.
    pub fn wait_for_homes(&self, vips: &[IpAddr], expected: ExpectedHomes) -> Result<()> {
        let (count, announced) = match expected {
            ExpectedHomes::Announcer => (1, true),
            ExpectedHomes::AllNodes => (self.nodes.len(), false),
            ExpectedHomes::Selected(count) => (count, false),
        };
        vips.iter().try_for_each(|vip| {
            wait_for(&format!("the nodes to agree on the homes of {vip}"), || {
                let views = self.nodes.iter().map(|node| node.homes_of(*vip)).collect::<Result<Vec<_>>>()?;
                ensure!(!views[0].is_empty() && views.iter().all(|view| *view == views[0]), "{views:?}");
                let is_final = views[0].iter().all(|it| it.nodes.len() == count && it.announced == announced);
                ensure!(is_final, "they have {:?}", views[0]);
                Ok(())
            })
        })
    }

    /// Waits until `kubectl ulb explain` gives the announcer as a new client's home on every node.
    pub(super) fn wait_until_explained_home_announces(&self, namespace: &str, balancer: &str) -> Result<()> {
        ["192.0.2.200:9", "[2001:db8:ffff::200]:9"].into_iter().try_for_each(|client| {
            wait_for(&format!("the nodes to agree on the home of {client}"), || {
                let announcer = self.nodes[self.wait_for_announcer(namespace, |_| true)?].name();
                let question = format!("explain {balancer} --client {client} -n {namespace} -o json");
                let mut explain = self.command(program("kubectl-ulb")?);
                let answer: Value =
                    serde_json::from_str(&self.control.run(explain.args(question.split(' ')))?)?;
                let views = answer["nodes"].as_array().context("there are no nodes")?;
                // The home itself names none.
                let homes = views.iter().map(|view| view["home"].as_str().or(view["node"].as_str()));
                ensure!(
                    homes.eq(self.nodes.iter().map(|_| Some(announcer))),
                    "{announcer} announces: {answer}"
                );
                Ok(())
            })
        })
    }

    /// Waits until a namespace's pods are ready and their containers run. After a node has lost its power,
    /// the API server goes on calling its pods ready until the kubelet is back.
    pub fn wait_for_running_pods(&self, namespace: &str) -> Result<Vec<Pod>> {
        wait_for(&format!("the pods in {namespace} to run"), || {
            let pods = self.pods(namespace, "")?;
            for pod in &pods {
                ensure!(pod.ready && self.node_of(pod)?.runs(pod)?, "there is {pod:?}");
            }
            Ok(pods)
        })
    }
}

impl super::Node {
    /// Waits until this node has programmed these pods as the balancer's only backends, all ready.
    pub fn wait_for_backends(&self, namespace: &str, balancer: &str, pods: &[Pod]) -> Result<()> {
        let own = format!("namespace={namespace:?},balancer={balancer:?}");
        let wanted: BTreeSet<_> = pods.iter().map(|pod| pod.name.as_str()).collect();
        let addresses = pods.iter().map(|pod| pod.addresses.len()).sum::<usize>() as f64;
        wait_for(&format!("{} to have the backends {wanted:?}", self.name()), || {
            let page = self.metrics_page()?;
            let series = page.lines().filter(|line| line.contains(&own));
            let named: BTreeSet<_> =
                series.filter_map(|line| line.split_once(",backend=\"")?.1.split('"').next()).collect();
            ensure!(named == wanted, "it has {named:?}");
            let all = self.metric("ulb_backends", &[&own])?;
            let ready = self.metric("ulb_backends", &[&own, r#"state="ready""#])?;
            ensure!([all, ready] == [addresses; 2], "{ready} of {all} addresses are ready");
            Ok(())
        })
    }
}
