//! The checks of [`ulb_testbed::paths`], to an outside server.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use ulb_testbed::paths::{
    self, ANNOUNCED, Endpoint, FLOODS, FROM_KNOWN_CLIENTS_RAW_FRAMES, FROM_RAW_FRAMES, FROM_SOCKETS,
    NEXT_HOPS, NoAffinityFlows, PORTS, Path, WITH_PROXY_HEADER,
};
use ulb_testbed::{Client, Clients, EchoServer, wait_for};

use super::topology::{Topology, address};
use crate::site::Site;

const SNAT_ADDRESSES: [&str; 2] = ["10.0.0.200/31", "fd00::200/127"];

in_variants!([v4_native, v6_offload]: fragments_follow_each_clients_association_and_leave_others_alone);

fn every_kind_of_packet(xdp_mode: &str) -> Result<()> {
    let topology = Topology::new()?;
    let _agent = topology.start(&format!("eth0 --xdp-mode {xdp_mode} --http-port 9478"))?;
    let mut failures = Vec::new();
    for forwarding in ["off", "on"] {
        let found = [
            topology.failures(false, &[FROM_SOCKETS, FROM_RAW_FRAMES, NEXT_HOPS, ANNOUNCED])?,
            topology.failures(true, &[FROM_SOCKETS])?,
        ];
        failures.extend(found.concat().iter().map(|failure| format!("forwarding {forwarding}: {failure}")));
        topology.balancer.enable_forwarding()?;
    }
    failures.extend(topology.failures(false, &[FLOODS])?);
    paths::ensure_no_failures(&failures)?;
    let drops = topology.status()?["drops"].take();
    assert!(["malformed", "ttl_expired"].iter().all(|reason| drops[reason].as_u64() > Some(0)), "{drops}");
    assert!(topology.balancer.metric("ulb_dropped_packets_total", &[r#"reason="unclaimed""#])? > 0.0);
    Ok(())
}

#[test]
fn with_native_xdp() -> Result<()> {
    every_kind_of_packet("native")
}

#[test]
fn with_generic_xdp() -> Result<()> {
    every_kind_of_packet("generic")
}

#[test]
fn with_no_xdp() -> Result<()> {
    every_kind_of_packet("off")
}

#[test]
fn to_the_hosts_own_address_behind_a_strict_firewall() -> Result<()> {
    let topology = Topology::new()?;
    topology.balancer.enable_forwarding()?;
    topology.balancer.sh("sysctl -qw net.ipv4.conf.all.rp_filter=1
        nft 'add table inet guard
             add chain inet guard through { type filter hook forward priority 0; policy drop; }
             add rule inet guard through ct state established accept'")?;
    let _agent = topology.start("eth0")?;
    let mut failures = Vec::new();
    for mut path in topology.paths(true) {
        path.vips.reverse();
        failures.extend(path.failures(&[FROM_SOCKETS, FROM_RAW_FRAMES])?);
    }
    paths::ensure_no_failures(&failures)
}

#[test]
fn with_no_affinity_errors_reach_the_servers_that_the_client_sent_to() -> Result<()> {
    let topology = Topology::new()?;
    topology.server.sh("for number in 12 13; do
        ip address add 10.0.0.$number/24 dev eth0; ip address add fd00::$number/64 dev eth0 nodad
    done")?;
    let servers = ["10.0.0.", "fd00::"].map(|net| [11, 12, 13].map(|it| address(&format!("{net}{it}"))));
    // These fill the first page of the list of backends that errors are copied to.
    let idle =
        (0..300).flat_map(|it| [format!("198.18.{}.{}", it / 200, it % 200 + 1), format!("fd18::{it}")]);
    let backends: Vec<_> = (idle.map(|address| json!({"address": address, "weight": 0})))
        .chain(servers.as_flattened().iter().map(|address| json!({"address": address})))
        .collect();
    topology.write_manifest(json!({"affinity": {"by": "None"}, "backends": {"static": backends}}))?;
    let _agent = topology.start("eth0")?;
    topology.paths(false).iter().zip(servers).try_for_each(|(path, servers)| {
        NoAffinityFlows::open(
            path.client,
            path.vips[0],
            &servers.map(|address| Endpoint { address, ..path.backend }),
        )?
        .errors_reach_only_the_backends_that_the_client_sent_to()
    })
}

#[test]
fn with_a_proxy_header() -> Result<()> {
    let topology = Topology::new()?;
    topology.write_manifest(json!({"proxyProtocol": "V2"}))?;
    let mut failures = Vec::new();
    for xdp_mode in ["native", "generic", "off"] {
        let _agent = topology.start(&format!("eth0 --xdp-mode {xdp_mode}"))?;
        for path in [false, true].into_iter().flat_map(|offload| topology.paths(offload)) {
            let found = Path { proxy_protocol: true, ..path }.failures(&[WITH_PROXY_HEADER])?;
            failures.extend(found.iter().map(|failure| format!("XDP {xdp_mode}: {failure}")));
        }
    }
    paths::ensure_no_failures(&failures)
}

/// The switch splits each GSO packet and completes its checksums, and the balancer's card joins it again.
#[test]
fn with_a_proxy_header_after_either_kind_of_gro() -> Result<()> {
    let topology = Topology::with_uplink(|topology| {
        topology.plug(&topology.balancer, "eth0")?.set_checksum_offload(false).map(|()| "eth0")
    })?;
    topology.write_manifest(json!({"proxyProtocol": "V2"}))?;
    let _agent = topology.start("eth0 --xdp-mode off")?;
    for kind in ["rx-udp-gro-forwarding", "rx-gro-list"] {
        topology.balancer.sh(&format!("ethtool -K eth0 gro on {kind} on"))?;
        for path in topology.paths(true) {
            let failures = Path { proxy_protocol: true, ..path }.failures(&[WITH_PROXY_HEADER])?;
            paths::ensure_no_failures(&failures).context(kind)?;
        }
    }
    Ok(())
}

#[test]
fn under_snat_to_a_server_with_no_route_to_the_clients() -> Result<()> {
    let topology = Topology::new()?;
    topology.server.sh("ip route del default; ip -6 route del default")?;
    let (snat, mut failures) = (json!({"addresses": SNAT_ADDRESSES}), Vec::new());
    let without_offload = [FROM_SOCKETS, FROM_KNOWN_CLIENTS_RAW_FRAMES, NEXT_HOPS, ANNOUNCED];
    for (xdp_mode, proxy_protocol) in [("native", false), ("off", false), ("generic", true)] {
        topology.write_manifest(json!({"snat": snat, "proxyProtocol": proxy_protocol.then_some("V2")}))?;
        let _agent = topology.start(&format!("eth0 --xdp-mode {xdp_mode}"))?;
        for path in [false, true].into_iter().flat_map(|offload| topology.paths(offload)) {
            let checks: &[_] = match (proxy_protocol, path.offload) {
                (true, _) => &[WITH_PROXY_HEADER],
                (false, true) => &[FROM_SOCKETS],
                (false, false) => &without_offload,
            };
            let found = Path { snat: true, proxy_protocol, ..path }.failures(checks)?;
            failures.extend(found.iter().map(|failure| format!("XDP {xdp_mode}: {failure}")));
        }
    }
    paths::ensure_no_failures(&failures)
}

#[test]
fn under_snat_in_jumbo_frames() -> Result<()> {
    let mut topology = Topology::new()?;
    topology.use_jumbo_frames()?;
    topology.write_manifest(json!({"snat": {"addresses": SNAT_ADDRESSES}}))?;
    let _agent = topology.start("eth0 --xdp-mode native")?;
    topology.paths(false).into_iter().try_for_each(|path| {
        paths::ensure_no_failures(&Path { snat: true, ..path }.failures(&[FROM_SOCKETS])?)
    })
}

#[test]
fn in_jumbo_frames() -> Result<()> {
    let mut topology = Topology::new()?;
    topology.use_jumbo_frames()?;
    for xdp_mode in ["native", "generic"] {
        let _agent = topology.start(&format!("eth0 --xdp-mode {xdp_mode}"))?;
        assert_eq!(topology.xdp_of("eth0")?.0, xdp_mode);
        topology.check(&[FROM_SOCKETS]).context(xdp_mode)?;
    }
    Ok(())
}

#[test]
fn traffic_follows_neighbours_that_change_their_mac_address_in_silence() -> Result<()> {
    let topology = Topology::new()?;
    topology.balancer.enable_forwarding()?;
    topology.balancer.sh("for family in ipv4 ipv6; do
        cd /proc/sys/net/$family/neigh/eth0
        echo 300 | tee base_reachable_time_ms interval_probe_time_ms; echo 100 >retrans_time_ms
        echo 1 >delay_first_probe_time
    done")?;
    let _echo = EchoServer::start(&topology.server, "server", PORTS[0].1)?;
    let _agent = topology.start("eth0")?;
    // The last two are on the LAN, so that no route names their neighbour entries.
    topology.server.sh("ip route add 10.0.0.100 via 10.0.0.1; ip route add fd00::100 via fd00::1")?;
    let connect = || {
        let mut clients = Vec::from_iter(topology.clients()?);
        for (source, vip) in [("10.0.0.100", "10.0.0.1"), ("fd00::100", "fd00::1")] {
            let (source, vip) = ((address(source), 0).into(), (address(vip), PORTS[0].0).into());
            clients.push(Client::connect_from(&topology.gateway, source, vip)?);
        }
        anyhow::Ok(Clients::from_iter(clients))
    };
    let (clients, probes) = (connect()?, connect()?);
    let mac = topology.balancer.interface("eth0").mac()?;
    for (number, host) in [(1, &topology.server), (2, &topology.gateway)] {
        host.interface("eth0").set_checksum_offload(false)?;
        clients.servers()?;
        // With the balancer's address fixed, it never asks for that, which would give its own away.
        host.sh(&format!(
            "ip link set eth0 address 02:ab:00:00:00:0{number}
             for balancer in 10.0.0.1 fd00::1; do ip neighbour replace $balancer lladdr {mac} dev eth0; done"
        ))?;
        probes.wait_until_answered()?;
    }
    clients.servers().map(drop)
}

#[test]
fn no_fragment_gets_through_from_outside_the_source_ranges() -> Result<()> {
    let topology = Topology::new()?;
    let echo = EchoServer::start(&topology.server, "server", PORTS[0].1)?;
    topology.write_manifest(json!({"sourceRanges": ["192.0.2.0/24", "2001:db8:1::/48"]}))?;
    let _agent = topology.start("eth0")?;
    let received = || topology.server.sh("nstat -asz IpReasmReqds Ip6ReasmReqds | tail -n 2");
    let before = received()?;
    for client in topology.clients()? {
        client.socket().send(&[0; 5000])?;
        assert_eq!(client.receive(Duration::from_millis(200))?, None);
    }
    wait_for("the drops to be counted", || {
        let status = topology.status()?;
        ensure!(status["drops"]["source_range"].as_u64() >= Some(2), "{status}");
        Ok(())
    })?;
    assert_eq!((echo.received(), received()?), (0, before));
    Ok(())
}

fn fragments_follow_each_clients_association_and_leave_others_alone(site: &Site) -> Result<()> {
    let _on_the_host = EchoServer::start(&site.balancer, "host", 9)?;
    let _agent = site.start(&site.flags("abc"))?;
    paths::check_large_datagrams(&site.clients(6)?)?;
    paths::check_large_datagrams(&[site.client_of((site.vip().ip(), 9).into())?])
        .context("an unlisted port")?;

    site.balancer.enable_forwarding()?;
    let server = &site.servers[0];
    let _beside_the_server = EchoServer::start(&server.host, "beside", 9)?;
    site.outside.sh(&format!("ip route add {} via {}", server.address, site.on_lan(1)))?;
    paths::check_large_datagrams(&[site.client_of((server.address, 9).into())?]).context("through the host")
}
