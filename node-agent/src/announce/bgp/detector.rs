//! The BFD session beside a BGP session. It outlives the BGP session's connections.

use std::future::pending;
use std::net::IpAddr;

use anyhow::Result;
use tokio::sync::watch;
use ulb_core::announce::bgp::{BfdReport, Target};
use ulb_core::network::Network;

use crate::announce::bfd::{Bfd, BfdPath, BfdSession, BfdStatus};

pub struct Detector {
    bfd: Bfd,
    /// The latest connection's own address. The router knows this host by it.
    local: Option<IpAddr>,
    running: Option<(BfdPath, BfdSession, watch::Receiver<BfdStatus>)>,
}

impl Detector {
    pub fn new(bfd: Bfd) -> Self {
        Self { bfd, local: None, running: None }
    }

    pub fn set_local(&mut self, local: IpAddr) {
        self.local = Some(local);
    }

    /// Opens, changes or closes the session as `target` asks.
    pub async fn follow(&mut self, target: &Target, network: &Network) -> Result<Option<BfdReport>> {
        let (Some(local), Some(timers)) = (self.local, target.peer.bfd) else {
            self.close().await;
            return Ok(None);
        };
        let is_multihop = target.is_multihop();
        let interface = target.endpoint.link(network).filter(|_| !is_multihop);
        let path = BfdPath { local, peer: target.endpoint.address, interface, is_multihop };
        // A link that fails takes its routes with it. BFD must then find that out, and not start afresh.
        let is_reachable = target.is_on_link || network.route(path.peer).is_some();
        if is_reachable && self.running.as_ref().is_some_and(|(running, ..)| *running != path) {
            self.close().await;
        }
        let (_, session, status) = match &mut self.running {
            Some(running) => running,
            none => {
                let session = self.bfd.open(path, timers)?;
                let status = session.status();
                none.insert((path, session, status))
            }
        };
        session.set_timers(timers);
        let BfdStatus { state, failures, problem } = status.borrow_and_update().clone();
        Ok(Some(BfdReport { state, failures, problem }))
    }

    pub async fn changed(&mut self) {
        let Some((.., status)) = &mut self.running else { return pending().await };
        if status.changed().await.is_err() {
            pending().await
        }
    }

    pub async fn close(&mut self) {
        if let Some((_, session, _)) = self.running.take() {
            session.close().await;
        }
    }
}
