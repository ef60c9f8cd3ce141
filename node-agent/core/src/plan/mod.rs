//! From desired state to the writes that bring the maps there.

mod draft;
mod host;
mod ids;
mod indexes;
mod pools;
mod refusal;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;

use ulb_layout::{Address, BackendId, Endpoint, HandOffSettings, Hop, Peer, PoolId, Prefix};

pub use self::draft::Family;
use self::draft::{Draft, Surroundings};
pub use self::ids::Retired;
use self::pools::Pools;
use self::refusal::Gate;
pub use self::refusal::Refusal;
use crate::desired::{Balancer, Cluster, Desired};
use crate::hooks::Needs;
use crate::image::{Image, Indexes, Write, changes};
use crate::network::Network;

/// How many entries the maps have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    pub pools: u32,
    pub frontends: u32,
    pub backends: u32,
    pub senders: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HandOffDevice {
    pub ifindex: u32,
    pub port: u16,
}

#[derive(Debug, Default)]
pub struct Plan {
    /// To be made in this order.
    pub writes: Vec<Write>,
    /// To be met before the writes, so that a new pod's first answer finds its hook.
    pub needs: Needs,
    /// By UID. What the maps held for these stays.
    pub refused: BTreeMap<String, Refusal>,
}

/// A balancer that is in the maps, and the ids that it has there.
#[derive(Debug)]
pub struct Placed {
    pub balancer: Arc<Balancer>,
    pub pools: Vec<PlacedPool>,
}

#[derive(Debug)]
pub struct PlacedPool {
    pub id: PoolId,
    pub family: Family,
    pub backends: Vec<PlacedBackend>,
}

#[derive(Clone, Copy, Debug)]
pub struct PlacedBackend {
    pub id: BackendId,
    /// In the balancer's `backends`.
    pub index: usize,
    pub takes_new_clients: bool,
}

/// Keeps an image of the maps, on the assumption that each plan is written in full. After a failed
/// write, make a new planner from what the maps really hold.
pub struct Planner {
    pools: Pools,
    indexes: Indexes,
    hand_off: HandOffSettings,
    nodes: BTreeMap<Address, Peer>,
    routes: BTreeMap<Prefix, Hop>,
    placed: BTreeMap<String, Arc<Placed>>,
    needs: BTreeMap<PoolId, Needs>,
    last: Option<Inputs>,
}

/// While these stay the same, so do the entries of a balancer that did not change.
struct Inputs {
    network: Arc<Network>,
    cluster: Option<Arc<Cluster>>,
    shared_senders: BTreeSet<SocketAddr>,
}

impl Planner {
    /// The tables must name no backend that `image` lacks, since its id is taken to be free.
    pub fn new(image: Image, capacity: Capacity) -> Self {
        Self {
            pools: Pools::new(image.pools, capacity),
            indexes: image.indexes,
            hand_off: image.hand_off,
            nodes: image.nodes,
            routes: image.routes,
            placed: BTreeMap::new(),
            needs: BTreeMap::new(),
            last: None,
        }
    }

    pub fn plan(&mut self, desired: &Desired, network: &Arc<Network>, device: Option<HandOffDevice>) -> Plan {
        let inputs = Inputs {
            network: Arc::clone(network),
            cluster: desired.cluster.clone(),
            shared_senders: draft::shared_senders(desired.balancers.values().map(Arc::as_ref)),
        };
        let settled = self.last.as_ref().is_some_and(|last| {
            Arc::ptr_eq(&last.network, network)
                && last.cluster == inputs.cluster
                && last.shared_senders == inputs.shared_senders
        });
        if !settled {
            self.needs.clear();
        }

        let mut plan = Plan::default();
        self.remove_unwanted(desired, &mut plan.writes);
        self.place_changed(desired, &inputs, settled, &mut plan);
        let indexes = indexes::of(&self.pools.images, &self.indexes);
        self.indexes.writes_to(&indexes, &mut plan.writes);
        self.indexes = indexes;
        for (id, image) in &self.pools.images {
            plan.needs.add(self.needs.entry(*id).or_insert_with(|| Needs::of(image, network)));
        }
        self.describe_host(desired, network, device, settled, &mut plan);
        plan.writes.sort_by_key(Write::phase);
        self.last = Some(inputs);
        plan
    }

    /// By UID. A frozen balancer that this planner never saw is not among them.
    pub fn placed(&self) -> &BTreeMap<String, Arc<Placed>> {
        &self.placed
    }

    /// The ids that fell out of use since the last call.
    pub fn take_retired(&mut self) -> Retired {
        self.pools.take_retired()
    }

    /// Frees ids that no table names any more.
    pub fn release(&mut self, swept: &Retired) -> Vec<Write> {
        self.pools.release(swept);
        let pools = swept.pools.iter().map(|id| Write::ResetPoolCounters(*id));
        pools.chain(swept.backends.iter().map(|id| Write::ResetBackendCounters(*id))).collect()
    }

    fn remove_unwanted(&mut self, desired: &Desired, writes: &mut Vec<Write>) {
        let uids = desired.balancers.keys().chain(&desired.frozen);
        let pools = &self.pools;
        let wanted: BTreeSet<_> =
            uids.flat_map(|uid| Family::BOTH.map(|family| pools.id(uid, family))).collect();
        let unwanted: Vec<_> =
            pools.images.keys().copied().filter(|id| !wanted.contains(&Some(*id))).collect();
        for id in unwanted {
            self.pools.remove(id, writes);
            self.needs.remove(&id);
        }
        self.placed.retain(|uid, _| desired.balancers.contains_key(uid) || desired.frozen.contains(uid));
    }

    fn place_changed(&mut self, desired: &Desired, inputs: &Inputs, settled: bool, plan: &mut Plan) {
        let pools = &self.pools;
        let gate = Gate::new(desired, &inputs.network, |uid| {
            let frontends = Family::BOTH.map(|family| pools.image(uid, family).frontends.values());
            frontends
                .into_iter()
                .flatten()
                .map(|frontend| Endpoint::new(frontend.address, frontend.port).into())
        });
        let around = Surroundings {
            network: &inputs.network,
            cluster: inputs.cluster.as_deref(),
            shared_senders: &inputs.shared_senders,
        };
        for (uid, balancer) in &desired.balancers {
            let last_good = self.placed.get(uid).map(|placed| Arc::clone(&placed.balancer));
            let unchanged = last_good.as_ref().is_some_and(|last| Arc::ptr_eq(last, balancer));
            let placed = gate.check(balancer).and_then(|()| match settled && unchanged {
                true => Ok(()),
                false => self.place(balancer, &around, &mut plan.writes),
            });
            if let Err(refusal) = placed {
                plan.refused.insert(uid.clone(), refusal);
                // The last good config runs on, so it must still follow the network.
                if let Some(last_good) = last_good.filter(|_| !settled) {
                    let _ = self.place(&last_good, &around, &mut plan.writes);
                }
            }
        }
    }

    fn place(
        &mut self,
        balancer: &Arc<Balancer>,
        around: &Surroundings,
        writes: &mut Vec<Write>,
    ) -> Result<(), Refusal> {
        let uid = &balancer.uid;
        let draft = |family| Draft::new(balancer, family, self.pools.image(uid, family), around);
        let drafts: Vec<_> = Family::BOTH.into_iter().filter_map(draft).collect();
        self.pools.check_room(uid, &drafts)?;
        for family in Family::BOTH {
            let Some(id) = self.pools.id(uid, family) else { continue };
            self.needs.remove(&id);
            if drafts.iter().all(|draft| draft.family != family) {
                self.pools.remove(id, writes);
            }
        }
        let pools =
            drafts.into_iter().map(|draft| self.pools.put(draft, balancer.algorithm, writes)).collect();
        self.placed.insert(uid.clone(), Arc::new(Placed { balancer: Arc::clone(balancer), pools }));
        Ok(())
    }

    fn describe_host(
        &mut self,
        desired: &Desired,
        network: &Network,
        device: Option<HandOffDevice>,
        settled: bool,
        plan: &mut Plan,
    ) {
        let cluster = desired.cluster.as_deref();
        let hand_off = host::hand_off_settings(cluster, device);
        if std::mem::replace(&mut self.hand_off, hand_off) != hand_off {
            plan.writes.push(Write::HandOff(hand_off));
        }

        let server_initiated =
            desired.balancers.values().any(|balancer| !balancer.server_initiated.is_empty());
        let nodes = host::nodes(cluster, network, server_initiated);
        plan.writes.extend(changes(&self.nodes, &nodes).map(|(address, peer)| Write::Node(address, peer)));
        self.nodes = nodes;

        // Only outside servers' answers are routed by XDP.
        let routed = !plan.needs.toward_servers.is_empty();
        if routed {
            plan.needs.neighbours.extend(network.gateways());
        }
        if !settled || routed == self.routes.is_empty() {
            let routes = if routed { host::routes(network) } else { BTreeMap::new() };
            plan.writes.extend(changes(&self.routes, &routes).map(|(prefix, hop)| Write::Route(prefix, hop)));
            self.routes = routes;
        }
    }
}
