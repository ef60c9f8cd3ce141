//! Announcing by ARP and NDP. The kernel programs answer requests themselves. The agent does the rest:
//! it tells the segment that an address has moved here, and joins the multicast groups to which
//! neighbour solicitations are sent.

mod frames;
pub mod prober;
mod round;
mod socket;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use tokio::task::spawn_blocking;
use tracing::warn;
use ulb_core::announce::layer2::{self, Announcement, Schedule};
use ulb_core::network::Network;
use ulb_core::programmed::Uplink;

use crate::engine::Snapshot;
use crate::netlink::Netlink;

pub struct Layer2 {
    netlink: Netlink,
    schedule: Schedule,
    /// The announcements whose multicast groups were last joined.
    joined: Option<BTreeSet<Announcement>>,
    last_problem: Option<String>,
    /// What the schedule was last given, and when it is next due.
    scheduled: Option<(Inputs, Option<Instant>)>,
}

#[derive(PartialEq)]
struct Inputs {
    announced: Arc<BTreeSet<(u32, IpAddr)>>,
    uplinks: Vec<Uplink>,
    network: Arc<Network>,
    contested: BTreeSet<IpAddr>,
}

impl Layer2 {
    pub fn new() -> Result<Self> {
        Ok(Self {
            netlink: Netlink::connect()?,
            schedule: Schedule::default(),
            joined: None,
            last_problem: None,
            scheduled: None,
        })
    }

    /// Sends the announcements that are due. Returns when to call it again at the latest.
    pub async fn update(
        &mut self,
        snapshot: &Snapshot,
        uplinks: &[Uplink],
        contested: BTreeSet<IpAddr>,
    ) -> Result<Option<Instant>> {
        let (announced, network) = (Arc::clone(&snapshot.needs.announced), Arc::clone(&snapshot.network));
        let inputs = Inputs { announced, uplinks: uplinks.to_vec(), network, contested: contested.clone() };
        // Most snapshots differ only in backends.
        if let Some((last, next)) = &self.scheduled
            && *last == inputs
            && next.is_none_or(|next| Instant::now() < next)
        {
            return Ok(*next);
        }
        let wanted = layer2::wanted(&snapshot.needs.announced, uplinks, &snapshot.network);
        let due = self.schedule.take_due(&wanted, contested, Instant::now());
        if !due.is_empty() || self.joined.as_ref() != Some(&wanted) {
            let sent = spawn_blocking(move || socket::announce(&due)).await?;
            let solicited = wanted.iter().map(|it| (it.ifindex, it.address)).collect();
            let joined = self.netlink.keep_solicited_groups(solicited).await;
            let problem = sent.and(joined).err().map(|error| format!("{error:#}"));
            if let Some(problem) = problem.as_ref().filter(|_| problem != self.last_problem) {
                warn!("{problem}");
            }
            (self.joined, self.last_problem) = (Some(wanted), problem);
        }
        Ok(self.scheduled.insert((inputs, self.schedule.next_due())).1)
    }
}
