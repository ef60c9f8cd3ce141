//! Generated packets and changes, through the real programs and through a model of the design.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use ulb_core::desired::{Affinity, Backend, BackendState, Balancer};
use ulb_layout::DropReason;

use crate::rig::scene::{self, PORT, SECOND_PORT};
use crate::rig::{Datagram, Family, Fate, Mode, Rig, test_in};

/// Addresses that a backend may have: two outside servers, two local pods and a remote one.
const PLACES: usize = 5;
const PORTS: [u16; 2] = [PORT, SECOND_PORT];

#[derive(Clone, Debug)]
struct Shape {
    ttl: u8,
    class: u8,
    id: u16,
    checksummed: bool,
    options: u8,
    payload: Vec<u8>,
}

#[derive(Clone, Debug)]
enum Event {
    Client {
        client: (u16, u16),
        vip: u16,
        port: usize,
        shape: Shape,
        padding: usize,
        cut: bool,
    },
    Answer {
        place: usize,
        port: usize,
        client: (u16, u16),
        shape: Shape,
    },
    /// A new backend takes the place, whoever had it.
    Start(usize),
    Stop(usize),
    Become(usize, BackendState),
}

fn events() -> impl Strategy<Value = Vec<Event>> {
    let shape = || {
        let payload = prop::collection::vec(any::<u8>(), 0..48);
        let (ttl, options) =
            (prop_oneof![1 => Just(1), 15 => 2..=255_u8], prop_oneof![4 => Just(0), 1 => 1..=5_u8]);
        (ttl, any::<u8>(), any::<u16>(), prop::bool::weighted(0.9), options, payload).prop_map(
            |(ttl, class, id, checksummed, options, payload)| Shape {
                ttl,
                class,
                id,
                checksummed,
                options,
                payload,
            },
        )
    };
    let client = || (0..3_u16, 1000..1002_u16);
    let state =
        prop::sample::select(vec![BackendState::Ready, BackendState::Draining, BackendState::Lingering]);
    let event = prop_oneof![
        10 => (client(), 0..2_u16, 0..2_usize, shape(), 0..20_usize, prop::bool::weighted(0.05))
            .prop_map(|(client, vip, port, shape, padding, cut)| Event::Client { client, vip, port, shape, padding, cut }),
        10 => (0..PLACES - 1, 0..2_usize, client(), shape())
            .prop_map(|(place, port, client, shape)| Event::Answer { place, port, client, shape }),
        2 => (0..PLACES).prop_map(Event::Start),
        1 => (0..PLACES).prop_map(Event::Stop),
        1 => (0..PLACES, state).prop_map(|(place, state)| Event::Become(place, state)),
    ];
    prop::collection::vec(event, 1..120)
}

struct Model {
    family: Family,
    affinity: Affinity,
    backends: BTreeMap<usize, Backend>,
    started: usize,
    turns: usize,
    /// To a backend's identity, and the VIP and port last used.
    associations: BTreeMap<SocketAddr, (String, SocketAddr)>,
    /// From a backend's identity, its port and a client, to the VIP and port.
    reply_records: BTreeMap<(String, usize, SocketAddr), SocketAddr>,
}

impl Model {
    fn at(&self, place: usize) -> Backend {
        let kind = [Family::server, Family::local_pod, Family::remote_pod][place / 2];
        kind(self.family, place as u16)
    }

    fn key(&self, client: SocketAddr) -> SocketAddr {
        SocketAddr::new(client.ip(), if self.affinity == Affinity::Address { 0 } else { client.port() })
    }

    fn associated(&self, client: SocketAddr) -> Option<Backend> {
        let (identity, _) = self.associations.get(&self.key(client))?;
        self.backends.values().find(|backend| backend.identity == *identity).cloned()
    }

    fn pick(&mut self) -> Option<Backend> {
        let in_state =
            |state| self.backends.values().filter(|backend| backend.state == state).collect::<Vec<_>>();
        let takers = [BackendState::Ready, BackendState::Draining]
            .map(in_state)
            .into_iter()
            .find(|all| !all.is_empty())?;
        let pick = takers[self.turns % takers.len()].clone();
        self.turns += 1;
        Some(pick)
    }

    fn client_sends(&mut self, sent: &Datagram, port: usize) -> Fate {
        if sent.ttl == 1 {
            return Fate::Dropped(DropReason::Expired);
        }
        let Some(backend) = self.associated(sent.from).or_else(|| self.pick()) else {
            return Fate::Dropped(DropReason::NoBackend);
        };
        self.associations.insert(self.key(sent.from), (backend.identity.clone(), sent.to));
        self.reply_records.insert((backend.identity.clone(), port, sent.from), sent.to);
        Fate::reaching(&backend, port, sent)
    }

    fn backend_sends(&self, place: usize, port: usize, answer: &Datagram) -> Fate {
        let Some(backend) = self.backends.get(&place) else { return Fate::Passed(answer.clone()) };
        let leave_from = |vip| match answer.ttl {
            1 => Fate::Dropped(DropReason::Expired),
            _ => Fate::leaving_from(vip, answer),
        };
        if let Some(vip) = self.reply_records.get(&(backend.identity.clone(), port, answer.to)) {
            return leave_from(*vip);
        }
        match self.associated(answer.to) {
            None => Fate::Passed(answer.clone()),
            Some(owner) if owner == *backend => {
                let (_, last) = self.associations[&self.key(answer.to)];
                let first = (self.family.vip(0).ip(), PORTS[port]).into();
                leave_from(if last.port() == PORTS[port] { last } else { first })
            }
            Some(_) => Fate::Dropped(DropReason::WrongBackend),
        }
    }

    fn balancer(&self) -> Balancer {
        let backends: Vec<_> = self.backends.values().cloned().collect();
        let vips = [0, 1].map(|number| scene::vip(self.family.vip(number).ip())).to_vec();
        Balancer { vips, affinity: self.affinity, ..self.family.balancer(&backends) }
    }

    fn check(&mut self, rig: &mut Rig, event: Event) {
        let family = self.family;
        let socket = |(number, port)| SocketAddr::new(family.client(number).ip(), port);
        let shaped = |from, to, Shape { ttl, class, id, checksummed, options, payload }| Datagram {
            ttl,
            class,
            id,
            checksummed,
            options,
            payload,
            ..Datagram::new(from, to)
        };
        match event {
            Event::Client { client, vip, port, shape, padding, cut } => {
                let sent = shaped(socket(client), (family.vip(vip).ip(), PORTS[port]).into(), shape);
                // With no payload to cut, too little would be left to tell whose packet it is.
                let (mut frame, cut) = (sent.frame(), cut && !sent.payload.is_empty());
                frame.resize(if cut { frame.len() - 1 } else { frame.len() + padding }, 0xa5);
                let expected =
                    if cut { Fate::Dropped(DropReason::Malformed) } else { self.client_sends(&sent, port) };
                return assert_eq!(rig.arrive(&frame).fate(), expected);
            }
            Event::Answer { place, port, client, shape } => {
                let sender = self.at(place);
                let answer =
                    shaped((sender.address, sender.ports[port].unwrap()).into(), socket(client), shape);
                return assert_eq!(rig.answer(&sender, &answer), self.backend_sends(place, port, &answer));
            }
            Event::Start(place) => {
                self.started += 1;
                self.backends.insert(place, Backend { identity: self.started.to_string(), ..self.at(place) });
            }
            Event::Stop(place) => drop(self.backends.remove(&place)),
            Event::Become(place, state) => {
                self.backends.entry(place).and_modify(|backend| backend.state = state);
            }
        }
        rig.program(&[self.balancer()]);
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 96,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_programs_do_what_the_model_does(
        family in prop::sample::select(&Family::BOTH[..]),
        mode in prop::sample::select(vec![Mode::Xdp, Mode::TcOnly]),
        affinity in prop::sample::select(vec![Affinity::AddressAndPort, Affinity::Address]),
        first in prop::collection::vec((0..PLACES).prop_map(Event::Start), 1..5),
        events in events(),
    ) {
        test_in(family, mode, |rig, _| {
            let (backends, associations, reply_records) = Default::default();
            let mut model = Model { family, affinity, backends, started: 0, turns: 0, associations, reply_records };
            first.into_iter().chain(events).for_each(|event| model.check(rig, event));
            let clients: Vec<_> = rig.associations().into_iter().map(|(client, _)| client).collect();
            assert_eq!(clients, model.associations.into_keys().collect::<Vec<_>>());
        });
    }
}
