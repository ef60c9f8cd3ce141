//! Hand-offs that exceed the path MTU between two nodes.

use anyhow::{Result, ensure};
use ulb_testbed::cluster::{Layout, Tenant, alone};
use ulb_testbed::paths::{self, ClusterPaths, LOW_PATH_MTU, NEXT_HOPS};

/// After the tunnel header, this leaves a client's packet less than IPv6's minimum MTU.
const ROUTER_MTU: u16 = 1300;
const IPV6_NODES: Layout = Layout { ipv6_nodes: true, ..Layout::TWO_NODES };

/// `counter` is the router's statistic that shows that a hand-off was too big for it.
fn check_low_path_mtu(tenant: &Tenant, paths_to_backend: &mut ClusterPaths, counter: &str) -> Result<()> {
    let (router, _routes) = tenant.cluster.lower_mtu_between_nodes(ROUTER_MTU)?;
    tenant.cluster.make_announcer(&tenant.namespace, 0)?;
    for reply_path in ["Direct", "ViaIngress"] {
        paths_to_backend.set_reply_path(reply_path)?;
        for offload in [false, true] {
            let failures = paths_to_backend.failures(&tenant.cluster.nodes[0], offload, &[LOW_PATH_MTU])?;
            paths::ensure_no_failures(&failures).map_err(|error| error.context(reply_path))?;
        }
    }
    paths_to_backend.use_proxy_protocol()?;
    let failures = paths_to_backend.failures(&tenant.cluster.nodes[0], true, &[LOW_PATH_MTU])?;
    paths::ensure_no_failures(&failures).map_err(|error| error.context("with a PROXY header"))?;
    let counters = router.sh("nstat --ignore --noupdate")?;
    ensure!(counters.contains(counter), "no hand-off was too big for the router: {counters}");
    tenant.cluster.cordon(|_| false)
}

#[test]
fn ipv6_nodes_forward_every_kind_of_packet_and_discover_the_path_mtu() -> Result<()> {
    alone(&IPV6_NODES, |tenant| {
        tenant.discard_cluster();
        let mut paths_to_backend = ClusterPaths::to_pod(tenant, "node2")?;
        tenant.client.interface("eth0").set(&format!("mtu {}", IPV6_NODES.pod_mtu()))?;
        paths::ensure_no_failures(&paths_to_backend.failures_of_all_checks(NEXT_HOPS)?)?;
        check_low_path_mtu(tenant, &mut paths_to_backend, "Icmp6OutPktTooBigs")
    })
}

#[test]
#[ignore = "slow: make test-slow"]
fn ipv6_nodes_with_native_xdp_discover_the_path_mtu_to_a_pod_on_the_hosts_network() -> Result<()> {
    alone(&Layout { values: &["agent.xdpMode=native"], ..IPV6_NODES }, |tenant| {
        tenant.discard_cluster();
        let mut paths_to_backend = ClusterPaths::to_host_network_pod(tenant, &tenant.cluster.nodes[1])?;
        check_low_path_mtu(tenant, &mut paths_to_backend, "Icmp6OutPktTooBigs")
    })
}

#[test]
fn a_router_fragments_ipv4_hand_offs() -> Result<()> {
    alone(&Layout::THREE_NODES, |tenant| {
        check_low_path_mtu(tenant, &mut ClusterPaths::to_pod(tenant, "node2")?, "IpFragOKs")
    })
}
