//! BFD on one link and across a gateway, and multihop BGP.

use std::net::IpAddr;

use anyhow::Result;
use serde_json::{Value, json};
use ulb_testbed::Signal;
use ulb_testbed::router::{BfdState, Daemon, Neighbor, Router};

use super::scene::*;
use crate::site::Site;

with_daemons!([frr = Frr, bird = Bird]: a_planned_stop_keeps_the_routes_and_silence_on_either_side_ends_the_session);
with_daemons!([gobgp = GoBgp]: a_distant_router_needs_multihop_and_one_without_bfd_still_gets_routes);

const FAR: [&str; 2] = ["10.2.0.2", "fd02::2"];

/// Long, so that a busy machine is no failure.
fn timers() -> Value {
    json!({"interval": "700ms", "multiplier": 3})
}

/// A router behind the gateway.
fn far_router(site: &Site, daemon: Daemon, bfd: bool) -> Result<Router> {
    let host = site.outside.lab().host("far")?;
    let (near_end, far_end) = (site.outside.interface("eth1"), host.interface("eth0"));
    near_end.wire_to(&far_end)?;
    near_end.add_addresses(&["10.2.0.1/24", "fd02::1/64"])?;
    far_end.add_addresses(&["10.2.0.2/24", "fd02::2/64"])?;
    site.outside.enable_forwarding()?;
    host.sh("ip route add 10.0.0.0/24 via 10.2.0.1; ip route add fd00::/64 via fd02::1")?;
    let neighbors = NODE.into_iter().zip(FAR).map(|(node, own)| Neighbor {
        multihop: Some(2),
        local_address: own.parse::<IpAddr>().ok(),
        bfd,
        ..neighbor(node)
    });
    Router::start(&host, daemon, &router_config(neighbors))
}

fn a_planned_stop_keeps_the_routes_and_silence_on_either_side_ends_the_session(
    site: &Site,
    daemon: Daemon,
) -> Result<()> {
    let near = router_config(NODE.map(|node| Neighbor { bfd: true, ..neighbor(node) }));
    let mut routers = [Router::start(&site.outside, daemon, &near)?, far_router(site, daemon, true)?];
    let names = ["near-4", "near-6", "far-4", "far-6"];
    let near = GATEWAY.map(|address| json!({"address": address, "bfd": timers()}));
    let far = FAR.map(|address| json!({"address": address, "bfd": timers(), "ebgpMultihop": 2}));
    let peers = names.into_iter().zip(near.into_iter().chain(far)).map(|(name, spec)| peer(name, spec));
    let file: Vec<_> = peers.chain([balancer(1, json!({}))]).collect();
    let wait_until_up = |routers: &[Router]| -> Result<()> {
        for (router, node) in routers.iter().flat_map(|router| NODE.map(|node| (router, node))) {
            wait_for_routes(router, node, &VIPS)?;
            router.wait_for_bfd(node, BfdState::Up)?;
        }
        names.iter().try_for_each(|name| wait_for_status(site, name, |it| it["bfd"] == "Up").map(drop))
    };

    let mut agent = start(site, &file)?;
    wait_until_up(&routers)?;
    agent.stop(Signal::SIGTERM)?;
    for router in &routers {
        NODE.into_iter().try_for_each(|node| wait_until_not_up(router, node))?;
        // BIRD 2.0 takes AdminDown for a failure.
        if daemon != Daemon::Bird {
            wait_for_stale_routes(router, 4)?;
        }
    }

    let mut agent = start(site, &file)?;
    wait_until_up(&routers)?;
    agent.signal(Signal::SIGSTOP)?;
    for router in &routers {
        NODE.into_iter().try_for_each(|node| wait_for_routes(router, node, &[]).map(drop))?;
    }
    agent.signal(Signal::SIGCONT)?;
    wait_until_up(&routers)?;

    routers.iter_mut().try_for_each(|router| router.signal(Signal::SIGSTOP))?;
    names.iter().try_for_each(|name| wait_for_problem(site, name, &["ulb sent BFD Down"]).map(drop))
}

fn wait_until_not_up(router: &Router, node: IpAddr) -> Result<()> {
    ulb_testbed::wait_until("BFD to end at the router", || Ok(router.bfd(node)? != Some(BfdState::Up)))
}

fn a_distant_router_needs_multihop_and_one_without_bfd_still_gets_routes(
    site: &Site,
    daemon: Daemon,
) -> Result<()> {
    let router = far_router(site, daemon, false)?;
    let mut file = [
        peer("far-4", json!({"address": FAR[0]})),
        peer("far-6", json!({"address": FAR[1], "ebgpMultihop": 2, "bfd": timers()})),
        balancer(1, json!({})),
    ];
    let _agent = start(site, &file)?;
    wait_for_problem(site, "far-4", &["not on the node's link", "set `ebgpMultihop`"])?;
    file[0]["spec"]["ebgpMultihop"] = json!(2);
    write(site, &file)?;
    wait_for_problem(site, "far-6", &["no BFD packet comes", "Turn on multihop BFD for fd00::1"])?;
    NODE.into_iter().try_for_each(|node| wait_for_routes(&router, node, &VIPS).map(drop))
}
