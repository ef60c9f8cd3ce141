//! `dnsmasq`, `dig` and `dnsperf`. Each server gives its own name as the TXT record of `who.test`.

use std::io::Write;
use std::net::{IpAddr, SocketAddr};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::Environment;
use crate::cluster::{Pod, Tenant};
use crate::paths::Netns;
use crate::{ANSWER_TIMEOUT, Client, Clients, DEADLINE, Host, Process, wait_for};

pub const PORT: u16 = 53;
const SERVER_PORT: u16 = 5353;
pub const QUERY: &[u8] = b"\x12\x34\x01\0\0\x01\0\0\0\0\0\0\x03who\x04test\0\0\x10\0\x01";
/// A compressed name, type, class, lifetime, length, and the length of the one text.
const ANSWER_HEADER: usize = 13;

pub fn with_outside_servers(environment: &Environment) -> Result<()> {
    let _servers = environment.start(|host, _| serve(host))?;
    let mut balancer = environment.balancer("dns.yaml", "dns")?;
    balancer["spec"]["ports"][0]["backendPort"] = SERVER_PORT.into();
    environment.control.apply(&balancer)?;
    check_spread(&environment.new_client(PORT)?, &environment.names())?;
    let status = environment.control.status("dns")?;
    let mut nodes = status["nodes"].as_array().context("no nodes")?.iter();
    ensure!(nodes.all(|node| node["associations"] == 0), "associations are kept: {status}");
    Ok(())
}

pub fn serve(host: &Host) -> Result<Process> {
    let mut command = Command::new("dnsmasq");
    command.args(["--keep-in-foreground", "--conf-file=", "--pid-file=", "--user=", "--log-facility=-"]);
    command.args(["--no-resolv", "--no-hosts", &format!("--port={SERVER_PORT}")]);
    let server = host.spawn(command.arg(format!("--txt-record=who.test,{}", host.name())))?;
    server.wait_for_log("started")?;
    Ok(server)
}

/// Asks once, and returns who answered.
pub fn who(client: &Client, timeout: Duration) -> Result<String> {
    client.socket().send(QUERY)?;
    let answer = client.receive(timeout)?.context("a query got no answer")?;
    let name =
        answer.get(QUERY.len() + ANSWER_HEADER..).with_context(|| format!("no record in {answer:?}"))?;
    Ok(String::from_utf8(name.to_vec())?)
}

/// Starts the example's two pods, and returns them. Also returns its Service, which is not made yet and asks
/// for any pool.
pub fn start_pods(tenant: &Tenant) -> Result<(Vec<Pod>, Value)> {
    super::load_servers(tenant)?;
    let objects = super::example("dns.yaml")?;
    let of_kind =
        |kind| objects.iter().find(|it| it["kind"] == kind).cloned().context("the example lacks a kind");
    tenant.apply(&[of_kind("Deployment")?])?;
    let mut service = of_kind("Service")?;
    service["metadata"]["annotations"] = json!({});
    Ok((tenant.cluster.wait_for_pods(&tenant.namespace, "app=dns", 2)?, service))
}

#[derive(Clone, Copy, Debug)]
pub enum Transport {
    Udp,
    Tcp,
}

/// Asks once with `dig`, and returns who answered.
pub fn dig(from: Netns, vip: IpAddr, transport: Transport, timeout: Duration) -> Result<String> {
    let mut dig = Command::new(super::installed("dig")?);
    dig.args(["-r", &format!("@{vip}"), "who.test", "TXT", "+short", "+ignore", "+tries=1"]);
    dig.arg(format!("+timeout={}", timeout.as_secs())).arg(match transport {
        Transport::Udp => "+notcp",
        Transport::Tcp => "+tcp",
    });
    let output = from.enter(|| Ok(dig.output()?))?;
    let printed = String::from_utf8_lossy(&output.stdout);
    ensure!(output.status.success(), "dig over {transport:?} at {vip}: {printed}");
    Ok(printed.trim().trim_matches('"').to_owned())
}

/// Waits until kube-proxy serves TCP to this client. Only a connection shows that it has followed the Service.
pub fn wait_for_tcp(from: Netns, vips: &[IpAddr]) -> Result<()> {
    vips.iter().try_for_each(|&vip| {
        wait_for("kube-proxy to serve TCP", || {
            dig(from, vip, Transport::Tcp, Duration::from_secs(1)).map(drop)
        })
    })
}

/// Asks each VIP once over UDP and once over TCP. One of these pods must answer.
pub fn check_both_transports(from: Netns, vips: &[IpAddr], pods: &[Pod]) -> Result<()> {
    for &vip in vips {
        for transport in [Transport::Udp, Transport::Tcp] {
            let server = dig(from, vip, transport, ANSWER_TIMEOUT)?;
            ensure!(pods.iter().any(|pod| pod.name == server), "{server:?} answered {transport:?} at {vip}");
        }
    }
    Ok(())
}

/// One socket's queries are all answered, by all the servers alike.
pub fn check_spread(client: &Client, servers: &[&str]) -> Result<()> {
    const EACH: usize = 200;
    let answered_by = (0..EACH * servers.len()).map(|_| who(client, DEADLINE)).collect::<Result<Vec<_>>>()?;
    let shares = Clients::shares(&answered_by);
    let is_fair = |name: &&str| shares.get(name).is_some_and(|share| share.abs_diff(EACH) <= EACH / 3);
    ensure!(servers.iter().all(is_fair), "the shares are {shares:?}");
    Ok(())
}

/// Runs `dnsperf` for as long as `meanwhile` takes, and fails unless each query gets a good answer.
pub fn lose_no_query(client: &Host, vip: SocketAddr, meanwhile: impl FnOnce() -> Result<()>) -> Result<()> {
    let (input, mut feed) = std::io::pipe()?;
    let mut dnsperf = client.spawn_with_input(
        Command::new("dnsperf")
            .args(["-s", &vip.ip().to_string(), "-p", &vip.port().to_string(), "-t", "20"])
            .stdin(input),
    )?;
    let (done, start) = (&AtomicBool::new(false), Instant::now());
    let (outcome, sent) = std::thread::scope(|scope| {
        let feeder = scope.spawn(move || {
            let mut sent = 0;
            while !done.load(Ordering::Relaxed) && start.elapsed() < 2 * DEADLINE {
                sent += usize::from(feed.write_all(b"who.test TXT\n").is_ok());
                std::thread::sleep(Duration::from_millis(5));
            }
            sent
        });
        let outcome = meanwhile();
        done.store(true, Ordering::Relaxed);
        (outcome, feeder.join().expect("the feeder does not panic"))
    });
    outcome?;
    dnsperf.wait()?;
    let report = dnsperf.log();
    ensure!(report.contains(&format!("NOERROR {sent} (100.00%)")), "of {sent} queries:\n{report}");
    Ok(())
}
