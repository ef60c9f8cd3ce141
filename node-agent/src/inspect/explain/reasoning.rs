//! The steps of the programs' `client::steer`, and of what follows it, in their order and in words.

use std::net::SocketAddr;

use ulb_core::desired::{self, BackendState, Place};
use ulb_layout::{Backend, Decision, DropReason, Frontend, Port};
use ulb_verbs::answers::Explanation;

use crate::inspect::{outcome, snake_case};

pub struct Facts {
    pub is_ingress: bool,
    pub is_admitted: bool,
    pub answers_own_flow: bool,
    pub association: Option<Known>,
    pub is_round_robin: bool,
    /// What a new client gets.
    pub pick: Option<Candidate>,
}

pub struct Known {
    /// `None` if it is gone.
    pub backend: Option<Candidate>,
    pub idle: u32,
    pub established: bool,
}

pub struct Candidate {
    pub backend: desired::Backend,
    /// As [`Backend::path`].
    pub path: u8,
    pub port: Option<u16>,
    pub has_route: bool,
    pub is_resolved: bool,
}

impl Candidate {
    pub fn new(backend: desired::Backend, entry: &Backend, frontend: &Frontend) -> Self {
        let is_local = entry.path == Backend::LOCAL;
        Self {
            backend,
            path: entry.path,
            port: Some(entry.port_for(frontend, frontend.port))
                .filter(|port| *port != Port::NONE)
                .map(Port::number),
            has_route: is_local || entry.hop.ifindex != 0,
            is_resolved: is_local || entry.hop.xdp_limit != 0,
        }
    }
}

type Fate = Result<Decision, DropReason>;

pub fn explain(client: SocketAddr, to: SocketAddr, facts: &Facts) -> Explanation {
    let mut why = Vec::new();
    let (fate, chosen) = match steer(facts, &mut why) {
        Ok(chosen) => (carry(chosen, to, &mut why), Some(chosen)),
        Err(fate) => (fate, None),
    };
    let reached = chosen.filter(|_| fate.is_ok());
    let target = reached.and_then(|chosen| Some(SocketAddr::new(chosen.backend.address, chosen.port?)));
    let outcome = outcome(fate, chosen.map(|chosen| chosen.backend.name.clone()));
    Explanation { client, to, outcome, target, why }
}

/// The backend, or the fate of a packet that gets none.
fn steer<'a>(facts: &'a Facts, why: &mut Vec<String>) -> Result<&'a Candidate, Fate> {
    if !facts.is_ingress {
        why.push("This is no ingress node for the address, so the packet goes on to the kernel.".into());
        return Err(Ok(Decision::Untouched));
    }
    if facts.is_admitted
        && let Some(Known { backend: Some(chosen), idle, established }) = &facts.association
    {
        let (name, state) = (&chosen.backend.name, chosen.backend.state);
        let kind = if *established { "an established" } else { "an" };
        why.push(format!("The client has {kind} association with {name}, idle for {idle} s."));
        if state != BackendState::Ready {
            why.push(format!("That backend is {}, and keeps its clients for now.", snake_case(state)));
        }
        return Ok(chosen);
    }
    if facts.answers_own_flow {
        why.push("The host itself sent to the client from this port, so this counts as the answer.".into());
        return Err(Ok(Decision::Untouched));
    }
    if !facts.is_admitted {
        why.push("The client is in none of the balancer's sourceRanges.".into());
        return Err(Err(DropReason::SourceRange));
    }
    why.push(match facts.association {
        Some(_) => "The client's backend is gone, so it gets a new pick.".into(),
        None => "The client has no association here, so it gets a pick.".into(),
    });
    let Some(chosen) = &facts.pick else {
        why.push("No backend of the client's address family takes new clients.".into());
        return Err(Err(DropReason::NoBackend));
    };
    let name = &chosen.backend.name;
    why.push(match facts.is_round_robin {
        true => format!("It is the turn of {name}, unless another new client comes first."),
        false => format!("Maglev's hash of the client picks {name}."),
    });
    Ok(chosen)
}

fn carry(chosen: &Candidate, to: SocketAddr, why: &mut Vec<String>) -> Fate {
    let next = match &chosen.backend.place {
        Place::Node(node) => node.clone(),
        Place::Outside => chosen.backend.address.to_string(),
    };
    if !chosen.has_route {
        why.push(format!("This host has no route to {next}."));
        return Err(DropReason::NoRoute);
    }
    if chosen.port.is_none() {
        why.push(format!("That backend has no port for the balancer's port {}.", to.port()));
        return Err(DropReason::NoBackendPort);
    }
    let (decision, how) = match chosen.path {
        Backend::OUTSIDE => (
            Decision::Forwarded,
            "It is an outside server, whose answers must come back through this host.".into(),
        ),
        Backend::LOCAL => {
            (Decision::Delivered, "It is on this host, so the firewall and NetworkPolicy apply next.".into())
        }
        _ => (Decision::HandedOff, format!("It is on {next}, whose firewall must admit the hand-off port.")),
    };
    why.push(how);
    if !chosen.is_resolved {
        why.push(format!(
            "The next hop to {next} is unresolved: the packet is lost if that does not answer."
        ));
    }
    Ok(decision)
}
