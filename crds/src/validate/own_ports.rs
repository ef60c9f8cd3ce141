//! The checks of `portsPerBackend`, and of what it can't be combined with.

use super::Findings;
use crate::{UdpBalancerSpec, limits, refusal};

impl Findings {
    pub(super) fn own_ports(&mut self, spec: &UdpBalancerSpec) {
        for (i, port) in spec.ports.iter().enumerate().take(limits::PORTS) {
            let Some(size) = port.ports_per_backend else { continue };
            let field = &format!(".ports[{i}].portsPerBackend");
            self.port(field, size);
            if spec.snat.is_some() {
                self.add(field, refusal::OWN_PORTS_WITH_SNAT);
            }
            if i == 0 && spec.health_check.as_ref().is_some_and(|check| check.port.is_none()) {
                self.add(".healthCheck.port", refusal::PROBED_OWN_PORT);
            }
            let Some(last) = port.end_port.filter(|last| *last > port.port) else {
                self.add(field, refusal::OWN_PORTS_NEED_A_RANGE);
                continue;
            };
            match (u64::from(last - port.port) + 1).checked_div(size.into()) {
                None => {}
                Some(0) => self.add(field, refusal::LARGE_BLOCK),
                Some(blocks) => self.servers_have_blocks(spec, blocks),
            }
        }
    }

    fn servers_have_blocks(&mut self, spec: &UdpBalancerSpec, blocks: u64) {
        for (i, server) in spec.backends.statics.iter().flatten().enumerate() {
            if server.server_id.is_none_or(|id| id >= blocks) {
                self.add(format!(".backends.static[{i}].serverId"), refusal::SERVER_WITHOUT_BLOCK);
            }
        }
    }
}
