//! The recipes on a single host, with real clients and servers.

mod proxy_protocol;

use std::cell::OnceCell;
use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use ulb_testbed::recipes::health::{self, HealthView};
use ulb_testbed::recipes::{Control, Environment, Server, dns, dtls, learned, quic, range, turn, weights};
use ulb_testbed::{Clients, EchoServer, Host, Process, wait_until};

use crate::site::{Site, Variant, served_by};
use crate::verbs::ask;

const GRACE: Duration = Duration::from_secs(5);

/// Makes a test of each function for each named [`Variant`].
macro_rules! on_a_single_host {
    ($($name:ident: $test:path, [$($variant:ident),+];)+) => {
        $(mod $name {
            use super::*;
            $(#[test]
            fn $variant() -> Result<()> {
                run(Variant::$variant(), $test)
            })+
        })+
    };
}

on_a_single_host! {
    a_dtls_session_follows_its_client: dtls::with_outside_servers, [v4_native, v6_offload];
    a_quic_transfer_follows_its_client: quic::with_outside_servers, [v6_native, v4_offload];
    a_quic_transfer_follows_its_learned_id: learned::with_quic, [v4_offload];
    one_senders_queries_spread: dns::with_outside_servers, [v4_native, v6_offload];
    a_range_has_10000_ports: range::with_outside_servers, [v4_native];
    coturn_relays_to_one_peer_and_between_servers: turn::with_outside_servers, [v4_native, v6_offload];
    shares_follow_the_weights: weights::with_outside_servers, [v6_native];
    a_stopped_coap_server_gets_no_clients: health::with_coap_servers, [v6_native];
    a_stopped_dns_server_gets_no_clients: health::with_dns_servers, [v4_generic];
    unbound_reads_the_proxy_header: proxy_protocol::with_unbound, [v4_native, v6_offload];
    a_stun_server_passes_while_it_runs: stun_servers, [v4_native];
    a_failing_server_keeps_its_clients_for_the_grace: custom_probes, [v4_native];
    a_probe_is_no_client: probes_beside_the_balancers_own_traffic, [v4_native, v6_offload];
}

struct SingleHost {
    site: Site,
    agent: OnceCell<Process>,
}

impl Control for SingleHost {
    fn apply(&self, balancer: &Value) -> Result<()> {
        fs::write(self.site.file("next.yaml"), balancer.to_string())?;
        fs::rename(self.site.file("next.yaml"), self.site.file("ulb.yaml"))?;
        if self.agent.get().is_none() {
            let flags = format!("eth0 -f ulb.yaml --http-port 9478 --not-serving-grace {}", GRACE.as_secs());
            let agent = self.site.start(&flags)?;
            self.agent.get_or_init(|| agent);
        }
        Ok(())
    }

    fn status(&self, balancer: &str) -> Result<Value> {
        Ok(ask(&self.site, &format!("status {balancer}"))?[0].take())
    }

    fn metrics(&self) -> Result<String> {
        Ok(self.site.balancer.http_get("127.0.0.1:9478".parse()?, "/metrics")?.1)
    }
}

fn run(variant: Variant, test: fn(&Environment) -> Result<()>) -> Result<()> {
    let mut site = Site::new(variant)?;
    let servers = site.servers.drain(..).map(|server| Server { host: server.host, address: server.address });
    let servers = servers.collect();
    let sources = vec![site.either("10.1.0.2", "fd01::2"), site.either("10.1.0.3", "fd01::3")];
    site.outside.interface("lo").add_addresses(&[&sources[1].to_string()])?;
    let (vip, client) = (site.vip().ip(), site.outside.clone());
    let host = SingleHost { site, agent: OnceCell::new() };
    test(&Environment { control: &host, vip, client, sources, servers }).with_context(|| {
        format!("the agent's log is:\n{}", host.agent.get().map(Process::log).unwrap_or_default())
    })
}

fn view<'a>(environment: &Environment<'a>, balancer: &'a str) -> HealthView<'a> {
    HealthView {
        control: environment.control,
        balancer,
        backends: environment.servers.iter().map(|it| it.address).collect(),
    }
}

/// At first none runs, so that passing takes an answer.
fn stun_servers(environment: &Environment) -> Result<()> {
    let view = view(environment, "stun");
    environment.control.apply(&environment.balancer(health::EXAMPLE, "stun")?)?;
    view.wait_until_failing(&view.backends)?;
    let Server { host, address } = &environment.servers[0];
    let _stund = host.spawn(Command::new("stund").args(["-h", &address.to_string(), "-a", "127.0.0.1"]))?;
    // An echo of the request is no answer.
    let _echo = EchoServer::start(&environment.servers[1].host, "b", 3478)?;
    view.wait_until_failing(&view.backends[1..])
}

/// An echo backend's answer starts with its name, which serves here as its state.
fn status_port(host: &Host, state: &str) -> Result<EchoServer> {
    EchoServer::start(host, state, 27016)
}

fn custom_probes(environment: &Environment) -> Result<()> {
    let view = view(environment, "game");
    let _games = environment.start(|host, _| EchoServer::start(host, host.name(), 27015))?;
    let mut status_ports = environment.start(|host, _| status_port(host, "running"))?;
    let mut balancer = environment.balancer(health::EXAMPLE, "game")?;
    balancer["spec"]["algorithm"] = json!("RoundRobin");
    environment.control.apply(&balancer)?;
    let new_clients = || (0..6).map(|_| environment.new_client(27015)).collect::<Result<Clients>>();
    let old_clients = new_clients()?;
    assert_eq!(served_by(&old_clients)?, "abcabc");

    status_ports.pop();
    let stopped = std::time::Instant::now();
    let stopping = status_port(&environment.servers[2].host, "stopping")?;
    view.wait_until_failing(&view.backends[2..])?;
    assert!(!served_by(&new_clients()?)?.contains('c'));
    // A datagram that is sent as the grace ends may lose its answer.
    wait_until("the server to be removed", || {
        Ok(environment.control.status("game")?["backends"][2]["state"] == "removed")
    })?;
    let moved = served_by(&old_clients)?;
    ensure!(stopped.elapsed() > GRACE, "they moved after {:?}", stopped.elapsed());
    assert_eq!([&moved[..2], &moved[3..5]], ["ab"; 2]);
    assert!(!moved.contains('c'), "{moved}");
    assert!(environment.control.metrics()?.contains(&format!("backend=\"{}\"}} 1", view.backends[2])));

    drop(stopping);
    let _running = status_port(&environment.servers[2].host, "running")?;
    view.wait_until_failing(&[])?;
    assert_eq!(served_by(&old_clients)?, moved);
    assert!(served_by(&new_clients()?)?.contains('c'));
    Ok(())
}

/// The probes come from the VIP, from ports in the balancer's range, and a server may speak first to anyone.
fn probes_beside_the_balancers_own_traffic(environment: &Environment) -> Result<()> {
    const PORT: u16 = 30000;
    let view = view(environment, "game");
    let mut balancer = environment.balancer(health::EXAMPLE, "game")?;
    let spec = &mut balancer["spec"];
    spec["ports"] = json!([{"port": PORT, "endPort": 65535}]);
    spec["affinity"] = json!({"by": "Address"});
    spec["serverInitiated"] = json!({"to": [if environment.vip.is_ipv4() { "0.0.0.0/0" } else { "::/0" }]});
    spec["healthCheck"] = json!({"protocol": "Custom", "send": "?", "interval": "1s", "failureThreshold": 1});
    environment.control.apply(&balancer)?;
    view.wait_until_failing(&view.backends)?;
    let _servers = environment.start(|host, _| EchoServer::start(host, host.name(), PORT))?;
    view.wait_until_failing(&[])?;

    let status = environment.control.status("game")?;
    assert_eq!(status["nodes"][0]["associations"], 0, "{status}");
    let client = environment.new_client(PORT)?;
    assert_eq!(client.ask()?.seen_as, client.address());
    Ok(())
}

#[test]
fn the_ports_just_outside_a_range_are_the_hosts() -> Result<()> {
    let site = Site::new(Variant::v4_generic())?;
    let ports = [range::JUST_OUTSIDE[0], *range::PORTS.start(), *range::PORTS.end(), range::JUST_OUTSIDE[1]];
    let serve = |host, name| {
        ports.iter().map(|port| EchoServer::start(host, name, *port)).collect::<Result<Vec<_>>>()
    };
    let _servers = (serve(&site.balancer, "h")?, serve(&site.servers[0].host, "a")?);
    let mut balancer = ulb_testbed::recipes::balancer("games.yaml", "games")?;
    let (vip, server): (IpAddr, _) = (site.vip().ip(), site.servers[0].address);
    balancer["spec"]["addresses"] = json!([vip]);
    balancer["spec"]["backends"] = json!({"static": [{"address": server}]});
    fs::write(site.file("ulb.yaml"), balancer.to_string())?;
    let _agent = site.start("eth0 -f ulb.yaml")?;
    let clients = ports.iter().map(|port| site.client_of(SocketAddr::new(vip, *port)));
    assert_eq!(served_by(&clients.collect::<Result<Clients>>()?)?, "haah");
    Ok(())
}
