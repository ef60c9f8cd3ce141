//! The inspection verbs, checked against what real packets do.

mod explain_address;

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use ulb_testbed::{Client, Clients, Process, Signal, program, wait_for};

use crate::site::{PORT, Site, agent, served_by};

in_variants!([v4_native, v6_offload]:
    explain_predicts_each_clients_server,
    explain_and_trace_name_the_reason_that_is_counted,
    forget_drops_just_the_chosen_associations,
    explain_and_status_know_ids_ranges_weights_and_limits,
);
in_variants!([v4_generic]: a_trace_is_rate_limited_and_ends_with_its_reader, only_root_in_the_agents_container_may_ask);

pub fn ask(site: &Site, arguments: &str) -> Result<Vec<Value>> {
    let printed = site.balancer.run(&mut agent(&format!("{arguments} -o json"))?)?;
    Ok(serde_json::Deserializer::from_str(&printed).into_iter().collect::<Result<_, _>>()?)
}

pub fn refusal(site: &Site, arguments: &str) -> Result<String> {
    Ok(ask(site, arguments).err().with_context(|| format!("`{arguments}` succeeded"))?.to_string())
}

pub fn explain(site: &Site, name: &str, client: &Client) -> Result<Value> {
    Ok(ask(site, &format!("explain {name} --client {}", client.address()))?[0]["nodes"][0].take())
}

pub fn trace(site: &Site, arguments: &str) -> Result<Process> {
    let trace = site.balancer.spawn(&mut agent(&format!("trace {arguments}"))?)?;
    trace.wait_for_log("tracing on")?;
    Ok(trace)
}

/// A balancer of the three servers, on a port of its own. `fields` replace those of its spec.
pub fn manifest(site: &Site, name: &str, port: u16, fields: Value) -> String {
    let servers: Vec<_> = site.servers.iter().map(|server| json!({"address": server.address})).collect();
    let mut balancer = ulb_testbed::cluster::manifests::balancer(name, &[site.vip().ip()], fields);
    balancer["spec"]["ports"] = json!([{"port": port, "backendPort": PORT}]);
    if balancer["spec"]["backends"]["static"].is_null() {
        balancer["spec"]["backends"] = json!({"static": servers});
    }
    format!("---\n{balancer}\n")
}

fn explain_predicts_each_clients_server(site: &Site) -> Result<()> {
    let balancers = [
        ("maglev", 1, json!({})),
        ("turns", 2, json!({"algorithm": "RoundRobin"})),
        ("hosts", 3, json!({"affinity": {"by": "Address"}})),
    ];
    let manifests = balancers.clone().map(|(name, port, fields)| manifest(site, name, port, fields));
    fs::write(site.file("ulb.yaml"), manifests.concat())?;
    let _agent = site.start("eth0 -f ulb.yaml")?;
    assert!(refusal(site, "status")?.contains("default/hosts, default/maglev, default/turns"));

    for (name, port, _) in balancers {
        for _ in 0..8 {
            let client = site.client_of((site.vip().ip(), port).into())?;
            let before = explain(site, name, &client)?;
            let server = site.addresses(&served_by(std::slice::from_ref(&client))?, "");
            let after = explain(site, name, &client)?;
            for said in [&before, &after] {
                assert_eq!([&said["decision"], &said["backend"]], ["forwarded", &server], "{name}: {said}");
            }
            assert!(after["decidedBy"] == "association", "{after}");
        }
    }
    Ok(())
}

fn explain_and_trace_name_the_reason_that_is_counted(site: &Site) -> Result<()> {
    let unreachable = site.either("192.0.2.1", "2001:db8::1");
    site.balancer.sh(&format!("ip route add blackhole {unreachable}"))?;
    let others = if site.variant.ipv6 { "fd02::/64" } else { "10.2.0.0/16" };
    let manifests = [
        manifest(site, "closed", 1, json!({"sourceRanges": [others]})),
        manifest(site, "lost", 2, json!({"backends": {"static": [{"address": unreachable}]}})),
    ];
    fs::write(site.file("ulb.yaml"), manifests.concat())?;
    let _agent = site.balancer.spawn(&mut site.command("eth0 -f ulb.yaml")?)?;
    wait_for("the agent", || ask(site, "status lost"))?;

    for (name, port, reason) in [("closed", 1, "source_range"), ("lost", 2, "no_route")] {
        let client = site.client_of((site.vip().ip(), port).into())?;
        assert_eq!(explain(site, name, &client)?["reason"], reason);
        let mut trace = trace(site, &format!("{name} --drops --count 1"))?;
        client.socket().send(b"lost")?;
        assert!(trace.wait()?.success());
        assert!(trace.log().contains(&format!("dropped: {reason}")), "{}", trace.log());
        assert_eq!(ask(site, &format!("status {name}"))?[0]["nodes"][0]["drops"], json!({reason: 1}));
    }
    Ok(())
}

fn explain_and_status_know_ids_ranges_weights_and_limits(site: &Site) -> Result<()> {
    let [a, b] = ["a", "b"].map(|name| site.addresses(name, ""));
    let fields = json!({
        "algorithm": "RoundRobin",
        "ports": [{"port": PORT - 3, "endPort": PORT + 3}],
        "backends": {"static": [{"address": a, "weight": 3, "serverId": 1}, {"address": b, "serverId": 2}]},
        "connectionId": {"dtls": {"length": 4, "serverIdLength": 1}},
        "limits": {"perNode": {"associations": 100, "newClientsPerSecond": 50}},
    });
    let balancer = ulb_testbed::cluster::manifests::balancer("dtls", &[site.vip().ip()], fields);
    let each = manifest(site, "each", 1, json!({"affinity": {"by": "None"}}));
    fs::write(site.file("ulb.yaml"), format!("{balancer}\n{each}"))?;
    let _agent = site.start("eth0 -f ulb.yaml")?;

    let client = site.client()?;
    let question = format!("explain dtls --client {} --to {}", client.address(), site.vip());
    let explain = |bytes: &str| anyhow::Ok(ask(site, &format!("{question} {bytes}"))?[0]["nodes"][0].take());
    assert!(explain("")?["why"].to_string().contains("Beyond 50 new clients a second"));
    assert_eq!(served_by(std::slice::from_ref(&client))?, "a");
    for (bytes, backend, decider) in [
        ("--connection-id 02:00:00:00", &b, "connection_id"),
        ("--payload 3002000000ff", &b, "connection_id"),
        ("--payload 3009000000ff", &a, "association"),
        ("--payload 16fefd", &a, "association"),
    ] {
        let said = explain(bytes)?;
        assert_eq!([&said["backend"], &said["decidedBy"]], [backend.as_str(), decider], "{bytes}: {said}");
        assert!(said["target"].to_string().contains(&format!(":{PORT}")), "{said}");
    }
    assert!(refusal(site, &format!("{question} --connection-id 02"))?.contains("have 4 bytes"));

    let mut trace = trace(site, "dtls --count 2")?;
    client.socket().send(b"\x30\x02\0\0\0\xff")?;
    assert!(trace.wait()?.success());
    let log = trace.log();
    let events: Vec<_> =
        log.lines().skip(2).map(|line| line.split_whitespace().skip(3).collect::<Vec<_>>()).collect();
    assert_eq!(events, [["steered_by_id", &b], ["forwarded", &b]]);

    let status = &ask(site, "status dtls")?[0];
    let [first, node] = [&status["backends"][0], &status["nodes"][0]];
    assert_eq!(
        json!([first["weight"], first["serverId"], first["share"], node["role"]]),
        json!([3, 1, 0.75, "home"])
    );
    let text = site.balancer.run(&mut agent("status dtls")?)?;
    assert!(text.contains("5680-5686") && text.contains("at most 100 associations"), "{text}");

    let said = &ask(site, &format!("explain each --client {}", client.address()))?[0]["nodes"][0];
    assert!(said["why"][0].to_string().contains("each packet gets its own pick"), "{said}");
    Ok(())
}

fn forget_drops_just_the_chosen_associations(site: &Site) -> Result<()> {
    let _agent = site.start(&site.flags("abc"))?;
    let clients = site.clients(6)?;
    assert_eq!(served_by(&clients)?, "abcabc");
    let (first, b) = (clients[0].address(), site.addresses("b", ""));
    let mut on_b: Vec<_> = ask(site, &format!("associations --backend {b}"))?;
    on_b.sort_by_key(|row| row["client"] != clients[1].address().to_string());
    assert_eq!(on_b.len(), 2);
    for (row, client) in on_b.iter().zip([&clients[1], &clients[4]]) {
        assert_eq!(
            json!([row["client"], row["vip"], row["established"]]),
            json!([client.address(), site.vip(), false])
        );
    }
    wait_for("the clients to be idle", || {
        let row = &ask(site, &format!("associations --client {first}"))?[0];
        ensure!(row["idleSeconds"].as_u64().is_some_and(|idle| (1..600).contains(&idle)), "{row}");
        Ok(())
    })?;
    for backend in ask(site, "status")?[0]["backends"].as_array().context("no backends")? {
        let counts = ["associations", "packetsTo", "packetsFrom", "share"].map(|field| &backend[field]);
        assert_eq!(json!(counts), json!([2, 2, 2, 1.0 / 3.0]));
    }

    assert!(refusal(site, "forget")?.contains("--client"));
    assert!(refusal(site, "forget --backend 192.0.2.1")?.contains("has no backend"));
    assert_eq!(ask(site, &format!("forget --backend {b}"))?[0]["forgotten"], 2);
    assert_eq!(ask(site, &format!("forget --client {}", clients[5].address()))?[0]["forgotten"], 1);
    assert_eq!(served_by(&clients)?, "aacabc");
    assert_eq!(ask(site, "associations")?.len(), 6);
    Ok(())
}

fn a_trace_is_rate_limited_and_ends_with_its_reader(site: &Site) -> Result<()> {
    let _agent = site.start(&format!("{} -l CRITICAL", site.flags("a")))?;
    let (clients, started): (Clients, _) = (site.clients(2)?, std::time::Instant::now());
    let mut all = trace(site, "")?;
    let mut one = trace(site, &format!("--client {} --count 2 -o json", clients[1].address()))?;
    served_by(&clients)?;
    assert!(one.wait()?.success());
    let events: Vec<Value> = one.log().lines().skip(1).map(serde_json::from_str).collect::<Result<_, _>>()?;
    let client = clients[1].address().to_string();
    assert_eq!([&events[0]["source"], &events[0]["decision"]], [&client, "forwarded"]);
    assert_eq!([&events[1]["destination"], &events[1]["decision"]], [&client, "replied"]);

    for _ in 0..20_000 {
        clients[0].socket().send(b"flood")?;
    }
    wait_for("a second's events", || (all.log().lines().count() > 100).then_some(()).context("too few"))?;
    all.stop(Signal::SIGKILL)?;
    // Each subscription, and each second, gives the programs 200 events.
    assert!(all.log().lines().count() as u64 <= 200 * (started.elapsed().as_secs() + 4));
    site.balancer.wait_until_tracing_is_off()?;
    assert_eq!(ask(site, "trace --drops --duration 1")?, [] as [Value; 0]);
    Ok(())
}

fn only_root_in_the_agents_container_may_ask(site: &Site) -> Result<()> {
    assert!(refusal(site, "status")?.contains("no agent is running"));
    let _agent = site.start(&site.flags("a"))?;
    let refused = |output: std::process::Output, words| {
        assert!(
            !output.status.success() && String::from_utf8_lossy(&output.stderr).contains(words),
            "{output:?}"
        );
    };
    // By a relative path, since the folders above the checkout may be closed to others.
    let mut as_nobody = Command::new("setpriv");
    as_nobody.current_dir(program("ulb-agent")?.with_file_name(""));
    refused(site.balancer.output(as_nobody.args(["--reuid=65534", "./ulb-agent", "status"]))?, "only root");
    // The host's network, but not its processes.
    refused(site.balancer.enter(|| Ok(agent("status")?.output()?))?, "inside its own container");
    assert_eq!(ask(site, "status")?[0]["nodes"][0]["programmed"], true);
    Ok(())
}
