//! What a range with `portsPerBackend` changes in a draft's frontends and backends.

use ulb_layout::{Address, Backend, Frontend, FrontendFlags, Port};

use crate::desired::{self, Balancer, Place, PortRange};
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
    // XDP's fast path compares a source with one VIP only. One that poses as another gets no record, and so no fast path.
    let has_siblings = balancer.client_vips().filter(|vip| Family::of(vip.address) == family).count() > 1;
    let needs_records =
        plain.has(FrontendFlags::HOST_ADDRESS) || has_siblings || servers_need_records(balancer, family);
    let mut flags = plain.flags & KEPT;
    flags.set(FrontendFlags::RECORDS_PEERS, needs_records);
    Frontend { flags, ..plain }.with_ports_per_backend(blocks.size)
}

/// Outside servers do without records if they may write to anyone, and if XDP can tell them from peers by their prefix.
fn servers_need_records(balancer: &Balancer, family: Family) -> bool {
    let of_family = || balancer.backends.iter().filter(|it| Family::of(it.address) == family);
    let Some(first) = of_family().find(|it| it.place == Place::Outside) else { return false };
    let is_open =
        balancer.server_initiated.iter().any(|to| to.prefix_len() == 0 && Family::of(to.addr()) == family);
    let is_nearby = |it: &desired::Backend| {
        it.place == Place::Outside && Address::from(it.address).is_near(first.address.into())
    };
    !(is_open && of_family().all(is_nearby))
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
