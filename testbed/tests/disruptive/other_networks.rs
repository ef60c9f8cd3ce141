//! The main job on clusters that are built another way.

use anyhow::Result;
use serde_json::json;
use ulb_testbed::Client;
use ulb_testbed::cluster::{Layout, PORT, PodNetwork, ProxyMode, alone};

#[test]
fn routed_veths_with_iptables_and_native_xdp() -> Result<()> {
    let layout = Layout {
        pod_network: PodNetwork::RoutedVeths,
        proxy_mode: ProxyMode::Iptables,
        values: &["agent.xdpMode=native"],
        ..Layout::TWO_NODES
    };
    alone(&layout, |tenant| {
        for node in &tenant.cluster.nodes {
            let uplink = node.sh("ip link show eth0")?;
            assert!(uplink.contains(" xdp "), "XDP is not native: {uplink}");
        }
        let pods = tenant.balance_echo(1, json!({}))?;
        tenant.cluster.nodes[0].sh("iptables-save | grep -q KUBE-SERVICES")?;
        tenant.client.interface("eth0").set_checksum_offload(false)?;
        tenant.check_datagrams(&pods[0], 1500)
    })
}

#[test]
fn pods_behind_an_overlay() -> Result<()> {
    alone(&Layout { pod_network: PodNetwork::Overlay, ..Layout::TWO_NODES }, |tenant| {
        let pods = tenant.balance_echo(1, json!({}))?;
        for node in &tenant.cluster.nodes {
            for address in &pods[0].addresses {
                let direct = Client::connect(node, (*address, PORT).into())?;
                assert_eq!(direct.ask()?.server, pods[0].name, "the overlay itself");
            }
        }
        tenant.check_datagrams(&pods[0], 1450)
    })
}
