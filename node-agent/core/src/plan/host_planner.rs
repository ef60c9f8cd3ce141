//! Plans the entries that describe the host, once the balancers are placed.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ulb_layout::{FrontendFlags, HandOffSettings, VipFlags};

use super::host::{self, HandOffDevice};
use super::output::Plan;
use super::placer::Placer;
use crate::desired::Desired;
use crate::image::{HostImage, Write, changes, range_writes};
use crate::network::Network;

pub(super) struct HostPlanner {
    pub image: HostImage,
}

impl HostPlanner {
    pub fn plan_cluster(
        &mut self,
        desired: &Desired,
        network: &Network,
        device: Option<HandOffDevice>,
        writes: &mut Vec<Write>,
    ) {
        let cluster = desired.cluster.as_deref();
        let hand_off = match (cluster, device) {
            (Some(cluster), Some(device)) => host::hand_off_settings(cluster, device),
            // The device could not be checked, and may well be as an earlier agent left it.
            (Some(_), None) => self.image.hand_off,
            (None, _) => HandOffSettings::default(),
        };
        if std::mem::replace(&mut self.image.hand_off, hand_off) != hand_off {
            writes.push(Write::HandOff(hand_off));
        }

        let (nodes, ranges) = (host::nodes(cluster, network), host::cluster_ranges(cluster));
        writes.extend(changes(&self.image.nodes, &nodes).map(|(address, peer)| Write::Node(address, peer)));
        writes.extend(range_writes(&self.image.cluster_ranges, &ranges));
        (self.image.nodes, self.image.cluster_ranges) = (nodes, ranges);
    }

    pub fn plan_vips(&mut self, placer: &Placer, desired: &Desired, network: &Network, plan: &mut Plan) {
        let alone =
            placer.placed.values().filter(|placed| desired.cluster.is_none() && placed.balancer.announce);
        let asked: BTreeSet<_> =
            alone.flat_map(|placed| &placed.balancer.vips).map(|vip| vip.address).collect();
        let routed = placer.placed.values().filter(|placed| placed.balancer.routing.is_some());
        let routed: BTreeSet<_> =
            routed.flat_map(|placed| &placed.balancer.vips).map(|vip| vip.address).collect();
        let mut served: BTreeSet<_> = placer
            .frontends()
            .filter(|frontend| !frontend.has(FrontendFlags::NOT_INGRESS))
            .map(|frontend| frontend.address)
            .collect();
        for address in self.addresses_without_ports(placer, desired) {
            served.insert(address.into());
            plan.needs.add_vip(address, network);
        }
        let entry = |vip: IpAddr| {
            let is_asked = asked.contains(&vip) && !desired.roles.held_back.contains(&vip);
            let is_announced = is_asked || desired.roles.announced.contains(&vip);
            let roles = host::flags([
                (is_announced, VipFlags::ANNOUNCED),
                (desired.roles.admitted.contains(&vip), VipFlags::ADMITTED),
                (routed.contains(&vip), VipFlags::ROUTED),
            ]);
            host::vip(vip, roles, network)
        };
        let held_back = desired.roles.held_back.iter().copied();
        plan.needs.held_back = held_back
            .filter(|vip| served.contains(&(*vip).into()) && !network.addresses.contains_key(vip))
            .collect();
        let vips: BTreeMap<_, _> =
            served.into_iter().map(|address| (address, entry(address.into()))).collect();
        let announced = vips.iter().filter(|(_, vip)| vip.is_announced());
        plan.needs.announced = announced.map(|(address, vip)| (vip.ifindex, (*address).into())).collect();
        plan.writes.extend(changes(&self.image.vips, &vips).map(|(address, vip)| Write::Vip(address, vip)));
        self.image.vips = vips;
    }

    /// The addresses that this host takes for balancers that have no frontend to show for it.
    fn addresses_without_ports(&self, placer: &Placer, desired: &Desired) -> Vec<IpAddr> {
        let portless = placer.placed.values().filter(|placed| placed.is_only_announced());
        let vips = portless.flat_map(|placed| &placed.balancer.vips).filter(|vip| vip.ingress);
        // Only the config says which address is whose, so while one is missing, all that are announced stay.
        let lacks_a_config = desired.unconfigured.iter().any(|uid| !placer.placed.contains_key(uid));
        let known = self.image.vips.keys().filter(|_| lacks_a_config).map(|address| IpAddr::from(*address));
        let inherited = known.filter(|address| desired.roles.announced.contains(address));
        vips.map(|vip| vip.address).chain(inherited).collect()
    }

    /// Only outside servers' answers are routed by XDP.
    pub fn plan_routes(&mut self, network: &Network, settled: bool, plan: &mut Plan) {
        let routed = !plan.needs.toward_servers.is_empty();
        if routed {
            plan.needs.neighbours.extend(network.gateways());
        }
        if !settled || routed == self.image.routes.is_empty() {
            let routes = if routed { host::routes(network) } else { BTreeMap::new() };
            plan.writes
                .extend(changes(&self.image.routes, &routes).map(|(prefix, hop)| Write::Route(prefix, hop)));
            self.image.routes = routes;
        }
    }
}
