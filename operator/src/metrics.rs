//! The operator's Prometheus metrics. Only the leader has series for balancers.

use std::collections::BTreeMap;
use std::time::Duration;

use prometheus_client::encoding::prometheus_text;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Metric, Registry};

use crate::decide::{BalancerGauges, PlannedPool};
use crate::world::{BalancerId, Kind};

/// Label values are Kubernetes names or constants, so none needs escaping.
type Labels = Vec<(&'static str, String)>;

const BACKEND_STATES: [&str; 2] = ["ready", "not_ready"];
/// What the operator writes besides balancers' statuses.
const RESOURCES: [&str; 9] = [
    "addresspools",
    "bgppeers",
    "configmaps",
    "daemonsets",
    "events",
    "gatewayclasses",
    "leases",
    "pods",
    "secrets",
];

pub struct Metrics {
    registry: Registry,
    leader: Gauge,
    duration: Histogram,
    writes: Family<Labels, Counter>,
    errors: Family<Labels, Counter>,
    watch_errors: Family<Labels, Counter>,
    ready: Family<Labels, Gauge>,
    backends: Family<Labels, Gauge>,
    not_programmed: Family<Labels, Gauge>,
    pool_addresses: Family<Labels, Gauge>,
}

impl Metrics {
    pub fn new() -> Self {
        let mut registry = Registry::with_prefix("ulb_operator");
        let r = &mut registry;
        let build: Family<Labels, Gauge> = add(r, "build_info", "The operator's version");
        build.get_or_create(&vec![("version", env!("CARGO_PKG_VERSION").into())]).set(1);
        let duration = Histogram::new(exponential_buckets(0.001, 4.0, 8));
        r.register("reconcile_duration_seconds", "Time for one pass, with its writes", duration.clone());
        let metrics = Self {
            duration,
            leader: add(r, "leader", "Whether this replica leads"),
            writes: add(r, "writes", "Requests to change an object"),
            errors: add(r, "reconcile_errors", "Writes that failed"),
            watch_errors: add(r, "watch_errors", "Lists and watches that failed"),
            ready: add(r, "balancer_ready", "Whether the balancer is Ready"),
            backends: add(r, "balancer_backends", "The balancer's backends"),
            not_programmed: add(
                r,
                "balancer_nodes_not_programmed",
                "Ready nodes that lack its current config",
            ),
            pool_addresses: add(r, "pool_addresses", "The pool's addresses"),
            registry,
        };
        // These series start at 0, so that the first error shows as an increase.
        let with_status = Vec::from_iter(Kind::ALL.iter().map(|kind| kind.api_resource().plural));
        for resource in RESOURCES.into_iter().chain(with_status.iter().map(String::as_str)) {
            metrics.writes.get_or_create_owned(&resource_labels(resource));
            metrics.errors.get_or_create_owned(&resource_labels(resource));
        }
        metrics
    }

    pub fn encode(&self) -> String {
        let mut text = String::new();
        prometheus_text::encode(&mut text, &self.registry).expect("writing to a string can't fail");
        text
    }

    pub fn start_leading(&self) {
        self.leader.set(1);
    }

    pub fn stop_leading(&self) {
        self.leader.set(0);
        for family in [&self.ready, &self.backends, &self.not_programmed, &self.pool_addresses] {
            family.clear();
        }
    }

    pub fn reconciled(&self, took: Duration) {
        self.duration.observe(took.as_secs_f64());
    }

    pub fn wrote(&self, resource: &str) {
        self.writes.get_or_create(&resource_labels(resource)).inc();
    }

    pub fn write_failed(&self, resource: &str) {
        self.errors.get_or_create(&resource_labels(resource)).inc();
    }

    pub fn watch_failed(&self, resource: &str) {
        self.watch_errors.get_or_create(&resource_labels(resource)).inc();
    }

    pub fn set_balancer(&self, id: &BalancerId, BalancerGauges { ready, backends, nodes }: BalancerGauges) {
        let labels = balancer_labels(id);
        self.ready.get_or_create(&labels).set(ready.into());
        self.not_programmed.get_or_create(&labels).set((nodes.total - nodes.programmed).into());
        for (state, count) in
            BACKEND_STATES.into_iter().zip([backends.ready, backends.total - backends.ready])
        {
            self.backends.get_or_create(&backend_labels(id, state)).set(count.into());
        }
    }

    pub fn set_pools(&self, pools: &BTreeMap<String, PlannedPool>) {
        self.pool_addresses.clear();
        for (name, pool) in pools {
            for (state, count) in [("used", pool.used), ("free", pool.free)] {
                self.pool_addresses
                    .get_or_create(&vec![("pool", name.clone()), ("state", state.into())])
                    .set(count);
            }
        }
    }

    pub fn remove_balancer(&self, id: &BalancerId) {
        self.ready.remove(&balancer_labels(id));
        self.not_programmed.remove(&balancer_labels(id));
        for state in BACKEND_STATES {
            self.backends.remove(&backend_labels(id, state));
        }
    }
}

fn add<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

fn resource_labels(resource: &str) -> Labels {
    vec![("resource", resource.into())]
}

fn balancer_labels(id: &BalancerId) -> Labels {
    vec![("namespace", id.namespace().into()), ("balancer", id.balancer_name().into())]
}

fn backend_labels(id: &BalancerId, state: &str) -> Labels {
    [balancer_labels(id), vec![("state", state.into())]].concat()
}

#[cfg(test)]
mod tests {
    use ulb_crds::{BackendCounts, NodeCounts};

    use super::*;
    use crate::world::Key;

    #[test]
    fn a_balancers_series_show_its_status_and_go_with_it() {
        let (metrics, id) = (Metrics::new(), BalancerId::new(Kind::UdpBalancer, Key::new("team", "dns")));
        let gauges = BalancerGauges {
            ready: false,
            backends: BackendCounts { ready: 2, total: 5 },
            nodes: NodeCounts { programmed: 3, total: 4 },
        };
        metrics.set_balancer(&id, gauges);
        let text = metrics.encode();
        for line in [
            r#"ulb_operator_balancer_backends{namespace="team",balancer="dns",state="not_ready"} 3"#,
            r#"ulb_operator_balancer_nodes_not_programmed{namespace="team",balancer="dns"} 1"#,
            r#"ulb_operator_balancer_ready{namespace="team",balancer="dns"} 0"#,
        ] {
            assert!(text.lines().any(|found| found == line), "{line} is not in\n{text}");
        }
        metrics.remove_balancer(&id);
        assert!(!metrics.encode().contains("dns"));
    }
}
