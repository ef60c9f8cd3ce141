//! What a node's programs and maps do, as far as the election and replication can tell. It outlives the agent.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;

use ulb_core::desired::Roles;
use ulb_core::portable::{Association, seed_of};
use ulb_core::replication::{Entry, Insertion, ReplicaTable};
use ulb_layout::table::{Key, Value};
use ulb_layout::{HomeSet, Port, TableUpdate, UpdateFlags};

pub type Client = (u64, SocketAddr);

#[derive(Default)]
pub struct SimulatedKernel {
    /// `None` until it is programmed.
    pub roles: Option<Arc<Roles>>,
    pub backends: BTreeSet<u64>,
    pub has_snat_address: bool,
    pub table: RefCell<BTreeMap<Client, Association>>,
    /// Each with whether it is a switch of frontends within a tick.
    pub reports: Vec<(Association, bool)>,
    /// The associations whose reply records the agent has had revoked.
    pub ended: Vec<Association>,
    /// The tick of each client's last such report.
    pub switches: BTreeMap<Client, u32>,
}

fn key(client: SocketAddr) -> Key<3> {
    Key::association(1, client.ip().into(), Port::new(client.port()))
}

fn value(association: &Association) -> Value {
    let frontend = association.frontend.map_or(0, |frontend| frontend.port());
    Value::new(association.backend.try_into().unwrap(), frontend, association.tick, association.established)
}

impl SimulatedKernel {
    pub fn get(&self, client: Client) -> Option<Association> {
        self.table.borrow().get(&client).copied().filter(|it| self.knows(it))
    }

    /// Each client's backend.
    pub fn backends(&self) -> BTreeMap<Client, u64> {
        let table = self.table.borrow();
        table.iter().filter(|(_, it)| self.knows(it)).map(|(client, it)| (*client, it.backend)).collect()
    }

    pub fn home_of(&self, uid: &str, client: SocketAddr) -> Option<&String> {
        let (nodes, mut homes) = (&self.roles.as_ref()?.homes.get(uid)?.nodes, HomeSet::default());
        homes.seeds.iter_mut().zip(nodes).for_each(|(seed, node)| *seed = seed_of(node));
        nodes.iter().nth(homes.place_of(&key(client)))
    }

    /// Returns the backend of a packet, which is `pick` if the client has none.
    pub fn forward(&mut self, client: Client, pick: u64, clock: (u32, u8)) -> u64 {
        self.forward_at(1, client, pick, clock)
    }

    /// As [`Self::forward`], for a packet to this port of the VIP.
    pub fn forward_at(
        &mut self,
        port: u16,
        (group, client): Client,
        pick: u64,
        (tick, shift): (u32, u8),
    ) -> u64 {
        let frontend = Some(SocketAddr::new(crate::world::VIP, port));
        let old = self.get((group, client));
        let backend = old.map_or(pick, |old| old.backend);
        let new = Association {
            group,
            client,
            backend,
            frontend,
            tick,
            established: old.is_some(),
            snat: None,
            ids: Default::default(),
        };
        self.table.borrow_mut().insert((group, client), new);
        if old.is_none_or(|old| key(client).is_news(value(&old), value(&new), shift)) {
            self.reports.push((new, false));
        } else if old.is_some_and(|old| old.frontend != frontend)
            && self.switches.insert((group, client), tick) != Some(tick)
        {
            self.reports.push((new, true));
        }
        backend
    }
}

impl ReplicaTable for SimulatedKernel {
    type Error = Infallible;

    fn add(&self, entries: &[Entry]) -> Result<Vec<Insertion>, Infallible> {
        let add = |Entry { association: new, yields, .. }: &Entry| {
            if !self.knows(new) {
                return Insertion::Unknown;
            }
            let old = self.get((new.group, new.client));
            let mut request = TableUpdate::new(key(new.client), value(new));
            request.flags.set(UpdateFlags::YIELDS, *yields);
            let merged = old.map_or(Some(request.value), |old| request.merged_into(value(&old), true));
            let Some(merged) = merged else { return Insertion::Conflict(old.unwrap()) };
            let kept = old.filter(|_| merged.frontend() != request.value.frontend()).unwrap_or(*new);
            let merged = Association { tick: merged.tick(), established: merged.established(), ..kept };
            self.table.borrow_mut().insert((new.group, new.client), merged);
            Insertion::of(new, merged)
        };
        Ok(entries.iter().map(add).collect())
    }

    fn replace(&self, old: &Association, new: Option<&Association>) -> Result<(), Infallible> {
        let mut table = self.table.borrow_mut();
        table.remove(&(old.group, old.client));
        table.extend(new.map(|new| ((new.group, new.client), *new)));
        Ok(())
    }

    fn find(&self, like: &Association) -> Result<Option<Association>, Infallible> {
        Ok(self.get((like.group, like.client)))
    }

    fn knows(&self, association: &Association) -> bool {
        self.backends.contains(&association.backend) && (association.snat.is_none() || self.has_snat_address)
    }
}
