//! Pods that turn unready, drain and end, and clients that fall silent.

use std::time::Duration;

use anyhow::{Context, Result};
use serde_json::json;
use ulb_testbed::cluster::{Layout, Tenant, alone};
use ulb_testbed::{Clients, Traffic, wait_until};

use super::{ControlledPod, clients_through_each_node, metric, wait_for_backends, with_controlled_pods};

const PACE: Duration = Duration::from_millis(50);
const IDLE_TIMEOUT: Duration = Duration::from_secs(3);

#[test]
fn clients_stay_through_a_flap_and_a_drain_and_leave_a_closed_port_or_after_silence() -> Result<()> {
    alone(&Layout::THREE_NODES, |tenant| {
        // Copies round an age up to a period: 64 s, or 8 s under this timeout. The last step waits that long.
        let fields = json!({"algorithm": "RoundRobin", "affinity": {"idleTimeout": "60s"}});
        with_controlled_pods(tenant, fields, |pods| {
            let (_hosts, clients) = clients_through_each_node(tenant)?;
            let traffic = Traffic::start(clients, PACE);
            traffic.wait_for_answers(2)?;
            flap(tenant, &mut pods[0])?;
            traffic.wait_for_answers(5)?;
            drain(tenant, pods)?;
            traffic.wait_for_answers(5)?;
            let (clients, histories) = traffic.stop()?;
            for history in histories {
                assert!(!history.moved() && history.lost() == 0, "{history:?}");
            }
            close_port(tenant, &mut pods[2], &clients)?;
            fall_silent(tenant, &pods[..2], clients)
        })
    })
}

fn flap(tenant: &Tenant, controlled: &mut ControlledPod) -> Result<()> {
    controlled.probed = None;
    wait_for_backends(tenant, "lingering", 1)?;
    assert!(!tenant.clients(6)?.servers()?.contains(&controlled.pod.name), "an unready pod got a new client");
    controlled.pass_probes(tenant)?;
    wait_for_backends(tenant, "ready", 3)
}

fn drain(tenant: &Tenant, pods: &[ControlledPod]) -> Result<()> {
    tenant.kubectl(&format!("delete pod {} --wait=false", pods[2].pod.name))?;
    wait_for_backends(tenant, "draining", 1)?;
    tenant.wait_until_picked(&[pods[0].pod.clone(), pods[1].pod.clone()])
}

/// The pod goes on passing its probes, so that only its "port unreachable" can end the drain.
fn close_port(tenant: &Tenant, controlled: &mut ControlledPod, clients: &Clients) -> Result<()> {
    let before = clients.servers()?;

    controlled.server = None;
    // One packet must meet the closed port, and is lost by design.
    let closed = before
        .iter()
        .position(|server| *server == controlled.pod.name)
        .context("the pod has no client to lose")?;
    clients[closed].try_ask(Duration::ZERO)?;
    wait_for_backends(tenant, "draining", 0)?;
    for (before, after) in before.iter().zip(clients.servers()?) {
        assert_eq!(*before == after, *before != controlled.pod.name, "from {before} to {after}");
    }
    Ok(())
}

/// With the weight 0 on one of two pods, a client that leaves it shows that it got a new pick.
fn fall_silent(tenant: &Tenant, pods: &[ControlledPod], talkers: Clients) -> Result<()> {
    let [kept, shunned] = [&pods[0].pod, &pods[1].pod];
    let sleepers = tenant.clients(4)?;
    let before = sleepers.servers()?;
    assert!(before.contains(&shunned.name) && talkers.servers()?.contains(&shunned.name));
    tenant.kubectl(&format!("annotate pod {} ulb.dev/weight=0", shunned.name))?;
    tenant.wait_until_picked(std::slice::from_ref(kept))?;
    assert_eq!(sleepers.servers()?, before, "a weight moved a client");

    let talking = talkers.len() as f64;
    let traffic = Traffic::start(talkers, PACE);
    traffic.wait_for_answers(2)?;
    let affinity = json!({"idleTimeout": format!("{}s", IDLE_TIMEOUT.as_secs())});
    tenant.apply(&[tenant.balancer(json!({"algorithm": "RoundRobin", "affinity": affinity}))])?;
    tenant.wait_until_ready("echo")?;
    wait_until("the silent clients to expire on every node", || {
        Ok(metric(tenant, "ulb_associations", "")?.iter().all(|count| *count <= talking))
    })?;
    let servers = sleepers.servers()?;
    assert!(!servers.contains(&shunned.name), "they reach {servers:?}");
    for history in traffic.stop()?.1 {
        assert!(!history.moved(), "{history:?}");
    }
    Ok(())
}
