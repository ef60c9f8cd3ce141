//! Under BGP, both hosts take packets.

use std::net::IpAddr;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use ulb_testbed::router::{Daemon, Router};
use ulb_testbed::{Signal, wait_for};

use super::{BOTH, Crowd, NUMBERS, Pair};
use crate::bgp::scene::{VIPS, neighbor, peer, router_config};
use crate::site::{PORT, Site};

in_variants!([v4_generic]: both_hosts_take_packets_and_one_that_stops_withdraws_first);

pub fn start_router(site: &Site) -> Result<Router> {
    site.outside.sh("sysctl -qw net.ipv4.fib_multipath_hash_policy=1")?;
    Router::start(
        &site.outside,
        Daemon::Frr,
        &router_config(NUMBERS.map(|number| neighbor(site.on_lan(number)))),
    )
}

pub fn wait_for_hops(router: &Router, address: IpAddr, wanted: &[IpAddr]) -> Result<()> {
    router.wait_for_next_hops(address, wanted)?;
    wait_for("the router's kernel", || {
        ensure!(router.installed_next_hops(address)?.len() == wanted.len(), "it has other next hops");
        Ok(())
    })
}

impl Pair<'_> {
    pub fn routed_balancer(&self) -> Value {
        let mut routed = self.balancer();
        routed["metadata"]["name"] = json!("routed");
        (routed["spec"]["addresses"], routed["spec"]["announce"]) =
            (json!(VIPS[..1]), json!({"mode": "Bgp"}));
        routed
    }
}

fn both_hosts_take_packets_and_one_that_stops_withdraws_first(site: &Site) -> Result<()> {
    let (mut pair, addresses) = (Pair::new(site)?, NUMBERS.map(|number| site.on_lan(number)));
    let router = start_router(site)?;
    let wait_for_hops = |wanted| wait_for_hops(&router, VIPS[0], wanted);
    // The first balancer stays for its VIP, which is the servers' gateway.
    let (mut gateway, routed) = (pair.balancer(), pair.routed_balancer());
    gateway["spec"]["ports"] = json!([{"port": 9}]);
    let file = [gateway, routed, peer("tor", json!({"gateway": {}}))];
    BOTH.into_iter().try_for_each(|index| pair.write(index, &file))?;
    pair.start(&BOTH)?;
    wait_for_hops(&addresses)?;
    pair.wait_until_in_step()?;
    wait_for("the gateway", || site.client_of((VIPS[0], PORT).into())?.wait_until_answered())?;

    let crowd = Crowd::start(site, (VIPS[0], PORT).into())?.check_undisturbed("the start")?;
    for member in &pair.members {
        let taken = member
            .host
            .metric("ulb_balancer_packets_total", &["balancer=\"routed\"", "direction=\"to_backend\""])?;
        ensure!(taken > 0.0, "{} has taken no packet", member.host.name());
    }
    pair.wait_until_in_step()?;
    pair.stop(0, Signal::SIGTERM)?;
    wait_for_hops(&addresses[1..])?;
    pair.members[0].port.set("down")?;
    let crowd = crowd.check_undisturbed("a shutdown")?;
    pair.restore_power(0)?;
    wait_for_hops(&addresses)?;
    crowd.check_undisturbed("a return").map(drop)
}
