//! Keeps the kernel in step with the desired state and the host's network.

mod attach;
mod changes;
mod inspector;
mod outcomes;
mod reconcile;
mod succession;
mod sweep;
mod tracer;
mod upkeep;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use tokio::sync::watch;
use tokio::time::MissedTickBehavior;
use ulb_core::desired::Desired;
use ulb_core::network::Network;
use ulb_core::programmed::Programmed;

pub use self::attach::XdpChoice;
pub use self::changes::Changes;
pub use self::inspector::{Association, Inspector, Snapshot};
use self::reconcile::Reconciler;
pub use self::tracer::{Subscription, Tracer};
use crate::dataplane::{self, Dataplane, Pins};
pub use crate::dataplane::{Sizes, mount_bpffs};
use crate::heap;
use crate::netlink::Netlink;

#[derive(Clone, Debug)]
pub struct Settings {
    /// Where clients' packets arrive. With none, the routes decide.
    pub interfaces: Vec<String>,
    pub xdp_mode: XdpChoice,
    pub pin_dir: PathBuf,
    pub sizes: Sizes,
    /// `None` on a single host.
    pub hand_off_port: Option<u16>,
}

pub struct Engine {
    reconciler: Reconciler,
    network: watch::Receiver<Arc<Network>>,
    tracer: Tracer,
}

impl Engine {
    /// Loads the programs. What an earlier agent left keeps running, untouched until [`Self::run`]
    /// has a desired state.
    pub async fn start(settings: Settings) -> Result<Self> {
        let dataplane = Dataplane::open(&settings.pin_dir, &settings.sizes)?;
        // Loading took some 10 MB for a moment, which glibc would keep for good.
        heap::trim();
        let tracer = Tracer::start(Arc::clone(&dataplane.maps), dataplane.trace_ring()?)?;
        let netlink = Netlink::connect()?;
        let network = netlink.watch().await?;
        Ok(Self { reconciler: Reconciler::new(settings, dataplane, netlink).await?, network, tracer })
    }

    /// `None` until the first desired state has been tried.
    pub fn programmed(&self) -> watch::Receiver<Option<Arc<Programmed>>> {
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
        self.reconciler.inspector()
    }

    /// Runs until the source ends. Dropping it at any moment leaves the data plane forwarding.
    pub async fn run(mut self, mut desired: watch::Receiver<Option<Arc<Desired>>>) -> Result<()> {
        let mut seconds = tokio::time::interval(Duration::from_secs(1));
        seconds.set_missed_tick_behavior(MissedTickBehavior::Delay);
        desired.mark_changed();
        loop {
            let due = tokio::select! {
                changed = desired.changed() => match changed {
                    Ok(()) => true,
                    Err(_) => return Ok(()),
                },
                changed = self.network.changed() => changed.map(|()| true)?,
                due = self.reconciler.swept() => due,
                _ = seconds.tick() => {
                    self.tracer.refill();
                    self.reconciler.each_second(now(), Instant::now())
                }
            };
            if !due {
                continue;
            }
            let (wanted, network) =
                (desired.borrow_and_update().clone(), self.network.borrow_and_update().clone());
            if let Some(wanted) = wanted {
                self.reconciler.reconcile(&wanted, &network).await;
            }
        }
    }
}

fn now() -> u32 {
    ulb_layout::table::tick(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs())
}

/// Removes all that an agent put on this host. It refuses while an agent runs.
pub async fn cleanup(pin_dir: &Path) -> Result<()> {
    let pins = pin_dir.exists().then(|| Pins::lock(pin_dir)).transpose()?;
    // The device goes first: without its hook, it would let any sender past the host's firewall.
    let netlink = Netlink::connect()?;
    netlink.remove_hand_off_device().await?;
    pins.map_or(Ok(()), dataplane::remove)?;
    netlink.keep_solicited_groups(Vec::new()).await?;
    netlink.keep_neighbours(&Default::default()).await
}
