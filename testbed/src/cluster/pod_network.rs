//! How pods are attached to their node, and how nodes reach each other's pods.

use anyhow::Result;
use serde_json::{Value, json};

use super::{Cluster, Layout, Node, PodNetwork, addresses};

impl Layout {
    pub(super) fn cni_config(&self, [v4, v6]: &[String; 2]) -> Value {
        let mut plugin = match self.pod_network {
            PodNetwork::RoutedVeths => json!({"type": "ptp"}),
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
        json!({"cniVersion": "1.0.0", "name": "pods", "plugins": [plugin]})
    }
}

impl Cluster {
    /// Gives a node its routes to the other nodes' pods.
    pub(super) fn route_pods_from(&self, node: &Node) -> Result<()> {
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
