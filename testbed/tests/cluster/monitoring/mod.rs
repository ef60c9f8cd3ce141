//! Metrics, alerts and the dashboard, against a real Prometheus.

mod prometheus;

use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use ulb_testbed::cluster::{Tenant, manifests, shared};
use ulb_testbed::{Client, checkout, wait_for};

use self::prometheus::Prometheus;
use crate::chart::render;

#[test]
fn prometheus_counts_the_packets_sent_and_answers_each_query_of_the_dashboard() -> Result<()> {
    shared(|tenant| {
        let prometheus = Prometheus::start(&tenant.cluster)?;
        let ours = format!("namespace='{}'", tenant.namespace);
        let sum = |metric: &str, labels: &str| format!("sum({metric}{{{ours},{labels}}})");
        prometheus.wait_for("sum(up)", 3)?;

        tenant.apply(&[manifests::service("echo"), tenant.balancer(json!({"algorithm": "RoundRobin"}))])?;
        prometheus.wait_for(&sum("ulb_balancer_programmed", ""), 2)?;
        assert_eq!(tenant.clients(3)?.answered()?, 0);
        prometheus.wait_for(&sum("ulb_dropped_packets_total", "reason='no_backend'"), 6)?;

        tenant.apply(&[manifests::pod("near", "node1"), manifests::pod("far", "node2")])?;
        // Two pods, of two families, on two agents.
        prometheus.wait_for(&sum("ulb_backends", "state='ready'"), 8)?;
        tenant.wait_until_serving("echo", &tenant.wait_for_pods(2)?)?;
        let clients = tenant.clients(10)?;
        for client in clients.iter().cycle().take(60) {
            client.ask()?;
        }
        let per_backend = sum("ulb_backend_packets_total", "backend='far'");
        prometheus.wait_for(&per_backend, 60)?;
        for direction in ["direction='to_backend'", "direction='from_backend'"] {
            prometheus.wait_for(&sum("ulb_balancer_packets_total", direction), 60)?;
        }
        // Each payload is one digit.
        let bytes = 30 * (20 + 8 + 1) + 30 * (40 + 8 + 1);
        prometheus.wait_for(&sum("ulb_balancer_bytes_total", "direction='to_backend'"), bytes)?;
        // The home has them, and so has its standby.
        prometheus.wait_for(&sum("ulb_associations", ""), 2 * 20)?;
        prometheus.wait_for(&sum("ulb_dropped_packets_total", ""), 6)?;

        for query in dashboard_queries(tenant)? {
            wait_for(&format!("data from {query}"), || {
                let values = prometheus.query(&query)?;
                // This cluster has no router. The tests that have one check these series' names.
                let is_about_bgp = ["ulb_bgp_", "ulb_bfd_"].iter().any(|prefix| query.contains(prefix));
                ensure!(is_about_bgp || values.iter().any(|value| !value.is_nan()), "there is {values:?}");
                Ok(())
            })?;
        }
        prometheus.check_targets(&clients.iter().map(Client::address).collect::<Vec<_>>())?;

        tenant.kubectl("delete pod far --wait=false")?;
        prometheus.wait_for(&format!("absent({per_backend})"), 1)?;
        prometheus.wait_for(&sum("ulb_balancer_packets_total", ""), 120)?;
        tenant.kubectl("delete udpbalancer echo")?;
        prometheus.wait_for(&format!("absent({{{ours}}})"), 1)
    })
}

/// As Grafana would send them, with the tenant's namespace chosen.
fn dashboard_queries(tenant: &Tenant) -> Result<Vec<String>> {
    tenant.cluster.apply(
        &tenant.namespace,
        &render(tenant, "--set dashboard.enabled=true --show-only templates/dashboard.yaml")?,
    )?;
    let found =
        tenant.kubectl(r"get configmaps -l grafana_dashboard=1 -o jsonpath={.items[0].data.ulb\.json}")?;
    let dashboard: Value = serde_json::from_str(&found)?;
    let items = |list: &Value| list.as_array().cloned().unwrap_or_default();
    let targets = items(&dashboard["panels"]).into_iter().flat_map(|panel| items(&panel["targets"]));
    let panels: Vec<_> = targets.filter_map(|target| Some(target["expr"].as_str()?.to_owned())).collect();
    assert_eq!(panels.len(), found.matches("\"expr\"").count());
    let variables = items(&dashboard["templating"]["list"]).into_iter().filter_map(|variable| {
        let (series, label) = variable["query"].as_str()?.strip_prefix("label_values(")?.rsplit_once(", ")?;
        Some(format!("count by ({label} ({series})"))
    });
    let fill = |query: String| {
        query
            .replace("$namespace", &tenant.namespace)
            .replace("$balancer", ".+")
            .replace("$__rate_interval", "10m")
    };
    Ok(panels.into_iter().chain(variables).map(fill).collect())
}

#[test]
fn each_alert_fires_on_its_fault_and_on_nothing_else() -> Result<()> {
    let cases = checkout().join("testbed/tests/cluster/monitoring/alerts.yaml");
    let run = Command::new("promtool").args(["test", "rules"]).arg(cases).output();
    let run = run.context("promtool is missing: run `scripts/setup.sh monitoring`")?;
    ensure!(run.status.success(), "{}", String::from_utf8_lossy(&[run.stdout, run.stderr].concat()));
    Ok(())
}

#[test]
fn an_alert_can_be_left_out_but_only_by_its_right_name() -> Result<()> {
    shared(|tenant| {
        let without = |name| {
            render(tenant, &format!("--set prometheusRule.enabled=true,prometheusRule.without={{{name}}}"))
        };
        let rendered = without("UlbNoBackends")?;
        assert!(!rendered.contains("UlbNoBackends") && rendered.contains("UlbTableNearlyFull"));
        assert!(without("NoBackends").is_err_and(|error| error.to_string().contains("is none of")));
        Ok(())
    })
}

#[test]
#[ignore = "needs PROMETHEUS_OPERATOR_CRDS: a folder with the Prometheus Operator's definitions"]
fn the_monitors_and_the_rule_fit_the_prometheus_operators_definitions() -> Result<()> {
    let definitions = std::env::var("PROMETHEUS_OPERATOR_CRDS").context("set PROMETHEUS_OPERATOR_CRDS")?;
    shared(|tenant| {
        tenant.kubectl(&format!("apply --server-side --filename={definitions}"))?;
        tenant.kubectl(&format!("wait --for=condition=Established --filename={definitions}"))?;
        for (template, values) in [
            ("servicemonitor", "serviceMonitor.enabled=true,serviceMonitor.interval=5s,serviceMonitor"),
            ("prometheusrule", "prometheusRule.enabled=true,prometheusRule"),
        ] {
            let arguments = format!("--set {values}.labels.team=a --show-only templates/{template}.yaml");
            tenant.cluster.apply(&tenant.namespace, &render(tenant, &arguments)?)?;
        }
        assert_eq!(tenant.kubectl("get servicemonitors --selector=team=a --output=name")?.lines().count(), 2);
        let alerts = tenant.kubectl("get prometheusrules --selector=team=a --output=jsonpath={..alert}")?;
        assert!(alerts.contains("UlbNodeNotProgrammed"), "{alerts}");
        Ok(())
    })
}
