//! `snat` on a single host.

use std::fs;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use ulb_testbed::{ANSWER_TIMEOUT, Answer, Client, Clients, Signal, wait_until};

use crate::site::{PORT, SERVERS, Site, agent};
use crate::verbs::{ask, explain, manifest, trace};

in_variants!([v4_native, v6_offload]: servers_need_no_route_to_the_clients_and_the_verbs_know_the_ports);
in_variants!([v4_generic, v6_generic]: a_server_reaches_its_silent_clients_after_each_way_of_moving_the_tables);
in_variants!([v4_generic]: the_hosts_own_address_is_refused, snat_addresses_get_routes_as_vips_do);

const FLAGS: &str = "eth0 -f ulb.yaml --http-port 9478";

pub fn snat_address(site: &Site) -> IpAddr {
    site.on_lan(200)
}

/// The value of `snat`, for the range with this many host bits at [`snat_address`].
pub fn snat(site: &Site, bits: u8) -> Value {
    let length = if site.variant.ipv6 { 128 } else { 32 } - bits;
    json!({"addresses": [format!("{}/{length}", snat_address(site))]})
}

pub fn remove_routes_to_clients(site: &Site) -> Result<()> {
    let script = "ip route del default; ip -6 route del default";
    site.servers.iter().try_for_each(|server| server.host.sh(script).map(drop))
}

/// Clients, each with its server and the source that this saw.
pub struct Mapped(pub Vec<(Client, String, SocketAddr)>);

impl Mapped {
    /// Each client sends once.
    pub fn of(clients: Clients) -> Result<Self> {
        let mapped = clients.into_iter().map(|client| {
            let Answer { server, seen_as, .. } = client.ask()?;
            ensure!(seen_as.ip() != client.address().ip(), "{server} saw the client's own address");
            Ok((client, server, seen_as))
        });
        mapped.collect::<Result<_>>().map(Self)
    }

    /// Each server writes first, once. Then each client sends, and must have the same server and port.
    pub fn check_unchanged(&self, site: &Site) -> Result<()> {
        for (client, server, mapped) in &self.0 {
            let place = SERVERS.iter().position(|name| name == server).context("no such server")?;
            let text = client.address().to_string();
            site.servers[place].echo.socket().send_to(text.as_bytes(), mapped)?;
            let heard = client.receive(ANSWER_TIMEOUT)?.map(String::from_utf8).transpose()?;
            ensure!(heard.as_ref() == Some(&text), "{server} wrote to {mapped}, and {text} heard {heard:?}");
        }
        self.0.iter().try_for_each(|(client, server, mapped)| {
            let answer = client.ask()?;
            ensure!(
                (&answer.server, answer.seen_as) == (server, *mapped),
                "{server} had {mapped}: {answer:?}"
            );
            Ok(())
        })
    }
}

fn configure(site: &Site, snat: Value) -> Result<()> {
    let fields = json!({"algorithm": "RoundRobin", "snat": snat});
    Ok(fs::write(site.file("ulb.yaml"), manifest(site, "echo", PORT, fields))?)
}

fn servers_need_no_route_to_the_clients_and_the_verbs_know_the_ports(site: &Site) -> Result<()> {
    remove_routes_to_clients(site)?;
    configure(site, snat(site, 1))?;
    let _agent = site.start(FLAGS)?;
    let beside_the_servers =
        (0..3).map(|_| Client::connect_from(&site.outside, (site.on_lan(100), 0).into(), site.vip()));
    let clients = site.clients(6)?.into_iter().map(Ok).chain(beside_the_servers).collect::<Result<_>>()?;
    let mapped = Mapped::of(clients)?;
    mapped.check_unchanged(site)?;

    let (newcomer, large) = (site.client()?, [b'='; 5000]);
    newcomer.socket().send(&large)?;
    assert_eq!(
        newcomer.receive(ANSWER_TIMEOUT)?.as_deref(),
        Some(&large[..]),
        "a first datagram in fragments"
    );

    let (client, server, port) = &mapped.0[0];
    assert_eq!(ask(site, &format!("associations --client {}", client.address()))?[0]["snat"], json!(port));
    assert_eq!(explain(site, "echo", client)?["snat"], json!(port));
    let following = trace(site, "echo")?;
    site.outside.udp_socket((site.on_lan(100), PORT).into())?.send_to(b"stranger", port)?;
    following.wait_for_log("no_snat_mapping")?;
    assert_eq!(client.ask()?.server, *server);
    following.wait_for_log("forwarded")?;
    following.wait_for_log("replied")?;
    assert_eq!(site.balancer.metric("ulb_dropped_packets_total", &[r#"reason="no_snat_mapping""#])?, 1.0);
    // The first server has four of the ten clients.
    wait_until("the ports to be counted", || {
        Ok(site.balancer.metric("ulb_snat_ports", &[]).ok() == Some(4.0))
    })?;
    assert_eq!(site.balancer.metric("ulb_snat_port_limit", &[])?, 2.0 * 64512.0);
    Ok(())
}

fn a_server_reaches_its_silent_clients_after_each_way_of_moving_the_tables(site: &Site) -> Result<()> {
    remove_routes_to_clients(site)?;
    configure(site, snat(site, 1))?;
    let start = |flags: &str| site.start(&format!("{FLAGS} {flags}"));
    let mut running = start("-ma 1024")?;
    let mapped = Mapped::of(site.clients(12)?)?;

    running.stop(Signal::SIGKILL)?;
    mapped.check_unchanged(site).context("without an agent")?;
    start("-ma 1024")?.stop(Signal::SIGTERM)?;
    mapped.check_unchanged(site).context("after a restart")?;
    running = start("-ma 4096 --state-dir state")?;
    mapped.check_unchanged(site).context("in larger maps")?;

    fs::write(site.file("saved"), site.balancer.run(&mut agent("export")?)?)?;
    for (flags, file) in [("--state-dir state", None), ("", Some("saved")), ("", Some("state/associations"))]
    {
        running.stop(Signal::SIGTERM)?;
        site.balancer.run(&mut agent("cleanup")?)?;
        running = start(&format!("-ma 1024 {flags}"))?;
        file.map(|file| ask(site, &format!("import -f {}", site.file(file).display()))).transpose()?;
        mapped.check_unchanged(site).with_context(|| format!("from {}", file.unwrap_or("the snapshot")))?;
    }
    Ok(())
}

fn the_hosts_own_address_is_refused(site: &Site) -> Result<()> {
    site.balancer.interface("eth0").add_addresses(&[&format!("{}/24", snat_address(site))])?;
    configure(site, snat(site, 0))?;
    site.balancer.spawn(&mut site.command(FLAGS)?)?.wait_for_log("give snat an unused address")
}

fn snat_addresses_get_routes_as_vips_do(site: &Site) -> Result<()> {
    let fields = json!({"announce": {"mode": "Route"}, "snat": {"addresses": ["198.51.100.8/31"]}});
    fs::write(site.file("ulb.yaml"), manifest(site, "echo", PORT, fields))?;
    let _agent = site.start(FLAGS)?;
    wait_until("a route for each address", || {
        let routes = site.balancer.sh("ip route show table all")?;
        Ok(["198.51.100.8 ", "198.51.100.9 "].iter().all(|address| routes.contains(address)))
    })
}
