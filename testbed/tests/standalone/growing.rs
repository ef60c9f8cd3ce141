//! Maps that get their size in a running agent: for a new balancer, and under `--initial-associations`.

use std::fs;
use std::ops::Range;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;
use ulb_testbed::cluster::manifests;
use ulb_testbed::recipes::learned::Protocol;
use ulb_testbed::{Client, Signal, Traffic, program, wait_for, wait_until};

use crate::resizing::arrivals_during;
use crate::site::{PORT, Site, agent, served_by};
use crate::snat::{Mapped, snat};
use crate::verbs::{ask, manifest};

in_variants!([v4_native]:
    a_table_grows_under_snat_although_it_fails_and_its_agent_is_killed_halfway,
    a_new_family_gets_its_table_and_many_backends_get_room_while_others_are_served,
);
in_variants!([v6_offload]: an_import_and_a_restore_grow_the_table_and_learned_ids_come_along);

const FLAGS: &str = "eth0 -f ulb.yaml --http-port 9478 --initial-associations 1024 --max-associations 20000";

fn import(site: &Site, ports: Range<u16>) -> Result<()> {
    let (client, backend) = (site.either("100.64.0.1", "fd02::1"), site.servers[0].address);
    let rows =
        ports.map(|port| json!({"client": std::net::SocketAddr::new(client, port), "backend": backend}));
    let lines = [json!({"format": "ulb-associations", "version": 1})].into_iter().chain(rows);
    let text = String::from_iter(lines.chain([json!({"end": true})]).map(|line| format!("{line}\n")));
    fs::write(site.file("saved"), text)?;
    ask(site, &format!("import -f {}", site.file("saved").display())).map(drop)
}

fn wait_for_capacity(site: &Site, table: &str, capacity: u32) -> Result<()> {
    wait_for("the table to have its size", || {
        let found = site.balancer.table_capacity(table)?;
        ensure!(found == capacity, "{table} has room for {found}");
        site.balancer.ensure_not_resizing()
    })
}

/// The table itself and the agent's count must agree.
fn assert_holds(site: &Site, balancers: &[&str], count: usize) -> Result<()> {
    let metric = |name| site.balancer.metric(name, &[]);
    let listed = balancers.iter().map(|name| Ok(ask(site, &format!("associations {name}"))?.len()));
    assert_eq!(listed.sum::<Result<usize>>()?, count);
    assert_eq!([metric("ulb_associations")?, metric("ulb_associations_evicted_total")?], [count as f64, 0.0]);
    Ok(())
}

fn assert_undisturbed(traffic: Traffic) -> Result<()> {
    traffic.wait_for_answers(3)?;
    let (_, histories) = traffic.stop()?;
    assert!(histories.iter().all(|history| history.lost() == 0 && !history.moved()), "{histories:?}");
    Ok(())
}

fn a_table_grows_under_snat_although_it_fails_and_its_agent_is_killed_halfway(site: &Site) -> Result<()> {
    let fields = json!({"algorithm": "RoundRobin", "snat": snat(site, 1)});
    fs::write(site.file("ulb.yaml"), manifest(site, "coap", PORT, fields))?;
    let mut running = site.start(FLAGS)?;
    assert_eq!(site.balancer.table_capacity("ASSOCIATIONS_V4")?, 1024);
    assert_eq!(site.balancer.metric("ulb_association_capacity", &[r#"family="ipv4""#])?, 20_000.0);
    let mut mapped = Mapped::of(site.clients(30)?)?;
    let traffic = Traffic::start(site.clients(4)?, Duration::from_millis(5));
    let among_pins =
        |script| site.balancer.sh(&format!("cd /sys/fs/bpf/ulb/v{} && {script}", ulb_layout::VERSION));
    let newcomers = arrivals_during(site, Client::ask, || {
        // With a pin in the place of their folder, the new maps can't be made.
        among_pins("ln maps/HOST staged")?;
        import(site, 1..700)?;
        running.wait_for_log("can't resize the maps")?;
        running.stop(Signal::SIGKILL)?;
        among_pins("test -e maps/SPILL_V4")?;
        mapped.0.extend(Mapped::of(site.clients(10)?)?.0);

        running = site.start(FLAGS)?;
        running.wait_for_log("can't resize the maps")?;
        mapped.check_unchanged(site)?;
        running.stop(Signal::SIGKILL)?;

        // What the last step leaves if it is cut short. The table then is still crowded, and grows again.
        site.balancer.close_ipv4_spill()?;
        among_pins("rm staged && mkdir committed && mv maps/ASSOCIATIONS_V4 committed")?;
        traffic.wait_for_answers(10)?;
        running = site.start(FLAGS)?;
        wait_for_capacity(site, "ASSOCIATIONS_V4", 20_000)
    })?;
    assert_undisturbed(traffic)?;
    assert_holds(site, &["coap"], 30 + 10 + 4 + 699 + newcomers.len())?;
    mapped.0.extend(newcomers.into_iter().map(|(client, answer)| (client, answer.server, answer.seen_as)));
    mapped.check_unchanged(site)?;
    assert!(!running.log().contains("moved to new maps"), "{}", running.log());
    Ok(())
}

fn a_new_family_gets_its_table_and_many_backends_get_room_while_others_are_served(site: &Site) -> Result<()> {
    let first = manifest(site, "coap", PORT, json!({"algorithm": "RoundRobin"}));
    fs::write(site.file("ulb.yaml"), &first)?;
    let running = site.start("eth0 -f ulb.yaml --http-port 9478 --max-associations 20000")?;
    let capacities =
        ["ASSOCIATIONS_V4", "ASSOCIATIONS_V6"].map(|table| site.balancer.table_capacity(table).ok());
    assert_eq!((capacities, site.balancer.map_length("BACKENDS")?), ([Some(20_000), Some(256)], 1024));
    let counted = site.clients(5)?;
    let servers = served_by(&counted)?;
    let traffic = Traffic::start(site.clients(4)?, Duration::from_millis(5));
    traffic.wait_for_answers(1)?;

    // An export that fills every buffer, and whose reader stalls until the maps have their new size.
    import(site, 1..10_001)?;
    let script = r#""$0" export | { read -r header; read -r row; echo stalled
        until [ -e "$1" ]; do sleep 0.05; done; echo "$(grep -c '"client"') more rows"; }"#;
    let reader = site
        .balancer
        .spawn(Command::new("sh").args(["-c", script]).arg(program("ulb-agent")?).arg(site.file("go")))?;
    reader.wait_for_log("stalled")?;

    // Nobody sends to the idle servers, which lie behind the gateway.
    let idle = Vec::from_iter((1..=600).map(|number| json!({"address": format!("fd03::{number}")})));
    let balancer = |name, port, servers| {
        let fields = json!({"ports": [{"port": port}], "backends": {"static": servers}});
        manifests::balancer(name, &["fd00::1".parse().expect("an address")], fields)
    };
    let [many, more] =
        [("many", 1, &idle[..300]), ("more", 2, &idle[300..])].map(|it| balancer(it.0, it.1, json!(it.2)));
    let second = balancer("six", PORT, json!([{"address": "fd00::12"}]));
    fs::write(site.file("ulb.yaml"), format!("{first}---\n{many}\n---\n{more}\n---\n{second}\n"))?;
    wait_for_capacity(site, "ASSOCIATIONS_V6", 20_000)?;
    wait_until("all backends to be programmed", || Ok(site.balancer.map_entries("BACKENDS")? == 604))?;
    fs::write(site.file("go"), "")?;
    reader.wait_for_log(&format!("{} more rows", 10_000 + 5 + 4 - 1))?;
    site.outside.interface("lo").add_addresses(&["fd01::2/128"])?;
    Client::connect_from(&site.outside, "[fd01::2]:0".parse()?, format!("[fd00::1]:{PORT}").parse()?)?
        .wait_until_answered()?;

    assert_undisturbed(traffic)?;
    assert_eq!(served_by(&counted)?, servers);
    assert_holds(site, &["coap", "six"], 10_000 + 5 + 4 + 1)?;
    assert!(!running.log().contains("ERROR"), "{}", running.log());
    Ok(())
}

fn an_import_and_a_restore_grow_the_table_and_learned_ids_come_along(site: &Site) -> Result<()> {
    let (dtls, vip, source) = (Protocol::Dtls, site.vip().ip(), site.either("10.1.0.2", "fd01::2"));
    let _servers = site.servers.iter().map(|it| dtls.serve(&it.host)).collect::<Result<Vec<_>>>()?;
    let balancer = dtls.balancer(vip, site.servers.iter().map(|it| it.address))?;
    fs::write(site.file("ulb.yaml"), balancer.to_string())?;
    let name = balancer["metadata"]["name"].as_str().expect("a name");
    let flags = format!("{FLAGS} --state-dir state");
    let mut running = site.start(&flags)?;
    dtls.connect(&site.outside, source, vip)?;
    // Round robin would send it to another server.
    let mut session = dtls.connect(&site.outside, source, vip)?;

    import(site, 1..5001)?;
    wait_for_capacity(site, "ASSOCIATIONS_V6", 20_000)?;
    session.change_port()?;
    assert_holds(site, &[name], 5003)?;

    running.stop(Signal::SIGTERM)?;
    site.balancer.run(&mut agent("cleanup")?)?;
    let _running = site.start(&flags)?;
    assert_holds(site, &[name], 5003)?;
    session.change_port()
}

#[test]
fn an_initial_size_outside_its_bounds_is_refused() -> Result<()> {
    for (flags, words) in
        [("1023", "1023 is not in 1024..="), ("2048 -ma 2000", "is more than --max-associations 2000")]
    {
        let flags =
            format!("standalone --check -vs 10.0.0.1 -rs 10.0.0.2 -p 7 --initial-associations {flags}");
        let output = agent(&flags)?.output()?;
        let said = String::from_utf8(output.stderr)?;
        assert!(!output.status.success() && said.contains(words), "{said}");
    }
    Ok(())
}
