//! This node's BGP peers, from the cluster's config and the Secret with their passwords.

use std::collections::{BTreeMap, BTreeSet};

use ulb_core::desired::{Balancer, BgpPeer, Password, Routing};
use ulb_crds::config::{BgpPeerConfig, ClusterConfig};

use crate::source::routing;

/// By the peer's name.
pub type Passwords = BTreeMap<String, Password>;

/// The two objects change at different moments. A peer whose password is missing stays as it was `before`.
pub fn of_node(
    node: &str,
    cluster: &ClusterConfig,
    passwords: &Passwords,
    before: &BTreeMap<String, BgpPeer>,
) -> BTreeMap<String, BgpPeer> {
    let peer = |(name, config): (&String, &BgpPeerConfig)| {
        let peer = match passwords.get(name) {
            None if config.has_password => before.get(name)?.clone(),
            password => routing::peer(config, password),
        };
        Some((name.clone(), peer))
    };
    cluster.bgp_peers.iter().filter(|(_, config)| config.selects(node)).filter_map(peer).collect()
}

/// See [`Balancer::bgp_nodes`].
pub fn nodes_of(balancer: &Balancer, cluster: &ClusterConfig) -> Option<BTreeSet<String>> {
    let Some(Routing::Bgp { peers, .. }) = &balancer.routing else { return None };
    let chosen =
        cluster.bgp_peers.iter().filter(|(name, _)| peers.as_ref().is_none_or(|all| all.contains(*name)));
    let selections = chosen.map(|(_, peer)| peer.nodes.as_ref()).collect::<Option<Vec<_>>>()?;
    Some(selections.into_iter().flatten().cloned().collect())
}
