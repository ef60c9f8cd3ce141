//! The election's event loop.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use ulb_core::announce::probes::{Holder, free};
use ulb_core::announce::routes::RoutesOut;
use ulb_core::desired::{CheckedConfig, Config, Roles};
use ulb_core::election::{Election, ElectionResult, ReadinessTracker};
use ulb_core::network::Network;
use ulb_core::peer::Copied;
use ulb_core::programmed::Programmed;

use super::heartbeats::{HeartbeatEvent, Heartbeats};
use super::metrics::ElectionMetrics;
use crate::announce::Holders;
use crate::channel::{Latest, constant};
use crate::engine::Snapshot;
use crate::peer::{Connector, PeerTasks};

/// How long a stopping agent runs on after its handover, so that the new roles reach the maps and the
/// last associations reach the peers.
const LINGER: Duration = Duration::from_millis(300);

pub struct ElectorInputs {
    pub config: Latest<CheckedConfig>,
    /// This and the next two say whether this node can serve each balancer.
    pub programmed: Latest<Programmed>,
    pub snapshot: watch::Receiver<Arc<Snapshot>>,
    pub network: watch::Receiver<Arc<Network>>,
    /// A node takes a role only once it has copied its peers' associations.
    pub copied: mpsc::Receiver<Copied>,
    /// Who answers for the addresses that the result holds back, or names as witnesses.
    pub holders: mpsc::Receiver<Holders>,
    pub routes_out: watch::Receiver<Arc<RoutesOut>>,
    /// When this turns true, the elector hands its roles over and then drops the receiver.
    pub stopping: watch::Receiver<bool>,
}

/// A result, and the config that it is for. The two must be applied together: a balancer that is
/// programmed without its roles takes this node for its only home.
pub struct Round<'a> {
    pub checked: &'a CheckedConfig,
    pub result: &'a ElectionResult,
    /// False if nothing has changed that matters to elections or replication.
    pub affects_roles: bool,
}

pub struct Elector {
    election: Election,
    heartbeats: Heartbeats,
    events: mpsc::UnboundedReceiver<(Instant, HeartbeatEvent)>,
    /// The time of the last event.
    now: Instant,
    result: watch::Sender<Arc<ElectionResult>>,
    metrics: ElectionMetrics,
}

impl Elector {
    /// `inherited` holds the roles that an earlier agent left in the maps, and how long ago it ended.
    pub fn new(
        connector: Connector,
        config: &Config,
        inherited: (Roles, Duration),
        [announced_before, served_before]: [BTreeSet<IpAddr>; 2],
        metrics: ElectionMetrics,
    ) -> Self {
        let (this_node, (roles, away)) = (connector.cluster.borrow().this_node.clone(), inherited);
        let now = Instant::now();
        let mut election = Election::new(this_node, roles, away, now);
        // The first step comes before any heartbeat, because a blank status would give up those roles.
        election.configure(config);
        election.admit(announced_before);
        election.inherit_routes(served_before);
        election.step(now);
        let result = watch::Sender::new(Arc::new(election.result().clone()));
        let (sender, events) = mpsc::unbounded_channel();
        let heartbeats = Heartbeats { connector, result: result.subscribe(), events: sender };
        Self { election, heartbeats, events, now, result, metrics }
    }

    pub fn heartbeats(&self) -> Heartbeats {
        self.heartbeats.clone()
    }

    /// Calls `apply` whenever the config or the result has changed. It listens to peers on `heartbeat_thread`.
    pub async fn run(
        mut self,
        inputs: ElectorInputs,
        heartbeat_thread: Handle,
        mut apply: impl FnMut(Round),
    ) -> Result<()> {
        let ElectorInputs {
            mut config,
            mut programmed,
            snapshot,
            mut network,
            mut copied,
            mut holders,
            mut routes_out,
            mut stopping,
        } = inputs;
        let (mut listeners, mut clock) = (PeerTasks::new(), JoinSet::new());
        clock.spawn_on(self.heartbeats().tick(), &heartbeat_thread);
        let (mut checked, mut tracker) = (Arc::<CheckedConfig>::default(), ReadinessTracker::default());
        let (mut node_changed, mut is_stopping, mut last_needed) = (true, false, Instant::now());
        loop {
            let now = Instant::now();
            let before =
                std::mem::replace(&mut checked, config.borrow_and_update().clone().unwrap_or_default());
            let is_new = !Arc::ptr_eq(&before, &checked);
            let reconfigured = is_new && checked.config.affects_roles(&before.config);
            if reconfigured {
                self.election.configure(&checked.config);
            }
            if std::mem::take(&mut node_changed) || reconfigured {
                let (programmed, network) =
                    (programmed.borrow_and_update().clone(), network.borrow_and_update().clone());
                let placed = &snapshot.borrow().clone().placed;
                let readiness = tracker.update(&checked.config, programmed.as_deref(), placed, &network);
                self.election.set_readiness(readiness, self.now);
            }
            self.drain(&mut copied, &mut holders);

            let affects_roles = self.election.step(self.now) || reconfigured;
            let result = self.election.result();
            if affects_roles || is_new {
                apply(Round { checked: &checked, result, affects_roles });
            }
            if affects_roles {
                self.metrics.set_peers(result);
                self.result.send_replace(Arc::new(result.clone()));
                let _current = heartbeat_thread.enter();
                listeners.keep(result.watched.keys().cloned(), |peer| {
                    self.heartbeats.clone().listen(peer.clone())
                });
            }

            if !is_stopping || result.replaceable {
                last_needed = now;
            } else if now - last_needed >= LINGER {
                // This drops the real receiver, which lets the agent end.
                stopping = constant(true);
            }
            tokio::select! {
                changed = config.changed() => changed?,
                changed = programmed.changed() => node_changed = changed.map(|()| true)?,
                changed = network.changed() => node_changed = changed.map(|()| true)?,
                Ok(()) = routes_out.changed() => self.election.set_routes_out(&routes_out.borrow_and_update().addresses),
                Some(event) = self.events.recv() => self.note(event),
                Some(progress) = copied.recv() => self.election.note_copied(progress),
                Some(round) = holders.recv() => self.note_probes(&round),
                Ok(()) = stopping.changed(), if !is_stopping => {
                    is_stopping = true;
                    self.election.stop();
                }
                error = listeners.crashed() => return Err(error.into()),
            }
        }
    }

    /// Takes all events that have arrived, so that one step decides on them together.
    fn drain(&mut self, copied: &mut mpsc::Receiver<Copied>, holders: &mut mpsc::Receiver<Holders>) {
        while let Ok(event) = self.events.try_recv() {
            self.note(event);
        }
        while let Ok(progress) = copied.try_recv() {
            self.election.note_copied(progress);
        }
        while let Ok(round) = holders.try_recv() {
            self.note_probes(&round);
        }
    }

    fn note_probes(&mut self, holders: &Holders) {
        self.election.admit(free(holders));
        for (address, holder) in holders {
            self.election.note_witness(*address, *holder != Holder::Nobody, self.now);
        }
    }

    fn note(&mut self, (at, event): (Instant, HeartbeatEvent)) {
        self.now = at;
        match event {
            HeartbeatEvent::Heard(peer, status) => self.election.hear(&peer, &status, at),
            HeartbeatEvent::PortClosed(peer) => self.election.note_closed_port(&peer, at),
            HeartbeatEvent::Tick => self.election.tick(at),
        }
    }
}
