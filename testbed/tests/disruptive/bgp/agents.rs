//! Agents that are replaced or killed, on nodes that go on forwarding.

use anyhow::Result;
use ulb_testbed::cluster::{Edge, Fleet, Tenant};
use ulb_testbed::router::Daemon;
use ulb_testbed::{Signal, wait_until};

use super::{
    ALL, LAST, OTHERS, RouteChanges, behind, start_fleet, wait_until_settled, with_bfd, without_bfd,
};

/// More than BFD's detection time, at the fleet's 20 datagrams a second.
const ANSWERS_PAST_DETECTION: u64 = 80;

#[test]
fn with_bfd_the_other_nodes_take_over_from_a_killed_agent_and_a_roll_loses_nothing() -> Result<()> {
    behind(&[Daemon::Frr, Daemon::Bird], |tenant, edge| {
        let fleet = start_fleet(tenant, edge, with_bfd())?;
        let killed = tenant.cluster.hold_agent_down(LAST, Signal::SIGKILL)?;
        edge.wait_for_nodes(&tenant.vips, &OTHERS)?;
        let fleet = fleet.check_undisturbed("a kill")?;
        drop(killed);
        wait_until_settled(tenant, edge, &ALL)?;
        edge.wait_for_bfd(&ALL)?;

        tenant.cluster.roll_agents()?;
        wait_until_settled(tenant, edge, &ALL)?;
        fleet.check_undisturbed("a killed agent's return and a rollout").map(drop)
    })
}

#[test]
#[ignore = "slow: make test-slow"]
fn without_bfd_routes_outlast_a_killed_agent_and_a_roll() -> Result<()> {
    behind(&[Daemon::Frr, Daemon::Bird], |tenant, edge| {
        edge.allow_graceful_restart()?;
        let fleet = routes_outlast(Signal::SIGKILL, tenant, edge, start_fleet(tenant, edge, without_bfd())?)?;
        keeping_all_routes(tenant, edge, || tenant.cluster.roll_agents())?;
        fleet.check_undisturbed("a rollout").map(drop)
    })
}

/// This is why the example turns graceful restart off.
#[test]
#[ignore = "slow: make test-slow"]
fn with_graceful_restart_frr_keeps_a_stopped_or_killed_agents_routes_in_spite_of_bfd() -> Result<()> {
    behind(&[Daemon::Frr], |tenant, edge| {
        edge.allow_graceful_restart()?;
        let mut fleet = start_fleet(tenant, edge, with_bfd())?;
        for signal in [Signal::SIGTERM, Signal::SIGKILL] {
            fleet = routes_outlast(signal, tenant, edge, fleet)?;
            edge.wait_for_bfd(&ALL)?;
        }
        keeping_all_routes(tenant, edge, || tenant.cluster.roll_agents())?;
        fleet.check_undisturbed("a rollout").map(drop)
    })
}

/// Ends an agent, and lets the next one start only after BFD would have noticed.
fn routes_outlast(signal: Signal, tenant: &Tenant, edge: &Edge, fleet: Fleet) -> Result<Fleet> {
    keeping_all_routes(tenant, edge, || {
        let _ended = tenant.cluster.hold_agent_down(LAST, signal)?;
        for router in 0..edge.routers.len() {
            wait_until("the routes to be stale", || has_stale_routes(tenant, edge, router))?;
        }
        fleet.traffic().wait_for_answers(ANSWERS_PAST_DETECTION)
    })?;
    fleet.check_undisturbed(signal.as_str())
}

/// Fails if a router lacks a node's route at any time from before `step` until all has settled again.
pub fn keeping_all_routes(tenant: &Tenant, edge: &Edge, step: impl FnOnce() -> Result<()>) -> Result<()> {
    let changes = edge.hosts.iter().map(|router| RouteChanges::watch(router)).collect::<Result<Vec<_>>>()?;
    step()?;
    wait_until_settled(tenant, edge, &ALL)?;
    changes.into_iter().try_for_each(|changes| changes.ensure_all_nodes_stayed(tenant))
}

fn has_stale_routes(tenant: &Tenant, edge: &Edge, router: usize) -> Result<bool> {
    let (routes, node) = (edge.routers[router].routes()?, edge.link(router, LAST)[0]);
    Ok(routes.iter().filter(|route| route.peer == node && route.stale).count() == tenant.vips.len())
}
