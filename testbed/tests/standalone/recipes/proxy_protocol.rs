//! `proxyProtocol` with Unbound, which answers no query that lacks the header.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use ulb_testbed::recipes::{Environment, Server, dns, health};
use ulb_testbed::{ANSWER_TIMEOUT, Process, wait_for};

use super::view;

/// EDNS's padding option (RFC 7830).
const PADDING: u16 = 12;

fn unbound(Server { host, address }: &Server) -> Result<Process> {
    let (name, port) = (host.name(), dns::PORT);
    let config = format!(
        "server:
           interface: {address}
           proxy-protocol-port: {port}
           access-control: 0.0.0.0/0 allow
           access-control: ::/0 allow
           local-data: 'who.test. TXT {name}'
           local-zone: . refuse
           module-config: iterator
           log-queries: yes
           use-syslog: no
           username: \"\"
           chroot: \"\"
           pidfile: \"\"\n"
    );
    let path = host.lab().dir().join(format!("unbound-{name}.conf"));
    std::fs::write(&path, config)?;
    let server = host.spawn(Command::new("unbound").arg("-dc").arg(path))?;
    server.wait_for_log("start of service")?;
    Ok(server)
}

/// The query of [`dns::who`], padded to `size` bytes.
fn padded_query(size: usize) -> Vec<u8> {
    let padding = (size - dns::QUERY.len() - 15) as u16;
    // The root's name, and then the type OPT, the answer's room, no flags, and one option.
    let record = [41, 1232, 0, 0, padding + 4, PADDING, padding].map(u16::to_be_bytes).concat();
    let mut query = [dns::QUERY, &[0], &record].concat();
    query[11] = 1;
    query.resize(size, 0);
    query
}

pub fn with_unbound(environment: &Environment) -> Result<()> {
    let view = view(environment, "dns");
    let mut balancer = environment.balancer(health::EXAMPLE, "dns")?;
    balancer["spec"]["ports"] = json!([{"port": dns::PORT}]);
    balancer["spec"]["healthCheck"] = json!({"protocol": "Dns", "interval": "500ms", "failureThreshold": 1});
    let server = unbound(&environment.servers[0])?;
    environment.control.apply(&balancer)?;
    view.wait_until_failing(&view.backends).context("with probes that lack the header")?;
    balancer["spec"]["proxyProtocol"] = json!("V2");
    environment.control.apply(&balancer)?;
    view.wait_until_failing(&view.backends[1..])?;
    let name = environment.names()[0];
    ulb_testbed::recipes::wait_until_reached(&[name], || {
        dns::who(&environment.new_client(dns::PORT)?, ANSWER_TIMEOUT / 40)
    })?;

    let client = environment.new_client(dns::PORT)?;
    server.wait_for_log(&format!("{} who.test. TXT", client.address().ip()))?;
    let is_answered = |size| {
        client.socket().send(&padded_query(size))?;
        let answer = client.receive(ANSWER_TIMEOUT)?.with_context(|| format!("no answer to {size} bytes"))?;
        ensure!(answer.starts_with(&dns::QUERY[..2]) && answer[7] == 1, "the answer is {answer:?}");
        Ok(())
    };
    let full = 1500 - if environment.vip.is_ipv4() { 28 } else { 48 };
    client.socket().send(&padded_query(full))?;
    let error = wait_for("\"too big\"", || client.socket().take_error()?.context("none came"))?;
    ensure!(error.raw_os_error() == Some(nix::libc::EMSGSIZE), "the client heard {error}");
    [full, 4000].into_iter().try_for_each(is_answered)
}
