//! `status`: a balancer as this host has it.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::Result;

use ulb_core::announce::routes::NoRoute;
use ulb_core::programmed::Programmed;
use ulb_layout::{BackendId, DropReason, GroupId, PICKS_PER_PAGE, PageKey};
use ulb_verbs::answers::{
    BackendStatus, Condition, HostStatus, MissingRoute, NodeStatus, ServiceWeight, Settings, UplinkStatus,
};
use ulb_verbs::wire::Request;

use super::agent::Agent;
use super::subject::{self, Subject};
use super::{backends, closed_ports, roles};
use crate::engine::Inspector;

pub fn of(agent: &Agent, request: &Request) -> Result<NodeStatus> {
    let programmed = agent.programmed().unwrap_or_default();
    let desired = agent.desired();
    let uplinks = programmed.uplinks.iter().map(|uplink| UplinkStatus {
        name: uplink.name.clone(),
        xdp_mode: uplink.mode.to_string(),
        reason: uplink.reason.clone(),
    });
    let host = HostStatus {
        uplinks: uplinks.collect(),
        role: roles::Role::None.to_string(),
        ..HostStatus::default()
    };
    let mut status = NodeStatus { host, ..NodeStatus::default() };
    let balancer = match subject::named(agent, &desired, request) {
        Ok(balancer) => balancer,
        Err(error) if !desired.has_pods() => return Err(error),
        // The balancer exists in the API server, so its absence from this node is a status, not an error.
        Err(error) => {
            status.host.problem = Some(error.to_string());
            return Ok(status);
        }
    };
    status.balancer = subject::full_name(&balancer);
    status.addresses = balancer.client_vips().map(|vip| vip.address).collect();
    let subject = Subject::of(agent, &balancer.uid);
    let taken_over = subject.as_ref().map_or(&[][..], |subject| &subject.placed.taken_over);
    let ports = balancer.ports.iter().filter(|ports| !taken_over.contains(ports));
    status.ports = ports.map(ToString::to_string).collect();
    let services = balancer.split.iter().flat_map(|split| &split.services);
    status.settings = Settings {
        affinity: balancer.affinity.to_string(),
        idle_timeout_seconds: balancer.idle_timeout.map(|timeout| timeout.as_secs()),
        rebalance_clients_per_second: balancer.rebalance_rate,
        association_limit: balancer.limits.associations,
        new_clients_per_second_limit: balancer.limits.new_clients_per_second,
        client_packets_per_second_limit: balancer.limits.client_packets_per_second,
        services: services.map(|it| ServiceWeight { name: it.name.clone(), weight: it.weight }).collect(),
        dropped_weight: balancer
            .split
            .as_ref()
            .map(|split| split.dropped_weight)
            .filter(|&weight| weight > 0),
    };
    status.host.ingress = balancer.vips.iter().any(|vip| vip.ingress);
    status.host.problem = problem(&programmed, &balancer.uid);
    status.host.programmed = status.host.problem.is_none();
    let routes = agent.routes();
    let unrouted = Vec::from_iter(routes.missing(&balancer, desired.cluster.as_deref()));
    status.host.routes = routes.out_for(&balancer).collect();
    status.host.missing_routes = unrouted
        .iter()
        .map(|(address, why)| MissingRoute { address: *address, why: why.to_string() })
        .collect();
    let mut closed_port = None;
    if let Some(subject) = subject {
        add_counts(agent, &subject, &mut status)?;
        closed_port = closed_ports::condition(&agent.inspector, &subject)?;
    }
    if !desired.has_pods() {
        let health = desired.health.get(&balancer.uid).cloned().unwrap_or_default();
        status.conditions = conditions(&status, &programmed, unrouted.first());
        status.conditions.extend(backends::condition(&balancer, &health));
    }
    status.conditions.extend(closed_port);
    Ok(status)
}

pub fn problem(programmed: &Programmed, uid: &str) -> Option<String> {
    programmed.problem.clone().or_else(|| match programmed.balancers.get(uid) {
        Some(outcome) => outcome.result.clone().err(),
        None => Some("not programmed yet".into()),
    })
}

fn add_counts(agent: &Agent, subject: &Subject, status: &mut NodeStatus) -> Result<()> {
    let inspector = &agent.inspector;
    let mut associations = vec![0; 1 << BackendId::BITS];
    agent.inspector.associations(|association| {
        associations[usize::from(association.value.backend())] += 1;
        Ok(())
    })?;
    status.host.role = roles::role(inspector, &subject.placed)?.to_string();
    status.host.announces = roles::announced(inspector, &subject.placed)?;
    for group in &subject.placed.groups {
        status.host.evicted += agent.inspector.counters().evicted(group.id)?;
        let drops = inspector.counters().group(group.id)?.drops;
        for reason in DropReason::ALL.iter().copied().filter(|reason| drops[*reason as usize] > 0) {
            *status.host.drops.entry(reason.name().into()).or_default() += drops[reason as usize];
        }
        let shares = shares(inspector, group.id)?;
        for placed in &group.backends {
            let backend = &subject.placed.balancer.backends[placed.index];
            let counters = inspector.counters().backend(placed.id)?;
            status.backends.push(BackendStatus {
                share: shares.get(&placed.id).copied().unwrap_or(0.0),
                associations: associations[usize::from(placed.id)],
                packets_to: counters.packets_to,
                packets_from: counters.packets_from,
                ..backends::uncounted(&subject.placed, backend)
            });
        }
    }
    status.backends.extend(backends::ejected(&subject.placed));
    status.host.associations = status.backends.iter().map(|backend| backend.associations).sum();
    Ok(())
}

/// Each backend's part of the sequence that the programs pick from.
fn shares(inspector: &Inspector, group: GroupId) -> Result<BTreeMap<BackendId, f64>> {
    let length = inspector.group(group)?.picks as usize;
    let mut places = BTreeMap::<_, u32>::new();
    for (page, start) in (0..).zip((0..length).step_by(PICKS_PER_PAGE)) {
        for id in inspector.page(PageKey { group, page })?.into_iter().flatten().take(length - start) {
            *places.entry(id).or_default() += 1;
        }
    }
    Ok(places.into_iter().map(|(id, count)| (id, f64::from(count) / length as f64)).collect())
}

fn conditions(
    status: &NodeStatus,
    host: &Programmed,
    unrouted: Option<&(IpAddr, NoRoute)>,
) -> Vec<Condition> {
    use ulb_crds::FaultReason;
    use ulb_crds::condition::{BACKENDS_AVAILABLE, PROGRAMMED, READY};
    let unserved = status.addresses.iter().find(|vip| {
        !status
            .backends
            .iter()
            .any(|backend| backend.share > 0.0 && backend.address.is_ipv4() == vip.is_ipv4())
    });
    let backends = unserved
        .map(|vip| (FaultReason::NoBackends.name(), format!("No backend takes new clients of {vip}")));
    let programmed = status.host.problem.clone().map(|problem| (FaultReason::Failed.name(), problem));
    let held_back = host.held_back.iter().find(|(_, vip)| status.addresses.contains(vip)).map(|(_, vip)| {
        let message = format!("{vip} is not announced until it is free: the log names the host that has it");
        (FaultReason::AddressInUse.name(), message)
    });
    let unrouted = unrouted.map(|(vip, why)| {
        let reason = match why {
            NoRoute::NoPeer => FaultReason::NoPeers,
            NoRoute::SessionDown { .. } => FaultReason::SessionDown,
            NoRoute::HeldBack { .. } => FaultReason::RoutesHeldBack,
            NoRoute::NoBackend | NoRoute::Kernel { .. } | NoRoute::Waiting => FaultReason::NotAnnounced,
        };
        (reason.name(), format!("No route is out for {vip}: {why}"))
    });
    let ready = programmed.clone().or(backends.clone()).or(held_back).or(unrouted);
    let condition = |(kind, fault): (&str, Option<(&str, String)>)| {
        let status = if fault.is_none() { "True" } else { "False" };
        let (reason, message) = fault.unwrap_or((kind, String::new()));
        Condition { kind: kind.into(), status: status.into(), reason: reason.into(), message }
    };
    [(BACKENDS_AVAILABLE, backends), (PROGRAMMED, programmed), (READY, ready)].map(condition).into()
}
