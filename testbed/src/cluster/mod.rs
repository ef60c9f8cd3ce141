//! A real, dual-stack Kubernetes cluster on the lab's hosts. `scripts/setup.sh cluster` installs
//! its programs.
//!
//! # Writing a cluster test
//!
//! A cluster takes both cores for some seconds to start, so tests share them. Add a module to one of two test
//! programs, and not a new program:
//!
//! | folder | calls | for a test that |
//! | --- | --- | --- |
//! | `tests/cluster/` | [`shared`] | keeps to its own namespace, VIPs and outside hosts; these run at once |
//! | `tests/disruptive/` | [`alone`] | kills, upgrades or removes ulb, changes a node, or counts all that a node does; each has a cluster to itself |
//!
//! Either way the test gets a [`Tenant`], and a failure prints its objects and ulb's logs.
//! Each [`Layout`] costs the start of a cluster, so use [`Layout::THREE_NODES`] where it will do.
//! Several clusters may run at once: a test must not count on an idle machine.
//!
//! ```no_run
//! # use {serde_json::json, ulb_testbed::cluster::shared};
//! # fn main() -> anyhow::Result<()> {
//! shared(|tenant| {
//!     tenant.balance_echo(2, json!({"algorithm": "RoundRobin"}))?;
//!     let clients = tenant.clients(10)?;
//!     assert_eq!(clients.servers()?, clients.servers()?);
//!     Ok(())
//! })
//! # }
//! ```
//!
//! Before it sends, a test calls [`Tenant::wait_until_serving`], as [`Tenant::balance_echo`] does.
//! `make test ONLY=name` runs the tests with that in their name.

mod addresses;
mod api;
mod argo_cd;
mod datagrams;
mod edge;
mod fabric;
mod faults;
mod fleet;
pub mod gateway_api;
mod layout;
pub mod manifests;
mod metallb;
mod node;
mod outages;
mod outside;
mod own_clients;
mod pod_network;
mod readiness;
mod recording;
mod roles;
mod services;
mod sharing;
mod take_over;
mod tenant;
mod ulb;

use std::fmt::Write;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::atomic::{AtomicU16, Ordering};

use anyhow::{Context, Result, ensure};

pub(crate) use self::addresses::CLUSTER_HOSTS;
pub use self::addresses::{Addresses, vips};
pub use self::api::{PROXY_PORT, Pod, condition};
pub use self::argo_cd::ArgoCd;
pub use self::edge::{BGP_PEERS, Edge, router_example};
pub use self::fleet::Fleet;
pub use self::layout::{Layout, Network, PodNetwork, ProxyMode};
pub use self::metallb::Speakers;
pub use self::node::Node;
pub use self::outside::Outside;
pub use self::own_clients::check_reaches;
pub use self::readiness::ExpectedHomes;
pub use self::recording::Recording;
pub use self::services::{POOLS, addresses_of};
pub use self::sharing::{alone, shared};
pub use self::tenant::{PORT, Tenant};
pub use self::ulb::{AGENTS, ECHO_IMAGE, OPERATORS, ULB_IMAGE, ULB_NAMESPACE, releases};
use crate::{Host, Interface, Lab, Process, Switch, wait_for};

/// Makes Go programs collect garbage less often, which trades memory for CPU time.
const LAZY_GO: [(&str, &str); 2] = [("GOGC", "400"), ("GOMEMLIMIT", "768MiB")];

pub struct Cluster {
    pub nodes: Vec<Node>,
    /// Runs the control plane, and commands that talk to it.
    pub control: Host,
    /// The switch's end of the control plane's cable.
    pub control_port: Interface,
    control_plane: Option<Process>,
    pub layout: Layout,
    switch: Switch,
    /// The routers of [`Network::Routed`].
    gateways: Vec<Outside>,
    next_outside: AtomicU16,
}

impl Cluster {
    /// Returns once the nodes, `node1` and up, take pods. ulb is not installed.
    pub fn start(nodes: u16) -> Result<Self> {
        Self::start_with(&Layout { nodes, ..Layout::TWO_NODES })
    }

    pub fn start_with(layout: &Layout) -> Result<Self> {
        let nodes = layout.nodes;
        ensure!((1..=32).contains(&nodes), "a lab has 1 to 32 nodes, not {nodes}");
        let mut cluster = Self::wire(layout)?;
        cluster.boot().with_context(|| format!("start the cluster\n{}", cluster.log_tails()))?;
        Ok(cluster)
    }

    pub fn lab(&self) -> &Lab {
        self.control.lab()
    }

    /// A new host outside the cluster. Checksums in what it receives are finished, so a
    /// [`Capture`](crate::Capture) on it can judge them.
    pub fn outside_host(&self, name: &str) -> Result<Outside> {
        let host = self.lab().host(name)?;
        let addresses = addresses::on_segment(self.next_outside.fetch_add(1, Ordering::Relaxed));
        let port = addresses::plug_in(&self.switch, &host, addresses, self.layout.mtu)?;
        port.set_checksum_offload(false)?;
        Ok(Outside { host, addresses, port })
    }

    fn wire(layout: &Layout) -> Result<Self> {
        let lab = Lab::new()?;
        let (switch, control) = (lab.switch("switch")?, lab.host("control")?);
        (control.sh("for program in etcd kube-apiserver kubelet kubectl helm containerd; do command -v $program; done"))
            .context("a program is missing: run `scripts/setup.sh cluster`")?;
        let control_port =
            addresses::plug_in(&switch, &control, addresses::on_segment(addresses::CONTROL), layout.mtu)?;
        let gateways = match layout.network {
            Network::Segment => Vec::new(),
            Network::Routed => fabric::gateways(&switch, &control, layout.mtu)?,
        };
        let plug_in = |index| match layout.network {
            Network::Segment => {
                let node = Node::plug_in(&lab, &switch, index, layout.mtu)?;
                addresses::route(&control, node.pod_ranges.clone(), node.addresses).map(|()| node)
            }
            Network::Routed => Node::wire_to(&lab, &gateways, index),
        };
        let nodes = (0..layout.nodes).map(plug_in).collect::<Result<Vec<_>>>()?;
        Ok(Self {
            nodes,
            control,
            control_port,
            control_plane: None,
            layout: layout.clone(),
            switch,
            gateways,
            next_outside: addresses::FIRST_OUTSIDE.into(),
        })
    }

    fn boot(&mut self) -> Result<()> {
        std::fs::create_dir(self.images())?;
        self.start_control_plane()?;
        self.nodes.iter().try_for_each(|node| self.prepare_pod_network(node))?;
        wait_for("the API server", || self.get_text("/readyz"))?;
        self.nodes.iter().try_for_each(|node| self.apply_object("", &node.manifest()))?;
        self.nodes.iter_mut().try_for_each(|node| node.boot(&self.layout))?;
        self.load_programs(ECHO_IMAGE, &["ulb-echo"])?;

        self.wait_for_ready_nodes()?;
        wait_for("a service account for pods", || {
            self.get("/api/v1/namespaces/default/serviceaccounts/default")
        })
        .map(drop)
    }

    fn start_control_plane(&mut self) -> Result<()> {
        let [address, _] = addresses::on_segment(addresses::CONTROL);
        let names: Vec<_> = self.nodes.iter().map(|node| node.name()).collect();
        self.control.run(
            script(self.lab(), &self.layout, include_str!("credentials.sh"))
                .env("API_SERVER", format!("https://{address}:6443"))
                .env("NODES", names.join(" "))
                .env("ADDRESSES", format!("{address} {}", addresses::API_SERVICE)),
        )?;
        self.control_plane = Some(
            self.control.spawn(
                script(self.lab(), &self.layout, include_str!("control.sh"))
                    .env("CRITICAL_PODS_NEED_QUOTA", self.layout.critical_pods_need_quota.to_string())
                    .env("ADDRESS", address.to_string())
                    .env("SERVICE_RANGES", addresses::SERVICES.join(",")),
            )?,
        );
        Ok(())
    }

    /// The end of each program's log, since the logs go away with the lab.
    fn log_tails(&self) -> String {
        let mut tails = String::new();
        let files =
            std::fs::read_dir(self.lab().dir()).into_iter().flatten().flatten().map(|file| file.path());
        for file in files.filter(|file| file.extension().is_some_and(|extension| extension == "log")) {
            let log = std::fs::read_to_string(&file).unwrap_or_default();
            let lines: Vec<_> = log.lines().collect();
            let _ = writeln!(
                tails,
                "--- {}\n{}",
                file.display(),
                lines[lines.len().saturating_sub(8)..].join("\n")
            );
        }
        tails
    }
}

/// A bash script with a clean environment: a proxy setting would send the cluster's traffic astray.
fn script(lab: &Lab, layout: &Layout, text: &str) -> Command {
    let mut command = Command::new("bash");
    command
        .args(["-c", text])
        // The end of one cluster can orphan its process group. The kernel then sends that whole group SIGHUP and
        // SIGCONT if a member is stopped, which in a shared group would resume another cluster's paused kubelet.
        .process_group(0)
        .env_clear()
        .env("PATH", layout.search_path())
        .env("LAB", lab.dir())
        .env("HOME", lab.dir())
        .envs(LAZY_GO);
    command
}
