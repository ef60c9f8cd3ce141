//! Which ends of a session leave its routes at the router (RFC 4724).

use anyhow::Result;
use serde_json::json;
use ulb_testbed::router::{Daemon, Router};
use ulb_testbed::{Signal, Traffic};

use super::scene::*;
use crate::site::Site;

with_daemons!([frr = Frr, bird = Bird, gobgp = GoBgp]:
    routes_outlast_a_stopped_or_killed_agent_and_an_edited_peer_but_not_a_removed_one,
    a_session_returns_after_the_routers_restart_and_without_graceful_restart_takes_its_routes_along,
);

fn routes_outlast_a_stopped_or_killed_agent_and_an_edited_peer_but_not_a_removed_one(
    site: &Site,
    daemon: Daemon,
) -> Result<()> {
    let router = Router::start(&site.outside, daemon, &router_config([neighbor(NODE[0])]))?;
    let mut file = [peer("tor", json!({"gateway": {}})), balancer(1, json!({})), balancer(2, json!({}))];
    let mut agent = start(site, &file)?;
    wait_for_routes(&router, NODE[0], &[VIPS[0], vips(2)[0], VIPS[1], vips(2)[1]])?;
    let clients = if daemon == Daemon::GoBgp { clients_with_static_route(site) } else { clients(site) }?;

    Traffic::across(clients, || {
        for (signal, kept) in [(Signal::SIGTERM, 4), (Signal::SIGKILL, 2)] {
            agent.stop(signal)?;
            wait_for_stale_routes(&router, kept)?;
            // Only End-of-RIB can remove the routes that the new agent has never heard of.
            agent = start(site, &file[..2])?;
            wait_for_routes(&router, NODE[0], &VIPS)?;
        }
        file[0]["spec"]["holdTime"] = json!("30m");
        write(site, &file[..2])?;
        wait_for_status(site, "tor", |status| status["timesEstablished"] == 2)?;
        wait_for_routes(&router, NODE[0], &VIPS).map(drop)
    })?;

    write(site, &[peer("other", json!({"address": on_lan(12)[0]})), balancer(1, json!({}))])?;
    wait_for_routes(&router, NODE[0], &[]).map(drop)
}

fn a_session_returns_after_the_routers_restart_and_without_graceful_restart_takes_its_routes_along(
    site: &Site,
    daemon: Daemon,
) -> Result<()> {
    let mut router = Router::start(&site.outside, daemon, &router_config([neighbor(NODE[1])]))?;
    let tor = peer("tor", json!({"address": GATEWAY[1], "restartTime": "0s"}));
    let mut agent = start(site, &[tor, balancer(1, json!({}))])?;
    wait_for_routes(&router, NODE[1], &VIPS)?;
    router.stop(Signal::SIGKILL)?;
    wait_for_status(site, "tor", |status| status["state"] == "Down" && status["routes"] == json!([]))?;
    router.start_again()?;
    wait_for_routes(&router, NODE[1], &VIPS)?;
    agent.stop(Signal::SIGTERM)?;
    wait_for_routes(&router, NODE[1], &[]).map(drop)
}
