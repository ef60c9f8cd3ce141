//! How long a new session takes to bring many routes.

use std::net::{IpAddr, Ipv6Addr};

use anyhow::Result;
use serde_json::{Value, json};
use ulb_testbed::Host;
use ulb_testbed::cluster::{BGP_PEERS, Cluster, Edge, manifests};

use super::{NAMESPACE, announced_by, delete_balancers, first_nodes, wait_until_all_ready};
use crate::probe::time_until;
use crate::report::{Findings, Table, Target};
use crate::statistics::Samples;
use crate::{progress, row};

const VIPS: u16 = 1000;
const VIPS_A_BALANCER: usize = 10;
const ROUNDS: usize = 5;

pub fn measure(cluster: &Cluster, edge: &Edge, findings: &mut Findings) -> Result<()> {
    progress("Announcing 1,000 VIPs");
    // The router's IPv4 range has no room for them.
    let vips =
        Vec::from_iter((0..VIPS).map(|n| IpAddr::from(Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 1, n))));
    let server = cluster.outside_host("server")?;
    let mut fields = announced_by(1);
    fields["backends"] = json!({"static": [{"address": server.addresses[1]}]});
    for (number, vips) in vips.chunks(VIPS_A_BALANCER).enumerate() {
        cluster
            .apply_object(NAMESPACE, &manifests::balancer(&format!("many{number}"), vips, fields.clone()))?;
    }
    let add_peer = || cluster.apply_object("", &Edge::peer(json!({"nodeSelector": first_nodes(1)})));
    add_peer()?;
    wait_until_all_ready(cluster)?;

    let (router, mut times) = (&edge.hosts[0], Samples::default());
    for _ in 0..ROUNDS {
        cluster.send("DELETE", BGP_PEERS, &Value::Null)?;
        time_until("the session to end", || !is_connected(router) && installed(router) == 0)?;
        std::thread::scope(|scope| {
            // The session may start before the API server has answered.
            let added = scope.spawn(add_peer);
            time_until("a connection", || is_connected(router))?;
            times.push(time_until("the routes", || installed(router) == vips.len())?);
            added.join().expect("a request does not panic")
        })?;
    }
    delete_balancers(cluster)?;

    let what = "1,000 VIPs, from a session's start until the router forwards them";
    let mut table = Table::new("Announcing", &["what", "median, ms", "worst, ms"]);
    table.push(row![what, times.median(), times.percentile(100)]);
    findings.tables.push(table);
    findings.targets.push(Target::at_most(&format!("{what}, worst, ms"), times.percentile(100), 1000.0));
    Ok(())
}

/// Counts the lines of one of the kernel's tables. `ip` and `ss` would take too long to start.
fn count_in(router: &Host, table: &str, fits: impl Fn(&[&str]) -> bool) -> usize {
    let text = std::fs::read_to_string(format!("/proc/{}/net/{table}", router.pid())).unwrap_or_default();
    text.lines().filter(|line| fits(&Vec::from_iter(line.split_whitespace()))).count()
}

fn is_connected(router: &Host) -> bool {
    const BGP_PORT: &str = ":00B3";
    const ESTABLISHED: &str = "01";
    count_in(router, "tcp", |line| matches!(line, [_, own, _, ESTABLISHED, ..] if own.ends_with(BGP_PORT)))
        > 0
}

fn installed(router: &Host) -> usize {
    const PREFIX: &str = "20010db800000000000000000001";
    count_in(router, "ipv6_route", |line| line[0].starts_with(PREFIX))
}
