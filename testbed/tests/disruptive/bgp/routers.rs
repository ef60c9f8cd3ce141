//! Routers that restart, peers that are edited, and a control plane that is out of reach.

use anyhow::{Result, ensure};
use serde_json::json;
use ulb_testbed::cluster::{BGP_PEERS, Fleet};
use ulb_testbed::router::Daemon;
use ulb_testbed::{Signal, wait_for, wait_until};

use super::agents::keeping_all_routes;
use super::{ALL, FLEET, announced_by, behind, serve, start_fleet, start_pods, with_bfd, without_bfd};

#[test]
#[ignore = "slow: make test-slow"]
fn sessions_return_by_themselves_after_the_only_router_restarts() -> Result<()> {
    behind(&[Daemon::Frr], |tenant, edge| {
        let mut fleet = start_fleet(tenant, edge, with_bfd())?;
        for signal in [Signal::SIGTERM, Signal::SIGKILL] {
            edge.routers[0].stop(signal)?;
            edge.routers[0].start_again()?;
            edge.wait_for_nodes(&tenant.vips, &ALL)?;
            edge.wait_for_bfd(&ALL)?;
            fleet = fleet.check_unmoved(signal.as_str())?;
        }
        Ok(())
    })
}

#[test]
fn an_edit_or_a_restart_that_concerns_one_of_two_routers_leaves_the_others_sessions_alone() -> Result<()> {
    behind(&[Daemon::Frr; 2], |tenant, edge| {
        tenant.apply(&[edge.peer_for(0, without_bfd()), edge.peer_for(1, without_bfd())])?;
        serve(tenant, edge, announced_by("Bgp"), &start_pods(tenant)?, &ALL)?;
        let fleet = Fleet::start(tenant, FLEET)?;
        let before = [edge.connections(0)?, edge.connections(1)?];

        let mut tagged = announced_by("Bgp");
        tagged["announce"]["bgp"] = json!({"communities": ["64512:100"]});
        keeping_all_routes(tenant, edge, || {
            tenant.apply(&[tenant.balancer(tagged)])?;
            edge.routers.iter().try_for_each(|router| {
                wait_for("the community", || {
                    let routes = router.routes()?;
                    ensure!(routes.iter().all(|route| route.communities.contains("64512:100")), "{routes:?}");
                    Ok(())
                })
            })
        })?;
        assert_eq!([edge.connections(0)?, edge.connections(1)?], before);

        // The hold time is agreed on as a session opens.
        tenant.apply(&[edge.peer_for(1, json!({"holdTime": "2m"}))])?;
        wait_until("new sessions", || {
            Ok(edge.connections(1)?.iter().zip(&before[1]).all(|(new, old)| new.is_some() && new != old))
        })?;
        edge.wait_for_nodes(&tenant.vips, &ALL)?;
        let fleet = fleet.check_undisturbed("the edits")?;

        edge.routers[1].stop(Signal::SIGTERM)?;
        let fleet = fleet.check_unmoved("one router's end")?;
        edge.routers[1].start_again()?;
        edge.wait_for_nodes(&tenant.vips, &ALL)?;

        tenant.cluster.send("DELETE", &format!("{BGP_PEERS}/{}", edge.hosts[1].name()), &json!(null))?;
        edge.wait_for_nodes_on(1, &tenant.vips, &[])?;
        assert_eq!(edge.connections(0)?, before[0]);
        fleet.check_unmoved("one router's return and removal").map(drop)
    })
}

#[test]
#[ignore = "slow: make test-slow"]
fn sessions_and_routes_stay_without_the_api_server_and_return_after_a_routers_restart() -> Result<()> {
    /// Half a minute of the fleet's answers, which is over three hold times.
    const OUTAGE: u64 = 600;
    behind(&[Daemon::Frr], |tenant, edge| {
        let fleet = start_fleet(tenant, edge, json!({"bfd": with_bfd()["bfd"]}))?;
        let (cluster, before) = (&tenant.cluster, edge.connections(0)?);
        let ports: Vec<_> = cluster.nodes.iter().map(|node| &node.port).collect();
        let outage = cluster.partition(&[&cluster.control_port], &ports)?;
        keeping_all_routes(tenant, edge, || fleet.traffic().wait_for_answers(OUTAGE))?;
        assert_eq!(edge.connections(0)?, before);
        let fleet = fleet.check_undisturbed("an outage of the API")?;

        edge.routers[0].stop(Signal::SIGTERM)?;
        edge.routers[0].start_again()?;
        edge.wait_for_nodes(&tenant.vips, &ALL)?;
        drop(outage);
        tenant.wait_until_ready("echo")?;
        fleet.check_unmoved("the outage's end").map(drop)
    })
}
