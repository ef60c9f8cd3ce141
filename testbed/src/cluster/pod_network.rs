//! How pods are attached to their node, and how nodes reach each other's pods.

use anyhow::Result;
use serde_json::{Value, json};

use super::addresses::{CLUSTER_HOSTS, CONTROL, PODS, SEGMENT, SERVICES};
use super::{Cluster, Layout, Network, Node, PodNetwork, addresses, fabric, script};

impl Layout {
    pub(super) fn cni_config(&self, [v4, v6]: &[String; 2]) -> Value {
        let mut plugin = match self.pod_network {
            PodNetwork::RoutedVeths | PodNetwork::Redirected | PodNetwork::NodeSubnet => {
                json!({"type": "ptp"})
            }
            PodNetwork::RedirectedWithoutVeths | PodNetwork::Masqueraded => {
                json!({"type": "macvlan", "master": "pods"})
            }
            PodNetwork::Bridge | PodNetwork::Overlay => {
                json!({"type": "bridge", "bridge": "cni0", "isGateway": true, "hairpinMode": true})
            }
        };
        plugin["mtu"] = json!(self.pod_mtu());
        plugin["ipam"] = json!({
            "type": "host-local",
            "ranges": [[{"subnet": v4}], [{"subnet": v6}]],
            "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}],
        });
        let redirect = (self.pod_network == PodNetwork::Redirected).then(|| json!({"type": "redirect"}));
        json!({"cniVersion": "1.0.0", "name": "pods", "plugins": Vec::from_iter([plugin].into_iter().chain(redirect))})
    }
}

impl Cluster {
    /// Sets up all of a node's pod network that is not a single pod's.
    pub(super) fn prepare_pod_network(&self, node: &Node) -> Result<()> {
        let mut prepare = script(self.lab(), &self.layout, include_str!("pod_network.sh"));
        prepare.env("NETWORK", format!("{:?}", self.layout.pod_network));
        for (family, suffix) in ["4", "6"].into_iter().enumerate() {
            let variables = [
                ("PODS", node.pod_ranges[family].clone()),
                ("NODE", node.addresses[family].to_string()),
                ("SEGMENT", SEGMENT[family].to_owned()),
                ("ROUTER", addresses::on_segment(CONTROL)[family].to_string()),
                ("CLUSTER", [PODS, SERVICES, CLUSTER_HOSTS].map(|ranges| ranges[family]).join(",")),
            ];
            prepare.envs(variables.map(|(name, value)| (format!("{name}{suffix}"), value)));
        }
        node.run(&mut prepare)?;
        match self.layout.network {
            Network::Segment => self.route_pods_from(node),
            Network::Routed => fabric::hide_pods_behind_node_address(node),
        }
    }

    /// Gives a node its routes to the other nodes' pods.
    fn route_pods_from(&self, node: &Node) -> Result<()> {
        let mut others = self.nodes.iter().filter(|other| other.name() != node.name());
        if self.layout.pod_network != PodNetwork::Overlay {
            return others
                .try_for_each(|other| addresses::route(node, other.pod_ranges.clone(), other.addresses));
        }
        let (mac, [v4, v6]) = overlay_end(node);
        node.sh(&format!(
            "ip link add overlay address {mac} mtu {} up \
                 type vxlan id 1 local {} dev eth0 dstport 8472 nolearning
             ip address add {v4} dev overlay
             ip address add {v6} dev overlay nodad",
            self.layout.pod_mtu(),
            node.addresses[0]
        ))?;
        for other in others {
            let (mac, gateways) = overlay_end(other);
            node.sh(&format!("bridge fdb add {mac} dev overlay dst {}", other.addresses[0]))?;
            for (range, gateway) in other.pod_ranges.iter().zip(gateways) {
                node.sh(&format!(
                    "ip neighbour add {gateway} lladdr {mac} dev overlay
                     ip route add {range} via {gateway} dev overlay onlink"
                ))?;
            }
        }
        Ok(())
    }
}

/// The MAC address of a node's VXLAN device, and its addresses: the first of each pod range.
fn overlay_end(node: &Node) -> (String, [&str; 2]) {
    let first =
        node.pod_ranges.each_ref().map(|range| range.split_once('/').map_or(&**range, |(first, _)| first));
    (format!("02:00:00:00:00:{:02x}", node.index), first)
}
