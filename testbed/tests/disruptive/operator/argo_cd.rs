//! Installing and removing ulb with a real Argo CD, which prunes and heals.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use ulb_testbed::cluster::{ArgoCd, Cluster, Layout, Tenant, ULB_NAMESPACE, alone};
use ulb_testbed::wait_for;

use super::release::{assert_removed, traces};
use super::{DAEMON_SET, assert_undisturbed, keys, kubectl, steady_traffic, wait_until_rolled_out};

const DEFINITIONS: [&str; 3] = ["addresspools.ulb.dev", "bgppeers.ulb.dev", "udpbalancers.ulb.dev"];

fn chart(values: Value) -> Value {
    json!({"path": "charts/ulb", "helm": {"valuesObject": values}})
}

/// Runs a test on a cluster that has Argo CD in place of Helm's release.
fn with_argo_cd(tools: &str, test: impl Fn(&Tenant, &ArgoCd) -> Result<()>) -> Result<()> {
    alone(&Layout::TWO_NODES, |tenant| {
        tenant.discard_cluster();
        let cluster = &tenant.cluster;
        cluster.helm(&format!("uninstall ulb --namespace {ULB_NAMESPACE}"))?;
        assert_removed(cluster)?;
        cluster.kubectl(&format!("delete crd {}", DEFINITIONS.join(" ")))?;
        test(tenant, &ArgoCd::start(cluster, tools)?)
    })
}

/// What would change if Argo CD pruned the operator's objects.
fn operators_objects(cluster: &Cluster) -> Result<[Value; 2]> {
    Ok([cluster.get(DAEMON_SET)?["metadata"]["uid"].take(), keys(cluster)?])
}

/// Installs the chart, and then drops the definitions from it, which makes Argo CD sync and prune.
fn check_syncs(tenant: &Tenant, argo: &ArgoCd, unpruned: &[&str]) -> Result<()> {
    let cluster = &tenant.cluster;
    argo.deploy(chart(json!({})))?;
    wait_until_rolled_out(cluster)?;
    let (traffic, before) = (steady_traffic(tenant)?, operators_objects(cluster)?);
    assert_eq!(argo.differences()?, [""; 0]);

    argo.deploy(chart(json!({"crds": {"enabled": false}, "operator": {"podLabels": {"track": "next"}}})))?;
    wait_until_rolled_out(cluster)?;
    assert_eq!(argo.differences()?, unpruned);
    assert!(operators_objects(cluster)? == before, "the operator's objects were replaced");
    assert_eq!(kubectl(cluster, "get jobs --output=name")?, "");
    assert_undisturbed(traffic)
}

/// Installs from the folder that holds `uninstall.yaml` too.
fn check_sync_of_manifests(tenant: &Tenant, argo: &ArgoCd) -> Result<()> {
    argo.deploy(json!({"path": "deploy"}))?;
    assert_eq!(kubectl(&tenant.cluster, "get jobs --output=name")?, "");
    wait_until_rolled_out(&tenant.cluster)?;
    tenant.wait_until_ready("echo")?;
    assert_ne!(traces(&tenant.cluster.nodes[0])?, "");
    Ok(())
}

/// Removes the application as the manual says to, if ulb is to stay.
fn check_orphaning(tenant: &Tenant, argo: &ArgoCd) -> Result<()> {
    argo.deploy(chart(json!({"uninstall": {"hook": false}})))?;
    wait_for("Argo CD to forget the hook", || {
        let finalizers = argo.kubectl("get application ulb --output=jsonpath={.metadata.finalizers}")?;
        ensure!(!finalizers.contains("pre-delete"), "there are {finalizers}");
        Ok(())
    })?;
    argo.kubectl(r#"patch application ulb --type=merge --patch={"metadata":{"finalizers":null}}"#)?;
    argo.delete()?;
    let namespace = tenant.cluster.get(&format!("/api/v1/namespaces/{ULB_NAMESPACE}"))?;
    assert_eq!(namespace["status"]["phase"], "Active");
    kubectl(&tenant.cluster, "get deployment/ulb-operator daemonset/ulb-agent").map(drop)
}

fn check_delete(tenant: &Tenant, argo: &ArgoCd) -> Result<()> {
    argo.delete()?;
    assert_removed(&tenant.cluster)?;
    tenant.kubectl("get ulb echo").map(drop)
}

#[test]
#[ignore = "slow: make test-slow"]
fn a_sync_disturbs_nothing_and_a_delete_cleans_the_nodes_and_keeps_the_balancers() -> Result<()> {
    with_argo_cd("argocd", |tenant, argo| {
        check_syncs(tenant, argo, &[])?;
        check_delete(tenant, argo)?;
        check_sync_of_manifests(tenant, argo)?;
        check_orphaning(tenant, argo)
    })
}

#[test]
#[ignore = "slow: make test-slow"]
fn a_version_without_pre_delete_hooks_runs_no_job_and_a_selector_cleans_the_nodes() -> Result<()> {
    with_argo_cd("argocd-oldest", |tenant, argo| {
        // This version knows its objects by a label that the definition and the agents' DaemonSet have too.
        check_syncs(tenant, argo, &DEFINITIONS)?;
        check_sync_of_manifests(tenant, argo)?;

        argo.deploy(chart(json!({"agent": {"nodeSelector": {"ulb.dev/no-node": "true"}}})))?;
        kubectl(&tenant.cluster, "wait --for=delete leases --selector=ulb.dev/report --timeout=3m")?;
        assert_eq!(traces(&tenant.cluster.nodes[0])?, "");
        argo.delete()?;
        kubectl(&tenant.cluster, "delete lease ulb-operator --ignore-not-found")?;
        assert_removed(&tenant.cluster)?;
        tenant.kubectl("get ulb echo").map(drop)
    })
}
