//! What is known of a client whose port is not.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result};
use ulb_core::desired::{Affinity, Algorithm};
use ulb_verbs::answers::{AddressAssociations, Explanation};
use ulb_verbs::{Explain, Filter};

use crate::inspect::agent::Agent;
use crate::inspect::associations;
use crate::inspect::subject::Subject;

/// An address behind a carrier's NAT may have thousands.
const MOST_LISTED: usize = 50;
/// Where the dynamic ports begin.
const FIRST_EXAMPLE: u16 = 49152;

/// Lists the address's associations, and explains a packet from a port that has none.
pub fn run(agent: &Agent, subject: &Subject, verb: &Explain, address: IpAddr) -> Result<Explanation> {
    let (filter, mut latest) = (Filter { client: Some(address.into()), backend: None }, Vec::new());
    associations::walk(agent, subject, &filter, |row, _| {
        latest.push(row);
        Ok(())
    })?;
    latest.sort_by_key(|row| (row.idle_seconds, row.client));
    let used: HashSet<_> = latest.iter().map(|row| row.client.port()).collect();
    let port = (FIRST_EXAMPLE..=u16::MAX).chain(1..FIRST_EXAMPLE).find(|port| !used.contains(port));
    let port = port.context("every port of that address has an association: give one of them")?;

    let to = verb.to.or_else(|| latest.first()?.vip);
    let mut explanation = super::of_packet(agent, subject, verb, SocketAddr::new(address, port), to)?;
    let balancer = &subject.placed.balancer;
    let preface = match (balancer.affinity, balancer.algorithm) {
        _ if balancer.own_ports.iter().any(|it| it.range.contains(explanation.to.port())) => {
            "This holds for every port."
        }
        (Affinity::Address, _) => "Affinity is by Address, so this holds for every port.",
        (Affinity::None, _) => "This holds for every port.",
        (_, Algorithm::Maglev) => "This is for a new port. Another port may hash to another backend.",
        (_, Algorithm::RoundRobin | Algorithm::LeastAssociations) => "This is for a new port.",
    };
    explanation.why.insert(0, preface.into());
    let total = latest.len() as u64;
    latest.truncate(MOST_LISTED);
    Ok(Explanation { associations: Some(AddressAssociations { total, latest }), ..explanation })
}
