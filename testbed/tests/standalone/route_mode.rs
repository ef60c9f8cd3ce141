//! `announce.mode: Route`: the kernel's table, and what a routing daemon makes of it.

use std::net::{IpAddr, UdpSocket};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::socket::{AddressFamily, SockFlag, SockProtocol, SockType, socket};
use ulb_testbed::router::{Daemon, Router};
use ulb_testbed::{Signal, wait_for};

use crate::site::{PORT, Site, agent};

in_variants!([v4_native, v6_generic]:
    a_route_outlasts_its_agent_and_follows_the_config_until_cleanup,
    a_route_in_the_main_table_reaches_bird_and_diverts_no_packet,
);

fn vip(site: &Site, number: u8) -> IpAddr {
    site.either(&format!("203.0.113.{number}"), &format!("2001:db8::{number}"))
}

fn write_config(site: &Site, vip: IpAddr) -> Result<()> {
    let server = site.servers[0].address;
    let manifest = format!(
        "apiVersion: ulb.dev/v1alpha1\nkind: UdpBalancer\nmetadata: {{name: routed}}\nspec:\n  addresses: ['{vip}']\n  \
         ports: [{{port: {PORT}}}]\n  backends: {{static: [{{address: '{server}'}}]}}\n  announce: {{mode: Route}}\n"
    );
    Ok(std::fs::write(site.file("ulb.yaml"), manifest)?)
}

/// Each as `ip route` shows it, up to its protocol.
fn exported_routes(site: &Site) -> Result<Vec<String>> {
    let routes = site.balancer.sh("ip route show table all proto 119")?;
    let outline = |line: &str| line.split(" metric").next().unwrap_or(line).replace(" dev lo", "");
    Ok(routes.lines().map(outline).collect())
}

fn wait_for_only_route(site: &Site, expected: &str) -> Result<()> {
    wait_for(expected, || {
        let routes = exported_routes(site)?;
        ensure!(routes == [expected], "there are {routes:?}");
        Ok(())
    })
}

fn ping(address: IpAddr) -> Result<()> {
    // The kernel fills in the checksum only for IPv6.
    let (family, protocol, request) = match address {
        IpAddr::V4(_) => (AddressFamily::Inet, SockProtocol::Icmp, [8, 0, 0xf7, 0xff, 0, 0, 0, 0]),
        IpAddr::V6(_) => (AddressFamily::Inet6, SockProtocol::IcmpV6, [128, 0, 0, 0, 0, 0, 0, 0]),
    };
    let socket = UdpSocket::from(socket(family, SockType::Raw, SockFlag::SOCK_CLOEXEC, protocol)?);
    socket.set_read_timeout(Some(Duration::from_secs(10)))?;
    // It then receives only what comes from that address.
    socket.connect((address, 0))?;
    socket.send(&request)?;
    socket.recv(&mut [0; 64]).map(drop).context("no answer to a ping")
}

fn a_route_outlasts_its_agent_and_follows_the_config_until_cleanup(site: &Site) -> Result<()> {
    let (first, second) = (vip(site, 1), vip(site, 2));
    write_config(site, first)?;
    let mut running = site.start("eth0 -f ulb.yaml")?;
    wait_for_only_route(site, &format!("blackhole {first} table 119"))?;
    site.outside.sh(&format!("ip route add {first} via {}", site.on_lan(1)))?;
    assert_eq!(site.client_of((first, PORT).into())?.server()?, "a");
    site.outside.enter(|| ping(first))?;

    site.balancer.sh(&format!("ip route del blackhole {first} table 119"))?;
    wait_for_only_route(site, &format!("blackhole {first} table 119"))?;
    running.stop(Signal::SIGTERM)?;
    assert_eq!(exported_routes(site)?, [format!("blackhole {first} table 119")]);

    let mut running = site.start("eth0 -f ulb.yaml --route-table 1000")?;
    wait_for_only_route(site, &format!("blackhole {first} table 1000"))?;
    write_config(site, second)?;
    wait_for_only_route(site, &format!("blackhole {second} table 1000"))?;
    running.stop(Signal::SIGKILL)?;
    site.balancer.run(&mut agent("cleanup")?)?;
    assert_eq!(exported_routes(site)?, [""; 0]);
    Ok(())
}

fn a_route_in_the_main_table_reaches_bird_and_diverts_no_packet(site: &Site) -> Result<()> {
    let (vip, family) = (vip(site, 1), if site.variant.ipv6 { 6 } else { 4 });
    let main_table = || site.balancer.sh(&format!("ip -{family} route show"));
    let before = main_table()?;
    write_config(site, vip)?;
    let mut running = site.start("eth0 -f ulb.yaml --route-table 254")?;
    let config = format!(
        "router id 10.0.0.1; protocol device {{}} protocol kernel {{ learn; scan time 1; ipv{family} {{ import all; }}; }}"
    );
    let bird = Router::start_with_text(&site.balancer, Daemon::Bird, &config)?;
    wait_for("BIRD to learn the blackhole", || {
        let learnt = bird.command(&format!("show route for {vip}"))?;
        ensure!(learnt.contains("blackhole") && !learnt.contains("via"), "it has {learnt}");
        Ok(())
    })?;

    for gateway in [100, 11].map(|number| site.on_lan(number)) {
        site.balancer.sh(&format!("ip -{family} route replace default via {gateway}"))?;
        wait_for("the host's own packets to follow its default route", || {
            let route = site.balancer.sh(&format!("ip route get {vip}"))?;
            ensure!(route.contains(&format!("via {gateway} ")), "they go by {route}");
            Ok(())
        })?;
    }
    running.stop(Signal::SIGTERM)?;
    site.balancer.sh(&format!("ip -{family} route replace default via {}", site.on_lan(100)))?;
    site.balancer.run(&mut agent("cleanup")?)?;
    assert_eq!(main_table()?, before);
    Ok(())
}
