//! Kubelets that the control plane does not hear, while their pods run on.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::json;
use ulb_testbed::Clients;
use ulb_testbed::cluster::{Layout, Pod, Tenant, alone};

use super::{NODES, start, wait_for_ready_count, wait_for_state};

/// Longer than a failing pod keeps its clients.
const PAST_THE_GRACE: Duration = Duration::from_secs(12);

/// Until `is_done`, new clients keep coming. Each sends once, and every pod must get its share.
fn serve_newcomers(tenant: &Tenant, pods: &[Pod], mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
    let deadline = Instant::now() + Duration::from_secs(240);
    while !is_done()? {
        ensure!(Instant::now() < deadline, "the outage does not end");
        let servers = tenant.clients(pods.len())?.servers()?;
        ensure!(Clients::shares(&servers).len() == pods.len(), "new clients got {servers:?}");
        std::thread::sleep(Duration::from_millis(100));
    }
    Ok(())
}

fn serve_newcomers_for(tenant: &Tenant, pods: &[Pod], time: Duration) -> Result<()> {
    let began = Instant::now();
    serve_newcomers(tenant, pods, || Ok(began.elapsed() >= time))
}

fn listed_unready(tenant: &Tenant, pods: &[Pod]) -> Result<usize> {
    pods.iter().map(|pod| Ok(usize::from(tenant.cluster.is_listed_unready(&tenant.namespace, pod)?))).sum()
}

#[test]
fn pods_that_are_marked_unready_serve_on_for_as_long_as_their_nodes_see_them() -> Result<()> {
    alone(&Layout::THREE_NODES, |tenant| {
        let (cluster, (pods, fleet)) = (&tenant.cluster, start(tenant, json!({}))?);
        let paused = cluster.nodes.iter().map(|node| node.pause_kubelet()).collect::<Result<Vec<_>>>()?;
        pods.iter().try_for_each(|pod| cluster.mark_unready(&tenant.namespace, pod))?;
        serve_newcomers_for(tenant, &pods, PAST_THE_GRACE)?;
        wait_for_ready_count(tenant, NODES)?;
        let fleet = fleet.check_undisturbed("all pods were marked unready")?;

        // No kubelet runs to tell of either.
        cluster.nodes[1].unplug(&pods[1])?;
        cluster.nodes[2].kill(&pods[2])?;
        wait_for_state(tenant, &[0, 1, 2], "ready", 2)?;
        wait_for_state(tenant, &[0, 1, 2], "lingering", 0)?;
        wait_for_ready_count(tenant, 1)?;
        fleet.check("two pods ended", &[pods[1].name.clone(), pods[2].name.clone()])?;
        drop(paused);
        cluster.wait_for_kubelets()
    })
}

#[test]
#[ignore = "slow: make test-slow"]
fn a_kubelet_that_stops_for_90_s_costs_nothing() -> Result<()> {
    alone(&Layout::THREE_NODES, |tenant| {
        let (pods, fleet) = start(tenant, json!({}))?;
        let paused = tenant.cluster.nodes[1].pause_kubelet()?;
        serve_newcomers_for(tenant, &pods, Duration::from_secs(90))?;
        // Until Kubernetes has noticed, this shows nothing.
        serve_newcomers(tenant, &pods, || Ok(listed_unready(tenant, &pods)? == 1))?;
        wait_for_ready_count(tenant, NODES)?;
        drop(paused);
        serve_newcomers(tenant, &pods, || Ok(listed_unready(tenant, &pods)? == 0))?;
        fleet.check_undisturbed("a kubelet's outage").map(drop)
    })
}

#[test]
#[ignore = "slow: make test-slow"]
fn a_control_plane_that_loses_its_link_for_65_s_costs_nothing() -> Result<()> {
    alone(&Layout::THREE_NODES, |tenant| {
        let (cluster, (pods, fleet)) = (&tenant.cluster, start(tenant, json!({}))?);
        cluster.control_port.set("down")?;
        serve_newcomers_for(tenant, &pods, Duration::from_secs(65))?;
        serve_newcomers(tenant, &pods, || Ok(listed_unready(tenant, &pods)? == NODES))?;
        cluster.control_port.set("up")?;
        serve_newcomers(tenant, &pods, || Ok(listed_unready(tenant, &pods)? == 0))?;

        // Only an operator and agents whose watches work again can make a new generation ready.
        tenant.apply(&[
            tenant.balancer(json!({"algorithm": "RoundRobin", "sourceRanges": ["0.0.0.0/0", "::/0"]}))
        ])?;
        std::thread::scope(|scope| {
            let ready = scope.spawn(|| tenant.wait_until_serving("echo", &pods));
            serve_newcomers(tenant, &pods, || Ok(ready.is_finished()))?;
            ready.join().expect("a wait does not panic")
        })?;
        fleet.check_undisturbed("the control plane's outage").map(drop)
    })
}
