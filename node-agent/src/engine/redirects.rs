//! The agent's part in `delivery: Redirect`: reading the pods' ends of their veths, and keeping `POD_VETHS`.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tracing::warn;
use ulb_core::desired::{BackendState, Balancers, Desired, Place};
use ulb_core::network::Network;
use ulb_core::plan::Planner;
use ulb_layout::{BackendId, PodVeth};

use crate::dataplane::Maps;
use crate::netlink::peers_by_address;

/// A new veth behind a backend's address is either that pod's new sandbox, or another pod. The agent gives
/// Kubernetes this long to say that the backend has ended.
const DOUBT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Redirects {
    balancers: Balancers,
    /// The local pods of those that redirect.
    pods: BTreeSet<IpAddr>,
    plain: Arc<Network>,
    with_peers: Arc<Network>,
    /// The backends that have had an entry in `POD_VETHS`, by id and identity.
    known: BTreeSet<(BackendId, u64)>,
    /// When those of them that have lost it get their new veth.
    doubted: BTreeMap<BackendId, Instant>,
}

/// The entries of `POD_VETHS` that no backend needs any more.
#[must_use]
pub struct Unused(Vec<u32>);

impl Redirects {
    /// The host hears nothing when a pod changes its MAC address or MTU, so this looks again at any change of the
    /// network. It returns the same `Arc` while nothing changes.
    pub fn add_peers_to(&mut self, network: Arc<Network>, desired: &Desired) -> Arc<Network> {
        let is_touched = (desired.balancers.changes_since(&self.balancers))
            .any(|change| change.old.into_iter().chain(change.new).any(|balancer| balancer.redirects));
        let pods = if is_touched { redirected_pods(desired) } else { self.pods.clone() };
        self.balancers = desired.balancers.clone();
        if pods.is_empty() {
            (self.pods, self.plain, self.with_peers) = Default::default();
            return network;
        }
        let has_changed = !Arc::ptr_eq(&network, &self.plain);
        if has_changed || pods != self.pods {
            let peers = peers_by_address(&pods).unwrap_or_else(|error| {
                warn!("can't read the pods' interfaces: {error:#}");
                self.with_peers.peers.clone()
            });
            if has_changed || peers != self.with_peers.peers {
                self.with_peers = Arc::new(Network { peers, ..Network::clone(&network) });
            }
        }
        (self.pods, self.plain) = (pods, network);
        Arc::clone(&self.with_peers)
    }

    pub fn is_due(&self, now: Instant) -> bool {
        self.doubted.values().any(|until| now >= *until)
    }

    /// Enters the planned veths. Call it before the plan's writes, and [`Unused::remove`] after them.
    pub fn bind(&mut self, planner: &Planner, maps: &Maps) -> Result<Unused> {
        let (mut bound, doubted) = (maps.pod_veths.entries()?, std::mem::take(&mut self.doubted));
        let known = std::mem::take(&mut self.known);
        if bound.is_empty() && self.pods.is_empty() {
            return Ok(Unused(Vec::new()));
        }
        let (mut missing, now) = (BTreeMap::new(), Instant::now());
        for (&id, backend) in planner.groups().values().flat_map(|group| &group.backends) {
            let Some((veth, _)) = backend.redirect() else { continue };
            let (key, pod) = ((id, backend.identity), IpAddr::from(backend.address));
            self.known.insert(key);
            if bound.remove(&id.into()) == Some([veth.ifindex, 0])
                || self.with_peers.peers.get(&pod).is_none_or(|peer| peer.veth != veth.ifindex)
                || known.contains(&key) && !is_ready(planner, id)
            {
                continue;
            }
            let until = doubted.get(&id).copied().unwrap_or(now + DOUBT);
            if known.contains(&key) && now < until {
                self.doubted.insert(id, until);
            } else {
                missing.insert(id.into(), (pod, *veth));
            }
        }
        if !missing.is_empty() {
            bind_if_still_there(&missing, maps)?;
        }
        Ok(Unused(bound.into_keys().collect()))
    }
}

fn is_ready(planner: &Planner, id: BackendId) -> bool {
    planner.placed().values().any(|placed| {
        let mut backends = placed.groups.iter().flat_map(|group| &group.backends);
        backends.any(|it| it.id == id && placed.balancer.backends[it.index].state == BackendState::Ready)
    })
}

/// The planner's view may be older than the interface that has the index now.
fn bind_if_still_there(missing: &BTreeMap<u32, (IpAddr, PodVeth)>, maps: &Maps) -> Result<()> {
    let peers = peers_by_address(&missing.values().map(|(pod, _)| *pod).collect())?;
    for (id, (pod, veth)) in missing {
        if peers.get(pod).is_some_and(|peer| (peer.veth, peer.mac) == (veth.ifindex, veth.pods_mac())) {
            match maps.pod_veths.put(id, &[veth.ifindex, 0]) {
                // The pod has just ended. Netlink will report that shortly.
                Err(error)
                    if error.downcast_ref().and_then(std::io::Error::raw_os_error) == Some(libc::EINVAL) => {}
                result => result.with_context(|| {
                    format!("can't redirect to {pod}: a node has room for {} such backends", PodVeth::MOST)
                })?,
            }
        }
    }
    Ok(())
}

impl Unused {
    pub fn remove(self, maps: &Maps) -> Result<()> {
        self.0.iter().try_for_each(|id| maps.pod_veths.set(id, None))
    }
}

fn redirected_pods(desired: &Desired) -> BTreeSet<IpAddr> {
    let Some(cluster) = &desired.cluster else { return BTreeSet::new() };
    let backends = desired.balancers.values().filter(|it| it.redirects).flat_map(|it| &it.backends);
    let local = backends.filter(|it| matches!(&it.place, Place::Node(node) if *node == cluster.this_node));
    local.map(|backend| backend.address).collect()
}
