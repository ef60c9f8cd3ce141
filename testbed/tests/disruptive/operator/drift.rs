//! The operator repairs the objects that it owns, and otherwise writes nothing.

use std::io::{Seek, Write};
use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use ulb_testbed::cluster::{AGENTS, Cluster, Layout, ULB_NAMESPACE, alone, condition};
use ulb_testbed::wait_for;

use super::{
    DAEMON_SET, KEY_SECRET, assert_undisturbed, keys, kubectl, leader, metrics, steady_traffic, total,
    wait_until_rolled_out,
};

/// Runs each kubectl command in turn, and waits for a field of the object at `path` to be as it was.
fn expect_repaired(cluster: &Cluster, path: &str, field: &str, damages: &[String]) -> Result<()> {
    let mut before = cluster.get(path)?[field].take();
    // An earlier test's `kubectl rollout restart` leaves this, and a deleted DaemonSet returns without it.
    forget_restart(&mut before);
    for damage in damages {
        let version = cluster.get(path)?["metadata"]["resourceVersion"].take();
        kubectl(cluster, damage)?;
        wait_for(&format!("the operator to undo `{damage}`"), || {
            let mut now = cluster.get(path)?;
            forget_restart(&mut now[field]);
            ensure!(now[field] == before && now["metadata"]["resourceVersion"] != version, "it is {now}");
            Ok(())
        })?;
    }
    Ok(())
}

fn forget_restart(spec: &mut Value) {
    let annotations = spec.pointer_mut("/template/metadata/annotations").and_then(Value::as_object_mut);
    annotations.map(|all| all.remove("kubectl.kubernetes.io/restartedAt"));
}

fn patch(object: &str, change: Value) -> String {
    format!("patch {object} --type=merge --patch={change}")
}

#[test]
fn edited_or_deleted_objects_are_repaired_while_traffic_flows() -> Result<()> {
    alone(&Layout::THREE_NODES, |tenant| {
        let (cluster, traffic) = (&tenant.cluster, steady_traffic(tenant)?);

        let uid = tenant.kubectl("get ulb echo --output=jsonpath={.metadata.uid}")?;
        for name in [&format!("ulb-balancer-{uid}"), "ulb-cluster"] {
            let object = format!("configmap/{name}");
            let damages = [
                patch(&object, json!({"data": {"config.json": "{"}})),
                patch(&object, json!({"metadata": {"labels": null}})),
                format!("delete {object}"),
            ];
            expect_repaired(
                cluster,
                &format!("/api/v1/namespaces/ulb-system/configmaps/{name}"),
                "data",
                &damages,
            )?;
        }

        let object = "secret/ulb-hand-off";
        let damages = [patch(object, json!({"data": {"current": "c2hvcnQ="}})), format!("delete {object}")];
        expect_repaired(cluster, KEY_SECRET, "data", &damages)?;

        let report = "/apis/coordination.k8s.io/v1/namespaces/ulb-system/leases/ulb-agent-node1";
        expect_repaired(cluster, report, "spec", &["delete lease ulb-agent-node1".into()])?;

        let (object, agents) = ("daemonset/ulb-agent", cluster.wait_for_agents()?);
        let damages = [
            format!("set image {object} agent=localhost/absent"),
            format!("set env {object} --containers=agent ADDED=1"),
            format!("delete {object}"),
        ];
        expect_repaired(cluster, DAEMON_SET, "spec", &damages)?;
        wait_for("new agents", || {
            ensure!(cluster.wait_for_agents()?.iter().all(|new| agents.iter().all(|old| old.uid != new.uid)));
            Ok(())
        })?;
        tenant.wait_until_ready("echo")?;
        cluster.ensure_roles_sufficed()?;
        assert_undisturbed(traffic)
    })
}

#[test]
fn a_new_operator_writes_only_what_changes_and_its_metrics_say_so() -> Result<()> {
    alone(&Layout::THREE_NODES, |tenant| {
        let cluster = &tenant.cluster;
        tenant.balance_echo(1, json!({}))?;
        wait_for("the agents to drop what they found in earlier tests", || {
            let found = condition(&tenant.object("echo")?, "NodesFit").clone();
            ensure!(found.is_null(), "they say {found}");
            Ok(())
        })?;
        let versions = || {
            let objects = "daemonset/ulb-agent secret/ulb-hand-off";
            kubectl(cluster, &format!("get {objects} --output=jsonpath={{..generation}}{{..data}}"))
        };
        // Not their readiness, which a new balancer's catch-up may interrupt.
        let agents = || {
            let pods = cluster.pods(ULB_NAMESPACE, AGENTS)?;
            anyhow::Ok(Vec::from_iter(pods.into_iter().map(|pod| (pod.uid, pod.restarts))))
        };
        let before = (versions()?, agents()?);
        kubectl(cluster, &format!("delete pod {}", leader(cluster)?.name))?;
        wait_until_rolled_out(cluster)?;
        let operator = leader(cluster)?;
        let count = |series: &str| Ok::<_, anyhow::Error>(total(&metrics(cluster, &operator)?, series));
        // Only applying the DaemonSet tells a new leader whether it is as it should be.
        let first_apply = count(r#"ulb_operator_writes_total{resource="daemonsets"}"#)?;

        // Each of these makes the operator look again, and none changes what it finds.
        let passes = "ulb_operator_reconcile_duration_seconds_count";
        for change in ["annotate ulb echo a=b", "label node node1 a=b", "label node node1 a-"] {
            let before = count(passes)?;
            tenant.kubectl(change)?;
            wait_for("another pass", || {
                (count(passes)? > before).then_some(()).ok_or(anyhow::anyhow!("none"))
            })?;
        }
        let text = metrics(cluster, &operator)?;
        assert_eq!(total(&text, "ulb_operator_writes_total"), first_apply, "{text}");
        assert_eq!(total(&text, "ulb_operator_reconcile_errors_total"), 0, "{text}");
        assert_eq!(total(&text, "ulb_operator_balancer_ready"), 1, "{text}");
        let mut input = tempfile::tempfile()?;
        input.write_all(text.as_bytes())?;
        input.rewind()?;
        cluster.control.run(Command::new("promtool").args(["check", "metrics"]).stdin(input))?;

        tenant.apply(&[tenant.balancer(json!({"algorithm": "RoundRobin"}))])?;
        tenant.wait_until_ready("echo")?;
        assert_eq!(count(r#"ulb_operator_writes_total{resource="configmaps"}"#)?, 1);
        assert_eq!((versions()?, agents()?), before);
        Ok(())
    })
}

#[test]
fn a_key_rotation_loses_nothing() -> Result<()> {
    alone(&Layout::THREE_NODES, |tenant| {
        let (cluster, traffic) = (&tenant.cluster, steady_traffic(tenant)?);
        for _ in 0..3 {
            let before = keys(cluster)?;
            kubectl(cluster, "annotate secret ulb-hand-off ulb.dev/rotation=requested")?;
            wait_for("the rotation to end", || {
                let step = &cluster.get(KEY_SECRET)?["metadata"]["annotations"]["ulb.dev/rotation"];
                ensure!(step.is_null(), "it is at {step}");
                Ok(())
            })?;
            let after = keys(cluster)?;
            assert!(after["current"] != before["current"] && after["other"].is_null());
        }
        assert_undisturbed(traffic)
    })
}
