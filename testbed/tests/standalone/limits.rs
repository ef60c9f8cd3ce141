//! Floods, caps and idle timeouts.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;
use ulb_testbed::{Client, Clients, Signal, Traffic, wait_for};

use crate::site::{PORT, Site, served_by};
use crate::verbs::{ask, manifest};

in_variants!([v4_native, v6_offload]: a_flood_of_ten_tables_evicts_no_established_client_of_any_balancer);
in_variants!([v4_generic]:
    a_cap_is_kept_at_the_cost_of_one_packet_clients,
    a_silent_client_expires_and_one_that_sent_while_no_agent_ran_does_not,
);

const CAPACITY: u16 = 512;

fn associated(site: &Site, name: &str) -> Result<BTreeSet<String>> {
    let rows = ask(site, &format!("associations {name}"))?;
    Ok(rows.iter().filter_map(|row| row["client"].as_str().map(str::to_owned)).collect())
}

fn addresses(clients: &[Client]) -> BTreeSet<String> {
    clients.iter().map(|client| client.address().to_string()).collect()
}

fn established(site: &Site, port: u16, count: usize) -> Result<Clients> {
    let clients: Clients =
        (0..count).map(|_| site.client_of((site.vip().ip(), port).into())).collect::<Result<_>>()?;
    served_by(&clients)?;
    served_by(&clients)?;
    Ok(clients)
}

fn a_flood_of_ten_tables_evicts_no_established_client_of_any_balancer(site: &Site) -> Result<()> {
    let balancers = [("flooded", 1), ("other", 2)];
    let manifests =
        balancers.map(|(name, port)| manifest(site, name, port, json!({"algorithm": "RoundRobin"})));
    fs::write(site.file("ulb.yaml"), manifests.concat())?;
    let _agent = site.start(&format!("eth0 -f ulb.yaml -ma {CAPACITY}"))?;
    let clients = [established(site, 1, 100)?, established(site, 2, 100)?];

    let sources = 10_000..10_000 + 10 * CAPACITY;
    site.outside.flood(clients[0][0].address().ip(), sources.clone(), (site.vip().ip(), 1).into())?;
    let newcomer = established(site, 1, 1)?;
    for ((name, _), clients) in balancers.iter().zip(&clients) {
        assert!(addresses(clients).is_subset(&associated(site, name)?), "{name} lost some");
    }
    let left = associated(site, "flooded")?;
    assert!(addresses(&newcomer).is_subset(&left));
    assert!(
        (CAPACITY.into()..sources.len() / 2).contains(&left.len()),
        "{} are left of the flood",
        left.len()
    );
    Ok(())
}

fn a_cap_is_kept_at_the_cost_of_one_packet_clients(site: &Site) -> Result<()> {
    let limits = json!({"limits": {"perNode": {"associations": 50}}});
    fs::write(site.file("ulb.yaml"), manifest(site, "capped", PORT, limits))?;
    let _agent = site.start(&format!("eth0 -f ulb.yaml -ma {CAPACITY}"))?;
    let clients = established(site, PORT, 40)?;
    site.outside.flood(clients[0].address().ip(), 10_000..10_300, site.vip())?;
    let left = wait_for("the cap to be kept", || {
        let left = associated(site, "capped")?;
        ensure!(left.len() == 50, "there are {}", left.len());
        Ok(left)
    })?;
    assert!(addresses(&clients).is_subset(&left));
    Ok(())
}

fn a_silent_client_expires_and_one_that_sent_while_no_agent_ran_does_not(site: &Site) -> Result<()> {
    let fields = json!({"algorithm": "RoundRobin", "affinity": {"idleTimeout": "5s"}});
    fs::write(site.file("ulb.yaml"), manifest(site, "brief", PORT, fields))?;
    let flags = format!("eth0 -f ulb.yaml -ma {CAPACITY}");
    let mut agent = site.start(&flags)?;
    let (_silent, talking) = (established(site, PORT, 2)?, established(site, PORT, 2)?);
    let (expected, traffic) = (addresses(&talking), Traffic::start(talking, Duration::from_millis(100)));
    let only_those_talking = || {
        let left = associated(site, "brief")?;
        ensure!(left == expected, "there are {left:?}");
        Ok(())
    };
    wait_for("the silent clients to expire", only_those_talking)?;

    // Each time for longer than the timeout, and no tick passes meanwhile.
    agent.signal(Signal::SIGSTOP)?;
    traffic.wait_for_answers(60)?;
    agent.signal(Signal::SIGCONT)?;
    traffic.wait_for_answers(10)?;
    agent.stop(Signal::SIGKILL)?;
    traffic.wait_for_answers(60)?;
    let (_talking, histories) = traffic.stop()?;
    assert!(histories.iter().all(|history| !history.moved()), "{histories:?}");
    let started = std::time::Instant::now();
    let _agent = site.start(&flags)?;
    wait_for("the others to expire too", || {
        ensure!(associated(site, "brief")?.is_empty(), "some are left");
        Ok(())
    })?;
    assert!(started.elapsed() >= Duration::from_secs(5), "they expired after {:?}", started.elapsed());
    Ok(())
}
