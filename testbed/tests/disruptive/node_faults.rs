//! Nodes that are cut off, whose uplinks change, or that lose their hooks.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use ulb_testbed::cluster::{Layout, Node, ULB_NAMESPACE, alone, manifests};
use ulb_testbed::{ANSWER_TIMEOUT, Clients, wait_for, wait_until};

type Fault = fn(&[Node]) -> Result<()>;

#[test]
fn hand_offs_resume_after_a_partition_and_to_a_node_that_returns_empty() -> Result<()> {
    alone(&Layout::THREE_NODES, |tenant| {
        tenant.apply(&[
            manifests::pod("far", "node3"),
            manifests::service("echo"),
            // With no association to ask a home for, no packet goes round the partition.
            tenant.balancer(json!({"affinity": {"by": "None"}})),
        ])?;
        tenant.wait_until_serving("echo", &tenant.wait_for_pods(1)?)?;
        let (clients, probes) = (tenant.clients(2)?, tenant.clients(1)?);
        clients.servers()?;

        let nodes = &tenant.cluster.nodes;
        let partition = tenant.cluster.partition(&[&nodes[0].port], &[&nodes[2].port])?;
        assert_eq!(clients.answered()?, 0);
        drop(partition);
        probes.wait_until_answered()?;
        assert_eq!(clients.servers()?, ["far"; 4]);

        tenant.cluster_mut()?.cut_power(2)?;
        assert_eq!(clients.answered()?, 0);
        tenant.cluster_mut()?.restore_power(2)?;
        tenant.cluster.wait_for_running_pods(ULB_NAMESPACE)?;
        tenant.wait_until_serving("echo", &tenant.cluster.wait_for_running_pods(&tenant.namespace)?)?;
        probes.wait_until_answered()?;
        assert_eq!(clients.servers()?, ["far"; 4]);
        Ok(())
    })
}

#[test]
fn clients_keep_their_pods_when_uplinks_flap_or_change_their_mac_address_or_every_hook_is_removed()
-> Result<()> {
    alone(&Layout::THREE_NODES, |tenant| {
        let nodes = &tenant.cluster.nodes;
        tenant.balance_echo(nodes.len(), json!({"algorithm": "RoundRobin"}))?;
        let clients = tenant.clients(6)?;
        // Backwards, so that round robin would not give the same pods again.
        clients.associate_in_reverse()?;
        let servers = clients.servers()?;
        // They have every pod, so they try each path between two nodes.
        let probes = tenant.clients(nodes.len())?;
        probes.servers()?;
        let events: [(_, Fault); _] = [
            ("a flap", flap),
            ("a new MAC address", |nodes| nodes.iter().try_for_each(change_mac_address)),
            ("the removal", |nodes| nodes.iter().try_for_each(remove_hooks)),
        ];
        for (event, inject) in events {
            inject(nodes)?;
            tenant.cluster.wait_until_in_step(nodes.len())?;
            tenant.wait_for_homes("echo")?;
            for node in nodes {
                tenant.client.route_through(node)?;
                probes.wait_until_answered()?;
                let now = clients.servers().with_context(|| format!("after {event}, by {}", node.name()))?;
                assert_eq!(now, servers, "after {event}, by {}", node.name());
            }
        }
        Ok(())
    })
}

/// Flaps every uplink at once. The last loss lasts until the agents have seen it. Otherwise one could still
/// be about to act on a loss when the test sends.
fn flap(nodes: &[Node]) -> Result<()> {
    let set_all = |state| nodes.iter().try_for_each(|node| node.port.set(state));
    ["down", "up", "down", "up", "down"].into_iter().try_for_each(set_all)?;
    for node in nodes {
        wait_until("the agent to lose its peers", || {
            Ok(node.metric("ulb_peers", &[r#"state="in_step""#])? == 0.0)
        })?;
    }
    set_all("up")
}

fn change_mac_address(node: &Node) -> Result<()> {
    node.sh("sysctl -qw net.ipv4.conf.eth0.arp_notify=1 net.ipv6.conf.eth0.ndisc_notify=1")?;
    let uplink = node.interface("eth0");
    uplink.set(&format!("address 02:ad{}", &uplink.mac()?["02:ad".len()..]))
}

/// Detaches the hooks of the uplink, the pods and the hand-off device.
/// An earlier test's pod may go meanwhile.
fn remove_hooks(node: &Node) -> Result<()> {
    let for_each_link = |verb: &str| {
        node.sh(&format!(
            "for pin in /sys/fs/bpf/ulb/links/*; do bpftool --json link {verb} pinned $pin || [ ! -e $pin ]; done"
        ))
    };
    let each = |field: &str| {
        let links = for_each_link("show")?;
        let links = links.lines().map(serde_json::from_str::<Value>).collect::<Result<Vec<_>, _>>()?;
        anyhow::Ok(BTreeSet::from_iter(links.iter().filter_map(|link| link[field].as_u64())))
    };
    // Resizing replaces the programs too.
    wait_for("the maps to have their size", || node.ensure_not_resizing())?;
    let (links, programs) = (each("id")?, each("prog_id")?);
    ensure!(programs.len() == 6, "it has the programs {programs:?}");
    for_each_link("detach")?;
    wait_for("the hooks to be put back", || {
        ensure!(
            each("id")?.is_disjoint(&links) && each("prog_id")? == programs,
            "{}",
            for_each_link("show")?
        );
        Ok(())
    })
}

#[test]
fn clients_are_served_on_each_uplink_that_has_a_default_route() -> Result<()> {
    alone(&Layout::THREE_NODES, |tenant| {
        tenant.balance_echo(tenant.cluster.nodes.len(), json!({"algorithm": "RoundRobin"}))?;
        let (node, client) = (&tenant.cluster.nodes[0], tenant.cluster.lab().host("on-the-edge")?);
        let edge = tenant.cluster.lab().switch("edge")?;
        edge.connect(node, "eth1", &["198.51.100.1/24", "fd00:51::1/64"])?;
        edge.connect(&client, "eth0", &["198.51.100.2/24", "fd00:51::2/64"])?;
        client.sh("ip route add default via 198.51.100.1; ip route add default via fd00:51::1")?;
        // Only the first node has a route back.
        let fields = json!({"algorithm": "RoundRobin", "replyPath": "ViaIngress"});
        tenant.apply(&[tenant.balancer(fields)])?;
        tenant.cluster.make_announcer(&tenant.namespace, 0)?;
        tenant.wait_for_homes("echo")?;

        node.sh(
            "for gateway in 198.51.100.2 fd00:51::2; do ip route add default via $gateway metric 5000; done",
        )?;
        tenant.clients_on(&client, 3)?.wait_until_answered()?;
        assert_eq!(Clients::shares(&tenant.clients_on(&client, 6)?.servers()?).len(), 3);
        node.sh("ip link delete eth1")?;
        tenant.cluster.cordon(|_| false)
    })
}

#[test]
fn a_hand_off_waits_for_a_node_that_is_slow_to_tell_its_mac_address() -> Result<()> {
    alone(&Layout::THREE_NODES, |tenant| {
        let balancer = tenant.balancer(json!({"affinity": {"by": "None"}}));
        tenant.apply(&[manifests::pod("far", "node2"), manifests::service("echo"), balancer])?;
        tenant.wait_until_serving("echo", &tenant.wait_for_pods(1)?)?;
        let (near, far) = (&tenant.cluster.nodes[0], &tenant.cluster.nodes[1]);
        let _arp = near.override_sysctls(&[
            "net.ipv4.neigh.eth0.mcast_solicit=9999",
            "net.ipv4.neigh.eth0.retrans_time_ms=100",
        ])?;

        wait_until("an earlier test's backends to go", || Ok(near.map_entries("BACKENDS")? == 2))?;
        let partition = tenant.cluster.partition(&[&near.port], &[&far.port])?;
        // The agent's next map write is the one that drops the MAC address.
        let writes = || near.metric("ulb_programming_duration_seconds_count", &[]);
        let before = writes()?;
        near.sh(&format!("ip neighbour del {} dev eth0", far.addresses[0]))?;
        wait_until("the agent to drop the MAC address", || Ok(writes()? > before))?;
        let clients = tenant.clients(1)?;
        ensure!(clients.answered()? == 0, "the partition lets packets through");

        drop(partition);
        clients
            .iter()
            .try_for_each(|client| client.receive(ANSWER_TIMEOUT)?.context("one was lost").map(drop))
    })
}
