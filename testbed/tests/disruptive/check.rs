//! `kubectl ulb check`. It makes every node's address a VIP, which other tests could notice.

use std::collections::BTreeSet;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use ulb_testbed::cluster::{Layout, OPERATORS, PodNetwork, Tenant, ULB_NAMESPACE, alone};
use ulb_testbed::{Process, Signal, program, wait_for};

fn command(tenant: &Tenant, arguments: &str) -> Result<Command> {
    let mut command = tenant.cluster.command(program("kubectl-ulb")?);
    command.arg("check").args(arguments.split_whitespace());
    Ok(command)
}

/// Returns the report, having checked the exit code against it, and that nothing is left.
fn check(tenant: &Tenant, arguments: &str) -> Result<Value> {
    let run = tenant.cluster.control.output(&mut command(tenant, &format!("-o json {arguments}"))?)?;
    let report: Value = serde_json::from_slice(&run.stdout).with_context(|| format!("{run:?}"))?;
    let is_good = report["problem"].is_null() && failures(&report).is_empty();
    ensure!(run.status.code() == Some(if is_good { 0 } else { 1 }), "{run:?}");
    assert_eq!(leftovers(tenant)?, [""; 0]);
    Ok(report)
}

fn paths(report: &Value) -> impl Iterator<Item = &Value> {
    report["paths"].as_array().into_iter().flatten()
}

/// A line for each failed path: its nodes, family and columns, and the start of its cause.
fn failures(report: &Value) -> Vec<String> {
    let line = |path: &Value| {
        let cause = path["cause"].as_str()?.split(['.', ':']).next()?;
        let fields = ["ingressNode", "podNode", "family", "answered", "fromVip", "clientKept", "fullSize"];
        Some(format!("{} {cause}", fields.map(|field| path[field].to_string().replace('"', "")).join(" ")))
    };
    paths(report).filter_map(line).collect()
}

fn expect_good(report: &Value, count: usize) {
    let is_good =
        |path: &&Value| ["answered", "fromVip", "clientKept", "fullSize"].iter().all(|it| path[it] == true);
    assert!(failures(report).is_empty() && paths(report).filter(is_good).count() == count, "{report:#}");
}

fn leftovers(tenant: &Tenant) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for kind in ["api/v1/pods", "api/v1/services", "apis/batch/v1/jobs", "apis/ulb.dev/v1alpha1/udpbalancers"]
    {
        let objects = tenant.cluster.list(&format!("/{kind}"))?;
        let all = objects.iter().filter_map(|object| object["metadata"]["name"].as_str());
        names.extend(all.filter(|name| name.starts_with("ulb-check")).map(|name| format!("{kind}/{name}")));
    }
    Ok(names)
}

/// Returns the flags of a user who has just the rights that the manual lists, in the tenant's namespace.
fn least_user(tenant: &Tenant) -> Result<String> {
    let (cluster, namespace) = (&tenant.cluster, &tenant.namespace);
    let rules = json!([{"apiGroups": [""], "resources": ["nodes"], "verbs": ["list"]}]);
    let version = "rbac.authorization.k8s.io/v1";
    tenant.apply(&[
        json!({"apiVersion": version, "kind": "ClusterRole", "metadata": {"name": "nodes"}, "rules": rules}),
    ])?;
    for (kind, place, role_kind, role) in [
        ("RoleBinding", &**namespace, "ClusterRole", "edit"),
        ("RoleBinding", namespace, "ClusterRole", "ulb-edit"),
        ("RoleBinding", ULB_NAMESPACE, "Role", "ulb-inspect"),
        ("ClusterRoleBinding", namespace, "ClusterRole", "nodes"),
    ] {
        let binding = json!({"apiVersion": version, "kind": kind, "metadata": {"name": format!("{namespace}-{role}")},
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": role_kind, "name": role},
            "subjects": [{"kind": "User", "name": namespace}]});
        cluster.apply_object(place, &binding)?;
    }
    wait_for("the bindings to hold", || cluster.kubectl(&format!("auth can-i list nodes --as {namespace}")))?;
    let dir = cluster.lab().dir();
    let mut config: Value = serde_saphyr::from_str(&std::fs::read_to_string(dir.join("admin.kubeconfig"))?)?;
    config["users"][0]["user"]["as"] = json!(namespace);
    let file = dir.join(format!("{namespace}.kubeconfig"));
    std::fs::write(&file, config.to_string())?;
    Ok(format!("-n {namespace} --kubeconfig {}", file.display()))
}

#[test]
fn every_path_is_good_for_the_least_user_under_pod_security_and_a_taint() -> Result<()> {
    alone(&Layout::THREE_NODES, |tenant| {
        let level = "pod-security.kubernetes.io/enforce=restricted";
        tenant.cluster.kubectl(&format!("label namespace {} {level}", tenant.namespace))?;
        tenant.cluster.kubectl("taint node node3 dedicated=other:NoExecute")?;
        wait_for("the operator to run elsewhere", || {
            let operators = tenant.cluster.pods(ULB_NAMESPACE, OPERATORS)?;
            ensure!(
                !operators.is_empty() && operators.iter().all(|it| it.ready && it.node != "node3"),
                "{operators:?}"
            );
            Ok(())
        })?;
        let report = check(tenant, &least_user(tenant)?)?;
        expect_good(&report, 18);
        for path in paths(&report) {
            assert!(
                path["senderNode"] != path["ingressNode"] && path["senderNode"] != path["podNode"],
                "{path}"
            );
        }
        tenant.cluster.kubectl("taint node node3 dedicated-").map(drop)
    })
}

#[test]
fn a_lossy_network_fails_just_its_paths_each_with_its_cause() -> Result<()> {
    alone(&Layout::THREE_NODES, |tenant| {
        let nodes = &tenant.cluster.nodes;
        let [one, two, three] = [0, 1, 2].map(|index| nodes[index].addresses[0]);
        // Only IPv6 hand-offs suffer, so that the same pairs of nodes are good in IPv4.
        let hand_off = "udp dport 4799 @th,224,16 0x86dd";
        let _losses = tenant.cluster.drop_frames(&[
            // A firewall against hand-offs, a check of source addresses, and a router that drops fragments.
            format!("ip saddr {one} ip daddr {two} {hand_off}"),
            format!("iifname {} ip6 saddr {}", nodes[2].port.name(), nodes[1].addresses[1]),
            format!("iifname {} ip saddr {two}", nodes[2].port.name()),
            format!("ip saddr {three} ip daddr {one} ip frag-off & 0x2000 != 0 {hand_off}"),
        ])?;
        let report = check(tenant, "--node-timeout 8")?;
        let expected = [
            "node1 node2 IPv6 false null null null The datagram did not reach the pod",
            "node2 node3 IPv4 false null true null The datagram reached the pod, but no answer came back",
            "node2 node3 IPv6 false null true null The datagram reached the pod, but no answer came back",
            "node3 node1 IPv6 true true true false A datagram of 1452 bytes was lost",
        ];
        assert_eq!(BTreeSet::from_iter(failures(&report)), expected.map(String::from).into(), "{report:#}");
        assert_eq!(paths(&report).count(), 18);
        Ok(())
    })
}

/// Starts a check, and returns once it has made all its objects.
fn start(tenant: &Tenant) -> Result<Process> {
    let process = tenant.cluster.control.spawn(&mut command(tenant, "--timeout 600")?)?;
    wait_for("six pods, three Services, three balancers and a Job", || {
        let made = leftovers(tenant)?;
        ensure!(made.len() == 13, "there are {made:?}: {}", process.log());
        Ok(())
    })?;
    Ok(process)
}

#[test]
fn an_interrupted_check_removes_all_and_a_killed_ones_objects_expire() -> Result<()> {
    alone(&Layout::THREE_NODES, |tenant| {
        // The check waits for this node's pods, and so can't end before the signal.
        let paused = tenant.cluster.nodes[2].pause_kubelet()?;
        let mut interrupted = start(tenant)?;
        assert_eq!(interrupted.stop(Signal::SIGINT)?.code(), Some(1), "{}", interrupted.log());
        assert_eq!(leftovers(tenant)?, [""; 0]);

        start(tenant)?.stop(Signal::SIGKILL)?;
        drop(paused);
        let job = tenant.cluster.list(&format!("/apis/batch/v1/namespaces/{ULB_NAMESPACE}/jobs"))?.remove(0);
        assert_eq!(job["spec"]["activeDeadlineSeconds"], 3 * 600 + 300);
        let (name, soon) = (job["metadata"]["name"].as_str(), json!({"spec": {"activeDeadlineSeconds": 1}}));
        tenant
            .cluster
            .kubectl(&format!("-n {ULB_NAMESPACE} patch job {} --patch {soon}", name.context("no name")?))?;
        wait_for("the objects to expire", || {
            let left = leftovers(tenant)?;
            ensure!(left.is_empty(), "there are {left:?}");
            Ok(())
        })
    })
}

#[test]
#[ignore = "slow: make test-slow"]
fn a_refused_balancer_or_pod_is_quoted() -> Result<()> {
    alone(&Layout::THREE_NODES, |tenant| {
        let problem = |arguments: &str| anyhow::Ok(check(tenant, arguments)?["problem"].to_string());
        let refusal = problem("--port 4789")?;
        assert!(refusal.contains("ReservedPort") && refusal.contains("--port"), "{refusal}");

        tenant.kubectl("create quota none --hard pods=0")?;
        wait_for("the quota to hold", || {
            let quota = tenant
                .cluster
                .get(&format!("/api/v1/namespaces/{}/resourcequotas/none", tenant.namespace))?;
            quota["status"]["used"].as_object().map(drop).context("it has no status")
        })?;
        let refusal = problem(&format!("-n {}", tenant.namespace))?;
        assert!(refusal.contains("no echo pod started: exceeded quota"), "{refusal}");
        Ok(())
    })
}

#[test]
#[ignore = "slow: make test-slow"]
fn an_announced_address_a_chosen_node_and_replies_via_ingress_are_checked() -> Result<()> {
    alone(&Layout::THREE_NODES, |tenant| {
        let report = check(tenant, "--address 10.77.200.1 --address fd00:77::200:1")?;
        expect_good(&report, 6);
        assert!(paths(&report).all(|path| path["vip"].as_str().is_some_and(|vip| vip.contains("200"))));
        expect_good(&check(tenant, "--address 203.0.113.201 --announce Route")?, 3);
        expect_good(&check(tenant, "--node node2")?, 2);

        let nodes = &tenant.cluster.nodes;
        let forged = format!("iifname {} ip6 saddr {}", nodes[2].port.name(), nodes[1].addresses[1]);
        let _source_check = tenant.cluster.drop_frames(&[forged])?;
        // In IPv6 the full-size answers are too big for their hand-offs, and are sent again in fragments.
        expect_good(&check(tenant, "--via-ingress")?, 18);
        Ok(())
    })
}

fn on(layout: &Layout, expect: impl FnOnce(&Value)) -> Result<()> {
    alone(layout, |tenant| {
        tenant.discard_cluster();
        check(tenant, "").map(|report| expect(&report))
    })
}

#[test]
#[ignore = "slow: make test-slow"]
fn a_single_node_sends_to_itself() -> Result<()> {
    on(&Layout { nodes: 1, ..Layout::TWO_NODES }, |report| expect_good(report, 2))
}

#[test]
#[ignore = "slow: make test-slow"]
fn two_nodes_as_cilium_send_to_each_other() -> Result<()> {
    on(&Layout { pod_network: PodNetwork::Redirected, ..Layout::TWO_NODES }, |report| expect_good(report, 8))
}

#[test]
#[ignore = "slow: make test-slow"]
fn a_masquerade_on_the_way_to_pods_shows() -> Result<()> {
    on(&Layout { pod_network: PodNetwork::Masqueraded, ..Layout::TWO_NODES }, |report| {
        let from_afar = paths(report).filter(|path| path["senderNode"] != path["podNode"]);
        assert_eq!(from_afar.filter(|path| path["clientKept"] == false).count(), 4, "{report:#}");
        let cause = "node1 node1 IPv4 true true false true The pod saw the client as";
        assert!(failures(report)[0].starts_with(cause), "{report:#}");
    })
}
