//! Runs the kernel programs' own decision, `ulb_decide`, on the facts, and puts each of its steps into words.

use std::net::SocketAddr;

use ulb_core::desired::{BackendState, Place, Service, Split};
use ulb_decide::{Datapath, PacketContext, PacketFlags, Path, PortOwners, Reason, Verdict};
use ulb_layout::table::Value;
use ulb_layout::{
    Address, BackendId, Decision, DropReason, Endpoint, Flow, FrontendFlags, Port, Scheduler, proxy_protocol,
};

use super::facts::{ClientFacts, LiveBackend};
use super::learned_ids::IdLookup;
use super::payload::{NOT_FOUND, NOT_GIVEN, ServerId};

pub struct DryRun<'a> {
    pub result: Result<Decision, DropReason>,
    /// The backend that was chosen, even if the packet can't reach it.
    pub backend: Option<&'a LiveBackend>,
    /// What chose that backend, as JSON spells it.
    pub decided_by: Option<&'static str>,
    /// The destination after DNAT.
    pub target: Option<SocketAddr>,
    pub why: Vec<String>,
}

pub fn run(client: SocketAddr, to: SocketAddr, facts: &ClientFacts) -> DryRun<'_> {
    let flow = Flow { source: client.into(), destination: to.into() };
    let mut packet = PacketContext { flow, ..PacketContext::default() };
    let mut narrator = Narrator {
        facts,
        why: Vec::new(),
        has_association: false,
        has_looked_up_id: false,
        decided_by: None,
        dropped: None,
    };
    let verdict = match ulb_decide::steer(&mut narrator, &facts.frontend, &mut packet) {
        Verdict::Undecided if packet.is(PacketFlags::OWN_PORT) => {
            ulb_decide::steer_by_port(&mut narrator, &facts.frontend, &mut packet)
        }
        Verdict::Undecided => ulb_decide::place_new_client(&mut narrator, &facts.frontend, &mut packet),
        verdict => verdict,
    };
    let verdict = if verdict == Verdict::Forward { narrator.map_client() } else { verdict };
    let backend = facts.backend(packet.backend).filter(|_| verdict == Verdict::Forward);
    narrator.why.extend(facts.split.iter().zip(backend).flat_map(|(split, it)| services(split, it)));
    let forwarded = backend.map(|backend| narrator.forward(backend, Port::new(to.port())));
    let result = match (forwarded, narrator.dropped) {
        (Some(forwarded), _) => forwarded.map(|(path, _)| path.decision()),
        (None, Some(reason)) => Err(reason),
        (None, None) if verdict == Verdict::AskHome => Ok(Decision::PassedOn),
        (None, None) => Ok(Decision::Untouched),
    };
    let target = forwarded.and_then(Result::ok).map(|(_, target)| target);
    DryRun { result, backend, decided_by: narrator.decided_by, target, why: narrator.why }
}

/// A sentence for each of the Services that list the backend.
fn services(split: &Split, backend: &LiveBackend) -> impl Iterator<Item = String> {
    split.services_in(backend.config.services).map(|Service { name, weight }| match weight {
        0 => format!("Its Service {name} has the weight 0, so it only keeps its clients."),
        _ => format!("Its Service {name} has the weight {weight} of {}.", split.total_weight()),
    })
}

/// Answers the decision's questions from the facts, and changes nothing.
struct Narrator<'a> {
    facts: &'a ClientFacts,
    why: Vec<String>,
    /// Whether the decision has asked for the client's association, and found one.
    has_association: bool,
    has_looked_up_id: bool,
    decided_by: Option<&'static str>,
    dropped: Option<DropReason>,
}

impl Narrator<'_> {
    fn say(&mut self, sentence: impl Into<String>) {
        self.why.push(sentence.into());
    }

    fn map_client(&mut self) -> Verdict {
        let facts = self.facts;
        match (facts.association.as_ref().and_then(|it| it.mapped), &facts.other_home) {
            _ if !facts.frontend.has(FrontendFlags::SNAT) => {}
            (Some(mapped), _) => self.say(format!("Under snat, the backend sees it as {mapped}.")),
            (None, None) => {
                self.say("Under snat it gets a free port, or is dropped as no_snat_port if none is left.")
            }
            (None, Some(home)) => {
                self.say(format!("It has no SNAT port here, so its home {home} gets the packet."));
                return Verdict::AskHome;
            }
        }
        Verdict::Forward
    }

    /// For a hand-off, it goes on to the DNAT that the backend's node does.
    fn forward<'b>(
        &mut self,
        backend: &'b LiveBackend,
        port: Port,
    ) -> Result<(Path<'b>, SocketAddr), DropReason> {
        let next = match &backend.config.place {
            Place::Node(node) => node.clone(),
            Place::Outside => backend.config.address.to_string(),
        };
        let path = ulb_decide::path_to(&backend.entry).and_then(|path| match path {
            Path::HandOff { .. } => ulb_decide::route_to_node(backend.node_route.as_ref()).map(|_| path),
            Path::Outside(_) | Path::Local(_) => Ok(path),
        });
        let path = path.inspect_err(|reason| match reason {
            DropReason::BackendAbsent => {
                self.say("That backend is absent: the Service lists no pod, or holdFor is waiting for one.");
            }
            _ => self.say(format!("This host has no route to {next}.")),
        })?;
        let target = ulb_decide::dnat_port(&self.facts.frontend, &backend.entry, port).inspect_err(|_| {
            self.say(format!("That backend has no port for the balancer's port {}.", port.number()));
        })?;
        if self.facts.frontend.has(FrontendFlags::PROXY_PROTOCOL) {
            let length = proxy_protocol::length(backend.config.address.is_ipv4());
            self.say(format!(
                "It gets a PROXY header of {length} bytes first, which the backend must expect."
            ));
        }
        self.say(match path {
            Path::Outside(_) if self.facts.frontend.has(FrontendFlags::SNAT) => {
                "It is an outside server, which needs a route to the SNAT addresses only.".into()
            }
            Path::Outside(_) => {
                "It is an outside server, whose answers must come back through this host.".into()
            }
            Path::Local(_) if backend.entry.redirect().is_some() => {
                "It is on this host, and gets the packet by redirect, past the firewall and NetworkPolicy."
                    .into()
            }
            Path::Local(_) => "It is on this host, so the firewall and NetworkPolicy apply next.".into(),
            Path::HandOff { .. } => format!("It is on {next}, whose firewall must admit the hand-off port."),
        });
        if matches!(path, Path::HandOff { .. }) && !self.facts.frontend.has(FrontendFlags::VIA_INGRESS) {
            self.say(format!(
                "Its answers leave {next} from the VIP. If the network drops that source, set replyPath: ViaIngress."
            ));
        }
        if let Path::Outside(next_hop) | Path::HandOff { next_hop, .. } = path
            && !next_hop.is_resolved()
        {
            self.say(format!(
                "The next hop to {next} is unresolved: the packet is lost if that does not answer."
            ));
        }
        Ok((path, SocketAddr::new(backend.config.address, target.number())))
    }
}

impl PortOwners for Narrator<'_> {
    fn port_owner(&mut self, packet: &mut PacketContext) -> Option<BackendId> {
        let (frontend, port) = (&self.facts.frontend, packet.flow.destination.port());
        let block = frontend.block_of(port)?;
        let owner = self.facts.port_owner.as_ref().filter(|it| it.entry.port_for(frontend, port).is_some());
        let is_whole = u32::from(block + 1) * u32::from(frontend.ports_per_backend())
            <= u32::from(frontend.more_ports) + 1;
        self.say(match owner.map(|it| &it.config.name) {
            Some(name) => {
                format!("The port belongs to the server id {block}, which is {name}, whoever sends to it.")
            }
            None if is_whole => {
                format!("The port belongs to the server id {block}, which no backend has now.")
            }
            None => "The port lies past the range's last whole block, so it is nobody's.".into(),
        });
        self.decided_by = owner.map(|_| "port");
        owner.map(|owner| owner.id)
    }

    fn is_from_own_group(&mut self, _: &mut PacketContext) -> bool {
        self.facts.is_from_own_group
    }

    fn record_peer(&mut self, _: &mut PacketContext) -> bool {
        true
    }
}

impl Datapath for Narrator<'_> {
    /// Only the association's age matters, so it has the tick 0.
    fn now(&self) -> u32 {
        self.facts.association.as_ref().map_or(0, |association| association.idle)
    }

    fn is_in_source_ranges(&mut self, _: Address) -> bool {
        self.facts.is_in_source_ranges
    }

    fn has_own_flow(&mut self, _: &Flow) -> bool {
        self.facts.has_own_flow
    }

    fn admit_packet(&mut self, packet: &mut PacketContext) -> bool {
        let source = if packet.flow.source.address.is_v4() { "address" } else { "/64" };
        if let Some(rate) = self.facts.client_rate {
            self.say(format!(
                "Beyond {rate} packets a second from its {source}, it would be dropped as client_rate."
            ));
        }
        true
    }

    fn backend_by_connection_id(&mut self, _: &PacketContext) -> Option<BackendId> {
        let named = self.facts.named.as_ref();
        self.say(match (self.facts.server_id, named) {
            (ServerId::NotGiven, _) => NOT_GIVEN.into(),
            (ServerId::NotFound, _) => NOT_FOUND.into(),
            (ServerId::Found(id), None) => {
                format!("Its connection id has the server id {id}, which no backend has.")
            }
            (ServerId::Found(id), Some(named)) => {
                format!("Its connection id has the server id {id}, which is {}.", named.config.name)
            }
        });
        named.map(|named| named.id)
    }

    fn association(&mut self, _: &Endpoint) -> Option<Value> {
        let (association, backend) = self.facts.association.as_ref().zip(self.facts.associated())?;
        let (name, idle) = (&backend.config.name, association.idle);
        let kind = if association.established { "an established" } else { "an" };
        self.say(format!("The client has {kind} association with {name}, idle for {idle} s."));
        self.has_association = true;
        Some(Value::new(backend.id, 0, 0, association.established))
    }

    fn backend_by_learned_id(&mut self, _: &mut PacketContext) -> Option<BackendId> {
        let named = self.facts.named.as_ref();
        self.say(self.facts.learned_id.sentence(named.map_or("", |named| &named.config.name)));
        self.has_looked_up_id = true;
        named.map(|named| named.id)
    }

    fn learn_id(&mut self, packet: &mut PacketContext) {
        if !self.has_looked_up_id {
            self.backend_by_learned_id(packet);
        }
        match self.facts.learned_id {
            IdLookup::HeldBy(_, backend, _) if backend != packet.backend => {
                self.say("An id does not steer a client that has sent in the last five minutes.");
            }
            IdLookup::Unknown(_) => self.say("Its association learns that id."),
            _ => {}
        }
    }

    fn note_steered(&mut self, _: &mut PacketContext) {
        self.note_reason(Reason::ConnectionId);
        self.decided_by = Some("learned_id");
    }

    fn has_other_home(&mut self, _: &Endpoint, _: &mut Address) -> bool {
        self.say(match self.facts.association {
            Some(_) => "The client's backend is gone.",
            None => "The client has no association here.",
        });
        if let Some(home) = &self.facts.other_home {
            self.say(format!("Its home is {home}, which gets the packet and decides."));
        }
        self.facts.other_home.is_some()
    }

    fn admit_new_client(&mut self) -> bool {
        if let Some(rate) = self.facts.rate_limit {
            self.say(format!("Beyond {rate} new clients a second, it would be dropped as new_client_rate."));
        }
        if let Some(limit) = self.facts.reached_limit {
            self.say(format!(
                "The balancer is at its limit of {limit} associations, so another of its own gives way."
            ));
        }
        true
    }

    fn pick_for_client(&mut self, _: &Endpoint) -> Option<BackendId> {
        let pick = self.facts.pick.as_ref()?;
        let name = &pick.config.name;
        self.say(match self.facts.scheduler {
            Scheduler::MAGLEV => format!("Maglev's hash of the client picks {name}."),
            _ if self.facts.is_least_loaded => format!("{name} has the fewest associations for its weight."),
            _ => format!("It is the turn of {name}, unless another new client comes first."),
        });
        Some(pick.id)
    }

    fn pick_for_packet(&mut self) -> Option<BackendId> {
        let pick = self.facts.pick.as_ref()?;
        self.say(format!(
            "Affinity is by None, so each packet gets its own pick, such as {}.",
            pick.config.name
        ));
        Some(pick.id)
    }

    fn associate(&mut self, _: &Endpoint, value: Value) -> Option<BackendId> {
        Some(value.backend())
    }

    fn note_arrival(&mut self) {}

    fn count_drop(&mut self, packet: &mut PacketContext, reason: DropReason) {
        self.dropped = Some(reason);
        match reason {
            DropReason::SourceRange if packet.is(PacketFlags::OWN_PORT) => {
                self.say("From the network, a packet that has the balancer itself as its source is forged.");
            }
            DropReason::SourceRange => self.say("The client is in none of the balancer's sourceRanges."),
            DropReason::NoBackend if self.facts.is_in_dropped_share => self.say(
                "The client falls in the share of an invalid reference, or of a Service with no usable backend.",
            ),
            DropReason::NoBackend => self.say("No backend of the client's address family takes new clients."),
            _ => {}
        }
    }

    fn note_reason(&mut self, reason: Reason) {
        match reason {
            Reason::NotIngress => {
                self.say("This is no ingress node for the address, so the packet goes on to the kernel.");
            }
            Reason::OwnFlow => {
                self.say("The host itself sent to the client from this port, so this counts as the answer.");
            }
            Reason::ConnectionId => {
                self.decided_by = Some("connection_id");
                if self.has_association {
                    self.say(
                        "The connection id decides for this packet, and the association stays as it is.",
                    );
                }
            }
            Reason::Association => {
                self.decided_by = Some("association");
                let state = self.facts.associated().map(|backend| backend.config.state);
                if let Some(state @ (BackendState::Draining | BackendState::Lingering)) = state {
                    self.say(format!("That backend is {state}, and keeps its clients for now."));
                } else if self.facts.rebalance_rate.is_some() {
                    self.say("affinity.rebalance may move the client if that backend has too many.");
                }
            }
            Reason::Pick => self.decided_by = Some("pick"),
        }
    }
}
