//! Nodes, their agents, and clients, on a clock that the test moves.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ulb_core::desired::{Balancer, Cluster, Config, HandOffKeys, Routing, Vip};
use ulb_core::election::{Election, RESTART_GRACE};
use ulb_core::replication::{ReplicatedGroups, Replicator};
use ulb_layout::mix;

use crate::faults::MISTYPED;
use crate::kernel::{Client, SimulatedKernel};
use crate::network::{Heartbeats, LinkQuality, Stream};

const STEP: Duration = Duration::from_millis(100);
/// The UIDs of a balancer that is announced, and of one that routers spread over all nodes.
pub const ANNOUNCED: &str = "announced";
pub const ROUTED: &str = "routed";
pub const VIP: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(203, 0, 113, 1));
pub const ROUTED_VIP: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(203, 0, 113, 2));

pub struct Agent {
    pub started: Instant,
    pub election: Election,
    pub replicator: Replicator,
    pub groups: ReplicatedGroups,
    pub heartbeats: BTreeMap<String, Heartbeats>,
    /// When it last decided.
    pub decided: Instant,
    /// Its election has not seen the latest config.
    pub is_behind: bool,
}

#[derive(Default)]
pub struct Node {
    pub agent: Option<Agent>,
    pub kernel: SimulatedKernel,
    pub unpowered: bool,
    pub link_down: bool,
    /// Nodes reach those on their own side.
    pub side: u64,
    /// Its agent finds no config for the announced balancer.
    pub unconfigured: bool,
    pub last_tick: Option<Instant>,
    /// The time between its agent's decisions. Heartbeats don't wait for those.
    pub slowness: Duration,
    /// Its kernel takes clients' packets for the VIP.
    pub is_ingress: bool,
    /// The addresses that the router sends to it.
    pub routes: BTreeSet<IpAddr>,
    /// Its routes don't reach the router.
    pub lacks_session: bool,
    /// Its agent can't program it.
    pub is_broken: bool,
}

pub struct Simulation {
    pub now: Instant,
    pub nodes: Vec<Node>,
    pub config: Config,
    pub quality: LinkQuality,
    /// By sender and follower.
    pub streams: BTreeMap<(usize, usize), Stream>,
    /// Heartbeats still pass, as they do while a large table is copied.
    pub copies_are_held_up: bool,
    pub caught_up_entries: Cell<usize>,
    /// Where the clients' router sends what is for the VIP.
    pub announcer: Option<usize>,
    /// Each client's last backend.
    pub clients: BTreeMap<Client, u64>,
    /// The port of the VIP that each client last used, and the tick.
    pub last_used: BTreeMap<Client, (u16, u32)>,
    /// The odds, in percent, that a client sends to another port than before.
    pub port_switches: u64,
    /// A node whose connections all use the first version of the protocol.
    pub speaks_version_1: Option<usize>,
    pub moves: usize,
    /// How many packets reached a node that took none for the VIP.
    pub refused: usize,
    /// The addresses that a host outside the cluster answers for.
    pub taken: BTreeSet<IpAddr>,
    /// In each step, how many packets come from known clients, and how many from new ones.
    pub traffic: (usize, usize),
    began: Instant,
    dice: Cell<u64>,
}

pub fn name(index: usize) -> String {
    format!("n{index}")
}

pub fn index(name: &str) -> usize {
    name[1..].parse().unwrap()
}

pub fn balancer(uid: &str, addresses: &[IpAddr], announce: bool) -> (String, Arc<Balancer>) {
    let vips = addresses.iter().map(|&address| Vip { address, ingress: true }).collect();
    // Ages then go by periods of eight seconds, of which a test sees many.
    let idle_timeout = Some(Duration::from_secs(32));
    (uid.into(), Arc::new(Balancer { uid: uid.into(), vips, announce, idle_timeout, ..Balancer::default() }))
}

impl Simulation {
    /// Returns once the agents have had time to agree.
    pub fn new(size: usize, seed: u64) -> Self {
        println!("{size} nodes, seed {seed}");
        let cluster = Cluster {
            this_node: String::new(),
            nodes: (0..size).map(|index| (name(index), Vec::new())).collect(),
            keys: HandOffKeys { current: [0; 16], other: None },
            inside: Vec::new(),
            leaving: BTreeSet::new(),
            without_agent: BTreeSet::new(),
            has_pods: true,
        };
        let mut balancers = [balancer(ANNOUNCED, &[VIP], true), balancer(ROUTED, &[ROUTED_VIP], false)];
        Arc::make_mut(&mut balancers[1].1).routing = Some(Routing::Kernel);
        let now = Instant::now();
        let mut world = Self {
            now,
            nodes: (0..size).map(|_| Node::default()).collect(),
            config: Config {
                balancers: balancers.into(),
                cluster: Some(cluster.into()),
                ..Config::default()
            },
            quality: LinkQuality::GOOD,
            streams: BTreeMap::new(),
            copies_are_held_up: false,
            caught_up_entries: 0.into(),
            announcer: None,
            clients: BTreeMap::new(),
            last_used: BTreeMap::new(),
            port_switches: 0,
            speaks_version_1: None,
            moves: 0,
            refused: 0,
            taken: [MISTYPED].into(),
            traffic: (0, 0),
            began: now,
            dice: mix(seed).into(),
        };
        (0..size).for_each(|node| world.start_agent(node));
        world.run(4.0);
        world.traffic = (4, 1);
        world
    }

    pub fn roll(&self, sides: u64) -> u64 {
        self.dice.set(self.dice.get().wrapping_add(1));
        mix(self.dice.get()) % sides
    }

    pub fn happens(&self, percent: u64) -> bool {
        self.roll(100) < percent
    }

    pub fn any_node(&self) -> usize {
        self.roll(self.nodes.len() as u64) as usize
    }

    pub fn reaches(&self, one: usize, other: usize) -> bool {
        let (one, other) = (&self.nodes[one], &self.nodes[other]);
        one.side == other.side && !(one.unpowered || one.link_down || other.unpowered || other.link_down)
    }

    pub fn agent(&mut self, node: usize) -> &mut Agent {
        self.nodes[node].agent.as_mut().unwrap()
    }

    pub fn tick(&self) -> u32 {
        1000 + (self.now - self.began).as_secs() as u32
    }

    pub fn config_at(&self, node: usize) -> Config {
        let cluster =
            Cluster { this_node: name(node), ..Cluster::clone(self.config.cluster.as_ref().unwrap()) };
        let mut config = Config { cluster: Some(cluster.into()), ..self.config.clone() };
        for balancer in config.balancers.values_mut() {
            if balancer.ingress_nodes.as_ref().is_some_and(|nodes| !nodes.contains(&name(node))) {
                Arc::make_mut(balancer).vips.iter_mut().for_each(|vip| vip.ingress = false);
            }
        }
        if self.nodes[node].unconfigured {
            config.unconfigured.extend(
                config.balancers.remove(ANNOUNCED).map(|it| (it.uid.clone(), it)).map(|(uid, _)| uid),
            );
        }
        config
    }

    /// Powers the node too.
    pub fn start_agent(&mut self, index: usize) {
        let (config, now, node) = (self.config_at(index), self.now, &mut self.nodes[index]);
        let roles = node.kernel.roles.as_deref().cloned().unwrap_or_default();
        let away = node.last_tick.map_or(RESTART_GRACE, |at| now - at);
        let mut election = Election::new(name(index), roles, away, now);
        election.configure(&config);
        election.inherit_routes(node.routes.clone());
        election.step(now);
        let (replicator, groups, heartbeats) = Default::default();
        node.agent = Some(Agent {
            started: now,
            election,
            replicator,
            groups,
            heartbeats,
            decided: now,
            is_behind: true,
        });
        (node.unpowered, node.kernel.backends) = (false, (1..=8).collect());
        self.streams.retain(|(_, follower), _| *follower != index);
    }

    pub fn cut_power(&mut self, node: usize) {
        self.nodes[node] = Node { unpowered: true, side: self.nodes[node].side, ..Node::default() };
    }

    pub fn reconfigure(&mut self, change: impl FnOnce(&mut Config)) {
        let before = self.config.clone();
        change(&mut self.config);
        if self.config.affects_roles(&before) {
            self.nodes.iter_mut().flat_map(|node| &mut node.agent).for_each(|agent| agent.is_behind = true);
        }
    }

    pub fn set_leaving(&mut self, nodes: impl IntoIterator<Item = usize>) {
        let leaving = nodes.into_iter().map(name).collect();
        self.reconfigure(|config| Arc::make_mut(config.cluster.as_mut().unwrap()).leaving = leaving);
    }

    /// Gives every balancer these ingress nodes.
    pub fn select(&mut self, nodes: impl IntoIterator<Item = usize>) {
        let nodes: BTreeSet<_> = nodes.into_iter().map(name).collect();
        self.reconfigure(|config| {
            for balancer in config.balancers.values_mut() {
                Arc::make_mut(balancer).ingress_nodes = Some(nodes.clone());
            }
        });
    }

    /// The nodes whose kernel answers for an address.
    pub fn announcers(&self, address: IpAddr) -> Vec<usize> {
        let announces =
            |node: &Node| node.kernel.roles.as_ref().is_some_and(|it| it.announced.contains(&address));
        (0..self.nodes.len()).filter(|index| announces(&self.nodes[*index])).collect()
    }

    pub fn run(&mut self, seconds: f64) {
        let end = self.now + Duration::from_secs_f64(seconds);
        while self.now < end {
            self.now += STEP;
            self.send_packets();
            for node in 0..self.nodes.len() {
                self.deliver_heartbeats(node);
                self.deliver_associations(node);
                self.probe(node);
                self.run_agent(node);
                self.send_routes(node);
            }
            assert!(!self.taken.contains(&MISTYPED) || self.announcers(MISTYPED).is_empty());
        }
    }
}
