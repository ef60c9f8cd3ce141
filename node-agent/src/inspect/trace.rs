//! `trace`: the programs' events, with names for their ids.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use tokio::runtime::Builder;
use ulb_layout::{Decision, DropReason, TraceEvent, TraceMask};
use ulb_verbs::answers::Event;
use ulb_verbs::wire::Record;
use ulb_verbs::{Filter, Trace};

use super::agent::Agent;
use super::reply::Reply;
use super::subject::Subject;
use super::verdict::packet_verdict;
use crate::engine::Tracer;

/// How often a quiet trace looks whether it should end.
const LOOK_UP_EVERY: Duration = Duration::from_millis(250);

pub fn follow(
    agent: &Agent,
    tracer: &Tracer,
    mut subject: Subject,
    verb: &Trace,
    reply: &mut Reply,
) -> Result<()> {
    subject.chosen_backends(&verb.filter)?;
    let mut groups = subject.groups();
    // A subscription to no group would be one to all.
    ensure!(!groups.is_empty(), "the balancer has no address on this node");
    let mut events = tracer.subscribe(mask(verb), &groups);
    let mut snapshots = agent.inspector.snapshot.clone();
    reply.send(&Record::Tracing)?;

    // The agent's own timers panic once it has begun to stop.
    let timers = Builder::new_current_thread().enable_time().build()?;
    let end = verb.duration.map(|seconds| Instant::now() + Duration::from_secs(seconds.into()));
    while end.is_none_or(|end| Instant::now() < end) && !reply.is_abandoned() {
        reply.flush()?;
        let next = timers.block_on(async { tokio::time::timeout(LOOK_UP_EVERY, events.next()).await });
        if snapshots.has_changed()? {
            snapshots.mark_unchanged();
            subject = Subject::of(agent, &subject.placed.balancer.uid).context("the balancer is gone")?;
            if subject.groups() != groups && !subject.groups().is_empty() {
                groups = subject.groups();
                events = tracer.subscribe(mask(verb), &groups);
            }
        }
        if let Ok(event) = next
            && let Some(event) = describe(&event.context("the agent is stopping")?, &subject, &verb.filter)
        {
            reply.send(&Record::Event(event))?;
        }
    }
    Ok(())
}

fn mask(verb: &Trace) -> TraceMask {
    let decisions = Decision::ALL.iter().copied().filter(|decision| match decision {
        Decision::Untouched => false,
        // The client's packet is lost, although ulb has delivered it.
        Decision::PortClosed => true,
        _ => !verb.drops,
    });
    decisions.map(TraceMask::from).chain(DropReason::ALL.iter().copied().map(TraceMask::from)).collect()
}

fn describe(event: &TraceEvent, subject: &Subject, filter: &Filter) -> Option<Event> {
    let (source, destination) = (SocketAddr::from(event.source), SocketAddr::from(event.destination));
    let backend = subject.backend(event.backend);
    let is_from_backend = backend.is_some_and(|backend| backend.address == source.ip());
    let is_chosen = subject.groups().contains(&event.group)
        && filter.admits_client(if is_from_backend { destination } else { source })
        && backend.map_or(filter.backend.is_none(), |it| filter.admits_backend(&it.name, it.address));
    let outcome = packet_verdict(event.outcome()?, backend.map(|backend| backend.name.clone()));
    let unix_millis = crate::clock::unix_milliseconds();
    is_chosen.then_some(Event { unix_millis, source, destination, outcome })
}
