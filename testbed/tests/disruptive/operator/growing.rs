//! Tables that come with the first balancer, grow, and go after the last.

use std::time::Duration;

use anyhow::{Result, ensure};
use ulb_testbed::cluster::{Layout, Node, alone};
use ulb_testbed::{Signal, crowd, program, wait_for, wait_for_within};

use super::{assert_undisturbed, steady_traffic};

const SMALL: Layout = Layout { values: &["agent.initialAssociations=1024"], ..Layout::TWO_NODES };
const TABLES: [&str; 3] = ["ASSOCIATIONS_V4", "ASSOCIATIONS_V6", "REPLY_RECORDS"];
const UNUSED: [u32; 3] = [256; 3];

#[test]
#[ignore = "slow: make test-slow"]
fn tables_grow_under_a_crowd_of_new_clients() -> Result<()> {
    let outcome = crowd::meet(&program("ulb-agent")?)?;
    let counts = (outcome.lost, outcome.evicted, outcome.associations);
    assert_eq!(counts, (0, 0, crowd::CLIENTS as usize), "{:.0} a second: {}", outcome.rate, outcome.log);
    println!("{:.0} new clients a second", outcome.rate);
    // Only an idle machine reaches the full rate, which the benchmark checks.
    assert!(outcome.rate >= 2000.0, "only {:.0} new clients came a second", outcome.rate);
    Ok(())
}

fn ensure_capacities(node: &Node, fits: impl Fn([u32; 3]) -> bool) -> Result<()> {
    let capacities = TABLES.map(|table| node.table_capacity(table).unwrap_or(0));
    ensure!(fits(capacities), "{} has {capacities:?}", node.name());
    node.ensure_not_resizing()
}

#[test]
#[ignore = "slow: make test-slow"]
fn tables_come_with_a_balancer_grow_for_a_catch_up_and_go_after_it() -> Result<()> {
    alone(&SMALL, |tenant| {
        let cluster = &tenant.cluster;
        let all_have =
            |wanted| cluster.nodes.iter().try_for_each(|node| ensure_capacities(node, |it| it == wanted));
        wait_for("the tables to be small", || all_have(UNUSED))?;
        let traffic = steady_traffic(tenant)?;
        wait_for("the tables to have their first size", || all_have([1024; 3]))?;

        // The second node learns of these clients only by its next agent's catch-up.
        cluster.make_announcer(&tenant.namespace, 0)?;
        let held = cluster.hold_agent_down(1, Signal::SIGKILL)?;
        let source = tenant.clients(1)?.iter().map(|client| client.address().ip()).find(|it| it.is_ipv4());
        for first in (10_000..14_000).step_by(100) {
            tenant.client.flood(source.expect("both families"), first..first + 100, tenant.frontends()[0])?;
            // The pods' sockets would overflow with more at once.
            traffic.wait_for_answers(2)?;
        }
        drop(held);
        let count = |node: &Node| node.metric("ulb_associations", &[r#"family="ipv4""#]);
        wait_for("the second node to have all copies", || {
            let (made, copied) = (count(&cluster.nodes[0])?, count(&cluster.nodes[1])?);
            ensure!(made == copied, "it has {copied} of {made}");
            Ok(())
        })?;
        for node in &cluster.nodes {
            wait_for("the IPv4 table to have grown", || {
                ensure_capacities(node, |it| it[..2] == [1 << 17, 1024])
            })?;
            assert!(count(node)? >= 4000.0);
            assert_eq!(node.metric("ulb_associations_evicted_total", &[])?, 0.0);
        }
        assert_undisturbed(traffic)?;
        cluster.cordon(|_| false)?;

        tenant.delete("echo")?;
        wait_for_within(Duration::from_secs(200), "the tables to be given back", || all_have(UNUSED))?;
        assert!(cluster.nodes.iter().all(|node| node.map_length("OWN_CLIENTS").is_err()));
        assert_undisturbed(steady_traffic(tenant)?)
    })
}
