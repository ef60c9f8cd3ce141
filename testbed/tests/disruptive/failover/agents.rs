//! Agents that end, a control plane that is out of reach, and nodes that leave in good order.

use anyhow::{Context, Result, ensure};
use serde_json::json;
use ulb_testbed::cluster::{Layout, OPERATORS, PORT, Tenant, ULB_NAMESPACE, alone};
use ulb_testbed::{Client, Signal, checkout, wait_for};

use super::{NODES, announced_echo, finish, keep_sending, round_robin, undisturbed, wait_until_client_uses};

/// Does something to the announcer, which is given by its index.
type Event = fn(&Tenant, usize) -> Result<()>;

#[test]
fn an_announcer_that_is_killed_stalled_drained_shut_down_or_cut_off_from_the_api_loses_nothing() -> Result<()>
{
    alone(&Layout::THREE_NODES, |tenant| {
        announced_echo(tenant, json!({}))?;
        let mut traffic = keep_sending(tenant.clients(7)?)?;
        let events: [(_, Event); _] = [
            ("a kill", kill),
            ("a stall", stall),
            ("a drain", drain),
            ("a shutdown", shut_down),
            ("an outage of the API", lose_the_api),
        ];
        for (event, inject) in events {
            tenant.cluster.wait_until_in_step(NODES)?;
            inject(tenant, tenant.cluster.wait_for_announcer(&tenant.namespace, |_| true)?)?;
            traffic = finish(traffic, event, undisturbed)?;
        }
        Ok(())
    })
}

#[test]
#[ignore = "slow: make test-slow"]
fn rolling_the_agents_to_a_new_image_loses_nothing() -> Result<()> {
    alone(&Layout::THREE_NODES, |tenant| {
        let cluster = &tenant.cluster;
        announced_echo(tenant, json!({}))?;
        cluster.load_programs("localhost/ulb:next", &["ulb-agent", "ulb-operator"])?;
        let traffic = keep_sending(tenant.clients(7)?)?;
        for values in [&["image.tag=next"], &["image.tag="]] {
            let old: Vec<_> = (0..NODES).map(|node| cluster.agent_on(node)).collect::<Result<_>>()?;
            cluster.install_chart(&checkout().join("charts/ulb"), values)?;
            wait_for("every agent to be replaced", || {
                let agents = cluster.wait_for_agents()?;
                ensure!(agents.iter().all(|new| old.iter().all(|old| old.uid != new.uid)), "{agents:?}");
                Ok(())
            })?;
        }
        cluster.wait_until_in_step(NODES)?;
        expect_answers_to_neighbour_discovery(
            tenant,
            cluster.wait_for_announcer(&tenant.namespace, |_| true)?,
        )?;
        finish(traffic, "two rollouts", undisturbed).map(drop)
    })
}

fn expect_answers_to_neighbour_discovery(tenant: &Tenant, announcer: usize) -> Result<()> {
    // A flush would drop the datagrams that the client sends meanwhile.
    for vip in tenant.vips {
        tenant.client.sh(&format!("ip neighbour replace {vip} dev eth0 nud none"))?;
    }
    wait_until_client_uses(tenant, announcer)
}

/// The kernel answers by itself, and the clients that it takes meanwhile are copied afterwards.
fn kill(tenant: &Tenant, announcer: usize) -> Result<()> {
    let paused = tenant.cluster.hold_agent_down(announcer, Signal::SIGKILL)?;
    expect_answers_to_neighbour_discovery(tenant, announcer)?;
    let newcomers = tenant.clients(5)?;
    let servers = newcomers.servers()?;
    drop(paused);
    tenant.cluster.wait_until_in_step(NODES)?;

    drain(tenant, tenant.cluster.wait_for_announcer(&tenant.namespace, |_| true)?)?;
    let later = newcomers.iter().rev().map(|client| Ok(client.ask()?.server)).collect::<Result<Vec<_>>>()?;
    ensure!(later.iter().rev().eq(&servers), "clients that came while the agent was down have moved");
    Ok(())
}

/// The other nodes take a stopped agent for dead. Its kernel must stop answering ARP and NDP by itself.
fn stall(tenant: &Tenant, announcer: usize) -> Result<()> {
    let (cluster, agent) = (&tenant.cluster, tenant.cluster.agent_on(announcer)?);
    let macs = cluster.nodes.iter().map(|node| node.interface("eth0").mac()).collect::<Result<Vec<_>>>()?;
    cluster.nodes[announcer].signal(&agent, Signal::SIGSTOP)?;
    let successor = wait_for("another node to announce", || {
        let mac = tenant.client.mac_of(tenant.vips[0])?;
        (0..NODES).find(|node| macs[*node] == mac && *node != announcer).context("none has")
    })?;
    wait_until_client_uses(tenant, successor)?;
    // With the successor cut off from the prober, any answer would be the stalled node's.
    let prober = cluster.outside_host("prober")?;
    prober.find_vips_on_link()?;
    let others = (0..NODES).filter(|node| *node != announcer).map(|node| &cluster.nodes[node].port);
    let partition = cluster.partition(&[&prober.port], &others.collect::<Vec<_>>())?;
    tenant.clients_on(&prober, 1)?.answered()?;
    ensure!(tenant.vips.iter().all(|vip| prober.mac_of(*vip).is_err()), "the stalled node still answers");
    drop(partition);

    cluster.nodes[announcer].signal(&agent, Signal::SIGCONT)?;
    wait_until_client_uses(tenant, cluster.wait_for_announcer(&tenant.namespace, |_| true)?)
}

fn drain(tenant: &Tenant, announcer: usize) -> Result<()> {
    let cluster = &tenant.cluster;
    cluster.cordon(|node| node == announcer)?;
    let successor = cluster.wait_for_announcer(&tenant.namespace, |node| node != announcer)?;
    wait_until_client_uses(tenant, successor)?;
    wait_for("the status to name the successor", || {
        let named = tenant.kubectl("get udpbalancer echo --output jsonpath={.status.announcingNode}")?;
        ensure!(named == cluster.nodes[successor].name(), "it names {named:?}");
        Ok(())
    })?;
    cluster.cordon(|_| false)
}

/// A node that shuts down sends its agent SIGTERM, and must not be needed once that has ended.
fn shut_down(tenant: &Tenant, announcer: usize) -> Result<()> {
    let _paused = tenant.cluster.hold_agent_down(announcer, Signal::SIGTERM)?;
    let successors = tenant.cluster.announcers(&tenant.namespace);
    ensure!(successors.len() == 1, "when the agent ended, {successors:?} announced");
    wait_until_client_uses(tenant, successors[0])
}

fn lose_the_api(tenant: &Tenant, announcer: usize) -> Result<()> {
    let cluster = &tenant.cluster;
    let operators = cluster.pods(ULB_NAMESPACE, OPERATORS)?;
    let ports: Vec<_> = cluster.nodes.iter().map(|node| &node.port).collect();
    let outage = cluster.partition(&[&cluster.control_port], &ports)?;
    operators.iter().try_for_each(|operator| cluster.node_of(operator)?.kill(operator))?;
    let ports = json!([{"port": PORT}, {"port": PORT + 1, "backendPort": "echo"}]);
    tenant.apply(&[tenant.balancer(round_robin(json!({"ports": ports})))])?;

    expect_answers_to_neighbour_discovery(tenant, announcer)?;
    // Elections need no API server, and the agent that starts next finds none.
    shut_down(tenant, announcer)?;
    drop(outage);
    tenant.wait_until_ready("echo")?;
    Client::connect(&tenant.client, (tenant.vips[0], PORT + 1).into())?.ask().map(drop)
}
