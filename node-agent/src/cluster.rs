//! Connects the election, replication, presence and announcing, which know nothing of one another. It
//! needs only a config that lists the nodes, so it does not depend on Kubernetes.
//!
//! Heartbeats, the election, presence and replication each have a thread. Peers take a node for dead when its
//! heartbeats are late, so that thread does nothing else, and an overloaded agent is only slow.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use prometheus_client::registry::Registry;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tracing::info;
use ulb_core::announce::probes::{Purpose, Wanted};
use ulb_core::announce::routes::RoutesOut;
use ulb_core::desired::{CheckedConfig, Cluster, Desired, Roles, Routable};
use ulb_core::election::ElectionResult;
use ulb_core::network::Network;
use ulb_core::peer::codec::Malformed;
use ulb_core::peer::{Channel, Hello};
use ulb_core::programmed::Programmed;
use ulb_core::replication::ReplicatedGroups;

use crate::announce::ProberHandle;
use crate::channel::{Latest, Publisher, replace_if_changed};
use crate::election::{ElectionMetrics, Elector, ElectorInputs, Round};
use crate::engine::{Changes, Engine, PinnedRoles, Replica, Snapshot};
use crate::pair::Comparison;
use crate::peer::{self, Connector, PeerMetrics};
use crate::presence::Roster;
use crate::replication::{Assignment, Replication, ReplicationMetrics};
use crate::thread::{Thread, run_alone, run_on};

/// This node's membership of a cluster of agents.
pub struct Membership {
    port: u16,
    programmed: Latest<Programmed>,
    snapshot: watch::Receiver<Arc<Snapshot>>,
    network: watch::Receiver<Arc<Network>>,
    pinned_roles: PinnedRoles,
    announced_before: BTreeSet<IpAddr>,
    served_before: BTreeSet<IpAddr>,
    replica: Replica,
    changes: Changes,
    replication_thread: Thread,
    metrics: ClusterMetrics,
}

#[derive(Clone, Default)]
struct ClusterMetrics {
    election: ElectionMetrics,
    peer: PeerMetrics,
    replication: ReplicationMetrics,
}

/// Where the election's results go, besides replication.
#[derive(Default)]
pub struct MembershipOutputs {
    /// For the engine.
    pub desired: Publisher<Desired>,
    /// For announcing.
    pub contested: watch::Sender<BTreeSet<IpAddr>>,
    pub routable: watch::Sender<Arc<Routable>>,
    /// For the readiness probe.
    pub is_catching_up: watch::Sender<bool>,
    /// For presence: whether this node picks backends, or may have to at any moment.
    pub picks_backends: watch::Sender<bool>,
}

/// What the agents tell each other besides heartbeats and associations.
pub enum Gossip {
    /// Nodes tell of their pods.
    Presence(Roster),
    /// The hosts of a pair tell of their files.
    Outlines(Comparison),
}

impl Membership {
    /// `port` is the TCP port on which the agents talk.
    pub fn new(engine: &Engine, port: u16) -> Result<Self> {
        let replication_thread = Thread::start("replication")?;
        // The ring of changes is polled by the thread that is current when it is opened.
        let changes = {
            let _current = replication_thread.handle().enter();
            engine.changes()?
        };
        Ok(Self {
            port,
            programmed: engine.programmed(),
            snapshot: engine.snapshot(),
            network: engine.network(),
            pinned_roles: engine.pinned_roles(),
            announced_before: engine.announced_before()?,
            served_before: engine.served_before()?,
            replica: engine.replica(),
            changes,
            replication_thread,
            metrics: ClusterMetrics::default(),
        })
    }

    /// Returns a function that adds this module's series to a scrape.
    pub fn metrics(&self) -> impl Fn(&mut Registry) + use<> {
        let ClusterMetrics { election, peer, replication } = self.metrics.clone();
        move |registry| {
            election.register(registry);
            peer.register(registry);
            replication.register(registry);
        }
    }

    /// When `stopping` turns true, this hands the node's roles over and then drops that receiver.
    pub async fn run(
        self,
        mut config: Latest<CheckedConfig>,
        gossip: Gossip,
        outputs: MembershipOutputs,
        ProberHandle { wanted, holders }: ProberHandle,
        routes_out: watch::Receiver<Arc<RoutesOut>>,
        mut stopping: watch::Receiver<bool>,
    ) -> Result<()> {
        let first = tokio::select! {
            first = config.wait_for(Option::is_some) => first?.as_ref().map(|it| Arc::clone(&it.config)),
            _ = stopping.wait_for(|stopping| *stopping) => None,
        };
        let Some((cluster, first)) = first.and_then(|first| Some((first.cluster.clone()?, first))) else {
            drop(stopping);
            return std::future::pending().await;
        };
        let Self {
            port,
            programmed,
            snapshot,
            network,
            pinned_roles,
            announced_before,
            served_before,
            replica,
            changes,
            replication_thread,
            metrics,
        } = self;
        let heartbeat_thread = Thread::start("heartbeats")?;
        let (cluster, assignment) = (watch::Sender::new(cluster), watch::Sender::default());
        let (progress, copied) = mpsc::channel(256);
        let connector = Connector { port, cluster: cluster.subscribe(), metrics: metrics.peer };
        let elector = Elector::new(
            connector.clone(),
            &first,
            pinned_roles.read(&first)?,
            [announced_before, served_before],
            metrics.election,
        );
        let replication =
            Replication::new(replica, programmed.clone(), assignment.subscribe(), metrics.replication);

        let mut tasks = JoinSet::new();
        let copying = replication_thread.handle().clone();
        tasks.spawn_on(replication.clone().run(changes, connector.clone(), progress), &copying);
        let (heartbeats, mut presence, mut outlines) = (elector.heartbeats(), None, None);
        match gossip {
            Gossip::Presence(roster) => {
                presence = Some(roster.sender());
                tasks.spawn(run_alone(
                    "presence",
                    roster.run(connector.clone(), outputs.picks_backends.subscribe()),
                ))
            }
            Gossip::Outlines(comparison) => {
                tasks.spawn(outlines.insert(comparison).clone().run(connector.clone()))
            }
        };
        let session = move |hello: Hello, reader, writer| {
            let (heartbeats, presence, outlines) = (heartbeats.clone(), presence.clone(), outlines.clone());
            let (replication, copying) = (replication.clone(), copying.clone());
            async move {
                match hello.channel {
                    Channel::Heartbeats => heartbeats.send(&hello.from, writer).await,
                    Channel::Presence => presence.ok_or(Malformed)?.send(writer).await,
                    Channel::Outlines => outlines.ok_or(Malformed)?.send(writer).await,
                    Channel::Replication => {
                        run_on(&copying, async move { replication.serve(reader, writer).await }).await
                    }
                }
            }
        };
        // A closed port tells peers that this agent is restarting, and an open but silent one that it is
        // dead. So the port opens only now that heartbeats can follow at once.
        let serve = async move { peer::serve(peer::listen(port).await?, connector, session).await };
        tasks.spawn_on(serve, heartbeat_thread.handle());
        let inputs =
            ElectorInputs { config, programmed, snapshot, network, copied, holders, routes_out, stopping };
        let apply = move |round: Round| distribute(round, &cluster, &assignment, &wanted, &outputs);
        tasks.spawn(run_alone("election", elector.run(inputs, heartbeat_thread.handle().clone(), apply)));
        tasks.join_next().await.expect("there are tasks")?
    }
}

/// Gives each part its share of the election's result.
fn distribute(
    Round { checked, result, affects_roles }: Round,
    cluster: &watch::Sender<Arc<Cluster>>,
    assignment: &watch::Sender<Assignment>,
    probes: &watch::Sender<Wanted>,
    outputs: &MembershipOutputs,
) {
    if affects_roles {
        if let Some(latest) = &checked.config.cluster {
            replace_if_changed(cluster, Arc::clone(latest));
        }
        let groups = Arc::new(ReplicatedGroups::new(&checked.config, &result.roles));
        let is_catching_up = !result.catching_up.is_empty();
        assignment.send_replace(Assignment { groups, sources: result.sources.clone(), is_catching_up });
        replace_if_changed(&outputs.is_catching_up, is_catching_up);
        replace_if_changed(&outputs.contested, result.contested.clone());
        let wanted = wanted_probes(result, &cluster.borrow());
        replace_if_changed(probes, wanted);
    }
    let is_candidate = !result.status.candidacies.is_empty();
    let picks_each_packet =
        || checked.config.balancers.values().any(|balancer| balancer.picks_without_home());
    replace_if_changed(&outputs.picks_backends, is_candidate || picks_each_packet());
    if result.informed {
        let before = outputs.desired.borrow().clone().unwrap_or_default();
        if !Arc::ptr_eq(&before.roles, &result.roles) {
            log_announced(&before.roles, &result.roles);
        }
        let checked =
            CheckedConfig { config: result.extra_ingress.apply_to(&checked.config), ..checked.clone() };
        replace_if_changed(&outputs.desired, Some(Arc::new(Desired::join(&checked, &result.roles, &before))));
        replace_if_changed(&outputs.routable, Arc::clone(&result.routable));
    }
}

fn wanted_probes(result: &ElectionResult, cluster: &Cluster) -> Wanted {
    let Roles { announced, held_back, .. } = &*result.roles;
    let announced = announced.difference(&result.contested).map(|address| (*address, Purpose::Announced));
    let held_back = held_back.iter().map(|address| (*address, Purpose::HeldBack));
    let witnesses = result.witnesses.values().flatten().map(|address| (*address, Purpose::Witness));
    Wanted {
        addresses: announced.chain(held_back).chain(witnesses).collect(),
        nodes: cluster.nodes.values().flatten().copied().collect(),
        silent_nodes: result
            .missing
            .iter()
            .filter_map(|node| cluster.nodes.get(node))
            .flatten()
            .copied()
            .collect(),
    }
}

fn log_announced(before: &Roles, now: &Roles) {
    let (before, now) = (&before.announced, &now.announced);
    now.difference(before).for_each(|address| info!(%address, "announcing an address"));
    before.difference(now).for_each(|address| info!(%address, "no longer announcing an address"));
}
