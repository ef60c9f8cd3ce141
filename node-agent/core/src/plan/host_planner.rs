//! Plans the entries that describe the host, once the balancers are placed.

use std::collections::BTreeMap;

use ulb_layout::HandOffSettings;

use super::host::{self, HandOffDevice};
use super::octet_routes::octet_routes;
use super::output::Plan;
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
            let by_octet = octet_routes(&routes);
            let changed = changes(&self.image.octet_routes, &by_octet);
            plan.writes.extend(changed.map(|(octet, hop)| Write::OctetRoute(octet, hop)));
            (self.image.routes, self.image.octet_routes) = (routes, by_octet);
        }
    }
}
