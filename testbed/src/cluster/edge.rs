//! Routers between the clients and the nodes. They hash flows over the routes that they learn by BGP.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::atomic::{AtomicU16, Ordering};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::addresses::{self, Addresses, CONTROL, FIRST_OUTSIDE, FIRST_ROUTER, SEGMENT, VIPS};
use super::{Cluster, Network, Node, Outside, fabric, manifests};
use crate::router::{BfdState, Daemon, Router};
use crate::{Switch, checkout, wait_for};

pub const BGP_PEERS: &str = "/apis/ulb.dev/v1alpha1/bgppeers";

/// One of `deploy/examples/routers/`.
pub fn router_example(file: &str) -> Result<String> {
    Ok(std::fs::read_to_string(checkout().join("deploy/examples/routers").join(file))?)
}

/// One or two routers, which run the examples' configs, and the clients' segment behind them.
pub struct Edge {
    pub routers: Vec<Router>,
    /// The routers' hosts, on the control plane's segment.
    pub hosts: Vec<Outside>,
    /// For each router, each node's addresses on the link between them.
    links: Vec<Vec<Addresses>>,
    clients: Switch,
    next_client: AtomicU16,
}

impl Edge {
    /// Makes the routers the nodes' default gateways.
    pub fn attach(cluster: &Cluster, daemons: &[Daemon]) -> Result<Self> {
        let mut edge = Self {
            routers: Vec::new(),
            hosts: Vec::new(),
            links: Vec::new(),
            clients: cluster.lab().switch("clients")?,
            next_client: FIRST_OUTSIDE.into(),
        };
        for (index, &daemon) in (0..).zip(daemons) {
            edge.add_router(cluster, index, daemon)?;
        }
        if let [one, other] = &edge.hosts[..] {
            // A router that has lost its routes sends clients' packets on to the other.
            addresses::route(one, VIPS, other.addresses)?;
            addresses::route(other, VIPS, one.addresses)?;
        }
        if cluster.layout.network == Network::Segment {
            cluster.nodes.iter().try_for_each(|node| edge.become_gateway_of(node))?;
        }
        Ok(edge)
    }

    fn add_router(&mut self, cluster: &Cluster, index: u16, daemon: Daemon) -> Result<()> {
        let config = router_example(if daemon == Daemon::Frr { "frr.conf" } else { "bird.conf" })?;
        let nodes = cluster.nodes.iter();
        let (host, links, config) = match cluster.layout.network {
            Network::Segment => (
                router_host(&cluster.switch, index, cluster.layout.mtu)?,
                nodes.map(|node| node.addresses).collect(),
                config,
            ),
            Network::Routed => (
                cluster.gateways.get(usize::from(index)).context("there are two routers")?.clone(),
                nodes.map(|node| fabric::on_link(index, node.index, fabric::NODE_END)).collect(),
                config.replace(SEGMENT[0], fabric::LINKS),
            ),
        };
        let [v4, v6] = addresses::on_clients_segment(FIRST_ROUTER + index);
        self.clients.connect(&host, "clients", &[&format!("{v4}/16"), &format!("{v6}/64")])?;
        host.interface("clients").set_checksum_offload(false)?;
        self.routers.push(Router::start_with_text(&host, daemon, &config)?);
        self.hosts.push(host);
        self.links.push(links);
        Ok(())
    }

    fn become_gateway_of(&self, node: &Node) -> Result<()> {
        addresses::default_route(node, self.hosts.iter().map(|host| host.addresses))
    }

    /// Takes out the line that FRR's example has only for nodes with BFD, until FRR restarts. Call it before
    /// the nodes connect.
    pub fn allow_graceful_restart(&self) -> Result<()> {
        let mut routers = self.routers.iter().filter(|router| router.daemon() == Daemon::Frr);
        routers.try_for_each(|frr| {
            frr.command("configure\nrouter bgp\nno bgp graceful-restart-disable").map(drop)
        })
    }

    /// Removes all `BgpPeer`s, and gives the nodes their earlier gateway back.
    pub fn detach(self, cluster: &Cluster) -> Result<()> {
        cluster.send("DELETE", BGP_PEERS, &Value::Null)?;
        // The next edge's routers have the same addresses.
        self.hosts.iter().try_for_each(|host| host.port.set("down"))?;
        (cluster.nodes.iter())
            .try_for_each(|node| addresses::default_route(node, [addresses::on_segment(CONTROL)]))
    }

    /// [`Cluster::restore_power`], for a node behind these routers.
    pub fn restore_power(&self, cluster: &mut Cluster, index: usize) -> Result<()> {
        cluster.restore_power(index)?;
        self.become_gateway_of(&cluster.nodes[index])
    }

    /// A new host behind the routers, which spreads its flows over all of them.
    pub fn client_host(&self, name: &str) -> Result<Outside> {
        let host = self.clients.host().lab().host(name)?;
        let addresses = addresses::on_clients_segment(self.next_client.fetch_add(1, Ordering::Relaxed));
        let port = addresses::plug_in(&self.clients, &host, addresses, 1500)?;
        let routers = (FIRST_ROUTER..).take(self.hosts.len());
        addresses::default_route(&host, routers.map(addresses::on_clients_segment))?;
        host.sh(addresses::HASH_PORTS)?;
        Ok(Outside { host, addresses, port })
    }

    /// The `BgpPeer` `routers`, for each node's default gateways. `fields` replace those of its spec.
    pub fn peer(fields: Value) -> Value {
        Self::named_peer("routers", json!({"gateway": {}}), &fields)
    }

    /// The `BgpPeer` for one router, by its address and with its name.
    pub fn peer_for(&self, router: usize, fields: Value) -> Value {
        let host = &self.hosts[router];
        Self::named_peer(host.name(), json!({"address": host.addresses[0]}), &fields)
    }

    fn named_peer(name: &str, place: Value, fields: &Value) -> Value {
        let spec = manifests::with(manifests::with(place, &json!({"asn": 64512, "localAsn": 64513})), fields);
        json!({"apiVersion": "ulb.dev/v1alpha1", "kind": "BgpPeer", "metadata": {"name": name}, "spec": spec})
    }

    /// A node's addresses, as a router knows them. Its session comes from the first.
    pub fn link(&self, router: usize, node: usize) -> Addresses {
        self.links[router][node]
    }

    /// Waits until every router forwards these VIPs to just the nodes with these indexes.
    pub fn wait_for_nodes(&self, vips: &[IpAddr], nodes: &[usize]) -> Result<()> {
        (0..self.routers.len()).try_for_each(|router| self.wait_for_nodes_on(router, vips, nodes))
    }

    /// Like [`Self::wait_for_nodes`], on one router. A stale route does not do.
    pub fn wait_for_nodes_on(&self, router: usize, vips: &[IpAddr], nodes: &[usize]) -> Result<()> {
        let wanted = BTreeSet::from_iter(nodes.iter().map(|&node| self.link(router, node)[0]));
        let router = &self.routers[router];
        vips.iter().try_for_each(|&vip| {
            wait_for(&format!("{} to route {vip} to {wanted:?}", router.host().name()), || {
                let routes = router.routes_to(vip)?;
                let peers = BTreeSet::from_iter(routes.iter().map(|route| route.peer));
                ensure!(peers == wanted && routes.iter().all(|route| !route.stale), "it has {routes:?}");
                let installed = router.installed_next_hops(vip)?;
                ensure!(installed.len() == nodes.len(), "its kernel has {installed:?}");
                Ok(())
            })
            .with_context(|| router.log())
        })
    }

    /// Waits until BFD is up between every router and these nodes. Before that, it would notice no failure.
    pub fn wait_for_bfd(&self, nodes: &[usize]) -> Result<()> {
        self.routers.iter().enumerate().try_for_each(|(index, router)| {
            nodes.iter().try_for_each(|&node| router.wait_for_bfd(self.link(index, node)[0], BfdState::Up))
        })
    }

    /// The TCP port of each node's session with a router. A flap changes it.
    pub fn connections(&self, router: usize) -> Result<Vec<Option<u16>>> {
        let sessions = self.routers[router].sessions()?;
        let connection =
            |[address, _]: &Addresses| sessions.iter().find(|it| it.peer == *address)?.connection;
        Ok(self.links[router].iter().map(connection).collect())
    }
}

/// A forwarding host on the control plane's segment. Its addresses are always the same.
pub(super) fn router_host(switch: &Switch, index: u16, mtu: u16) -> Result<Outside> {
    let host = switch.host().lab().host(&format!("router{}", index + 1))?;
    let addresses = addresses::on_segment(FIRST_ROUTER + index);
    let port = addresses::plug_in(switch, &host, addresses, mtu)?;
    host.interface("eth0").set(&format!("address 02:00:00:00:01:{index:02x}"))?;
    // As from a real cable, packets reach the nodes with their checksums finished.
    host.interface("eth0").set_checksum_offload(false)?;
    host.enable_forwarding()?;
    host.sh(addresses::HASH_PORTS)?;
    Ok(Outside { host, addresses, port })
}
