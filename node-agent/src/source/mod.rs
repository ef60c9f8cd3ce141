//! Where the desired state comes from: a cluster, or a file.

pub mod file;
pub mod kubernetes;

use std::sync::Arc;

use tokio::sync::watch;
use ulb_core::desired::{Affinity, Algorithm, Backend, BackendState, Balancer, Desired, Place, Vip};
use ulb_crds::config::{BackendsConfig, BalancerConfig, PortTarget};

/// Holds `None` until the source knows the whole desired state.
pub type Publisher = watch::Sender<Option<Arc<Desired>>>;

/// The balancer with its static backends, if it has any. `node` is `None` on a single host.
fn balancer(config: &BalancerConfig, node: Option<&str>) -> Balancer {
    let is_ingress_node =
        node.zip(config.ingress_nodes.as_ref()).is_none_or(|(node, all)| all.contains(node));
    let vips = config.addresses.iter().map(|&address| {
        let owner = config.address_owners.get(&address);
        Vip { address, ingress: is_ingress_node && owner.is_none_or(|owner| Some(owner.as_str()) == node) }
    });
    Balancer {
        uid: config.uid.clone(),
        namespace: config.namespace.clone(),
        name: config.name.clone(),
        revision: config.revision.clone(),
        vni: config.vni,
        vips: vips.collect(),
        ports: config.ports.iter().map(|port| port.port.into()).collect(),
        algorithm: match config.algorithm {
            ulb_crds::Algorithm::Maglev => Algorithm::Maglev,
            ulb_crds::Algorithm::RoundRobin => Algorithm::RoundRobin,
        },
        affinity: match config.affinity_by {
            ulb_crds::AffinityBy::AddressAndPort => Affinity::AddressAndPort,
            ulb_crds::AffinityBy::Address => Affinity::Address,
        },
        source_ranges: config.source_ranges.clone(),
        backends: static_backends(config),
        ..Balancer::default()
    }
}

fn static_backends(config: &BalancerConfig) -> Vec<Backend> {
    let BackendsConfig::Static(servers) = &config.backends else { return Vec::new() };
    let ports = config.ports.iter().map(|port| match port.target {
        PortTarget::Number(number) => Some(number),
        PortTarget::SlicePort(_) => None,
    });
    let backends = servers.iter().map(|server| Backend {
        identity: server.address.to_string(),
        name: server.address.to_string(),
        address: server.address,
        place: Place::Outside,
        state: BackendState::Ready,
        ports: ports.clone().collect(),
        weight: 1,
        server_id: None,
    });
    backends.collect()
}
