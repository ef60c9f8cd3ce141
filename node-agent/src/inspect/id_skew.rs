//! The balancers whose clients' connection ids all name one backend, for `doctor` and for the node's report.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::sync::watch;
use tracing::warn;
use ulb_core::id_skew::SkewDetector;
use ulb_core::plan::PlacedGroup;
use ulb_layout::connection_id::NamedBy;

use super::agent::Agent;
use super::subject::full_name;
use crate::engine::Counters;

const EVERY: Duration = Duration::from_secs(1);
/// A node with very many backends looks less often.
const REST_PER_WORK: u32 = 200;

/// The backend that a balancer's connection ids all name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IdSkew {
    pub balancer: String,
    pub backend: String,
    pub server_id: u64,
}

/// Keeps the agent's own list current, and in `addresses` the backends' addresses, by VNI.
pub async fn follow_id_skews(
    agent: Agent,
    addresses: watch::Sender<BTreeMap<u32, BTreeSet<IpAddr>>>,
) -> Result<()> {
    let (counters, mut detectors) = (agent.inspector.counters(), BTreeMap::new());
    loop {
        let (now, snapshot) = (Instant::now(), agent.inspector.snapshot.borrow().clone());
        let mut earlier = std::mem::take(&mut detectors);
        let (mut skews, mut by_vni) = (Vec::new(), BTreeMap::<_, BTreeSet<_>>::new());
        for placed in snapshot.placed.values().filter(|placed| placed.balancer.reads_server_ids()) {
            for group in &placed.groups {
                let key = (placed.balancer.uid.clone(), group.family);
                let mut detector = earlier.remove(&key).unwrap_or(SkewDetector::new(now));
                observe(&mut detector, group, &counters, now)?;
                let named = group.backends.iter().find(|backend| Some(backend.id) == detector.skewed_to());
                if let Some(backend) = named.map(|named| &placed.balancer.backends[named.index])
                    && let Some(server_id) = backend.server_id
                {
                    let balancer = full_name(&placed.balancer);
                    skews.push(IdSkew { balancer, backend: backend.name.clone(), server_id });
                    by_vni.entry(placed.balancer.vni).or_default().insert(backend.address);
                }
                detectors.insert(key, detector);
            }
        }
        drop(snapshot);
        // A pod's two families say the same.
        skews.dedup();
        let known = agent.id_skews.send_replace(skews.clone());
        for IdSkew { balancer, backend, .. } in skews.iter().filter(|skew| !known.contains(skew)) {
            warn!(balancer, backend, "all connection ids name one backend: see `doctor`");
        }
        addresses.send_if_modified(|known| std::mem::replace(known, by_vni) != *known);
        tokio::time::sleep(EVERY.max(now.elapsed() * REST_PER_WORK).min(EVERY * 10)).await;
    }
}

fn observe(
    detector: &mut SkewDetector,
    group: &PlacedGroup,
    counters: &Counters,
    now: Instant,
) -> Result<()> {
    let read = group.backends.iter().map(|backend| Ok((backend.id, counters.named_by(backend.id)?)));
    let sample = read.collect::<Result<Vec<_>>>()?;
    if detector.observe(&sample, now) {
        for (backend, _) in sample.iter().filter(|(_, named)| *named != NamedBy::default()) {
            counters.clear_named_by(*backend)?;
        }
    }
    Ok(())
}
