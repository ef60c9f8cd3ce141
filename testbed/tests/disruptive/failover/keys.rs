//! The hand-off keys, which also authenticate the connections between agents.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use ulb_testbed::cluster::{Cluster, Layout, Node, ULB_NAMESPACE, alone};
use ulb_testbed::wait_for;

use super::{NODES, announced_echo, associations, finish, keep_sending, undisturbed, unmoved};

const KEY_SECRET: &str = "/api/v1/namespaces/ulb-system/secrets/ulb-hand-off";
const REPORT: &str = "ulb.dev/report";

fn auth_failures(node: &Node) -> Result<f64> {
    node.metric("ulb_peer_refusals_total", &[r#"reason="wrong_key""#])
}

/// How many keys each agent reports.
fn key_counts(cluster: &Cluster) -> Result<Vec<usize>> {
    let leases =
        format!("/apis/coordination.k8s.io/v1/namespaces/{ULB_NAMESPACE}/leases?labelSelector={REPORT}");
    let count = |lease: &Value| {
        let report = lease["metadata"]["annotations"][REPORT].as_str().context("no report")?;
        let report: Value = serde_json::from_str(report)?;
        Ok(report["keys"].as_str().context("no keys")?.split('+').count())
    };
    cluster.list(&leases)?.iter().map(count).collect()
}

#[test]
fn a_rotation_loses_nothing_and_a_wrong_key_fails_authentication_and_is_counted() -> Result<()> {
    alone(&Layout::THREE_NODES, |tenant| {
        let (cluster, nodes) = (&tenant.cluster, &tenant.cluster.nodes);
        announced_echo(tenant, json!({"announce": {"mode": "None"}}))?;
        tenant.client.route_through(&nodes[0])?;
        let traffic = keep_sending(tenant.clients(7)?)?;
        let all_auth_failures = || nodes.iter().map(auth_failures).collect::<Result<Vec<_>>>();
        let (before, old) = (all_auth_failures()?, cluster.get(KEY_SECRET)?["data"]["current"].take());
        cluster.kubectl(&format!(
            "--namespace {ULB_NAMESPACE} annotate secret ulb-hand-off ulb.dev/rotation=requested"
        ))?;
        wait_for("the rotation to end", || {
            let keys = cluster.get(KEY_SECRET)?["data"].take();
            ensure!(keys["current"] != old && keys["other"].is_null());
            ensure!(key_counts(cluster)? == [1; NODES], "some agent still has two keys");
            Ok(())
        })?;
        cluster.wait_until_in_step(NODES)?;
        let traffic = finish(traffic, "a rotation", undisturbed)?;
        assert_eq!(all_auth_failures()?, before);

        // The key is replaced with no rotation, while the first node can't hear of it.
        let bad_tags = || nodes[1].metric("ulb_dropped_packets_total", &[r#"reason="hand_off_bad_tag""#]);
        let bad_tags_before = bad_tags()?;
        let outage = cluster.partition(&[&cluster.control_port], &[&nodes[0].port])?;
        let mut secret = cluster.get(KEY_SECRET)?;
        secret["data"]["current"] = old;
        cluster.send("PUT", KEY_SECRET, &secret)?;
        wait_for("both kinds of message to fail authentication", || {
            ensure!(
                all_auth_failures()?.iter().zip(&before).all(|(now, before)| now > before),
                "some agent counts no failure"
            );
            ensure!(
                nodes[0].metric("ulb_peers", &[r#"state="missing""#])? == 2.0,
                "some agent is still heard"
            );
            ensure!(bad_tags()? > bad_tags_before, "no hand-off is dropped");
            Ok(())
        })?;
        tenant.vips.iter().try_for_each(|vip| nodes[0].wait_for_homes(*vip, 1))?;
        let (known, there) = (associations(tenant, 1)?, associations(tenant, 0)?);
        tenant.clients(3)?.answered()?;
        assert_eq!([associations(tenant, 1)?, associations(tenant, 0)?], [known, there + 6.0]);

        drop(outage);
        cluster.wait_until_in_step(NODES)?;
        assert_eq!(associations(tenant, 1)?, known + 6.0);
        finish(traffic, "a wrong key", unmoved).map(drop)
    })
}
