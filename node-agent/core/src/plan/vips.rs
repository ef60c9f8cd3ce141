//! Keeps the entries of the VIPs in step with the balancers and this node's roles.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use ulb_layout::{Address, FrontendFlags, Vip, VipFlags};

use super::changes::GroupChange;
use super::host;
use super::output::{Placed, Plan};
use crate::collections::{Sign, Tally};
use crate::desired::{Desired, Roles};
use crate::image::{Write, apply};
use crate::network::Network;

/// It is valid for one state of the network and the cluster.
#[derive(Default)]
pub(super) struct VipPlanner {
    /// The addresses that this host takes packets for.
    served: Tally<Address>,
    /// Those of the balancers that want ARP and NDP, and of those that want routes.
    asked: Tally<Address>,
    routed: Tally<Address>,
    /// The addresses whose entries may have changed.
    touched: BTreeSet<Address>,
    roles: Arc<Roles>,
    announced: Arc<BTreeSet<(u32, IpAddr)>>,
}

impl VipPlanner {
    pub fn new(image: &BTreeMap<Address, Vip>) -> Self {
        Self { touched: image.keys().copied().collect(), ..Self::default() }
    }

    pub fn note_group(&mut self, change: &GroupChange) {
        for (_, frontend) in change.frontends.iter().filter(|(_, it)| !it.has(FrontendFlags::NOT_INGRESS)) {
            self.served.count(change.sign, frontend.address);
            self.touched.insert(frontend.address);
        }
    }

    pub fn note_balancer(&mut self, sign: Sign, placed: &Placed) {
        let balancer = &placed.balancer;
        for vip in &balancer.vips {
            let tallies = [
                (vip.ingress && placed.is_only_announced(), &mut self.served),
                (balancer.announce, &mut self.asked),
                (balancer.routing.is_some(), &mut self.routed),
            ];
            for (_, tally) in tallies.into_iter().filter(|(counts, _)| *counts) {
                tally.count(sign, vip.address.into());
                self.touched.insert(vip.address.into());
            }
        }
    }

    /// Only the config says which address is whose. So while this planner `lacks_a_config`, all that are announced stay.
    pub fn plan(
        &mut self,
        image: &mut BTreeMap<Address, Vip>,
        (desired, network): (&Desired, &Network),
        lacks_a_config: bool,
        plan: &mut Plan,
    ) {
        self.follow_roles(&desired.roles);
        for address in std::mem::take(&mut self.touched) {
            let (vip, old) = (IpAddr::from(address), image.get(&address).copied());
            let is_served = self.served.contains(&address);
            let is_inherited =
                !is_served && lacks_a_config && old.is_some() && self.roles.announced.contains(&vip);
            if is_inherited {
                plan.needs.add_vip(vip, network);
                // Each plan looks at it again.
                self.touched.insert(address);
            }
            let new = (is_served || is_inherited).then(|| host::vip(vip, self.flags(vip, desired), network));
            let [was, is] =
                [old, new].map(|entry| entry.filter(|it| it.is_announced()).map(|it| (it.ifindex, vip)));
            if was != is || is.is_some_and(|is| !self.announced.contains(&is)) {
                let announced = Arc::make_mut(&mut self.announced);
                was.inspect(|was| _ = announced.remove(was));
                announced.extend(is);
            }
            plan.writes.extend(apply(image, address, new).then_some(Write::Vip(address, new)));
        }
        let is_ours =
            |vip: &&IpAddr| image.contains_key(&(**vip).into()) && !network.addresses.contains_key(vip);
        plan.needs.held_back = self.roles.held_back.iter().filter(is_ours).copied().collect();
        plan.needs.announced = Arc::clone(&self.announced);
    }

    fn follow_roles(&mut self, new: &Arc<Roles>) {
        let old = std::mem::replace(&mut self.roles, Arc::clone(new));
        if Arc::ptr_eq(&old, new) {
            return;
        }
        let sets = [
            (&old.announced, &new.announced),
            (&old.held_back, &new.held_back),
            (&old.admitted, &new.admitted),
        ];
        let changed = sets.into_iter().flat_map(|(old, new)| old.symmetric_difference(new));
        self.touched.extend(changed.map(|vip| Address::from(*vip)));
    }

    fn flags(&self, vip: IpAddr, desired: &Desired) -> VipFlags {
        let Roles { announced, held_back, admitted, .. } = &*self.roles;
        let is_asked =
            desired.cluster.is_none() && self.asked.contains(&vip.into()) && !held_back.contains(&vip);
        host::flags([
            (is_asked || announced.contains(&vip), VipFlags::ANNOUNCED),
            (admitted.contains(&vip), VipFlags::ADMITTED),
            (self.routed.contains(&vip.into()), VipFlags::ROUTED),
        ])
    }
}
