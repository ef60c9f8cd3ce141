//! The checks of [`ulb_testbed::paths`], to pods on either node and to an outside server.

use anyhow::Result;
use serde_json::json;
use ulb_testbed::cluster::{manifests, shared};
use ulb_testbed::paths::{
    self, ANNOUNCED, ClusterPaths, Endpoint, FROM_RAW_FRAMES, FROM_SOCKETS, NEXT_HOPS, Netns, NoAffinityFlows,
};

#[test]
fn every_kind_of_packet_reaches_a_local_and_a_remote_pod() -> Result<()> {
    shared(|tenant| {
        paths::ensure_no_failures(&ClusterPaths::to_pod(tenant, "node2")?.failures_of_all_checks(NEXT_HOPS)?)
    })
}

#[test]
fn by_redirect_packets_reach_a_pod_past_conntrack() -> Result<()> {
    shared(|tenant| {
        let to_pod = ClusterPaths::to_pod_with(tenant, "node2", json!({"delivery": "Redirect"}))?;
        tenant.wait_until_serving("echo", &tenant.wait_for_pods(1)?)?;
        paths::ensure_no_failures(
            &to_pod.failures_through_each_node(false, &[paths::QUICK, paths::UNTRACKED])?,
        )?;
        to_pod.ensure_untracked()
    })
}

#[test]
fn every_kind_of_packet_reaches_an_outside_server() -> Result<()> {
    shared(|tenant| {
        let node = &tenant.cluster.nodes[0];
        let paths_to_backend = ClusterPaths::to_outside_server(tenant, node)?;
        let mut failures =
            paths_to_backend.failures(node, false, &[FROM_SOCKETS, FROM_RAW_FRAMES, NEXT_HOPS, ANNOUNCED])?;
        failures.extend(paths_to_backend.failures(node, true, &[FROM_SOCKETS])?);
        paths::ensure_no_failures(&failures)
    })
}

#[test]
fn fragments_follow_each_clients_association_to_pods_and_to_the_hosts_network() -> Result<()> {
    shared(|tenant| {
        // No other test takes this port on a node.
        let mut on_host = manifests::pod_with_port("on-host", "node2", 15684);
        on_host["spec"]["hostNetwork"] = true.into();
        let balancer = tenant.balancer(json!({"algorithm": "RoundRobin"}));
        let pods = [manifests::pod("one", "node1"), manifests::pod("other", "node2"), on_host];
        tenant.apply(&[&pods[..], &[manifests::service("echo"), balancer]].concat())?;
        let pods = tenant.wait_for_pods(3)?;
        tenant.wait_until_serving("echo", &pods)?;
        tenant.check_spread_over(&pods)?;
        for node in &tenant.cluster.nodes {
            tenant.client.route_through(node)?;
            paths::check_large_datagrams(&tenant.clients(6)?)?;
        }
        Ok(())
    })
}

#[test]
fn with_no_affinity_errors_reach_the_pods_that_the_client_sent_to() -> Result<()> {
    shared(|tenant| {
        let pods = [("one", "node1"), ("two", "node2"), ("three", "node2")]
            .map(|(name, node)| manifests::pod(name, node));
        let (pods, _) = paths::balance_pods(tenant, &pods, json!({"affinity": {"by": "None"}}))?;
        tenant.wait_until_serving("echo", &pods)?;
        for node in &tenant.cluster.nodes {
            tenant.client.route_through(node)?;
            for family in 0..2 {
                let client =
                    Endpoint { netns: Netns::Host(&tenant.client), address: tenant.client.addresses[family] };
                let backends = pods.iter().map(|pod| {
                    Ok(Endpoint {
                        netns: Netns::Pod(tenant.cluster.node_of(pod)?, pod),
                        address: pod.addresses[family],
                    })
                });
                NoAffinityFlows::open(client, tenant.vips[family], &backends.collect::<Result<Vec<_>>>()?)?
                    .errors_reach_only_the_backends_that_the_client_sent_to()?;
            }
        }
        Ok(())
    })
}

#[test]
fn a_pod_gets_one_proxy_header_through_each_node() -> Result<()> {
    shared(|tenant| {
        let mut to_pod = ClusterPaths::to_pod(tenant, "node2")?;
        to_pod.use_proxy_protocol()?;
        [false, true].into_iter().try_for_each(|offload| {
            paths::ensure_no_failures(
                &to_pod.failures_through_each_node(offload, &[paths::WITH_PROXY_HEADER])?,
            )
        })
    })
}
