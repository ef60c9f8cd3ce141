//! A session and the model router, joined by a stream that passes bytes in pieces of any size.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ulb_core::announce::bgp::{Action, ConnectError, Endpoint, Path, Session, SessionState, Target};
use ulb_core::announce::routes::PeerRoutes;
use ulb_core::desired::{BgpPeer, PathAttributes, PeerAddress};
use ulb_layout::mix;

use super::router::{ASN, Router};

pub const HOLD_TIME: Duration = Duration::from_secs(9);
/// More than the longest wait between connections.
pub const SETTLE: Duration = Duration::from_secs(25);
const IPV4: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 1);
const IPV6: Ipv6Addr = Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, 1);
pub const PATH: Path =
    Path { local: IpAddr::V4(IPV4), router_id: IPV4, ipv4: Some(IPV4), ipv6: Some(IPV6), link_local: None };

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Link {
    Good,
    /// Nothing listens.
    Refusing,
    /// Nothing passes, and nobody is told.
    Cut,
    /// The router reads only this many more bytes.
    Clogged(usize),
}

pub struct Pair {
    pub seed: u64,
    dice: u64,
    pub now: Instant,
    pub target: Target,
    pub session: Session,
    pub router: Router,
    pub link: Link,
    is_connected: bool,
    pub wanted: PeerRoutes,
    /// When each connection was tried.
    pub tries: Vec<Instant>,
}

impl Pair {
    pub fn new(seed: u64) -> Self {
        let (address, now) = (IpAddr::from([10, 0, 0, 9]), Instant::now());
        let peer = BgpPeer {
            address: PeerAddress::Fixed(address),
            asn: ASN,
            local_asn: 64513,
            password: None,
            hold_time: HOLD_TIME,
            restart_time: Duration::from_secs(30),
            ebgp_multihop: None,
            bfd: None,
        };
        let target = Target {
            name: "tor".into(),
            peer,
            endpoint: Endpoint { address, scope: None },
            is_on_link: true,
        };
        let session = Session::new(target.clone(), false, seed, now);
        let (router, wanted, tries) = Default::default();
        Self {
            seed,
            dice: seed << 32,
            now,
            target,
            session,
            router,
            link: Link::Good,
            is_connected: false,
            wanted,
            tries,
        }
    }

    pub fn up(seed: u64) -> Self {
        let mut pair = Self::new(seed);
        pair.edit_routes();
        pair.run(Duration::ZERO);
        pair.assert_in_step();
        pair
    }

    pub fn roll(&mut self, sides: u64) -> u64 {
        self.dice += 1;
        mix(self.dice) % sides
    }

    /// Adds, changes and removes some. Now and then they need several UPDATEs.
    pub fn edit_routes(&mut self) {
        let (count, range) = if self.roll(40) == 0 { (800, 4000) } else { (8, 16) };
        let communities = (0..self.roll(3).pow(7) as u16).map(|value| (1, value)).collect();
        let attributes = Arc::new(PathAttributes { communities, ..PathAttributes::default() });
        for edit in 0..count {
            let number = self.roll(range) as u16;
            let ipv4 = Ipv4Addr::from_bits(0xc612_0000 + u32::from(number));
            let address = if number.is_multiple_of(2) {
                ipv4.into()
            } else {
                [0x2001, 0xdb8, 0, 0, 0, 0, 0, number].into()
            };
            if edit % 3 == 0 {
                self.wanted.remove(&address);
            } else {
                self.wanted.insert(address, attributes.clone());
            }
        }
        self.publish_routes();
    }

    pub fn publish_routes(&mut self) {
        self.session.set_routes(Arc::new(self.wanted.clone()), true);
    }

    pub fn reconfigure(&mut self, edit: impl FnOnce(&mut BgpPeer)) {
        edit(&mut self.target.peer);
        self.session.configure(self.target.clone(), self.now);
    }

    pub fn reset_connection(&mut self) {
        self.session.disconnected(self.now);
        self.hang_up();
    }

    /// The new session has no routes yet.
    pub fn restart_agent(&mut self, was_forwarding: bool) {
        self.hang_up();
        self.session = Session::new(self.target.clone(), was_forwarding, self.roll(u64::MAX), self.now);
    }

    fn hang_up(&mut self) {
        self.is_connected = false;
        self.router.connection_ends(self.now);
    }

    /// Wakes each side only when it asks for it.
    pub fn run(&mut self, time: Duration) {
        let until = self.now + time;
        loop {
            while self.step() {}
            let next = self.session.deadline().into_iter().chain(self.router.deadline()).min();
            let Some(next) = next.filter(|next| *next <= until) else { break };
            assert!(next > self.now, "seed {}: a timer spins", self.seed);
            self.now = next;
        }
        self.now = until;
    }

    /// Returns whether anything happened.
    fn step(&mut self) -> bool {
        self.router.tick(self.now);
        match self.session.poll(self.now) {
            Some(Action::Connect) => self.connect(),
            Some(Action::Close(last_words)) => {
                if self.is_connected && self.link != Link::Cut {
                    self.router.receive(&last_words, self.now);
                }
                self.hang_up();
            }
            None => return self.is_connected && self.link != Link::Cut && self.pass_bytes(),
        }
        true
    }

    fn connect(&mut self) {
        self.tries.push(self.now);
        match self.link {
            Link::Refusing => self.session.connect_failed(ConnectError::Refused, self.now),
            Link::Cut => {}
            Link::Good | Link::Clogged(_) => {
                self.is_connected = true;
                self.session.connected(PATH, self.now);
            }
        }
    }

    fn pass_bytes(&mut self) -> bool {
        let piece = 1 << self.roll(14);
        let mut count = self.session.output().len().min(piece);
        if let Link::Clogged(room) = &mut self.link {
            count = count.min(*room);
            *room -= count;
        }
        if count > 0 {
            self.router.receive(&self.session.output()[..count], self.now);
            self.session.sent(count, self.now);
        }
        let answer: Vec<_> = self.router.output.drain(..self.router.output.len().min(piece)).collect();
        self.session.received(&answer, self.now);
        count + answer.len() > 0
    }

    pub fn wanted_table(&self) -> BTreeMap<IpAddr, PathAttributes> {
        self.wanted.iter().map(|(address, it)| (*address, (**it).clone())).collect()
    }

    #[track_caller]
    pub fn assert_in_step(&self) {
        let seed = self.seed;
        assert_eq!(
            (self.session.state(), self.session.problem()),
            (SessionState::Established, None),
            "seed {seed}"
        );
        assert_eq!(self.router.table, self.wanted_table(), "seed {seed}");
        assert!(self.router.stale.is_empty(), "seed {seed}");
        assert!(self.session.announced().iter().eq(self.wanted.keys()), "seed {seed}");
    }

    #[track_caller]
    pub fn assert_problem(&self, words: &str) {
        let problem = self.session.problem().unwrap_or_default();
        assert!(problem.contains(words), "seed {}: {problem:?}", self.seed);
    }
}
