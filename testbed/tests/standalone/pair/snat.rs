//! `snat` on two hosts.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr, UdpSocket};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use ulb_testbed::{ANSWER_TIMEOUT, Clients, Host, Signal, wait_until};

use super::routed::{start_router, wait_for_hops};
use super::{BOTH, Member, NUMBERS, Pair};
use crate::bgp::scene::{GATEWAY, VIPS, peer, vips};
use crate::site::{PORT, Site, agent};
use crate::snat::{Mapped, remove_routes_to_clients, snat, snat_address};

in_variants!([v4_native, v6_generic]: ports_stay_when_each_direction_meets_another_host);
in_variants!([v6_native]: a_moved_client_gets_one_port_of_its_new_server_on_both_hosts);
in_variants!([v4_generic]:
    ports_stay_through_a_power_cut_and_only_an_unopposed_leader_has_the_common_ones,
    no_port_is_handed_out_twice_in_a_partition,
    a_host_that_joins_learns_which_ports_rest,
    ports_stay_when_a_router_spreads_both_directions_and_loses_a_path,
    one_leader_serves_200_000_clients_of_one_server_on_four_addresses,
);

/// Of one address: a host's own ports, and those with the common ones.
const BLOCK: f64 = 12902.0;
const WITH_COMMON: f64 = 64512.0 - BLOCK;

/// `fields` replace those of the spec.
fn start(site: &Site, address_bits: u8, fields: Value) -> Result<Pair<'_>> {
    let mut pair = Pair { max_associations: 300_000, ..Pair::new(site)? };
    remove_routes_to_clients(site)?;
    let mut balancer = pair.balancer();
    balancer["spec"]["snat"] = snat(site, address_bits);
    fields.as_object().into_iter().flatten().for_each(|(key, value)| balancer["spec"][key] = value.clone());
    BOTH.into_iter().try_for_each(|index| pair.write(index, std::slice::from_ref(&balancer)))?;
    pair.start(&BOTH)?;
    pair.wait_until_in_step()?;
    Ok(pair)
}

impl Pair<'_> {
    fn wait_until_both_are_homes(&self) -> Result<()> {
        self.members.iter().try_for_each(|member| member.host.wait_for_homes(self.vip().ip(), 2))
    }

    fn meet(&self, count: usize) -> Result<Mapped> {
        Mapped::of((0..count).map(|_| self.site.client_of(self.vip())).collect::<Result<Clients>>()?)
    }

    /// Whatever is announced, the clients' packets go to one host, and the servers' to the same or the other.
    fn direct(&self, [of_clients, of_servers]: [usize; 2]) -> Result<()> {
        let fix = |host: &Host, address: IpAddr, index: usize| {
            let mac = self.members[index].host.interface("eth0").mac()?;
            host.sh(&format!("ip neighbour replace {address} lladdr {mac} dev eth0")).map(drop)
        };
        fix(&self.site.outside, self.vip().ip(), of_clients)?;
        self.site.servers.iter().try_for_each(|server| fix(&server.host, snat_address(self.site), of_servers))
    }

    fn wait_for_port_limit(&self, index: usize, limit: f64) -> Result<()> {
        let what = format!("host {index} to have {limit} ports");
        wait_until(&what, || Ok(self.metric(index, "ulb_snat_port_limit").ok() == Some(limit)))
    }
}

fn a_moved_client_gets_one_port_of_its_new_server_on_both_hosts(site: &Site) -> Result<()> {
    let pair = start(site, 0, json!({"announce": {"mode": "None"}}))?;
    BOTH.into_iter().try_for_each(|index| pair.wait_for_port_limit(index, 64512.0 / 2.0))?;
    pair.wait_until_both_are_homes()?;
    pair.direct([1, 0])?;
    let ask = |index: usize, verb: &str| pair.members[index].host.run(&mut agent(verb)?);
    let all = pair.meet(90)?;
    wait_until("both hosts to have all clients", || {
        Ok(BOTH.map(|index| pair.metric(index, "ulb_associations").ok()) == [Some(90.0); 2])
    })?;
    site.servers[1..]
        .iter()
        .try_for_each(|it| ask(0, &format!("forget --backend {}", it.address)).map(drop))?;
    pair.wait_until_in_step()?;
    let (before, _others): (Vec<_>, Vec<_>) = all.0.into_iter().partition(|(_, server, _)| server == "a");

    assert!(ask(1, "rebalance").is_err_and(|error| error.to_string().contains("first by name")));
    let moves = before.len() - before.len().div_ceil(3);
    assert!(ask(0, "rebalance")?.ends_with(&format!("Moved {moves} clients.\n")));
    let kept =
        || Ok(ask(1, &format!("associations --backend {}", site.servers[0].address))?.lines().count() - 1);
    wait_until("the moves to be copied", || kept().map(|count: usize| count == before.len() - moves))?;
    let ports = Vec::from_iter(before.iter().map(|(.., port)| *port));
    let after = Mapped::of(before.into_iter().map(|(client, ..)| client).collect())?;
    let unmoved = after.0.iter().zip(ports).filter(|((_, server, new), old)| server == "a" && new == old);
    assert_eq!(unmoved.count(), after.0.len() - moves);
    [[0, 1], [1, 1]]
        .into_iter()
        .try_for_each(|ways| pair.direct(ways).and_then(|()| after.check_unchanged(site)))
}

fn ports_stay_when_each_direction_meets_another_host(site: &Site) -> Result<()> {
    let pair = start(site, 0, json!({"announce": {"mode": "None"}}))?;
    BOTH.into_iter().try_for_each(|index| pair.wait_for_port_limit(index, 64512.0 / 2.0))?;
    pair.wait_until_both_are_homes()?;
    pair.direct([0, 1])?;
    let mapped = pair.meet(60)?;
    let lower = mapped.0.iter().filter(|(.., port)| port.port() < 1024 + 64512 / 2).count();
    ensure!((1..60).contains(&lower), "one home made all the mappings");
    [[1, 0], [0, 0], [1, 1]].into_iter().try_for_each(|ways| {
        pair.direct(ways)?;
        mapped.check_unchanged(site).with_context(|| format!("by the hosts {ways:?}"))
    })
}

fn ports_stay_through_a_power_cut_and_only_an_unopposed_leader_has_the_common_ones(
    site: &Site,
) -> Result<()> {
    let mut pair = start(site, 0, json!({}))?;
    let first = pair.wait_for_leader(&BOTH)?;
    let second = 1 - first;
    pair.wait_for_port_limit(first, WITH_COMMON)?;
    let mapped = pair.meet(30)?;
    pair.wait_until_in_step()?;

    pair.cut_power(first)?;
    pair.wait_for_leader(&[second])?;
    let mac = pair.members[second].host.interface("eth0").mac()?;
    wait_until("the servers to hear of the new leader", || {
        Ok(site.servers.iter().all(|server| server.host.mac_of(snat_address(site)).is_ok_and(|it| it == mac)))
    })?;
    mapped.check_unchanged(site).context("after a power cut")?;
    let newcomers = pair.meet(30)?;
    let is_in_a_block = |port: u16| f64::from(port) < 1024.0 + 2.0 * BLOCK;
    assert!(newcomers.0.iter().all(|(.., mapped)| is_in_a_block(mapped.port())));
    assert!(!mapped.0.iter().any(|(.., mapped)| is_in_a_block(mapped.port())));

    pair.restore_power(first)?;
    pair.wait_for_port_limit(second, WITH_COMMON)?;
    pair.wait_until_in_step()?;
    pair.cut_power(second)?;
    pair.direct([first; 2])?;
    mapped.check_unchanged(site).and(newcomers.check_unchanged(site)).context("after the other's power cut")
}

/// If both drew from the same ports, some dozen would be drawn twice.
fn no_port_is_handed_out_twice_in_a_partition(site: &Site) -> Result<()> {
    const EACH: usize = 900;
    let pair = start(site, 0, json!({"backends": {"static": [{"address": site.servers[0].address}]}}))?;
    let leader = pair.wait_for_leader(&BOTH)?;
    pair.wait_for_port_limit(leader, WITH_COMMON)?;
    pair.set_partitioned(true)?;
    wait_until("the standby to lead too", || Ok(pair.metric(1 - leader, "ulb_announcing")? == 1.0))?;
    let mut sides = Vec::new();
    for index in BOTH {
        pair.direct([index; 2])?;
        sides.push(pair.meet(EACH)?);
    }
    let ports: HashSet<_> = sides.iter().flat_map(|side| &side.0).map(|(.., mapped)| mapped).collect();
    assert_eq!(ports.len(), 2 * EACH);

    pair.set_partitioned(false)?;
    pair.wait_until_in_step()?;
    [[0, 1], [1, 0]].into_iter().try_for_each(|ways| {
        pair.direct(ways)?;
        sides.iter().try_for_each(|side| side.check_unchanged(site))
    })
}

fn a_host_that_joins_learns_which_ports_rest(site: &Site) -> Result<()> {
    let server = site.servers[0].address;
    let mut pair =
        start(site, 0, json!({"announce": {"mode": "None"}, "backends": {"static": [{"address": server}]}}))?;
    pair.wait_until_both_are_homes()?;
    pair.direct([0, 0])?;
    let of_second = pair.meet(30)?.0.iter().filter(|(.., port)| port.port() >= 1024 + 64512 / 2).count();
    ensure!(of_second > 0, "one home made all the mappings");
    wait_until("the first host to have them all", || {
        Ok(pair.members[0].host.map_entries("SNAT_HOLDERS")? == 30)
    })?;
    pair.cut_power(1)?;
    std::fs::remove_dir_all(site.file("1"))?;
    pair.members[0].host.run(&mut agent(&format!("forget --backend {server}"))?)?;
    pair.restore_power(1)?;
    wait_until("the new host to count its resting ports", || {
        Ok(pair.metric(1, "ulb_snat_ports").ok() == Some(of_second as f64))
    })
}

/// The router hashes a client's packets and its server's apart, so about half the clients meet both hosts.
fn ports_stay_when_a_router_spreads_both_directions_and_loses_a_path(site: &Site) -> Result<()> {
    let (mut pair, hosts) = (Pair::new(site)?, NUMBERS.map(|number| site.on_lan(number)));
    let (router, snat_address) = (start_router(site)?, vips(9)[0]);
    remove_routes_to_clients(site)?;
    for server in &site.servers {
        server.host.sh(&format!("ip route add {snat_address} via {}", GATEWAY[0]))?;
    }
    // The usual hash policy would reuse the hash of a server's socket, and send all its packets one way.
    site.outside.sh(
        "sysctl -qw net.ipv4.ip_forward=1 net.ipv4.fib_multipath_hash_fields=0x37
         sysctl -qw net.ipv4.fib_multipath_hash_policy=3 net.ipv4.conf.all.send_redirects=0 net.ipv4.conf.eth0.send_redirects=0",
    )?;
    let mut routed = pair.routed_balancer();
    routed["spec"]["snat"] = json!({"addresses": [format!("{snat_address}/32")]});
    let file = [routed, peer("tor", json!({"gateway": {}}))];
    BOTH.into_iter().try_for_each(|index| pair.write(index, &file))?;
    pair.start(&BOTH)?;
    let wait_for_paths =
        |hops| [VIPS[0], snat_address].iter().try_for_each(|it| wait_for_hops(&router, *it, hops));
    wait_for_paths(&hosts)?;
    pair.wait_until_in_step()?;

    let mapped = Mapped::of((0..40).map(|_| site.client_of((VIPS[0], PORT).into())).collect::<Result<_>>()?)?;
    mapped.check_unchanged(site)?;
    for Member { host, .. } in &pair.members {
        ensure!(
            host.metric("ulb_balancer_packets_total", &["direction=\"from_backend\""])? > 0.0,
            "{} had no reply",
            host.name()
        );
    }
    pair.wait_until_in_step()?;
    pair.stop(0, Signal::SIGTERM)?;
    wait_for_paths(&hosts[1..])?;
    pair.members[0].port.set("down")?;
    mapped.check_unchanged(site).context("after a shutdown")
}

fn one_leader_serves_200_000_clients_of_one_server_on_four_addresses(site: &Site) -> Result<()> {
    const SERVER_PORT: u16 = 7000;
    const SERVED: u32 = 200_000;
    let (server, ports) = (&site.servers[0], json!([{"port": PORT, "backendPort": SERVER_PORT}]));
    let mut pair =
        start(site, 2, json!({"backends": {"static": [{"address": server.address}]}, "ports": ports}))?;
    let leader = pair.wait_for_leader(&BOTH)?;
    pair.wait_for_port_limit(leader, 4.0 * WITH_COMMON)?;
    // A leader keeps the common ports, and copies would only take time.
    pair.cut_power(1 - leader)?;
    let (socket, vip) = (server.host.udp_socket((server.address, SERVER_PORT).into())?, pair.vip());
    socket.set_read_timeout(Some(ANSWER_TIMEOUT))?;
    site.outside.sh("ip route add local 10.1.0.0/24 dev lo")?;
    let send_from = |number: u32| {
        let client =
            UdpSocket::bind((Ipv4Addr::new(10, 1, 0, 10 + (number % 8) as u8), 1024 + (number / 8) as u16))?;
        client.set_read_timeout(Some(ANSWER_TIMEOUT))?;
        client.send_to(b"once", vip).map(|_| client)
    };
    let round_trip = |number: u32| {
        let client = send_from(number)?;
        let (_, mapped) =
            socket.recv_from(&mut [0; 4]).with_context(|| format!("client {number} is lost"))?;
        socket.send_to(&number.to_be_bytes(), mapped)?;
        let mut answer = [0; 4];
        ensure!(
            client.recv_from(&mut answer)? == (4, vip) && answer == number.to_be_bytes(),
            "a wrong answer"
        );
        Ok(mapped)
    };
    let mapped = site.outside.enter(|| (0..SERVED).map(round_trip).collect::<Result<Vec<_>>>())?;
    assert_eq!(HashSet::<_>::from_iter(&mapped).len(), mapped.len());

    let drops =
        || pair.members[leader].host.metric("ulb_dropped_packets_total", &[r#"reason="no_snat_port""#]);
    assert_eq!(drops()?, 0.0);
    site.outside
        .enter(|| Ok((SERVED..SERVED + 10_000).try_for_each(|number| send_from(number).map(drop))?))?;
    let beyond = f64::from(SERVED + 10_000) - 4.0 * WITH_COMMON;
    wait_until("those past the last port to be counted", || Ok(drops()? >= beyond))?;
    socket.set_nonblocking(true)?;
    while socket.recv(&mut [0]).is_ok() {}
    socket.set_nonblocking(false)?;
    let again = site.outside.enter(|| (0..1000).map(round_trip).collect::<Result<Vec<_>>>())?;
    assert_eq!(again, mapped[..1000]);
    Ok(())
}
