//! The recipes on a cluster, with real clients and servers.

mod id_skew;
mod outside_servers;
mod pods;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use ulb_testbed::cluster::Tenant;
use ulb_testbed::recipes::Control;

use crate::kubectl_ulb::ulb_json;

/// A tenant, as a user of kubectl.
struct User<'a>(&'a Tenant);

impl Control for User<'_> {
    fn apply(&self, balancer: &Value) -> Result<()> {
        let mut balancer = balancer.clone();
        // The servers answer through node1. With no announcer, half the clients have the other as their home.
        if balancer["spec"]["backends"]["static"].is_array() {
            balancer["spec"]["announce"] = json!({"mode": "None"});
        }
        self.0.apply(std::slice::from_ref(&balancer))?;
        self.0.wait_for_homes(balancer["metadata"]["name"].as_str().context("no name")?)
    }

    fn status(&self, balancer: &str) -> Result<Value> {
        Ok(ulb_json(self.0, &format!("status {balancer}"))?[0].take())
    }

    fn status_by_node(&self, balancer: &str) -> Result<Vec<Value>> {
        self.0
            .cluster
            .nodes
            .iter()
            .map(|node| self.status(&format!("{balancer} --node {}", node.name())))
            .collect()
    }

    fn metrics(&self) -> Result<String> {
        let (_, page) =
            self.0.client.http_get((self.0.cluster.nodes[0].addresses[0], 9478).into(), "/metrics")?;
        let own = format!("namespace=\"{}\"", self.0.namespace);
        Ok(page.lines().filter(|line| line.contains(&own)).flat_map(|line| [line, "\n"]).collect())
    }
}

/// Gives the client another address of each family, in a part of the segment that the lab leaves free.
fn second_addresses(tenant: &Tenant) -> Result<[IpAddr; 2]> {
    let [IpAddr::V4(v4), IpAddr::V6(v6)] = tenant.client.addresses else { anyhow::bail!("not one of each") };
    let (v4, v6) =
        (Ipv4Addr::from_bits(v4.to_bits() | 0x8000), Ipv6Addr::from_bits(v6.to_bits() | 0x8000_0000));
    tenant.client.interface("eth0").add_addresses(&[&format!("{v4}/16"), &format!("{v6}/64")])?;
    Ok([v4.into(), v6.into()])
}
