/// What a cluster is made of.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    pub nodes: u16,
    pub pod_network: PodNetwork,
    pub proxy_mode: ProxyMode,
    /// Of every cable on the segment.
    pub mtu: u16,
    /// The chart values, such as `agent.xdpMode=native`, that [`alone`](super::alone) installs with.
    pub values: &'static [&'static str],
}

impl Layout {
    pub const TWO_NODES: Self = Self {
        nodes: 2,
        pod_network: PodNetwork::Bridge,
        proxy_mode: ProxyMode::Nftables,
        mtu: 1500,
        values: &[],
    };
    pub const THREE_NODES: Self = Self { nodes: 3, ..Self::TWO_NODES };

    pub fn pod_mtu(&self) -> u16 {
        const VXLAN_OVERHEAD: u16 = 50;
        self.mtu - if self.pod_network == PodNetwork::Overlay { VXLAN_OVERHEAD } else { 0 }
    }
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
}

/// How kube-proxy programs Services.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum ProxyMode {
    Nftables,
    Iptables,
}
