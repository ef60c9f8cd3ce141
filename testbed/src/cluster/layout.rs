use std::ffi::OsString;

use crate::checkout;
use crate::host::search_path;

/// What a cluster is made of.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    pub nodes: u16,
    pub network: Network,
    pub pod_network: PodNetwork,
    pub proxy_mode: ProxyMode,
    /// The nodes name only their IPv6 address, so hand-offs go by that. Pods and Services have both families.
    pub ipv6_nodes: bool,
    /// The MTU of every link on the segment.
    pub mtu: u16,
    /// The chart values, such as `agent.xdpMode=native`, that [`alone`](super::alone) installs with.
    pub values: &'static [&'static str],
    /// An earlier release for [`alone`](super::alone) to install, in place of this checkout's ulb.
    pub release: Option<&'static str>,
    /// Runs the oldest Kubernetes that the chart admits.
    pub oldest_kubernetes: bool,
    /// As on GKE, pods of the `system-*-critical` priority classes need a ResourceQuota.
    pub critical_pods_need_quota: bool,
}

impl Layout {
    pub const TWO_NODES: Self = Self {
        nodes: 2,
        network: Network::Segment,
        pod_network: PodNetwork::Bridge,
        proxy_mode: ProxyMode::Nftables,
        ipv6_nodes: false,
        mtu: 1500,
        values: &[],
        release: None,
        oldest_kubernetes: false,
        critical_pods_need_quota: false,
    };
    pub const THREE_NODES: Self = Self { nodes: 3, ..Self::TWO_NODES };

    /// Where the cluster's programs are found.
    pub(super) fn search_path(&self) -> OsString {
        let oldest = self.oldest_kubernetes.then(|| checkout().join(".tools/kubernetes-oldest/bin:"));
        let mut path = oldest.unwrap_or_default().into_os_string();
        path.push(search_path());
        path
    }

    /// The pods' MTU leaves room for the tunnel header where the kernel would not fragment VXLAN packets.
    pub fn pod_mtu(&self) -> u16 {
        match self {
            Self { ipv6_nodes: true, .. } => self.mtu - 70,
            Self { pod_network: PodNetwork::Overlay, .. } => self.mtu - 50,
            _ => self.mtu,
        }
    }
}

/// How the nodes reach each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Network {
    /// They share one Ethernet segment.
    Segment,
    /// Each has a link to each of two routers, and a multipath default route. Their own addresses are on `lo`,
    /// in two subnets. Such a node can't lose its power.
    Routed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum PodNetwork {
    /// Pods on the bridge `cni0`, and plain routes between the nodes.
    Bridge,
    /// A routed veth for each pod, as Calico has it.
    RoutedVeths,
    /// Pods on `cni0` with a smaller MTU, and the VXLAN device `overlay` between the nodes, as
    /// Flannel has it.
    Overlay,
    /// As Cilium: one route through `cilium_host`, pods' packets sent from their veths straight to the uplink,
    /// and a masquerade at the uplink's egress.
    Redirected,
    /// The same, as with netkit: the node has no veth of any pod.
    RedirectedWithoutVeths,
    /// As OVN-Kubernetes: pods behind `ovn-k8s-mp0`, where what the node forwards to them is masqueraded.
    Masqueraded,
    /// As AWS's VPC CNI: routed veths with policy rules, in a subnet that is on the uplink's link.
    NodeSubnet,
}

/// How kube-proxy programs Services.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum ProxyMode {
    Nftables,
    Iptables,
}
