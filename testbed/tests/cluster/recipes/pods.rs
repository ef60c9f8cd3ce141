//! The examples as they are, pods and all.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use ulb_testbed::cluster::{Pod, Tenant, addresses_of, shared};
use ulb_testbed::paths::Netns;
use ulb_testbed::recipes::health::HealthView;
use ulb_testbed::recipes::weights::{self, WeightsCheck};
use ulb_testbed::recipes::{self, coap, dns, dtls, quic, range, rtp, wait_until_reached};
use ulb_testbed::{Client, Host, Signal, wait_for, wait_until};

use super::{User, second_addresses};

/// Applies an example, and returns its pods and its VIPs.
fn deploy(tenant: &Tenant, name: &str, replicas: usize) -> Result<(Vec<Pod>, [IpAddr; 2])> {
    recipes::deploy(tenant, &format!("{name}.yaml"))?;
    let pods = tenant.cluster.wait_for_pods(&tenant.namespace, "", replicas)?;
    tenant.wait_until_serving(name, &pods)?;
    let vips = addresses_of(&tenant.object(name)?);
    Ok((pods, vips.as_slice().try_into().with_context(|| format!("it has the addresses {vips:?}"))?))
}

fn names(pods: &[Pod]) -> Vec<&str> {
    pods.iter().map(|pod| pod.name.as_str()).collect()
}

/// With each change of address, the client also comes in through the other node.
fn roam(name: &str, port: u16, check: fn(&Host, &[IpAddr], SocketAddr, &[&str]) -> Result<()>) -> Result<()> {
    shared(|tenant| {
        let (pods, vips) = deploy(tenant, name, 2)?;
        recipes::wait_for_server_ids(&User(tenant), name)?;
        for (family, second) in second_addresses(tenant)?.into_iter().enumerate() {
            let (vip, node2) = (vips[family], tenant.cluster.nodes[1].addresses[family]);
            let ip = ["ip -4", "ip -6"][family];
            tenant.client.sh(&format!(
                "{ip} rule add from {second} table 2; ip route add {vip} via {node2} table 2"
            ))?;
            check(
                &tenant.client,
                &[tenant.client.addresses[family], second],
                (vip, port).into(),
                &names(&pods),
            )?;
        }
        Ok(())
    })
}

#[test]
fn a_dtls_session_follows_its_client_from_node_to_node() -> Result<()> {
    roam("dtls", dtls::PORT, dtls::check)
}

#[test]
fn a_quic_transfer_follows_its_client_from_node_to_node() -> Result<()> {
    roam("quic", quic::PORT, quic::check)
}

#[test]
fn one_senders_queries_spread_tcp_works_too_and_a_rolling_update_loses_none() -> Result<()> {
    shared(|tenant| {
        let (old, vips) = deploy(tenant, "dns", 2)?;
        for vip in vips {
            dns::check_spread(&Client::connect(&tenant.client, (vip, dns::PORT).into())?, &names(&old))?;
        }
        dns::wait_for_tcp(Netns::Host(&tenant.client), &vips)?;
        dns::check_both_transports(Netns::Host(&tenant.client), &vips, &old)?;
        dns::lose_no_query(&tenant.client, (vips[0], dns::PORT).into(), || {
            tenant.kubectl("rollout restart deployment dns")?;
            wait_for("the old pods to be gone", || {
                let pods = tenant.cluster.pods(&tenant.namespace, "")?;
                ensure!(pods.iter().all(|pod| !names(&old).contains(&&*pod.name)), "there are {pods:?}");
                Ok(())
            })
        })
    })
}

#[test]
fn a_range_has_10000_ports() -> Result<()> {
    shared(|tenant| {
        let (pods, vips) = deploy(tenant, "games", 2)?;
        range::check(&tenant.client, tenant.client.addresses[0], vips[0], |name| {
            let pod = pods.iter().find(|pod| pod.name == name).context("no such pod")?;
            tenant.cluster.node_of(pod)?.enter_pod(pod, range::open_ports)
        })
    })
}

#[test]
fn each_media_server_has_its_own_ports_toward_a_peer_and_toward_the_others() -> Result<()> {
    shared(|tenant| deploy(tenant, "rtp", 2).and_then(|_| rtp::check(tenant)))
}

#[test]
fn shares_follow_the_pods_annotations() -> Result<()> {
    shared(|tenant| {
        let (mut pods, vips) = deploy(tenant, "canary", 3)?;
        pods.sort_by_key(|pod| pod.name.starts_with("canary"));
        let check = WeightsCheck {
            control: &User(tenant),
            client: &tenant.client,
            source: tenant.client.addresses[0],
            vip: (vips[0], weights::PORT).into(),
            backends: pods.iter().map(|pod| (pod.name.clone(), pod.addresses[0])).collect(),
        };
        check.run(|algorithm, weights| {
            for (pod, weight) in pods.iter().zip(weights) {
                tenant.kubectl(&format!("annotate --overwrite pod {} ulb.dev/weight={weight}", pod.name))?;
            }
            let mut balancer = recipes::balancer("canary.yaml", "canary")?;
            balancer["spec"]["algorithm"] = json!(algorithm);
            check.control.apply(&balancer)
        })
    })
}

#[test]
fn a_ready_pod_that_hangs_gets_no_new_clients_until_it_returns() -> Result<()> {
    shared(|tenant| {
        let (pods, vips) = deploy(tenant, "coap", 2)?;
        coap::name_pods(&tenant.cluster, &pods)?;
        let new_client = |vip: IpAddr| coap::who(&tenant.client, (vip, coap::PORT).into(), None);
        let backends = pods.iter().flat_map(|pod| pod.addresses.clone()).collect();
        let view = HealthView { control: &User(tenant), balancer: "coap", backends };
        let (hung, node) = (&pods[0], tenant.cluster.node_of(&pods[0])?);
        let capture = node.capture(hung)?;

        node.signal(hung, Signal::SIGSTOP)?;
        view.wait_until_failing(&hung.addresses)?;
        wait_until("the status to count one ready backend", || {
            Ok(tenant.object("coap")?["status"]["backends"]["ready"] == 1)
        })?;
        let probes = capture.take()?.into_iter().filter(|it| it.destination.ip() == hung.addresses[0]);
        let probers: BTreeSet<_> = probes.map(|probe| probe.source.ip()).collect();
        assert_eq!(probers.len(), 1, "{probers:?}");
        for ingress in &tenant.cluster.nodes {
            tenant.client.route_through(ingress)?;
            for vip in vips.repeat(6) {
                assert_eq!(new_client(vip)?, pods[1].name);
            }
        }

        node.signal(hung, Signal::SIGCONT)?;
        view.wait_until_failing(&[])?;
        wait_until_reached(&names(&pods), || new_client(vips[0]))
    })
}
