//! How the balancers with `portsPerBackend` use their blocks.

use prometheus_client::registry::Registry;
use ulb_core::desired::BlockUsage;

use super::series::{GaugeFamily, add, family_name, labels, with};
use super::totals::Totals;

pub fn blocks(registry: &mut Registry, totals: &Totals) {
    let blocks: GaugeFamily = add(registry, "port_blocks", "Blocks of ports, by whether a backend owns them");
    let without: GaugeFamily =
        add(registry, "backends_without_ports", "Ready backends that lack a block of ports");
    for placed in totals.balancers().map(|entry| &entry.placed) {
        for family in placed.groups.iter().map(|group| group.family) {
            let Some(BlockUsage { owned, vacant, left_out }) = placed.balancer.block_usage(family) else {
                continue;
            };
            let labels = with(&labels(&placed.balancer), "family", family_name(family));
            blocks.get_or_create(&with(&labels, "state", "owned")).set(owned as i64);
            blocks.get_or_create(&with(&labels, "state", "vacant")).set(vacant as i64);
            without.get_or_create(&labels).set(left_out as i64);
        }
    }
}
