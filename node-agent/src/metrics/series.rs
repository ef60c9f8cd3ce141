//! The series of one scrape. docs/metrics.md describes each.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use anyhow::Result;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::{Metric, Registry};
use tokio::sync::watch;
use ulb_core::announce::announced_balancers;
use ulb_core::announce::routes::RouteStatus;
use ulb_core::desired::{BackendState, Balancer, Desired};
use ulb_core::plan;
use ulb_core::programmed::Programmed;
use ulb_layout::{BackendCounters, DropReason, GroupCounters, GroupId};

use super::totals::Totals;
use super::{own_ports, routes};
use crate::channel::Latest;
use crate::engine::snat::PortUsage;
use crate::engine::{Counters, Engine, Rebalancer, Snapshot};
use crate::heap;

/// What a scrape reads.
pub struct MetricsInputs {
    pub(super) counters: Counters,
    pub(super) snapshot: watch::Receiver<Arc<Snapshot>>,
    programmed: Latest<Programmed>,
    desired: Latest<Desired>,
    routes: watch::Receiver<Arc<RouteStatus>>,
    port_usage: watch::Receiver<BTreeMap<GroupId, PortUsage>>,
    skews: watch::Receiver<BTreeMap<GroupId, f64>>,
    rebalancer: Rebalancer,
}

impl MetricsInputs {
    pub fn new(engine: &Engine, desired: Latest<Desired>, routes: watch::Receiver<Arc<RouteStatus>>) -> Self {
        Self {
            counters: engine.counters(),
            snapshot: engine.snapshot(),
            programmed: engine.programmed(),
            desired,
            routes,
            port_usage: engine.port_usage(),
            skews: engine.skews(),
            rebalancer: engine.rebalancer(),
        }
    }

    fn desired(&self) -> Arc<Desired> {
        self.desired.borrow().clone().unwrap_or_default()
    }
}

type Labels = Vec<(&'static str, String)>;
pub(super) type CounterFamily = Family<Labels, Counter>;
pub(super) type GaugeFamily = Family<Labels, Gauge>;

/// Each state has a series, even if no backend is in it.
const STATES: [BackendState; 4] =
    [BackendState::Ready, BackendState::Draining, BackendState::Lingering, BackendState::Absent];

pub fn registry(inputs: &MetricsInputs, totals: &Totals, per_backend: bool) -> Result<Registry> {
    let mut registry = Registry::with_prefix("ulb");
    node(&mut registry, inputs);
    let route_status = inputs.routes.borrow().clone();
    roles(&mut registry, inputs, &route_status);
    routes::balancers(&mut registry, &route_status, &inputs.desired());
    routes::sessions(&mut registry, &route_status.sessions);
    traffic(&mut registry, totals, per_backend);
    backends(&mut registry, totals);
    health(&mut registry, totals, per_backend);
    groups(&mut registry, inputs, totals)?;
    snat_ports(&mut registry, inputs, totals);
    own_ports::blocks(&mut registry, totals);
    level(&mut registry, inputs, totals);
    learned_ids(&mut registry, inputs, totals)?;
    Ok(registry)
}

fn node(registry: &mut Registry, inputs: &MetricsInputs) {
    let build: GaugeFamily = add(registry, "agent_build_info", "The agent's version");
    build.get_or_create(&vec![("version", env!("CARGO_PKG_VERSION").into())]).set(1);
    add::<Counter>(registry, "reconcile_errors", "Attempts to program the kernel that failed")
        .inc_by(inputs.snapshot.borrow().failures);
    add::<Gauge>(registry, "agent_heap_bytes", "Memory that the agent has allocated")
        .set(heap::in_use() as i64);

    let programmed = inputs.programmed.borrow().clone();
    let is_programmed = programmed.as_ref().is_some_and(|programmed| programmed.problem.is_none());
    add::<Gauge>(registry, "node_programmed", "Whether the node's hooks and maps are in order")
        .set(is_programmed.into());
    let programmed = programmed.unwrap_or_default();
    let modes: GaugeFamily = add(registry, "xdp_mode_info", "The XDP mode of each uplink");
    for uplink in &programmed.uplinks {
        modes
            .get_or_create(&vec![("interface", uplink.name.clone()), ("mode", uplink.mode.to_string())])
            .set(1);
    }
    let balancers: GaugeFamily =
        add(registry, "balancer_programmed", "Whether the node runs the balancer's config");
    for (uid, balancer) in &inputs.desired().balancers {
        let is_placed = programmed.balancers.get(uid).is_some_and(|outcome| outcome.result.is_ok());
        balancers.get_or_create(&labels(balancer)).set((is_programmed && is_placed).into());
    }
}

fn roles(registry: &mut Registry, inputs: &MetricsInputs, routes: &RouteStatus) {
    let announcing: GaugeFamily =
        add(registry, "announcing", "Whether the node announces any of the balancer's addresses");
    let home: GaugeFamily = add(registry, "home", "Whether the node is one of the balancer's homes");
    let caught_up: GaugeFamily =
        add(registry, "caught_up", "Whether the node has copies of the balancer's associations");
    let desired = inputs.desired();
    for (uid, balancer) in &desired.balancers {
        let (labels, homes) = (labels(balancer), desired.roles.homes.get(uid).zip(desired.cluster.as_ref()));
        let is_home = homes.is_none_or(|(homes, cluster)| homes.nodes.contains(&cluster.this_node));
        announcing.get_or_create(&labels).set(routes.out_for(balancer).next().is_some().into());
        home.get_or_create(&labels).set(is_home.into());
        caught_up.get_or_create(&labels).set(homes.is_none_or(|(homes, _)| homes.has_copies).into());
    }
    let snapshot = inputs.snapshot.borrow().clone();
    for balancer in announced_balancers(&snapshot.placed, &snapshot.needs) {
        announcing.get_or_create(&labels(balancer)).set(1);
    }
}

fn traffic(registry: &mut Registry, totals: &Totals, per_backend: bool) {
    let mut counters = |of: &str| {
        let packets: CounterFamily =
            add(registry, &format!("{of}_packets"), &format!("Packets carried, by {of}"));
        let bytes: CounterFamily =
            add(registry, &format!("{of}_bytes"), &format!("IP bytes carried, by {of}"));
        move |labels: &Labels, counted: &BackendCounters| {
            for (direction, packet_count, byte_count) in [
                ("to_backend", counted.packets_to, counted.bytes_to),
                ("from_backend", counted.packets_from, counted.bytes_from),
            ] {
                let labels = with(labels, "direction", direction);
                packets.get_or_create(&labels).inc_by(packet_count);
                bytes.get_or_create(&labels).inc_by(byte_count);
            }
        }
    };
    let (count_balancer, count_backend) = (counters("balancer"), counters("backend"));
    for entry in totals.balancers() {
        let balancer = labels(&entry.placed.balancer);
        count_balancer(&balancer, &entry.total);
        for (name, counted) in per_backend.then(|| entry.backends()).into_iter().flatten() {
            count_backend(&with(&balancer, "backend", name), &counted);
        }
    }
}

fn backends(registry: &mut Registry, totals: &Totals) {
    let backends: GaugeFamily = add(registry, "backends", "Backends, by state");
    let weighted: GaugeFamily = add(registry, "backends_weighted", "Ready backends with a weight above 0");
    // A count of 0 would raise an alert.
    for placed in totals.balancers().map(|entry| &entry.placed).filter(|it| !it.is_only_announced()) {
        for group in &placed.groups {
            let group_labels = with(&labels(&placed.balancer), "family", family_name(group.family));
            let present = group.backends.iter().map(|it| (placed.balancer.backends[it.index].state, 1));
            for (state, count) in STATES.map(|state| (state, 0)).into_iter().chain(present) {
                backends.get_or_create(&with(&group_labels, "state", &state.to_string())).inc_by(count);
            }
            let ready = group.backends.iter().map(|it| &placed.balancer.backends[it.index]);
            let ready = ready.filter(|backend| backend.state == BackendState::Ready);
            let count = ready.filter(|backend| placed.balancer.gives_weight_to(backend)).count();
            weighted.get_or_create(&group_labels).set(count as i64);
        }
    }
}

fn health(registry: &mut Registry, totals: &Totals, per_backend: bool) {
    let counts: GaugeFamily = add(registry, "backends_failing", "Backends that fail their health check");
    let each: GaugeFamily =
        add(registry, "backend_failing", "1 for each backend that fails its health check");
    for placed in totals.balancers().map(|entry| &entry.placed) {
        let balancer = &placed.balancer;
        for group in placed.groups.iter().filter(|_| balancer.health_check.is_some()) {
            let labels = with(&labels(balancer), "family", family_name(group.family));
            let failing =
                Vec::from_iter(balancer.backends.iter().chain(&placed.health.ejected).filter(|it| {
                    plan::Family::of(it.address) == group.family
                        && placed.health.failing.contains(&it.address)
                }));
            counts.get_or_create(&labels).set(failing.len() as i64);
            for backend in failing.into_iter().filter(|_| per_backend) {
                each.get_or_create(&with(&labels, "backend", &backend.name)).set(1);
            }
        }
    }
}

fn groups(registry: &mut Registry, inputs: &MetricsInputs, totals: &Totals) -> Result<()> {
    let capacity: GaugeFamily =
        add(registry, "association_capacity", "Associations that the table has room for");
    for family in plan::Family::BOTH {
        capacity
            .get_or_create(&vec![("family", family_name(family).into())])
            .set(inputs.counters.capacity(family).into());
    }

    let associations: GaugeFamily = add(registry, "associations", "Associations in the table");
    let limits: GaugeFamily = add(registry, "association_limit", "The balancer's own limit on associations");
    let made: CounterFamily = add(registry, "associations_created", "Associations that were made");
    let evicted: CounterFamily =
        add(registry, "associations_evicted", "Associations that gave way to another");
    let drops: CounterFamily = add(registry, "dropped_packets", "Packets dropped, by reason");
    let untranslated: CounterFamily =
        add(registry, "untranslated_replies", "Replies that left the node from no VIP");
    let count_drops = |labels: &Labels, counters: &GroupCounters| {
        for reason in DropReason::ALL.iter().copied() {
            drops
                .get_or_create(&with(labels, "reason", reason.name()))
                .inc_by(counters.drops[reason as usize]);
        }
    };
    count_drops(&Labels::new(), &inputs.counters.group(0)?);
    for placed in totals.balancers().map(|entry| &entry.placed) {
        let balancer = labels(&placed.balancer);
        for group in &placed.groups {
            let labels = with(&balancer, "family", family_name(group.family));
            let counters = inputs.counters.group(group.id)?;
            associations.get_or_create(&labels).set(inputs.counters.associations(group.id)? as i64);
            if let Some(limit) = placed.balancer.limits.associations {
                limits.get_or_create(&labels).set(limit.into());
            }
            made.get_or_create(&labels).inc_by(counters.made);
            evicted.get_or_create(&labels).inc_by(inputs.counters.evicted(group.id)?);
            untranslated.get_or_create(&balancer).inc_by(inputs.counters.untranslated(group.id)?);
            count_drops(&balancer, &counters);
        }
    }
    Ok(())
}

fn snat_ports(registry: &mut Registry, inputs: &MetricsInputs, totals: &Totals) {
    let used: GaugeFamily =
        add(registry, "snat_ports", "Those of the node's SNAT ports that are taken, for the busiest backend");
    let limits: GaugeFamily =
        add(registry, "snat_port_limit", "SNAT ports that the node can hand out for a backend");
    let all = inputs.port_usage.borrow().clone();
    for placed in totals.balancers().map(|entry| &entry.placed).filter(|it| !it.balancer.snat.is_empty()) {
        for (group, usage) in placed.groups.iter().filter_map(|group| Some((group, all.get(&group.id)?))) {
            let labels = with(&labels(&placed.balancer), "family", family_name(group.family));
            used.get_or_create(&labels).set(usage.used.into());
            limits.get_or_create(&labels).set(usage.limit.into());
        }
    }
}

fn level(registry: &mut Registry, inputs: &MetricsInputs, totals: &Totals) {
    let skews: Family<Labels, Gauge<f64, AtomicU64>> =
        add(registry, "association_skew", "The fullest backend's associations, as a multiple of its share");
    let moved: CounterFamily =
        add(registry, "associations_moved", "Clients that were moved to level the backends");
    let measured = inputs.skews.borrow().clone();
    for placed in totals.balancers().map(|entry| &entry.placed).filter(|it| it.makes_associations()) {
        let balancer = labels(&placed.balancer);
        moved.get_or_create(&balancer).inc_by(inputs.rebalancer.moved(&placed.balancer.uid));
        for group in &placed.groups {
            let labels = with(&balancer, "family", family_name(group.family));
            skews.get_or_create(&labels).set(measured.get(&group.id).copied().unwrap_or(1.0));
        }
    }
}

fn learned_ids(registry: &mut Registry, inputs: &MetricsInputs, totals: &Totals) -> Result<()> {
    let learned: CounterFamily = add(registry, "learned_ids", "Connection ids learned from clients' packets");
    let contested: CounterFamily =
        add(registry, "learned_ids_contested", "Learned ids that already led to another backend");
    let unindexed: CounterFamily =
        add(registry, "learned_ids_unindexed", "Learned ids for which the index had no room");
    let steered: CounterFamily =
        add(registry, "learned_id_steered_packets", "Packets whose backend a learned id chose");
    for placed in totals.balancers().map(|entry| &entry.placed).filter(|it| it.balancer.learns_ids()) {
        let labels = labels(&placed.balancer);
        for group in &placed.groups {
            let counters = inputs.counters.learned_ids(group.id)?.unwrap_or_default();
            learned.get_or_create(&labels).inc_by(counters.learned);
            contested.get_or_create(&labels).inc_by(counters.contested);
            unindexed.get_or_create(&labels).inc_by(counters.unindexed);
            steered.get_or_create(&labels).inc_by(counters.steered);
        }
    }
    Ok(())
}

pub(super) fn add<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

pub(super) fn labels(balancer: &Balancer) -> Labels {
    vec![("namespace", balancer.namespace.clone()), ("balancer", balancer.name.clone())]
}

pub(super) fn with(labels: &Labels, name: &'static str, value: &str) -> Labels {
    labels.iter().cloned().chain([(name, value.to_owned())]).collect()
}

pub(super) fn family_name(family: plan::Family) -> &'static str {
    if family == plan::Family::V4 { "ipv4" } else { "ipv6" }
}
