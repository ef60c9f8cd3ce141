//! Keeps the kernel in step with the desired state and the host's network.

mod attach;
mod entry;
mod growth;
mod handles;
mod held;
mod ids;
pub mod learned_ids;
mod level;
mod migration;
mod precedence;
mod reconcile;
mod redirects;
mod resizer;
mod results;
mod settings;
mod snapshot;
pub mod snat;
pub mod sweep;
mod transfer;
mod upkeep;
mod veths;
mod xdp;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::{broadcast, watch};
use tokio::task::JoinSet;
use tokio::time::MissedTickBehavior;
use ulb_core::desired::Desired;
use ulb_core::network::Network;
use ulb_core::portable::Association;
use ulb_core::programmed::Programmed;
use ulb_core::room::associations_of;
use ulb_layout::GroupId;

pub use self::entry::TableEntry;
pub use self::handles::{
    Changes, Counters, Forgetter, Importer, Inspector, PinnedRoles, Replica, Subscription, Tracer,
};
use self::level::{Ledger, Surveyor};
pub use self::level::{Moved, Rebalancer};
use self::reconcile::{Fill, Reconciler};
use self::resizer::Resizer;
pub use self::settings::EngineSettings;
pub use self::snapshot::Snapshot;
pub use self::xdp::XdpChoice;
use crate::channel::Latest;
use crate::dataplane::{self, Dataplane, Maps, Pins};
pub use crate::dataplane::{Sizes, mount_bpffs};
use crate::netlink::Netlink;
use crate::{clock, heap, thread};

pub struct Engine {
    reconciler: Reconciler,
    resizer: Resizer,
    network: watch::Receiver<Arc<Network>>,
    tracer: Tracer,
    forgotten: broadcast::Sender<Arc<[Association]>>,
    moved: broadcast::Sender<Arc<[Moved]>>,
    ledger: Ledger,
    skews: watch::Sender<BTreeMap<GroupId, f64>>,
}

impl Engine {
    /// Loads the programs. What an earlier agent left keeps running, untouched until [`Self::run`]
    /// has a desired state.
    pub async fn start(settings: EngineSettings) -> Result<Self> {
        let mut dataplane =
            Dataplane::open_for(&settings.pin_dir, &settings.sizes, settings.demand.as_ref())?;
        // Loading took some 10 MB for a moment, which glibc would keep for good.
        heap::trim();
        let tracer = Tracer::start(Arc::clone(&dataplane.maps), dataplane.trace_ring()?)?;
        let netlink = Netlink::connect()?;
        // On a single host, ulb changes no sysctl.
        if settings.hand_off_port.is_some() {
            netlink.accept_local_on_loopback().await?;
        }
        let network = netlink.watch().await?;
        let resizer = Resizer::new(Arc::clone(&dataplane.maps));
        resizer.resume(&mut dataplane, &network.borrow().clone())?;
        // This many batches hold all of the largest table.
        let forgotten = broadcast::Sender::new(1024);
        let held = settings.hand_off_port.map(|_| dataplane.held_ring()).transpose()?;
        let reconciler = Reconciler::new(settings, dataplane, netlink).await?;
        let (moved, (ledger, skews)) = (broadcast::Sender::new(256), Default::default());
        let engine = Self { reconciler, resizer, network, tracer, forgotten, moved, ledger, skews };
        held.map_or(Ok(()), |ring| held::start(ring, engine.inspector()))?;
        Ok(engine)
    }

    /// Whether an earlier agent got as far as forwarding, so that the tables have its associations.
    pub fn has_predecessor(&self) -> bool {
        let dataplane = &self.reconciler.dataplane;
        dataplane.links.places().next().is_some() || !dataplane.old_maps.is_empty()
    }

    /// `fill` runs once the maps have their first config, and before any packet can get a new pick.
    pub fn fill_before_attaching(&mut self, fill: Fill) {
        self.reconciler.fill = Some(fill);
    }

    /// Makes the tables large enough for these clients before the first plan.
    pub fn expect_clients(&mut self, clients: impl Iterator<Item = IpAddr>) {
        clients.for_each(|client| self.resizer.expected[associations_of(client.is_ipv4()) as usize] += 1);
    }

    /// `None` until the first desired state has been tried.
    pub fn programmed(&self) -> Latest<Programmed> {
        self.reconciler.programmed()
    }

    pub fn tracer(&self) -> Tracer {
        self.tracer.clone()
    }

    /// Has the programs report changed associations from now on. Only one may exist.
    pub fn changes(&self) -> Result<Changes> {
        let dataplane = &self.reconciler.dataplane;
        Changes::start(Arc::clone(&dataplane.maps), dataplane.changes_ring()?)
    }

    pub fn network(&self) -> watch::Receiver<Arc<Network>> {
        self.network.clone()
    }

    pub fn inspector(&self) -> Inspector {
        Inspector { maps: self.maps(), ids: self.reconciler.ids.clone(), snapshot: self.snapshot() }
    }

    pub fn snapshot(&self) -> watch::Receiver<Arc<Snapshot>> {
        self.reconciler.snapshot()
    }

    pub fn counters(&self) -> Counters {
        Counters(self.maps())
    }

    /// By group, as of the last sweep.
    pub fn port_usage(&self) -> watch::Receiver<BTreeMap<GroupId, snat::PortUsage>> {
        self.reconciler.ports.usage.subscribe()
    }

    pub fn importer(&self) -> Importer {
        Importer {
            merger: Arc::clone(&self.reconciler.merger),
            ids: self.reconciler.ids.clone(),
            maps: self.maps(),
            growth: Arc::clone(&self.resizer.growth),
        }
    }

    pub fn forgetter(&self) -> Forgetter {
        let (sweeper, ids) = (Arc::clone(&self.reconciler.sweeper), self.reconciler.ids.clone());
        Forgetter { sweeper, ids, forgotten: self.forgotten.clone() }
    }

    pub fn replica(&self) -> Replica {
        let Forgetter { sweeper, forgotten, .. } = self.forgetter();
        Replica {
            inspector: self.inspector(),
            importer: self.importer(),
            sweeper,
            forgotten,
            moved: self.moved.clone(),
        }
    }

    pub fn rebalancer(&self) -> Rebalancer {
        Rebalancer::new(self.replica(), self.ledger.clone())
    }

    /// By group, as of the last count. See [`ulb_core::level::FairShares::skew`].
    pub fn skews(&self) -> watch::Receiver<BTreeMap<GroupId, f64>> {
        self.skews.subscribe()
    }

    pub fn pinned_roles(&self) -> PinnedRoles {
        PinnedRoles { maps: self.maps(), ids: self.reconciler.ids.clone() }
    }

    fn maps(&self) -> Arc<Maps> {
        Arc::clone(&self.reconciler.dataplane.maps)
    }

    /// Runs until the source ends. Dropping it at any moment leaves the data plane forwarding.
    pub async fn run(mut self, mut desired: Latest<Desired>) -> Result<()> {
        let mut seconds = tokio::time::interval(Duration::from_secs(1));
        seconds.set_missed_tick_behavior(MissedTickBehavior::Delay);
        desired.mark_changed();
        let mut surveyor = JoinSet::new();
        surveyor.spawn(Surveyor::new(self.rebalancer(), self.skews.clone()).run());
        let mut growth =
            std::pin::pin!(thread::run_alone("growth", Arc::clone(&self.resizer.growth).watch()));
        loop {
            let due = tokio::select! {
                changed = desired.changed() => match changed {
                    Ok(()) => true,
                    Err(_) => return Ok(()),
                },
                changed = self.network.changed() => changed.map(|()| true)?,
                Some(ended) = surveyor.join_next() => match ended?? {},
                due = self.reconciler.swept() => due,
                ended = &mut growth => return ended,
                () = self.resizer.due() => {
                    let network = self.network.borrow().clone();
                    self.resizer.advance(&mut self.reconciler.dataplane, &network);
                    self.reconciler.follow_resize(self.resizer.problem())
                }
                _ = seconds.tick() => {
                    self.resizer.each_second(&self.reconciler.dataplane);
                    self.tracer.refill();
                    self.reconciler.each_second(clock::tick(), Instant::now())
                }
            };
            if !due {
                continue;
            }
            let (wanted, network) =
                (desired.borrow_and_update().clone(), self.network.borrow_and_update().clone());
            if let Some(wanted) = wanted {
                let has_waited =
                    self.resizer.make_room(&mut self.reconciler.dataplane, &wanted, &network).await?;
                self.reconciler.follow_resize(self.resizer.problem());
                // The node's roles may be seconds old by now.
                if has_waited && desired.has_changed().unwrap_or(false) {
                    continue;
                }
                self.reconciler.reconcile(&wanted, &network).await;
            }
        }
    }
}

/// Removes all that an agent put on this host. It fails while an agent runs.
pub async fn cleanup(pin_dir: &Path) -> Result<()> {
    let pins = pin_dir.exists().then(|| Pins::lock(pin_dir)).transpose()?;
    let netlink = Netlink::connect()?;
    for route in netlink.host_routes().await?.into_iter().rev() {
        netlink.remove_host_route(route).await?;
    }
    // The device goes before the programs: without its hook, it would let any sender past the host's firewall.
    netlink.remove_hand_off_device().await?;
    pins.map_or(Ok(()), dataplane::remove)?;
    netlink.keep_solicited_groups(Vec::new()).await?;
    netlink.keep_neighbours(&Default::default()).await
}
