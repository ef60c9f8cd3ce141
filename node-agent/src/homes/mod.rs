//! The agents' talk with each other: elections, and copies of associations. And the announcing of
//! addresses that follows from it. [`ulb_core::homes`] makes the decisions.

pub mod announce;
mod elect;
mod feed;
mod follow;
mod frames;
mod heartbeats;
mod inherit;
mod link;
mod metrics;
mod server;
mod store;
mod strangers;
mod tls;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use tokio::sync::{Mutex, mpsc, watch};
use tokio::task::JoinSet;
use ulb_core::desired::{Cluster, Desired};
use ulb_core::homes::{BalancerId, Election, Outcome, Status};
use ulb_core::network::Network;
use ulb_core::programmed::Programmed;

pub use self::metrics::Metrics;
use self::store::Store;
use crate::engine::{Changes, Engine, Inspector};
use crate::source::Publisher;

type Latest<T> = watch::Receiver<Option<Arc<T>>>;

/// The stage between a cluster's source and the engine, which fills in the roles.
pub struct Homes {
    port: u16,
    inspector: Inspector,
    changes: Changes,
    programmed: Latest<Programmed>,
    network: watch::Receiver<Arc<Network>>,
    outcome: watch::Sender<Arc<Outcome>>,
    metrics: Metrics,
}

/// What the tasks share.
struct Node {
    name: String,
    port: u16,
    cluster: watch::Receiver<Arc<Cluster>>,
    outcome: watch::Receiver<Arc<Outcome>>,
    programmed: Latest<Programmed>,
    events: mpsc::Sender<(String, Event)>,
    store: Arc<Store>,
    /// Catch-ups take turns, so that each leaves little for the next.
    turn: Mutex<()>,
    metrics: Metrics,
}

/// News of a peer, for the election.
enum Event {
    Heard(Arc<Status>),
    Refused,
    Copied { epoch: u64, balancers: BTreeSet<BalancerId> },
}

impl Node {
    async fn tell(&self, peer: &str, event: Event) {
        // Without an election the agent is ending.
        let _ = self.events.send((peer.to_owned(), event)).await;
    }
}

impl Homes {
    /// Listens on the TCP port `port`, once there is a desired state.
    pub fn new(engine: &Engine, port: u16) -> Result<Self> {
        Ok(Self {
            port,
            inspector: engine.inspector(),
            changes: engine.changes()?,
            programmed: engine.programmed(),
            network: engine.network(),
            outcome: watch::Sender::default(),
            metrics: Metrics::default(),
        })
    }

    pub fn metrics(&self) -> Metrics {
        self.metrics.clone()
    }

    pub fn outcome(&self) -> watch::Receiver<Arc<Outcome>> {
        self.outcome.subscribe()
    }

    /// Publishes each desired state with its roles. When `stopping` turns true, it hands those over
    /// and then drops that receiver.
    pub async fn run(
        self,
        mut desired: Latest<Desired>,
        publisher: Publisher,
        mut stopping: watch::Receiver<bool>,
    ) -> Result<()> {
        let first = tokio::select! {
            first = desired.wait_for(Option::is_some) => first?.clone(),
            _ = stopping.wait_for(|stopping| *stopping) => None,
        };
        let Some((first, cluster)) =
            first.and_then(|first| Some((Arc::clone(&first), first.cluster.clone()?)))
        else {
            drop(stopping);
            return std::future::pending().await;
        };
        // Until now the kernel has refused peers, who take that for an agent that is on its way back.
        let listener = server::listen(self.port).await?;
        let (events, inbox) = mpsc::channel(256);
        let (clusters, cluster) = watch::channel(cluster);
        let name = cluster.borrow().this_node.clone();
        let node = Arc::new(Node {
            name,
            port: self.port,
            cluster,
            outcome: self.outcome.subscribe(),
            programmed: self.programmed,
            events,
            store: Arc::new(Store::new(self.inspector.clone(), self.metrics.clone())),
            turn: Mutex::new(()),
            metrics: self.metrics,
        });

        let mut tasks = JoinSet::new();
        tasks.spawn(feed::read_changes(Arc::clone(&node), self.changes));
        tasks.spawn(feed::read_removals(Arc::clone(&node), self.inspector.forgotten()));
        tasks.spawn(follow::retry(Arc::clone(&node)));
        let (roles, away) = inherit::read(&self.inspector, &first)?;
        let mut election = Election::new(node.name.clone(), roles, away, Instant::now());
        election.configure(&first);
        election.step(Instant::now());
        // Before any peer can ask: a blank status would give up the inherited roles.
        self.outcome.send_replace(Arc::new(election.outcome().clone()));
        tasks.spawn(server::serve(Arc::clone(&node), listener));
        let inputs = elect::Inputs { desired, network: self.network, inbox, stopping };
        tasks.spawn(elect::run(
            node,
            election,
            inputs,
            elect::Outputs { publisher, clusters, outcome: self.outcome },
        ));
        tasks.join_next().await.expect("there are tasks")?
    }
}

fn replace_if_changed<T: PartialEq>(sender: &watch::Sender<T>, new: T) -> bool {
    sender.send_if_modified(|old| std::mem::replace(old, new) != *old)
}

/// A single host holds no election, so this never changes.
pub fn no_outcome() -> watch::Receiver<Arc<Outcome>> {
    watch::channel(Arc::default()).1
}
