//! Refuses a peer that has an older one's router, or for which the cluster's ConfigMap has no room.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ulb_crds::config::{BgpPeerConfig, PeerAddress};
use ulb_crds::{FaultReason, GatewayFamily, limits};

use super::PeerConfigs;
use crate::decide::fault::{Fault, some_of};
use crate::world::{Node, World};

/// For the nodes' addresses and the peers' nodes. The rest of a ConfigMap's 1 MiB is for the balancers' UIDs, the
/// nodes that are leaving, and the peers' other fields.
const ROOM: usize = 768 << 10;

/// The peers that run so far.
pub struct Claims<'a> {
    world: &'a World,
    configs: PeerConfigs,
    /// The bytes of [`ROOM`] in use. A peer that is yet to be judged counts with its previous config, which may stay.
    used: usize,
}

impl<'a> Claims<'a> {
    pub fn new<'p>(world: &'a World, previous: impl Iterator<Item = &'p BgpPeerConfig>) -> Self {
        let of_node = |name: &str, node: &Node| {
            let addresses = node.addresses.iter().map(|address| quoted(&address.to_string()));
            quoted(name) + addresses.sum::<usize>() + "[]".len()
        };
        let nodes = world.nodes.iter().map(|(key, node)| of_node(&key.name, node));
        Self { world, configs: PeerConfigs::new(), used: nodes.chain(previous.map(size)).sum() }
    }

    /// `before` is the config that this one would replace.
    pub fn check(&self, config: &BgpPeerConfig, before: Option<&BgpPeerConfig>) -> Result<(), Fault> {
        if let Some((older, nodes)) = self.clashes(config).next() {
            let message = format!(
                "The older BgpPeer {older} has the same router on {}, and a router takes one session from a node. \
                 Delete one of them, or select other nodes.",
                some_of(nodes, ", ")
            );
            return Err(Fault::new(FaultReason::Conflict, message));
        }
        let growth = size(config).saturating_sub(before.map_or(0, size));
        let message = if self.is_full() {
            format!("A cluster holds at most {} BgpPeers.", limits::BGP_PEERS)
        } else if growth > 0 && self.used + growth > ROOM {
            "The agents' ConfigMap has no room for the names of the nodes that this BgpPeer selects.".into()
        } else {
            return Ok(());
        };
        let remedy = "One with `gateway: {}` and no nodeSelector can stand for every rack's router.";
        Err(Fault::new(FaultReason::TooManyPeers, format!("{message} {remedy}")))
    }

    /// An earlier config, on the nodes where no older peer has taken its router.
    pub fn what_is_left(&self, mut config: BgpPeerConfig) -> Option<BgpPeerConfig> {
        let lost: BTreeSet<_> = self.clashes(&config).flat_map(|(_, nodes)| nodes).collect();
        if !lost.is_empty() {
            let names = self.world.nodes.iter().map(|(key, _)| key.name.as_str());
            let left = names.filter(|name| config.selects(name) && !lost.contains(name));
            config.nodes =
                Some(Some(BTreeSet::from_iter(left.map(str::to_owned))).filter(|it| !it.is_empty())?);
        }
        (!self.is_full()).then_some(config)
    }

    pub fn insert(&mut self, name: &str, config: BgpPeerConfig, before: Option<&BgpPeerConfig>) {
        self.used = self.used + size(&config) - before.map_or(0, size);
        self.configs.insert(name.into(), config);
    }

    pub fn into_configs(self) -> PeerConfigs {
        self.configs
    }

    fn is_full(&self) -> bool {
        self.configs.len() >= limits::BGP_PEERS
    }

    /// Each peer that has the same router on some nodes, with those nodes.
    fn clashes(&self, config: &BgpPeerConfig) -> impl Iterator<Item = (&str, Vec<&'a str>)> {
        let may_clash = |other: &BgpPeerConfig| match (config.address, other.address) {
            (PeerAddress::Gateway { .. }, PeerAddress::Gateway { .. }) => true,
            (own, other) => own == other,
        };
        let shared = move |other: &BgpPeerConfig| {
            let nodes = self.world.nodes.iter().filter(|(key, node)| {
                [config, other].iter().all(|it| it.selects(&key.name))
                    && router(config, node) == router(other, node)
            });
            Vec::from_iter(nodes.map(|(key, _)| key.name.as_str()))
        };
        let suspects = self.configs.iter().filter(move |(_, other)| may_clash(other));
        suspects
            .map(move |(name, other)| (name.as_str(), shared(other)))
            .filter(|(_, nodes)| !nodes.is_empty())
    }
}

/// The operator sees no routes, so it takes a node with an IPv4 address to have an IPv4 gateway.
fn router(config: &BgpPeerConfig, node: &Node) -> PeerAddress {
    let has_v4 = node.addresses.iter().any(IpAddr::is_ipv4);
    match config.address {
        PeerAddress::Gateway { family: None } => PeerAddress::Gateway {
            family: Some(if has_v4 { GatewayFamily::IPv4 } else { GatewayFamily::IPv6 }),
        },
        address => address,
    }
}

fn size(config: &BgpPeerConfig) -> usize {
    config.nodes.iter().flatten().map(|name| quoted(name)).sum()
}

/// The length of an item in a JSON list.
fn quoted(text: &str) -> usize {
    text.len() + r#""","#.len()
}
