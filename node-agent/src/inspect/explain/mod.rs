//! `explain`: reads from the maps what the programs would read for a client's packet. It changes nothing.

mod reasoning;
#[cfg(test)]
mod tests;

use std::net::SocketAddr;

use anyhow::{Context, Result};
use ulb_core::plan::Family;
use ulb_layout::{
    Address, BackendId, Endpoint, Frontend, FrontendId, OwnFlow, PICKS_PER_PAGE, PageKey, Pool, Port, Prefix,
};
use ulb_verbs::Explain;
use ulb_verbs::answers::Explanation;

use self::reasoning::{Candidate, Facts, Known};
use super::{Agent, Subject, associations, status};
use crate::dataplane::Maps;

pub fn run(agent: &Agent, subject: &Subject, verb: &Explain) -> Result<Explanation> {
    let (client, maps) = (verb.client, agent.inspector.maps());
    let to = verb.to.map_or_else(|| likely_destination(agent, subject, client), Ok)?;
    let (id, frontend) =
        frontend(maps, subject, to)?.filter(|_| to.is_ipv4() == client.is_ipv4()).with_context(|| {
            format!("the balancer does not serve {client} on {to}: `status` lists its VIPs and ports")
        })?;
    let facts = gather(agent, subject, client, id, &frontend)?;
    let mut explanation = reasoning::explain(client, to, &facts);
    let problem = status::problem(&agent.programmed().unwrap_or_default(), &subject.placed.balancer.uid);
    explanation
        .why
        .extend(problem.map(|problem| format!("But the node is not fully programmed: {problem}.")));
    Ok(explanation)
}

fn frontend(maps: &Maps, subject: &Subject, at: SocketAddr) -> Result<Option<(FrontendId, Frontend)>> {
    let Some(id) = maps.frontend_index.get(&Endpoint::from(at))? else { return Ok(None) };
    let frontend = maps.frontends.get(&id.into())?;
    Ok(frontend.filter(|frontend| subject.pools().contains(&frontend.pool)).map(|frontend| (id, frontend)))
}

fn likely_destination(agent: &Agent, subject: &Subject, client: SocketAddr) -> Result<SocketAddr> {
    let (balancer, maps) = (&subject.placed.balancer, agent.inspector.maps());
    let vips = balancer.vips.iter().filter(|vip| Family::of(vip.address) == Family::of(client.ip()));
    let vip = vips.min_by_key(|vip| !vip.ingress).zip(balancer.ports.first());
    let first = (vip.map(|(vip, port)| SocketAddr::new(vip.address, port.first)))
        .with_context(|| format!("the balancer has no address of the family of {}", client.ip()))?;
    let Some((_, frontend)) = frontend(maps, subject, first)? else { return Ok(first) };
    let Some(known) = agent.inspector.association(frontend.pool, as_keyed(client, &frontend))? else {
        return Ok(first);
    };
    Ok(associations::vip(maps, frontend.pool, known.frontend())?.unwrap_or(first))
}

fn as_keyed(client: SocketAddr, frontend: &Frontend) -> SocketAddr {
    SocketAddr::new(client.ip(), Port(Port::new(client.port()).0 & frontend.client_port_mask).number())
}

fn gather(
    agent: &Agent,
    subject: &Subject,
    client: SocketAddr,
    id: FrontendId,
    frontend: &Frontend,
) -> Result<Facts> {
    let (maps, address) = (agent.inspector.maps(), Address::from(client.ip()));
    let age = |tick| maps.host.tick().saturating_sub(tick);
    let candidate = |id: BackendId| {
        let entry = maps.backends.get(&id.into())?.filter(|entry| entry.pool == frontend.pool);
        let named = entry.zip(subject.backend(id).cloned());
        anyhow::Ok(named.map(|(entry, backend)| Candidate::new(backend, &entry, frontend)))
    };
    let association = agent.inspector.association(frontend.pool, as_keyed(client, frontend))?.map(|value| {
        let backend = candidate(value.backend())?;
        anyhow::Ok(Known { backend, idle: age(value.tick()), established: value.established() })
    });
    let flow = OwnFlow {
        remote: address,
        remote_port: Port::new(client.port()),
        own_port: frontend.port,
        frontend: id,
        reserved: 0,
    };
    let pool = maps.pools.get(&frontend.pool.into())?.unwrap_or_default();
    Ok(Facts {
        is_ingress: frontend.flags & Frontend::NOT_INGRESS == 0,
        is_admitted: frontend.flags & Frontend::RESTRICTED == 0
            || maps.ranges.get(&Prefix::host(frontend.pool.into(), address))?.is_some(),
        answers_own_flow: frontend.flags & Frontend::HOST_ADDRESS != 0
            && maps.own_flows.get(&flow)?.is_some_and(|sent| age(sent) <= OwnFlow::LIFETIME),
        association: association.transpose()?,
        is_round_robin: pool.round_robin != 0,
        pick: candidate(pick(maps, &pool, frontend, as_keyed(client, frontend))?)?,
    })
}

/// The backend that the client would get if it were new, or 0.
fn pick(maps: &Maps, pool: &Pool, frontend: &Frontend, client: SocketAddr) -> Result<BackendId> {
    let index = if pool.picks == 0 {
        return Ok(0);
    } else if pool.round_robin == 0 {
        pool.hashed_pick(client.ip().into(), Port::new(client.port())) as usize
    } else {
        (maps.turns.get(&frontend.pool.into())?.unwrap_or(0) % u64::from(pool.picks)) as usize
    };
    let page = maps.picks.get(&PageKey { pool: frontend.pool, page: (index / PICKS_PER_PAGE) as u16 })?;
    Ok(page.map_or(0, |page| page[index % PICKS_PER_PAGE]))
}
