//! Runs the verb that a request names, with only the handles that the verb needs.

use std::io::BufRead;

use anyhow::{Result, bail};
use ulb_verbs::Verb;
use ulb_verbs::wire::{Record, Request};

use super::agent::Agent;
use super::reply::Reply;
use super::subject::{Subject, full_name};
use super::{associations, doctor, explain, rebalance, routes, status, trace, transfer};
use crate::engine::{Engine, Forgetter, Importer, Rebalancer, Tracer};

#[derive(Clone)]
pub struct Verbs {
    pub(super) agent: Agent,
    tracer: Tracer,
    importer: Importer,
    forgetter: Forgetter,
    rebalancer: Rebalancer,
}

impl Verbs {
    pub fn new(engine: &Engine, agent: Agent) -> Self {
        Self {
            agent,
            tracer: engine.tracer(),
            importer: engine.importer(),
            forgetter: engine.forgetter(),
            rebalancer: engine.rebalancer(),
        }
    }

    /// Blocks. The calling thread must have entered the runtime.
    pub(super) fn answer(&self, request: &Request, upload: impl BufRead, reply: &mut Reply) -> Result<()> {
        let Self { agent, tracer, importer, forgetter, rebalancer } = self;
        let subject = || Subject::find(agent, request).and_then(|subject| with_ports(agent, subject));
        match &request.verb {
            Verb::Status(_) => reply.send(&Record::Status(status::of(agent, request)?.into())),
            Verb::Associations(verb) => associations::list(agent, &subject()?, &verb.filter, reply),
            Verb::Forget(verb) => associations::forget(forgetter, &subject()?, &verb.filter, reply),
            Verb::Rebalance(verb) => rebalance::run(rebalancer, &subject()?, verb, reply),
            Verb::Export(verb) => transfer::export(agent, &subject()?, &verb.filter, reply),
            Verb::Import(_) => transfer::import(agent, importer, &subject()?, upload, reply),
            Verb::Explain(verb) => reply.send(&Record::Explanation(explain::run(agent, &subject()?, verb)?)),
            Verb::Trace(verb) => trace::follow(agent, tracer, subject()?, verb, reply),
            Verb::Bgp => reply.send(&Record::Routes(routes::of(&agent.routes()))),
            Verb::Doctor => doctor::examine(Some(agent), &agent.pin_dir)?
                .into_iter()
                .try_for_each(|finding| reply.send(&Record::Finding(finding))),
        }
    }
}

/// A balancer that serves no port has no clients, and an empty answer would hide that they are another's.
fn with_ports(agent: &Agent, subject: Subject) -> Result<Subject> {
    if !subject.placed.is_only_announced() {
        return Ok(subject);
    }
    let (balancer, snapshot) = (&subject.placed.balancer, agent.inspector.snapshot.borrow().clone());
    let takers = snapshot.placed.values().filter(|it| it.balancer.takes_over.as_ref() == Some(&balancer.uid));
    let takers = Vec::from_iter(takers.map(|taker| taker.balancer.name.as_str()));
    let name = full_name(balancer);
    if subject.placed.taken_over.is_empty() || takers.is_empty() {
        bail!(
            "{name} serves no UDP port itself, so it has no clients: `kubectl ulb status` lists the balancers \
             and routes that do"
        );
    }
    bail!(
        "{name} serves no UDP port, because all are taken over: ask about the UdpBalancer {} instead",
        takers.join(" or ")
    )
}
