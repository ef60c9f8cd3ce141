//! The rules for `portsPerBackend`.

use schemars::Schema;

use super::rules;
use crate::refusal;

pub(super) fn port_rules(schema: &mut Schema) {
    rules(
        schema,
        &[
            (
                "!has(self.portsPerBackend) || has(self.endPort) && self.endPort > self.port",
                refusal::OWN_PORTS_NEED_A_RANGE,
            ),
            (
                "!has(self.portsPerBackend) || !has(self.endPort) || self.endPort <= self.port || \
                 self.portsPerBackend <= self.endPort - self.port + 1",
                refusal::LARGE_BLOCK,
            ),
        ],
    );
}

pub(super) fn spec_rules(schema: &mut Schema) {
    rules(
        schema,
        &[
            (
                "!has(self.snat) || !self.ports.exists(p, has(p.portsPerBackend))",
                refusal::OWN_PORTS_WITH_SNAT,
            ),
            (
                "!has(self.healthCheck) || has(self.healthCheck.port) || size(self.ports) == 0 || \
                 !has(self.ports[0].portsPerBackend)",
                refusal::PROBED_OWN_PORT,
            ),
            (
                "!has(self.backends.static) || self.ports.all(p, !has(p.portsPerBackend) || !has(p.endPort) || \
                 self.backends.static.all(s, has(s.serverId) && s.serverId < 65536 && \
                 (s.serverId + 1) * p.portsPerBackend <= p.endPort - p.port + 1))",
                refusal::SERVER_WITHOUT_BLOCK,
            ),
        ],
    );
}
