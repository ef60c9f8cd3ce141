//! What the verbs and the metrics say of a backend's own ports.

use std::net::SocketAddr;

use anyhow::Result;
use serde_json::json;
use ulb_testbed::cluster::manifests;
use ulb_testbed::{Client, EchoServer};

use crate::site::{Site, Variant};
use crate::verbs::{ask, trace};

#[test]
fn explain_trace_and_the_metrics_know_each_ports_owner() -> Result<()> {
    let site = Site::new(Variant::v4_native())?;
    let servers = [0, 2].map(|id| json!({"address": site.servers[id].address, "serverId": id}));
    let fields = json!({
        "ports": [{"port": 7000, "endPort": 7034, "portsPerBackend": 10}],
        "backends": {"static": servers},
    });
    let vip = |port| SocketAddr::new(site.vip().ip(), port);
    std::fs::write(site.file("ulb.yaml"), manifests::balancer("media", &[vip(0).ip()], fields).to_string())?;
    let _agent = site.start("eth0 -f ulb.yaml --http-port 9478")?;
    let _echo = EchoServer::start(&site.servers[2].host, "c", 7029)?;
    let client = site.client_of(vip(7029))?;
    assert_eq!(client.server()?, "c");
    let mut trace = trace(&site, "--count 3")?;
    assert_eq!(client.server()?, "c");
    assert!(trace.wait()?.success());
    for decision in ["steered_by_port", "forwarded", "replied"] {
        assert!(trace.log().contains(decision), "{}", trace.log());
    }

    let explain = |port| {
        anyhow::Ok(
            ask(&site, &format!("explain --client {} --to {}", client.address(), vip(port)))?[0].to_string(),
        )
    };
    let target = format!(r#""target":"{}:7029""#, site.servers[2].address);
    for (port, words) in [
        (7029, r#""decidedBy":"port""#),
        (7029, &target),
        (7010, "no_backend_port"),
        (7010, "server id 1, which no backend has"),
        (7030, "nobody's"),
    ] {
        let explanation = explain(port)?;
        assert!(explanation.contains(words), "{explanation}");
    }
    let blocks = |state| site.balancer.metric("ulb_port_blocks", &[&format!("state={state:?}")]);
    assert_eq!([blocks("owned")?, blocks("vacant")?], [2.0, 1.0]);
    assert_eq!(site.balancer.metric("ulb_associations", &[])?, 0.0);
    Ok(())
}

#[test]
fn a_hairpin_and_its_answer_are_exempt_from_source_ranges() -> Result<()> {
    let site = Site::new(Variant::v4_native())?;
    let servers = [0, 1].map(|id| json!({"address": site.servers[id].address, "serverId": id}));
    let fields = json!({
        "ports": [{"port": 7000, "endPort": 7019, "portsPerBackend": 10}],
        "sourceRanges": ["10.1.0.0/24"],
        "backends": {"static": servers},
    });
    let vip = |port| SocketAddr::new(site.vip().ip(), port);
    std::fs::write(site.file("ulb.yaml"), manifests::balancer("media", &[vip(0).ip()], fields).to_string())?;
    let _agent = site.start("eth0 -f ulb.yaml --http-port 9478")?;
    let _echo = EchoServer::start(&site.servers[1].host, "b", 7010)?;

    let sender = &site.servers[0];
    let answer = Client::connect_from(&sender.host, (sender.address, 7000).into(), vip(7010))?.ask()?;
    assert_eq!((answer.server.as_str(), answer.seen_as), ("b", vip(7000)));
    Ok(())
}
