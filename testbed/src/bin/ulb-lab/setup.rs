//! What the demo and the lasting lab both start with.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Instant;

use anyhow::Result;
use ulb_testbed::checkout;
use ulb_testbed::cluster::{Cluster, Layout, Outside, PodNetwork, ProxyMode};

#[derive(clap::Args)]
pub struct Options {
    /// How many nodes.
    #[arg(long, default_value_t = 2)]
    nodes: u16,
    /// How pods are attached, and reach each other.
    #[arg(long, value_enum, default_value_t = PodNetwork::Bridge)]
    pod_network: PodNetwork,
    /// kube-proxy's mode.
    #[arg(long, value_enum, default_value_t = ProxyMode::Nftables)]
    proxy_mode: ProxyMode,
    /// A chart value, such as agent.xdpMode=native.
    #[arg(long = "set", value_name = "KEY=VALUE")]
    values: Vec<String>,
    /// Install this image archive, not the checkout's programs.
    #[arg(long, requires = "chart")]
    image: Option<PathBuf>,
    /// The chart that goes with --image.
    #[arg(long, requires = "image")]
    chart: Option<PathBuf>,
    /// Leave ulb out, to install it by hand.
    #[arg(long, conflicts_with_all = ["values", "image"])]
    without_ulb: bool,
}

/// Prints a line of progress.
pub fn step(text: &str) {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    println!("[{:3} s] {text}", START.elapsed().as_secs());
}

/// A cluster with ulb and the example's backends.
pub fn start(options: &Options) -> Result<Cluster> {
    step(&format!("Starting a Kubernetes cluster of {} nodes", options.nodes));
    let &Options { nodes, pod_network, proxy_mode, .. } = options;
    let cluster = Cluster::start_with(&Layout { nodes, pod_network, proxy_mode, ..Layout::TWO_NODES })?;

    step("kubectl apply -f deploy/examples/echo.yaml");
    apply_example(&cluster, "echo.yaml")?;

    if !options.without_ulb {
        step("Installing ulb with Helm");
        let values: Vec<_> = options.values.iter().map(String::as_str).collect();
        match options.image.as_ref().zip(options.chart.as_ref()) {
            Some((image, chart)) => {
                cluster.load_image(image)?;
                cluster.install_chart(chart, &values)?;
            }
            None => cluster.install_ulb(&values)?,
        }
    }
    cluster.kubectl("rollout status deployment/echo --timeout 90s")?;
    Ok(cluster)
}

/// A client that routes the VIPs through node1.
pub fn client_on_segment(cluster: &Cluster) -> Result<Outside> {
    let client = cluster.outside_host("client")?;
    client.route_through(&cluster.nodes[0])?;
    Ok(client)
}

pub fn apply_example(cluster: &Cluster, name: impl AsRef<Path>) -> Result<()> {
    let example = checkout().join("deploy/examples").join(name);
    cluster.control.run(cluster.command("kubectl").args(["apply", "-f"]).arg(example)).map(drop)
}
