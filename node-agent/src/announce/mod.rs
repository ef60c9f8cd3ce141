//! Tells the network which addresses this node takes.
//!
//! [`Announcer`] does so by ARP and NDP, and [`RouteAnnouncer`] by host routes. Both follow what the engine has
//! programmed. [`ulb_core::announce`] has their decisions.

mod bfd;
mod bgp;
mod gate;
mod layer2;
mod routes;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use tokio::sync::watch;
use tokio::time::sleep_until;
use ulb_core::announce::Announcing;
use ulb_core::announce::probes::Conflicts;
use ulb_core::programmed::Programmed;

pub use self::gate::{Gate, allow_all_routes};
use self::layer2::Layer2;
pub use self::layer2::prober::{Holders, Prober, ProberHandle};
pub use self::routes::RouteAnnouncer;
use crate::channel::{Latest, replace_if_changed};
use crate::engine::Snapshot;

pub struct Announcer {
    pub snapshot: watch::Receiver<Arc<Snapshot>>,
    pub programmed: Latest<Programmed>,
    /// The addresses that another node announces too.
    pub contested: watch::Receiver<BTreeSet<IpAddr>>,
    /// From the [`Prober`].
    pub conflicts: watch::Receiver<Conflicts>,
    /// The output.
    pub announced: watch::Sender<Announcing>,
}

impl Announcer {
    pub async fn run(mut self) -> Result<()> {
        // Until then the snapshot is blank, and what an earlier agent set up must stay.
        self.programmed.wait_for(Option::is_some).await?;
        let mut layer2 = Layer2::new()?;
        let (mut last, mut last_conflicts) = (Arc::<Snapshot>::default(), Conflicts::new());
        loop {
            let programmed = self.programmed.borrow_and_update().clone().unwrap_or_default();
            let snapshot = self.snapshot.borrow_and_update().clone();
            let contested = self.contested.borrow_and_update().clone();
            let next = layer2.update(&snapshot, &programmed.uplinks, contested).await?;

            let conflicts = self.conflicts.borrow_and_update().clone();
            if (&last.needs.announced, &last_conflicts) != (&snapshot.needs.announced, &conflicts)
                || Announcing::depends_on_change(&last.placed, &snapshot.placed)
            {
                replace_if_changed(
                    &self.announced,
                    Announcing::new(&snapshot.placed, &snapshot.needs, &conflicts),
                );
            }
            (last, last_conflicts) = (snapshot, conflicts);
            tokio::select! {
                changed = self.snapshot.changed() => changed?,
                changed = self.programmed.changed() => changed?,
                Ok(()) = self.contested.changed() => {}
                Ok(()) = self.conflicts.changed() => {}
                () = sleep_until(next.unwrap_or_else(Instant::now).into()), if next.is_some() => {}
            }
        }
    }
}
