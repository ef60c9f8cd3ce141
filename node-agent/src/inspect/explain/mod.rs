//! `explain`: reads what the maps hold for a client's packet, and runs the programs' decision on that. It
//! changes nothing.

mod address;
mod dry_run;
mod facts;
mod learned_ids;
mod payload;
#[cfg(test)]
mod tests;

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result};
use ulb_core::picks;
use ulb_core::plan::Family;
use ulb_layout::table::Key;
use ulb_layout::{
    Address, BackendGroup, BackendId, Decision, Endpoint, Frontend, FrontendFlags, FrontendId, Location,
    OwnFlow, PageKey, Port,
};
use ulb_verbs::answers::Explanation;
use ulb_verbs::{Explain, Sender};

use self::facts::{ClientAssociation, ClientFacts, LiveBackend};
use self::learned_ids::IdLookup;
use super::agent::Agent;
use super::subject::Subject;
use super::verdict::packet_verdict;
use super::{associations, closed_ports, status};
use crate::engine::{Inspector, TableEntry};

pub fn run(agent: &Agent, subject: &Subject, verb: &Explain) -> Result<Explanation> {
    match verb.client {
        Sender::Endpoint(client) => of_packet(agent, subject, verb, client, verb.to),
        Sender::Address(address) => address::run(agent, subject, verb, address),
    }
}

fn of_packet(
    agent: &Agent,
    subject: &Subject,
    verb: &Explain,
    client: SocketAddr,
    to: Option<SocketAddr>,
) -> Result<Explanation> {
    let inspector = &agent.inspector;
    let to = to.map_or_else(|| likely_destination(agent, subject, client), Ok)?;
    let (id, frontend) =
        frontend(inspector, subject, to)?.filter(|_| to.is_ipv4() == client.is_ipv4()).with_context(
            || format!("the balancer does not serve {client} on {to}: `status` lists its VIPs and ports"),
        )?;
    let facts = gather(agent, subject, verb, client, (to, id, &frontend))?;
    let mut run = dry_run::run(client, to, &facts);
    let problem = status::problem(&agent.programmed().unwrap_or_default(), &subject.placed.balancer.uid);
    run.why.extend(problem.map(|problem| format!("But the node is not fully programmed: {problem}.")));
    run.why.extend(missing_route(agent, subject, to.ip()));
    // The home may choose any of this node's backends.
    if run.target.is_some() || run.result == Ok(Decision::PassedOn) {
        run.why.extend(closed_ports::warning(inspector, subject, run.target)?);
    }
    Ok(Explanation {
        client,
        to,
        outcome: packet_verdict(run.result, run.backend.map(|backend| backend.config.name.clone())),
        target: run.target,
        snat: facts.association.as_ref().and_then(|it| it.mapped).filter(|_| run.target.is_some()),
        decided_by: run.decided_by.map(str::to_owned),
        server_id: facts.server_id.id(),
        home: facts.other_home.clone().filter(|_| run.result == Ok(Decision::PassedOn)),
        why: run.why,
        associations: None,
    })
}

fn missing_route(agent: &Agent, subject: &Subject, vip: IpAddr) -> Option<String> {
    let (routes, desired) = (agent.routes(), agent.desired());
    let mut missing = routes.missing(&subject.placed.balancer, desired.cluster.as_deref());
    let (_, why) = missing.find(|(address, _)| *address == vip)?;
    Some(format!("But this node has no route out for {vip}, so the packet may never come here: {why}."))
}

fn frontend(
    inspector: &Inspector,
    subject: &Subject,
    at: SocketAddr,
) -> Result<Option<(FrontendId, Frontend)>> {
    let serves_clients =
        |it: &Frontend| subject.groups().contains(&it.group) && !it.has(FrontendFlags::SNAT_ADDRESS);
    Ok(inspector.frontend_at(at)?.filter(|(_, frontend)| serves_clients(frontend)))
}

fn likely_destination(agent: &Agent, subject: &Subject, client: SocketAddr) -> Result<SocketAddr> {
    let (balancer, inspector) = (&subject.placed.balancer, &agent.inspector);
    let vips = balancer.client_vips().filter(|vip| Family::of(vip.address) == Family::of(client.ip()));
    let vip = vips.min_by_key(|vip| !vip.ingress).zip(subject.placed.served_ports().next());
    let first = (vip.map(|(vip, port)| SocketAddr::new(vip.address, port.first)))
        .with_context(|| format!("the balancer has no address of the family of {}", client.ip()))?;
    let Some((_, frontend)) = frontend(inspector, subject, first)? else { return Ok(first) };
    let Some(known) = agent.inspector.association(frontend.group, as_keyed(client, &frontend))? else {
        return Ok(first);
    };
    Ok(associations::vip(inspector, frontend.group, known.frontend())?.unwrap_or(first))
}

fn as_keyed(client: SocketAddr, frontend: &Frontend) -> SocketAddr {
    SocketAddr::new(client.ip(), frontend.client_port(Port::new(client.port())).number())
}

fn gather(
    agent: &Agent,
    subject: &Subject,
    verb: &Explain,
    client: SocketAddr,
    (to, id, frontend): (SocketAddr, FrontendId, &Frontend),
) -> Result<ClientFacts> {
    let (inspector, balancer) = (&agent.inspector, &subject.placed.balancer);
    let (client, keyed) = (Endpoint::from(client), as_keyed(client, frontend));
    let live_backend = |id: Option<BackendId>| {
        let Some(id) = id else { return Ok(None) };
        let entry = inspector.backend(frontend.group, id)?;
        let Some((entry, config)) = entry.zip(subject.backend(id).cloned()) else { return Ok(None) };
        let node_route = match entry.location() {
            Location::Remote { node, .. } => inspector.node_route(node)?,
            _ => None,
        };
        anyhow::Ok(Some(LiveBackend { id, entry, node_route, config }))
    };
    let association = agent.inspector.association(frontend.group, keyed)?.map(|value| {
        let (backend, idle) =
            (live_backend(Some(value.backend()))?, inspector.tick().saturating_sub(value.tick()));
        let mapped = inspector.mapped(&TableEntry { group: frontend.group, client: keyed.into(), value })?;
        anyhow::Ok(ClientAssociation { backend, idle, established: value.established(), mapped })
    });
    let group = inspector.group(frontend.group)?;
    let server_id = payload::server_id(verb, balancer.connection_id)?;
    let named = server_id.id().map(|id| inspector.backend_with_server_id(frontend.group, id));
    let learned_id = IdLookup::of(inspector, (verb, balancer.connection_id), frontend, keyed)?;
    let held = inspector.counters().associations(frontend.group)?;
    let block = frontend.block_of(Port::new(to.port())).filter(|_| frontend.has(FrontendFlags::OWN_PORTS));
    let owner = block.map(|id| inspector.backend_with_server_id(frontend.group, id.into()));
    let least = inspector.least_loaded(frontend.group)?;
    let pick = least.or(pick(inspector, &group, frontend, keyed)?);
    Ok(ClientFacts {
        frontend: *frontend,
        is_in_source_ranges: inspector.is_in_source_ranges(frontend.group, client.address)?,
        has_own_flow: inspector.is_open(&OwnFlow::new(id, Port::new(to.port()), &client))?,
        is_from_own_group: balancer.claims().any(|(vip, ports)| {
            vip == std::net::IpAddr::from(client.address)
                && (ports.first..=ports.last).contains(&client.port().number())
        }),
        server_id,
        named: live_backend(named.transpose()?.flatten().or(learned_id.backend()))?,
        learned_id,
        port_owner: live_backend(owner.transpose()?.flatten())?,
        association: association.transpose()?,
        other_home: other_home(agent, frontend, keyed)?,
        scheduler: group.scheduler,
        pick: live_backend(pick)?,
        is_least_loaded: least.is_some(),
        rebalance_rate: balancer.rebalance_rate,
        is_in_dropped_share: pick == Some(picks::DROPPED),
        split: balancer.split.clone(),
        client_rate: balancer.limits.client_packets_per_second,
        rate_limit: balancer.limits.new_clients_per_second,
        reached_limit: balancer.limits.associations.filter(|limit| held >= u64::from(*limit)),
    })
}

/// The name of the client's home, unless that is this node.
fn other_home(agent: &Agent, frontend: &Frontend, client: SocketAddr) -> Result<Option<String>> {
    let Some(homes) = agent.inspector.homes(frontend.group)? else { return Ok(None) };
    let key = Key::association(frontend.group, client.ip().into(), Port::new(client.port()));
    let home = Some(homes.nodes[homes.place_of(&key)]).filter(|home| *home != Address::default());
    let desired = agent.desired();
    let name = |home: IpAddr| {
        let mut nodes = desired.cluster.iter().flat_map(|cluster| &cluster.nodes);
        nodes
            .find(|(_, addresses)| addresses.contains(&home))
            .map_or(home.to_string(), |(name, _)| name.clone())
    };
    Ok(home.map(IpAddr::from).map(name))
}

/// The backend that the client would get if it were new.
fn pick(
    inspector: &Inspector,
    group: &BackendGroup,
    frontend: &Frontend,
    client: SocketAddr,
) -> Result<Option<BackendId>> {
    let turn = inspector.turn(frontend.group)?;
    let Some(index) = group.pick_index(client.ip().into(), Port::new(client.port()), || turn) else {
        return Ok(None);
    };
    let (page, place) = PageKey::of_pick(frontend.group, index);
    Ok(inspector.page(page)?.map(|page| page[place]))
}
