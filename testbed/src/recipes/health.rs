//! Health checks: a real server stops, gets no new clients, and returns.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::{Control, Environment, coap, dns, wait_until_reached};
use crate::{ANSWER_TIMEOUT, Host, wait_for};

pub const EXAMPLE: &str = "standalone-health-checks.yaml";

pub fn with_coap_servers(environment: &Environment) -> Result<()> {
    let vip = environment.frontend(coap::PORT);
    stop_and_return(environment, "coap", coap::serve, || {
        coap::who(&environment.client, vip, Some(environment.sources[0]))
    })
}

pub fn with_dns_servers(environment: &Environment) -> Result<()> {
    stop_and_return(environment, "dns", dns::serve, || {
        dns::who(&environment.new_client(dns::PORT)?, ANSWER_TIMEOUT)
    })
}

/// `serve` starts a server, which runs until it is dropped. `new_client` says who answered one.
pub fn stop_and_return<T>(
    environment: &Environment,
    balancer: &str,
    serve: impl Fn(&Host) -> Result<T>,
    new_client: impl Fn() -> Result<String>,
) -> Result<()> {
    let (names, addresses) =
        (environment.names(), Vec::from_iter(environment.servers.iter().map(|server| server.address)));
    let view = HealthView { control: environment.control, balancer, backends: addresses.clone() };
    let mut servers = environment.start(|host, _| serve(host))?;
    environment.control.apply(&environment.balancer(EXAMPLE, balancer)?)?;
    wait_until_reached(&names, &new_client)?;
    view.wait_until_failing(&[])?;

    servers.pop();
    view.wait_until_failing(&addresses[2..])?;
    for _ in 0..24 {
        new_client().context("while one server is stopped")?;
    }

    servers.clear();
    view.wait_until_failing(&addresses)?;
    let _returned = serve(&environment.servers[2].host)?;
    view.wait_until_failing(&addresses[..2])?;
    for _ in 0..8 {
        ensure!(new_client()? == names[2], "a stopped server answered");
    }
    Ok(())
}

/// A balancer's health, as a user sees it.
pub struct HealthView<'a> {
    pub control: &'a dyn Control,
    pub balancer: &'a str,
    pub backends: Vec<IpAddr>,
}

impl HealthView<'_> {
    /// Waits until the shares, the condition and the metrics of every node say that just these fail.
    pub fn wait_until_failing(&self, failing: &[IpAddr]) -> Result<()> {
        let all_fail = failing.len() == self.backends.len();
        let reason = match failing {
            [] => "BackendsHealthy",
            _ if all_fail => "AllFailing",
            _ => "SomeFailing",
        };
        wait_for(&format!("{failing:?} to fail their health check"), || {
            let series = self.control.metrics()?;
            let counts = series.lines().filter(|line| line.starts_with("ulb_backends_failing{"));
            let count: usize = counts.filter_map(|line| line.rsplit(' ').next()?.parse::<usize>().ok()).sum();
            ensure!(count == failing.len(), "the metrics count {count}");

            for status in self.control.status_by_node(self.balancer)? {
                for address in &self.backends {
                    let (backend, fails) =
                        (find(&status["backends"], "address", json!(address)), failing.contains(address));
                    let is_used = backend["share"].as_f64().is_some_and(|share| share > 0.0);
                    let health = if fails { "failing" } else { "passing" };
                    ensure!(backend["health"] == health && is_used == (all_fail || !fails), "{backend}");
                }
                let condition = |kind| find(&status["conditions"], "type", json!(kind));
                ensure!(condition("BackendsHealthy")["reason"] == reason, "{}", status["conditions"]);
                ensure!(condition("Ready")["status"] == "True", "{}", status["conditions"]);
            }
            Ok(())
        })
    }
}

fn find<'a>(rows: &'a Value, field: &str, value: Value) -> &'a Value {
    rows.as_array().into_iter().flatten().find(|row| row[field] == value).unwrap_or(&Value::Null)
}
