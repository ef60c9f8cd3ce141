//! What a range with `portsPerBackend` changes in a draft's frontends and backends.

use ulb_layout::{Backend, Frontend, FrontendFlags, Port};

use crate::desired::{Balancer, Place, PortRange};
use crate::family::Family;

/// The flags that are not about associations.
const KEPT: FrontendFlags = FrontendFlags::NOT_INGRESS
    .union(FrontendFlags::RESTRICTED)
    .union(FrontendFlags::CLIENT_RATE)
    .union(FrontendFlags::HOST_ADDRESS)
    .union(FrontendFlags::SERVER_INITIATED)
    .union(FrontendFlags::VIA_INGRESS)
    .union(FrontendFlags::PROXY_PROTOCOL);

pub(super) fn frontend(balancer: &Balancer, ports: PortRange, plain: Frontend) -> Frontend {
    let Some(blocks) = balancer.blocks_of(ports) else { return plain };
    let family = Family::of(plain.address.into());
    let has_outside_servers =
        balancer.backends.iter().any(|it| it.place == Place::Outside && Family::of(it.address) == family);
    let mut flags = plain.flags & KEPT;
    flags.set(FrontendFlags::RECORDS_PEERS, has_outside_servers || plain.has(FrontendFlags::HOST_ADDRESS));
    Frontend { flags, ..plain }.with_ports_per_backend(blocks.size)
}

/// `server_id` is set only if it names this backend.
pub(super) fn with_blocks(
    mut entry: Backend,
    balancer: &Balancer,
    slots: &[u8],
    server_id: Option<u64>,
) -> Backend {
    for (ports, slot) in balancer.ports.iter().zip(slots) {
        let Some(blocks) = balancer.blocks_of(*ports) else { continue };
        let own = &mut entry.ports[usize::from(*slot)];
        let block = server_id.and_then(|id| blocks.block(id)).filter(|_| *own != Port::NONE);
        *own = block.map_or(Port::NONE, |block| Port::new(block.first));
    }
    entry
}
