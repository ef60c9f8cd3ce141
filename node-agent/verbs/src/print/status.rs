//! The nodes' views of a balancer, as one.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::Serialize;

use super::from_node::FromNode;
use crate::answers::{BackendStatus, Condition, HostStatus, NodeStatus, Settings};
use crate::text;

#[derive(Default, Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub struct ClusterStatus {
    balancer: String,
    addresses: Vec<IpAddr>,
    ports: Vec<String>,
    settings: Settings,
    conditions: Vec<Condition>,
    nodes: Vec<FromNode<HostStatus>>,
    backends: Vec<BackendStatus>,
}

impl ClusterStatus {
    pub fn new(conditions: Vec<Condition>, statuses: Vec<FromNode<NodeStatus>>) -> Self {
        let mut merged = Self { conditions, ..Self::default() };
        let mut backends = BTreeMap::new();
        for FromNode { node, answer } in statuses {
            if !answer.balancer.is_empty() {
                (merged.balancer, merged.settings) = (answer.balancer, answer.settings);
            }
            merged.addresses.extend(answer.addresses);
            merged.ports.extend(answer.ports);
            for condition in answer.conditions {
                if merged.conditions.iter().all(|known| known.kind != condition.kind) {
                    merged.conditions.push(condition);
                }
            }
            merged.nodes.push(FromNode { node, answer: answer.host });
            for backend in answer.backends {
                let key = (backend.address.is_ipv6(), backend.name.clone(), backend.address);
                backends.entry(key).and_modify(|known| add(known, &backend)).or_insert(backend);
            }
        }
        merged.addresses.sort_unstable();
        merged.addresses.dedup();
        merged.ports.sort_by_cached_key(|ports| (ports.split('-').next().map(str::len), ports.clone()));
        merged.ports.dedup();
        merged.backends = backends.into_values().collect();
        merged
    }
}

fn add(known: &mut BackendStatus, other: &BackendStatus) {
    // Nodes have copies of the same ones.
    known.associations = known.associations.max(other.associations);
    known.packets_to += other.packets_to;
    known.packets_from += other.packets_from;
    add_view(&mut known.state, &other.state);
    if let Some((known, other)) = known.health.as_mut().zip(other.health.as_ref()) {
        add_view(known, other);
    }
}

/// A node that lags behind must not be hidden by the others.
fn add_view(views: &mut String, other: &str) {
    if !views.split('/').any(|view| view == other) {
        *views = format!("{views}/{other}");
    }
}

pub fn text(status: &ClusterStatus) -> String {
    let summary = format!(
        "Balancer:   {}\nAddresses:  {}\nPorts:      {}\nAffinity:   {}\n",
        status.balancer,
        text::list(&status.addresses),
        text::list(&status.ports),
        affinity(&status.settings),
    ) + &weights(&status.settings);
    let conditions = status.conditions.iter().map(|condition| {
        [&condition.kind, &condition.status, &condition.reason, &condition.message].map(String::clone)
    });
    let sections = [
        if status.addresses.is_empty() { String::new() } else { summary },
        text::table(["CONDITION", "STATUS", "REASON", "MESSAGE"], conditions),
        text::table(
            ["NODE", "PROGRAMMED", "INGRESS", "ROLE", "XDP", "ASSOCIATIONS", "EVICTED", "DROPS"],
            status.nodes.iter().map(node_row),
        ) + &xdp_reasons(&status.nodes)
            + &missing_routes(&status.nodes)
            + &status.nodes.iter().filter_map(problem).collect::<String>(),
        text::table(
            [
                "BACKEND",
                "ADDRESS",
                "NODE",
                "ID",
                "STATE",
                "WEIGHT",
                "SHARE",
                "ASSOCIATIONS",
                "PACKETS TO",
                "PACKETS FROM",
                if status.settings.services.is_empty() { "" } else { "SERVICE" },
            ],
            status.backends.iter().map(backend_row),
        ),
    ];
    sections.into_iter().filter(|section| !section.is_empty()).collect::<Vec<_>>().join("\n")
}

fn affinity(settings: &Settings) -> String {
    let bounds = [
        settings.idle_timeout_seconds.map(|seconds| format!("until idle for {seconds} s")),
        settings
            .rebalance_clients_per_second
            .map(|rate| format!("rebalanced by up to {rate} clients a second")),
        settings.association_limit.map(|limit| format!("at most {limit} associations")),
        settings.new_clients_per_second_limit.map(|limit| format!("at most {limit} new clients a second")),
        (settings.client_packets_per_second_limit)
            .map(|limit| format!("at most {limit} packets a second from a source")),
    ];
    text::list(std::iter::once(format!("by {}", settings.affinity)).chain(bounds.into_iter().flatten()))
}

/// A line of the summary, or nothing if the balancer is not split between Services.
fn weights(settings: &Settings) -> String {
    let services = settings.services.iter().map(|service| format!("{} {}", service.name, service.weight));
    let list = text::list(services.chain(settings.dropped_weight.map(|weight| format!("{weight} dropped"))));
    if list.is_empty() { list } else { format!("Weights:    {}\n", text::plain(&list)) }
}

fn node_row(FromNode { node, answer }: &FromNode<HostStatus>) -> [String; 8] {
    let drops = text::list(answer.drops.iter().map(|(reason, count)| format!("{reason}={count}")));
    let is_announcing = !answer.announces.is_empty() || !answer.routes.is_empty();
    [
        node.clone(),
        text::yes_or_no(answer.programmed).into(),
        text::yes_or_no(answer.ingress).into(),
        answer.role.clone() + if is_announcing { ", announcing" } else { "" },
        text::list(answer.uplinks.iter().map(|uplink| format!("{}={}", uplink.name, uplink.xdp_mode))),
        answer.associations.to_string(),
        answer.evicted.to_string(),
        if drops.is_empty() { "0".into() } else { drops },
    ]
}

/// Nodes are mostly alike, so each reason is given once.
fn xdp_reasons(nodes: &[FromNode<HostStatus>]) -> String {
    let mut nodes_by_reason = BTreeMap::<_, Vec<_>>::new();
    for FromNode { node, answer } in nodes {
        for uplink in &answer.uplinks {
            if let Some(reason) = &uplink.reason {
                nodes_by_reason.entry((&uplink.name, &uplink.xdp_mode, reason)).or_default().push(node);
            }
        }
    }
    let line = |((name, mode, reason), nodes): (_, Vec<_>)| {
        text::plain(&format!("{}: {name} has XDP {mode}: {reason}", text::list(nodes))) + "\n"
    };
    nodes_by_reason.into_iter().map(line).collect()
}

fn missing_routes(nodes: &[FromNode<HostStatus>]) -> String {
    let mut nodes_by_lack = BTreeMap::<_, Vec<_>>::new();
    for FromNode { node, answer } in nodes {
        for missing in &answer.missing_routes {
            nodes_by_lack.entry((missing.address, &missing.why)).or_default().push(node);
        }
    }
    let line = |((address, why), nodes): (_, Vec<_>)| {
        text::plain(&format!("{}: no route is out for {address}: {why}", text::list(nodes))) + "\n"
    };
    nodes_by_lack.into_iter().map(line).collect()
}

fn problem(FromNode { node, answer }: &FromNode<HostStatus>) -> Option<String> {
    Some(format!("{node}: {}\n", text::plain(answer.problem.as_ref()?)))
}

fn backend_row(backend: &BackendStatus) -> [String; 11] {
    [
        backend.name.clone(),
        backend.address.to_string(),
        backend.node.clone().unwrap_or_else(|| "-".into()),
        backend.server_id.map_or_else(|| "-".into(), |id| id.to_string()),
        backend
            .health
            .as_ref()
            .map_or(backend.state.clone(), |health| format!("{}, {health}", backend.state)),
        backend.weight.to_string(),
        format!("{:.1}%", 100.0 * backend.share),
        backend.associations.to_string(),
        backend.packets_to.to_string(),
        backend.packets_from.to_string(),
        text::list(&backend.services),
    ]
}
