//! A single host's stand-in for the election: it holds new addresses back until they are found free.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use tokio::sync::watch;
use ulb_core::announce::gate::Admitted;
use ulb_core::announce::probes::free;
use ulb_core::desired::{CheckedConfig, Desired, Routable};
use ulb_core::network::Network;
use ulb_core::programmed::Programmed;

use super::ProberHandle;
use crate::channel::{Latest, Publisher, replace_if_changed};
use crate::engine::{Engine, Snapshot};

pub struct Gate {
    admitted: Admitted,
    prober: ProberHandle,
    snapshot: watch::Receiver<Arc<Snapshot>>,
    network: watch::Receiver<Arc<Network>>,
}

impl Gate {
    /// With `force`, no address is held back.
    pub fn new(engine: &Engine, prober: ProberHandle, force: bool) -> Result<Self> {
        let admitted = Admitted { addresses: engine.announced_before()?, force };
        Ok(Self { admitted, prober, snapshot: engine.snapshot(), network: engine.network() })
    }

    /// Passes the checked config on to the engine, until the source ends.
    pub async fn run(
        mut self,
        mut checked: Latest<CheckedConfig>,
        desired: Publisher<Desired>,
    ) -> Result<()> {
        let mut is_reloaded = true;
        loop {
            let latest = {
                let latest = checked.borrow_and_update();
                // A reload may have come together with the event that woke the loop.
                is_reloaded |= latest.has_changed();
                latest.clone()
            };
            if let Some(latest) = latest {
                let snapshot = self.snapshot.borrow().clone();
                // A refused config leaves the last good one announced, and going back to that is no change.
                let announced: BTreeSet<IpAddr> =
                    snapshot.needs.announced.iter().map(|(_, it)| *it).collect();
                self.admitted.addresses.extend(announced);
                let (roles, wanted) = self.admitted.decide(&latest.config, &self.network.borrow_and_update());
                let previous = desired.borrow().clone().unwrap_or_default();
                // Even an unchanged config wakes the engine, so that a reload retries a failed attachment at once.
                if is_reloaded || *previous.roles != roles {
                    desired.send_replace(Some(Arc::new(Desired::join(&latest, &Arc::new(roles), &previous))));
                }
                replace_if_changed(&self.prober.wanted, wanted);
            }
            is_reloaded = tokio::select! {
                changed = checked.changed() => if changed.is_ok() { true } else { return Ok(()) },
                changed = self.network.changed() => changed.map(|()| false)?,
                Some(holders) = self.prober.holders.recv() => {
                    self.admitted.addresses.extend(free(&holders));
                    false
                }
            };
        }
    }
}

/// A single host has nobody to catch up with. It may announce a route for each address that it has programmed, for as
/// long as any uplink takes packets.
pub async fn allow_all_routes(
    mut snapshot: watch::Receiver<Arc<Snapshot>>,
    mut programmed: Latest<Programmed>,
    routable: watch::Sender<Arc<Routable>>,
) -> Result<()> {
    loop {
        let is_working = programmed.borrow_and_update().as_ref().map(|it| !it.uplinks.is_empty());
        let latest = snapshot.borrow_and_update().clone();
        let routed =
            latest.placed.values().filter(|it| it.balancer.routing.is_some() && is_working == Some(true));
        let addresses = routed.flat_map(|it| &it.balancer.vips).map(|vip| vip.address).collect();
        replace_if_changed(&routable, Arc::new(Routable { addresses, is_complete: is_working.is_some() }));
        tokio::select! {
            changed = snapshot.changed() => changed?,
            changed = programmed.changed() => changed?,
        }
    }
}
