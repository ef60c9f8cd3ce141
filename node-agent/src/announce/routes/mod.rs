//! Announcing by host routes: works out this node's routes, and gives them to the BGP speaker and the kernel.

mod table;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use tokio::sync::watch;
use tokio::time::sleep_until;
use ulb_core::announce::bgp::SessionStatus;
use ulb_core::announce::routes::{RouteStatus, Routes, RoutesOut};
use ulb_core::desired::{Config, Routable};

use self::table::KernelTable;
use super::bgp::Speaker;
use crate::channel::{Latest, replace_if_changed};
use crate::engine::{Engine, Snapshot};
use crate::thread::run_alone;

pub struct RouteAnnouncer {
    config: Latest<Config>,
    routable: watch::Receiver<Arc<Routable>>,
    snapshot: watch::Receiver<Arc<Snapshot>>,
    table: u32,
    served_before: BTreeSet<IpAddr>,
    routes: watch::Sender<Arc<Routes>>,
    out: watch::Sender<Arc<RoutesOut>>,
    status: watch::Sender<Arc<RouteStatus>>,
    speaker: Speaker,
}

impl RouteAnnouncer {
    /// Call this before the engine runs. `table` is the kernel table for `announce.mode: Route`.
    pub fn new(
        engine: &Engine,
        config: Latest<Config>,
        routable: watch::Receiver<Arc<Routable>>,
        table: u32,
        stopping: watch::Receiver<bool>,
    ) -> Result<Self> {
        let (routes, served_before) = (watch::Sender::default(), engine.served_before()?);
        let speaker = Speaker {
            config: config.clone(),
            routes: routes.subscribe(),
            network: engine.network(),
            was_forwarding: !served_before.is_empty(),
            stopping,
            sessions: watch::Sender::default(),
        };
        let (snapshot, (out, status)) = (engine.snapshot(), Default::default());
        Ok(Self { config, routable, snapshot, table, served_before, routes, out, status, speaker })
    }

    pub fn sessions(&self) -> watch::Receiver<Arc<Vec<SessionStatus>>> {
        self.speaker.sessions.subscribe()
    }

    pub fn routes_out(&self) -> watch::Receiver<Arc<RoutesOut>> {
        self.out.subscribe()
    }

    /// For the verbs and the metrics.
    pub fn status(&self) -> watch::Receiver<Arc<RouteStatus>> {
        self.status.subscribe()
    }

    pub async fn run(self) -> Result<()> {
        let mut sessions = self.sessions();
        let Self {
            mut config,
            mut routable,
            mut snapshot,
            table: table_id,
            served_before,
            routes,
            out,
            status,
            speaker,
        } = self;
        let follow = async move {
            let mut table = KernelTable::open(table_id, served_before).await?;
            loop {
                // The snapshot is read last, so that it has every balancer that `routable` has taken into account.
                let routable_now = routable.borrow_and_update().clone();
                let peers = config.borrow_and_update().as_ref().map(|it| Arc::clone(&it.bgp_peers));
                let snapshot_now = snapshot.borrow_and_update().clone();
                let mut balancers: Vec<_> = snapshot_now.placed.values().map(|it| &*it.balancer).collect();
                if balancers.iter().all(|balancer| balancer.routing.is_none()) {
                    balancers.clear();
                }
                let peers: Vec<_> = peers.iter().flat_map(|all| all.keys()).map(String::as_str).collect();
                let wanted = Arc::new(Routes::new(&balancers, &routable_now, &peers));
                replace_if_changed(&routes, Arc::clone(&wanted));

                let in_kernel = table.update(&wanted, &snapshot_now.network).await;
                let sessions_now = sessions.borrow_and_update().clone();
                let out_now = Arc::new(RoutesOut::new(&balancers, &sessions_now, in_kernel));
                replace_if_changed(&out, Arc::clone(&out_now));
                status.send_replace(Arc::new(RouteStatus {
                    wanted,
                    out: out_now,
                    sessions: sessions_now,
                    table: table_id,
                    table_problem: table.problem(),
                }));
                tokio::select! {
                    changed = snapshot.changed() => changed?,
                    Ok(()) = routable.changed() => {}
                    Ok(()) = config.changed() => {}
                    Ok(()) = sessions.changed() => {}
                    () = sleep_until(table.next_repair()), if table.is_in_use() => {}
                }
            }
        };
        let both: Result<((), ())> =
            tokio::try_join!(run_alone("routes", follow), run_alone("bgp", speaker.run()));
        both.map(drop)
    }
}
