//! The agent's file, and what the agent and a router say about their sessions.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use ulb_testbed::cluster::manifests;
use ulb_testbed::router::{Neighbor, Route, Router, RouterConfig};
use ulb_testbed::{Clients, Process, wait_for};

use crate::site::{PORT, Site, Variant};
use crate::verbs::ask;

pub const ROUTER_ASN: u32 = 64512;
pub const NODE_ASN: u32 = 64513;
pub const NODE: [IpAddr; 2] = on_lan(1);
pub const GATEWAY: [IpAddr; 2] = on_lan(100);
pub const VIPS: [IpAddr; 2] = vips(1);
pub const PASSWORD: &str = "correct-horse-battery";

pub fn site() -> Result<Site> {
    Site::new(Variant::v4_generic())
}

/// The IPv4 and the IPv6 address of the host with this number. The servers have 11, 12 and 13.
pub const fn on_lan(number: u8) -> [IpAddr; 2] {
    let digits = number as u16 / 100 * 0x100 + number as u16 / 10 % 10 * 0x10 + number as u16 % 10;
    [IpAddr::V4(Ipv4Addr::new(10, 0, 0, number)), IpAddr::V6(Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, digits))]
}

pub const fn vips(number: u8) -> [IpAddr; 2] {
    let ipv6 = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, number as u16);
    [IpAddr::V4(Ipv4Addr::new(198, 51, 100, number)), IpAddr::V6(ipv6)]
}

/// A balancer of the first server, for [`vips`] of `number`.
pub fn balancer(number: u8, bgp: Value) -> Value {
    let fields = json!({
        "ports": [{"port": PORT}],
        "backends": {"static": on_lan(11).map(|address| json!({"address": address}))},
        "announce": {"mode": "Bgp", "bgp": bgp},
    });
    manifests::balancer(&format!("routed-{number}"), &vips(number), fields)
}

/// `fields` add to those of its spec, or replace them. Its timers outlast every wait, so that no test passes by them.
pub fn peer(name: &str, fields: Value) -> Value {
    let mut spec = json!({"asn": ROUTER_ASN, "localAsn": NODE_ASN, "holdTime": "1h", "restartTime": "1h"});
    fields.as_object().into_iter().flatten().for_each(|(field, value)| spec[field] = value.clone());
    json!({"apiVersion": "ulb.dev/v1alpha1", "kind": "BgpPeer", "metadata": {"name": name}, "spec": spec})
}

/// The router's side of [`peer`].
pub fn neighbor(address: IpAddr) -> Neighbor {
    Neighbor { hold_seconds: 3600, ..Neighbor::at(address, NODE_ASN) }
}

pub fn router_config(neighbors: impl IntoIterator<Item = Neighbor>) -> RouterConfig {
    RouterConfig::new(ROUTER_ASN, neighbors)
}

pub fn secret(name: &str, password: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": {"password": password}})
}

pub fn write(site: &Site, documents: &[Value]) -> Result<()> {
    let text: String = documents.iter().map(|document| format!("---\n{document}\n")).collect();
    std::fs::write(site.file("next.yaml"), text)?;
    Ok(std::fs::rename(site.file("next.yaml"), site.file("ulb.yaml"))?)
}

pub fn start(site: &Site, documents: &[Value]) -> Result<Process> {
    write(site, documents)?;
    site.start("eth0 -f ulb.yaml --http-port 9478")
}

/// Waits until `ulb-agent bgp` shows a session of this peer for which `holds` is true.
pub fn wait_for_status(site: &Site, peer: &str, holds: impl Fn(&Value) -> bool) -> Result<Value> {
    wait_for(&format!("the status of {peer}"), || {
        let sessions = ask(site, "bgp")?[0]["nodes"][0]["sessions"].take();
        let found = sessions.as_array().into_iter().flatten().find(|it| it["peer"] == peer && holds(it));
        found.cloned().with_context(|| format!("the sessions are {sessions:#}"))
    })
}

pub fn wait_for_problem(site: &Site, peer: &str, words: &[&str]) -> Result<Value> {
    let has_words = |problem: &str| words.iter().all(|word| problem.contains(word));
    wait_for_status(site, peer, |status| status["problem"].as_str().is_some_and(has_words))
        .with_context(|| format!("no problem has {words:?}"))
}

/// Waits until the routes from the neighbour `from` are fresh, and for just these addresses. Returns them in order.
pub fn wait_for_routes(router: &Router, from: IpAddr, addresses: &[IpAddr]) -> Result<Vec<Route>> {
    wait_for(&format!("{from}'s routes to be for {addresses:?}"), || {
        let mut routes = router.routes()?;
        routes.retain(|route| route.peer == from);
        routes.sort_by_key(|route| route.prefix);
        let is_right = routes.iter().map(|route| route.prefix).eq(addresses.iter().map(|it| (*it).into()));
        ensure!(is_right && routes.iter().all(|it| !it.stale), "they are {routes:#?}\n{}", router.log());
        Ok(routes)
    })
}

/// Waits until the router keeps these many routes, all of them by graceful restart.
pub fn wait_for_stale_routes(router: &Router, count: usize) -> Result<()> {
    wait_for("the router to keep the routes", || {
        let routes = router.routes()?;
        let are_kept = routes.len() == count && routes.iter().all(|route| route.stale);
        ensure!(are_kept, "it has {routes:#?}\n{}", router.log());
        Ok(())
    })
}

/// Clients of the first VIP. Their host has no default route, so they wait for it to get one to the VIP.
pub fn clients(site: &Site) -> Result<Clients> {
    wait_for("the clients' route", || site.outside.sh(&format!("ip route get {}", VIPS[0])))?;
    (0..3).map(|_| site.client_of((VIPS[0], PORT).into())).collect()
}

/// [`clients`], for a router that puts no route into the kernel.
pub fn clients_with_static_route(site: &Site) -> Result<Clients> {
    site.outside.sh(&format!("ip route add {} via {}", VIPS[0], NODE[0]))?;
    clients(site)
}
