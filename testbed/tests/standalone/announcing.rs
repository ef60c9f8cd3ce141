//! A single host announces the addresses that are not its own.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Result, ensure};
use ulb_testbed::{ANSWER_TIMEOUT, Process, Signal, wait_for};

use crate::site::{PORT, Site, agent};

in_variants!([v4_native, v6_generic]:
    an_address_is_announced_when_taken_and_answered_for_until_cleanup,
    a_live_hosts_address_is_announced_only_once_that_host_lets_go,
    a_forced_address_is_announced_and_stays_so_through_restarts,
    an_address_that_a_proxy_answers_for_is_free,
);

in_variants!([v6_native, v6_generic]: a_host_that_takes_an_announced_address_finds_it_a_duplicate);

fn start(site: &Site, vip: IpAddr, flags: &str) -> Result<Process> {
    site.start(&format!("eth0 -vs {vip} -rs {} -p {PORT} {flags}", site.addresses("a", "")))
}

/// Whether the balancer answers a new question for the address, while the server `c` can't.
fn is_announced(site: &Site, vip: IpAddr) -> Result<bool> {
    let rival = site.servers[2].host.interface("eth0");
    rival.set("arp off")?;
    let _muted = site.servers[2].host.undo_with("nft delete table ip6 muted");
    site.servers[2].host.sh(
        "nft 'add table ip6 muted; add chain ip6 muted in { type filter hook input priority 0; policy drop; }'",
    )?;
    site.outside.sh("ip neighbour flush dev eth0")?;
    let answer = site.client_of((vip, PORT).into())?.try_ask(ANSWER_TIMEOUT)?;
    rival.set("arp on")?;
    Ok(answer.is_some_and(|answer| answer.server == "a"))
}

fn a_live_hosts_address_is_announced_only_once_that_host_lets_go(site: &Site) -> Result<()> {
    let owner = &site.servers[2];
    let (vip, mac) = (owner.address, owner.host.interface("eth0").mac()?);
    let client = site.client_of((vip, PORT).into())?;
    owner.host.sh(&format!("ip route add {} via {}", client.address().ip(), site.on_lan(100)))?;
    assert_eq!(client.server()?, "c");
    let running = start(site, vip, "")?;
    running.wait_for_log(&format!("{vip} is in use by the host with the MAC address {mac}"))?;
    assert_eq!((client.server()?, site.outside.mac_of(vip)?), ("c".into(), mac));

    owner.host.sh("ip address flush dev eth0")?;
    let own = site.balancer.interface("eth0").mac()?;
    wait_for("the gateway to hear of the address", || {
        ensure!(site.outside.mac_of(vip)? == own, "{}", running.log());
        Ok(())
    })?;
    assert_eq!(site.client_of((vip, PORT).into())?.server()?, "a");
    Ok(())
}

fn a_forced_address_is_announced_and_stays_so_through_restarts(site: &Site) -> Result<()> {
    let (vip, mac) = (site.servers[2].address, site.servers[2].host.interface("eth0").mac()?);
    // The last start moves to new maps.
    for flags in ["--announce-force", "", "--max-associations 4096"] {
        let mut running = start(site, vip, flags)?;
        running.wait_for_log(&format!("the host with the MAC address {mac} also answers for {vip}"))?;
        // Without an agent, a kernel that had yielded to the probe's answer would stay silent.
        running.stop(Signal::SIGKILL)?;
        ensure!(is_announced(site, vip)?, "with {flags:?}: {}", running.log());
    }
    Ok(())
}

fn a_host_that_takes_an_announced_address_finds_it_a_duplicate(site: &Site) -> Result<()> {
    let (vip, latecomer) = (site.on_lan(50), &site.servers[2].host);
    let mut running = start(site, vip, "")?;
    site.client_of((vip, PORT).into())?.wait_until_answered()?;
    // The agent's own advertisements would pass for an answer.
    running.stop(Signal::SIGKILL)?;
    latecomer.sh(&format!("sysctl -qw net.ipv6.conf.eth0.accept_dad=1; ip address add {vip}/64 dev eth0"))?;
    wait_for("the detection to fail", || latecomer.sh(&format!("ip address show dadfailed | grep {vip}")))?;
    assert_eq!(site.client_of((vip, PORT).into())?.server()?, "a");
    Ok(())
}

fn an_address_that_a_proxy_answers_for_is_free(site: &Site) -> Result<()> {
    let (vip, proxy) = (site.on_lan(50), &site.servers[2].host);
    // With a local route for everything, Linux answers every ARP probe, as some routers do.
    proxy.sh(&match vip {
        IpAddr::V4(_) => "ip route add local 10.0.0.50 dev lo; ip route add local 128.0.0.0/1 dev lo".into(),
        IpAddr::V6(_) => format!(
            "sysctl -qw net.ipv6.conf.all.forwarding=1 net.ipv6.conf.eth0.proxy_ndp=1 net.ipv6.neigh.eth0.proxy_delay=0
             ip neighbour add proxy {vip} dev eth0"
        ),
    })?;
    let mac = proxy.interface("eth0").mac()?;
    site.client_of((vip, PORT).into())?.try_ask(Duration::ZERO)?;
    wait_for("the proxy to answer", || {
        ensure!(site.outside.mac_of(vip)? == mac, "another host has");
        Ok(())
    })?;
    let (running, own) = (start(site, vip, "")?, site.balancer.interface("eth0").mac()?);
    wait_for("the gateway to hear of the address", || {
        ensure!(site.outside.mac_of(vip)? == own, "{}", running.log());
        Ok(())
    })
}

fn an_address_is_announced_when_taken_and_answered_for_until_cleanup(site: &Site) -> Result<()> {
    let (vip, mac) = (site.on_lan(50), site.balancer.interface("eth0").mac()?);
    let is_in_group =
        || anyhow::Ok(site.balancer.sh("ip maddress show dev eth0")?.contains("ff02::1:ff00:50"));
    // The gateway sends nothing, so only an announcement can put this right.
    site.outside.sh(&format!("ip neighbour add {vip} lladdr 02:00:00:00:00:01 dev eth0 nud stale"))?;
    let mut running = site.start(&format!("eth0 -vs {vip} -rs {} -p {PORT}", site.addresses("a", "")))?;
    wait_for("the gateway to hear of the address", || {
        ensure!(site.outside.mac_of(vip)? == mac, "{}", running.log());
        ensure!(is_in_group()? == site.variant.ipv6, "{}", running.log());
        Ok(())
    })?;

    running.stop(Signal::SIGKILL)?;
    site.outside.sh("ip neighbour flush dev eth0")?;
    assert_eq!(site.client_of((vip, PORT).into())?.ask()?.server, "a");
    assert_eq!(is_in_group()?, site.variant.ipv6);

    site.balancer.run(&mut agent("cleanup")?)?;
    assert!(!is_in_group()? && !site.balancer.sh("ip address")?.contains("ff02::"));
    Ok(())
}
