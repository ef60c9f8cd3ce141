//! Starts, updates and ends a task for each session.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tracing::info;
use ulb_core::announce::bgp::{Endpoint, Identity, SessionStatus, Targets, Unusable};
use ulb_core::announce::routes::Routes;
use ulb_core::desired::BgpPeer;
use ulb_core::network::Network;

use super::detector::Detector;
use super::statuses::{self, Reporter};
use super::task::{Inputs, Order, Task};
use crate::announce::bfd::Bfd;

pub struct Sessions {
    /// Whether an earlier agent's programs were forwarding when this one started.
    is_successor: bool,
    bfd: Bfd,
    tasks: JoinSet<Result<()>>,
    /// A removed session stays until its task has ended, and only then can another take its router.
    orders: BTreeMap<Endpoint, watch::Sender<Order>>,
    reports: watch::Sender<BTreeMap<Endpoint, SessionStatus>>,
    reported: watch::Receiver<BTreeMap<Endpoint, SessionStatus>>,
    unusable: BTreeMap<Unusable, SessionStatus>,
}

#[derive(PartialEq, Eq)]
pub enum Change {
    Status,
    /// It calls for [`Sessions::update`].
    Plan,
}

impl Sessions {
    pub fn new(is_successor: bool) -> Self {
        let (reports, reported) = watch::channel(BTreeMap::new());
        let (tasks, orders, unusable) = Default::default();
        Self { is_successor, bfd: Bfd::default(), tasks, orders, reports, reported, unusable }
    }

    pub fn update(
        &mut self,
        peers: &BTreeMap<String, BgpPeer>,
        routes: &Routes,
        identity: &Identity,
        network: &Arc<Network>,
    ) {
        let Targets { sessions, unusable } = Targets::new(peers, network);
        self.unusable = statuses::without_session(unusable, std::mem::take(&mut self.unusable), network);
        self.orders.retain(|_, orders| !orders.is_closed());
        self.reports.send_modify(|reports| reports.retain(|endpoint, _| self.orders.contains_key(endpoint)));
        for (endpoint, orders) in self.orders.iter().filter(|(endpoint, _)| !sessions.contains_key(endpoint))
        {
            if let Order::Run(inputs) = orders.send_replace(Order::Remove) {
                info!(peer = inputs.target.name, address = %endpoint.address, "the BGP session is removed");
            }
        }
        for (endpoint, target) in sessions {
            let inputs = Arc::new(Inputs {
                routes: routes.bgp.get(&target.name).cloned(),
                is_complete: routes.is_complete,
                target,
                identity: identity.clone(),
                network: network.clone(),
            });
            match self.orders.get(&endpoint) {
                Some(orders) if is_running(orders) => drop(orders.send_replace(Order::Run(inputs))),
                Some(_) => {}
                None => self.start(inputs),
            }
        }
    }

    fn start(&mut self, inputs: Arc<Inputs>) {
        let (orders, receiver) = watch::channel(Order::Run(inputs.clone()));
        self.orders.insert(inputs.target.endpoint, orders);
        let (detector, reporter) = (Detector::new(self.bfd.clone()), Reporter(self.reports.clone()));
        self.tasks.spawn(Task::new(inputs, self.is_successor, detector, reporter).run(receiver));
    }

    pub async fn changed(&mut self) -> Result<Change> {
        tokio::select! {
            Some(ended) = self.tasks.join_next() => ended.context("a BGP session has crashed")?.map(|()| Change::Plan),
            changed = self.reported.changed() => Ok(changed.map(|()| Change::Status)?),
        }
    }

    /// By the peer's name and address.
    pub fn statuses(&mut self) -> Vec<SessionStatus> {
        let reported = self.reported.borrow_and_update();
        let running = self.orders.iter().filter(|(_, orders)| is_running(orders));
        let running = running.filter_map(|(endpoint, _)| reported.get(endpoint));
        let mut statuses: Vec<_> = running.chain(self.unusable.values()).cloned().collect();
        statuses.sort_by(|one, other| (&one.peer, one.address).cmp(&(&other.peer, other.address)));
        statuses
    }

    /// Ends the sessions so that the routers keep their routes.
    pub async fn stop(mut self) {
        for orders in self.orders.values().filter(|orders| is_running(orders)) {
            orders.send_replace(Order::Stop);
        }
        while self.tasks.join_next().await.is_some() {}
    }
}

fn is_running(orders: &watch::Sender<Order>) -> bool {
    matches!(*orders.borrow(), Order::Run(_))
}
