//! A planner and its maps, driven as the engine drives them. Every write is checked as it is made.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ulb_core::desired::{Balancer, Desired};
use ulb_core::image::{GroupImages, Image, Write};
use ulb_core::network::Network;
use ulb_core::plan::{Capacity, HandOffDevice, Placed, PlacedBalancers, Plan, Planner, Refusal};
use ulb_core::portable::IdMap;
use ulb_layout::BackendId;

use crate::maps::Maps;
use crate::scene;

pub struct Agent {
    pub maps: Maps,
    pub network: Arc<Network>,
    planner: Planner,
    capacity: Capacity,
    /// Ids that associations may still name.
    unswept: BTreeSet<BackendId>,
}

impl Agent {
    pub fn new() -> Self {
        Self::with_capacity(scene::capacity())
    }

    pub fn with_capacity(capacity: Capacity) -> Self {
        let planner = Planner::new(Image::default(), capacity);
        Self {
            maps: Maps::default(),
            network: scene::network(1),
            planner,
            capacity,
            unswept: BTreeSet::new(),
        }
    }

    pub fn serving(balancers: &[&Balancer]) -> Self {
        let mut agent = Self::new();
        agent.serve(balancers);
        agent
    }

    #[track_caller]
    pub fn serve(&mut self, balancers: &[&Balancer]) {
        assert_eq!(self.reconcile(&scene::desired(balancers)), BTreeMap::new());
    }

    /// Returns the refusals.
    #[track_caller]
    pub fn reconcile(&mut self, desired: &Desired) -> BTreeMap<String, Refusal> {
        let plan = self.plan(desired);
        self.write(plan.writes);
        plan.refused
    }

    pub fn plan(&mut self, desired: &Desired) -> Plan {
        let before = self.planner.groups().clone();
        let plan = self.planner.plan(desired, &self.network, Some(HandOffDevice { ifindex: 9, port: 4799 }));
        let id_map = |groups: &GroupImages| IdMap::new(groups.iter().map(|(id, image)| (*id, &**image)));
        let mut followed = id_map(&before);
        followed.follow(&before, self.planner.groups());
        assert_eq!(followed, id_map(self.planner.groups()));
        plan
    }

    #[track_caller]
    pub fn write(&mut self, writes: impl IntoIterator<Item = Write>) {
        for write in writes {
            self.write_quickly(write.clone());
            assert_eq!(self.maps.dangling(), None, "after {write:?}");
        }
    }

    /// Without following every pointer.
    pub fn write_quickly(&mut self, write: Write) {
        match &write {
            Write::Backend(id, None) => drop(self.unswept.insert(*id)),
            Write::Backend(id, Some(new)) => {
                assert!(!self.unswept.contains(id), "backend {id} is used again before its sweep");
                let old = self.maps.backends.get(id).unwrap_or(new);
                assert_eq!(
                    (old.group, old.identity),
                    (new.group, new.identity),
                    "backend {id} changes hands"
                );
            }
            _ => {}
        }
        self.maps.write(write);
    }

    pub fn placed(&self, uid: &str) -> &Placed {
        &self.planner.placed()[uid]
    }

    pub fn all_placed(&self) -> PlacedBalancers {
        self.planner.placed().clone()
    }

    pub fn groups(&self) -> GroupImages {
        self.planner.groups().clone()
    }

    pub fn sweep(&mut self) {
        let retired = self.planner.take_retired();
        let unswept = std::mem::take(&mut self.unswept);
        assert_eq!(BTreeSet::from_iter(retired.backends.iter().copied()), unswept);
        self.planner.release(&retired).into_iter().for_each(|write| self.maps.write(write));
    }

    /// Another agent on the same host, which knows only these maps.
    pub fn started_on(&self, maps: Maps) -> Self {
        let mut agent =
            Self { maps, network: Arc::clone(&self.network), ..Self::with_capacity(self.capacity) };
        agent.restart();
        agent
    }

    /// As after a crash or a failed write. The engine sweeps before it makes the new planner.
    pub fn restart(&mut self) {
        self.unswept.clear();
        self.planner = Planner::new(self.maps.image(), self.capacity);
    }
}
