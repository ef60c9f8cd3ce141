//! Learned ids outlast the agent and its tables, and the verbs and metrics show them.

use std::fs;
use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use ulb_testbed::recipes::learned::{Protocol, Session};
use ulb_testbed::{Process, Signal, wait_for};
use ulb_verbs::snapshot::SnapshotFile;

use crate::site::{Site, agent};
use crate::verbs::{ask, trace};

in_variants!([v4_native]: a_dtls_session_moves_after_a_resize_a_power_cut_and_a_day_of_silence);

fn start(site: &Site, flags: &str) -> Result<Process> {
    site.start(&format!("eth0 -f ulb.yaml --http-port 9478 {flags}"))
}

fn forget_all_but(site: &Site, kept: Option<SocketAddr>) -> Result<()> {
    for row in ask(site, "associations")?.iter().filter(|row| row["client"] != json!(kept)) {
        ask(site, &format!("forget --client {}", row["client"].as_str().context("no client")?))?;
    }
    Ok(())
}

fn a_dtls_session_moves_after_a_resize_a_power_cut_and_a_day_of_silence(site: &Site) -> Result<()> {
    let (dtls, vip, source) = (Protocol::Dtls, site.vip().ip(), site.either("10.1.0.2", "fd01::2"));
    let _servers = site.servers.iter().map(|it| dtls.serve(&it.host)).collect::<Result<Vec<_>>>()?;
    fs::write(
        site.file("ulb.yaml"),
        dtls.balancer(vip, site.servers.iter().map(|it| it.address))?.to_string(),
    )?;
    let mut running = start(site, "-ma 1024")?;
    dtls.connect(&site.outside, source, vip)?;
    // New tables would send it to the first server.
    let mut session = dtls.connect(&site.outside, source, vip)?;
    assert_eq!(session.server, "b");
    check_verbs_and_metrics(site, &mut session)?;

    running.stop(Signal::SIGTERM)?;
    let mut running = start(site, "-ma 2048 --state-dir state")?;
    session.change_port().context("after a resize")?;

    wait_for("the snapshot", || {
        let file = SnapshotFile::parse(fs::read(site.file("state/associations"))?)?;
        ensure!(
            file.entries(None, None)?.filter(|it| !it.learned_ids.is_empty()).count() >= 2,
            "it lacks the ids"
        );
        Ok(())
    })?;
    running.stop(Signal::SIGKILL)?;
    site.balancer.run(&mut agent("cleanup")?)?;
    let _running = start(site, "-ma 2048 --state-dir state")?;
    session.change_port().context("after a power cut")?;

    let mut lines = ask(site, "export")?;
    // With other addresses, they can't find their ids in the rows that they left behind.
    for (port, line) in (1..).zip(lines.iter_mut().filter(|line| line.get("idleSeconds").is_some())) {
        (line["client"], line["idleSeconds"]) = (json!(format!("10.1.0.7:{port}")), json!(24 * 3600));
    }
    fs::write(site.file("saved"), String::from_iter(lines.iter().map(|line| format!("{line}\n"))))?;
    forget_all_but(site, None)?;
    ask(site, &format!("import -f {}", site.file("saved").display()))?;
    check_explanation_for_an_idle_sender(site)?;
    session.change_port().context("after an import, and a day of silence")?;

    // Only the latest association is left, so the agent must pass the id on to it.
    let last = session.address()?;
    forget_all_but(site, Some(last))?;
    let id = id_of(&ask(site, "associations")?[0])?;
    wait_for("the id to pass on", || {
        let explained = explain(site, "10.1.0.9:9", &id)?;
        ensure!(explained["why"].to_string().contains(&format!("learned from {last}")), "{explained}");
        Ok(())
    })?;
    session.change_port().context("after its first association has ended")?;
    check_rebalance_of_idle_clients(site, &id)
}

/// The saved associations are idle, and those of the second server hold the id. Its active ones hold it too, and stay.
fn check_rebalance_of_idle_clients(site: &Site, id: &str) -> Result<()> {
    ask(site, &format!("import -f {}", site.file("saved").display()))?;
    ask(site, "rebalance")?;
    let moved = ask(site, &format!("associations --backend {}", site.servers[2].address))?;
    assert!(!moved.is_empty());
    for row in moved {
        assert!(row["idleSeconds"].as_u64() > Some(3600), "{row}");
        let explained = explain(site, row["client"].as_str().context("no client")?, id)?;
        assert_eq!(
            [&explained["decidedBy"], &explained["backend"]],
            [&json!("association"), &row["backend"]]
        );
        assert_eq!(row["learnedIds"], json!([{"id": id, "contested": true}]));
    }
    wait_for("the id to lead to the server that issued it", || {
        let explained = explain(site, "10.1.0.9:9", id)?;
        let outcome = json!([explained["decidedBy"], explained["backend"]]);
        ensure!(outcome == json!(["learned_id", site.servers[1].address]), "{explained}");
        Ok(())
    })
}

fn id_of(row: &Value) -> Result<String> {
    Ok(row["learnedIds"][0]["id"].as_str().with_context(|| format!("{row} has no id"))?.to_owned())
}

fn explain(site: &Site, client: &str, id: &str) -> Result<Value> {
    Ok(ask(site, &format!("explain --client {client} --connection-id {id}"))?[0]["nodes"][0].take())
}

fn check_verbs_and_metrics(site: &Site, session: &mut Session) -> Result<()> {
    let row = &ask(site, &format!("associations --client {}", session.address()?))?[0];
    let id = id_of(row)?;
    assert_eq!(id.len(), 12);
    assert!(site.balancer.run(&mut agent("associations")?)?.contains(&format!(", with the ids {id}")));
    let outcome = |client: &str, id: &str| {
        explain(site, client, id).map(|explained| json!([explained["decidedBy"], explained["backend"]]))
    };
    let [a, b, c] = [0, 1, 2].map(|index| site.servers[index].address);
    let of_a = &ask(site, &format!("associations --backend {a}"))?[0]["client"];
    assert_eq!(outcome("10.1.0.9:9", &id)?, json!(["learned_id", b]));
    assert_eq!(outcome("10.1.0.9:9", "010203040506")?, json!(["pick", c]));
    assert_eq!(outcome(of_a.as_str().context("no client")?, &id)?, json!(["association", a]));

    let tracing = trace(site, "")?;
    session.change_port()?;
    tracing.wait_for_log("steered")?;
    let metrics =
        ["ulb_learned_ids_total", "ulb_learned_id_steered_packets_total", "ulb_learned_ids_contested_total"];
    assert_eq!(metrics.map(|name| site.balancer.metric(name, &[]).ok()), [3.0, 1.0, 0.0].map(Some));
    Ok(())
}

fn check_explanation_for_an_idle_sender(site: &Site) -> Result<()> {
    let row = |index: usize| {
        anyhow::Ok(ask(site, &format!("associations --backend {}", site.servers[index].address))?[0].take())
    };
    let (idle, other) = (row(0)?, row(1)?);
    let explained = explain(site, idle["client"].as_str().context("no client")?, &id_of(&other)?)?;
    assert_eq!([&explained["decidedBy"], &explained["backend"]], [&json!("learned_id"), &other["backend"]]);
    Ok(())
}
