//! Sessions that a mistake keeps down.

use anyhow::Result;
use serde_json::json;
use ulb_testbed::router::{Daemon, Neighbor, Router};

use super::scene::*;
use crate::site::{Site, agent};

with_daemons!([frr = Frr, bird = Bird, gobgp = GoBgp]:
    each_mistake_gets_its_reason_and_remedy_and_no_password_is_shown,
);

fn each_mistake_gets_its_reason_and_remedy_and_no_password_is_shown(
    site: &Site,
    daemon: Daemon,
) -> Result<()> {
    let signed = NODE.map(|node| Neighbor { password: Some(PASSWORD.into()), ..neighbor(node) });
    let routers = [
        Router::start(&site.outside, daemon, &router_config(NODE.map(neighbor)))?,
        Router::start(&site.servers[1].host, daemon, &router_config(signed))?,
    ];
    let (key, guess) = (json!({"name": "key"}), format!("{PASSWORD}-staple"));
    let mistakes = [
        (
            json!({"address": GATEWAY[0], "localAsn": 65000}),
            ["router sent Bad Peer AS", "Correct `localAsn`"],
        ),
        (
            json!({"address": GATEWAY[1], "asn": 65000}),
            ["is in AS 64512, not 65000", "correct the BgpPeer's `asn`"],
        ),
        (json!({"address": on_lan(12)[0], "passwordSecret": key}), ["does not answer", "the same password"]),
        (json!({"address": on_lan(12)[1]}), ["does not answer", "set `passwordSecret`"]),
        (json!({"address": on_lan(13)[0]}), ["nothing listens", "start its BGP daemon"]),
    ];
    let name = |index: usize| format!("peer-{index}");
    let peers = mistakes.iter().enumerate().map(|(index, (spec, _))| peer(&name(index), spec.clone()));
    let mut file: Vec<_> = peers.chain([secret("key", &guess), balancer(1, json!({}))]).collect();
    let running = start(site, &file)?;
    for (index, (_, words)) in mistakes.iter().enumerate() {
        assert_eq!(wait_for_problem(site, &name(index), words)?["state"], "Down");
        running.wait_for_log(words[1])?;
    }
    let mut shown = site.balancer.metrics_page()?;
    for verb in ["bgp -o json", "status -o json", "doctor -o json"] {
        shown += &String::from_utf8(site.balancer.output(&mut agent(verb)?)?.stdout)?;
    }

    file[0]["spec"]["localAsn"] = json!(NODE_ASN);
    file[1]["spec"]["asn"] = json!(ROUTER_ASN);
    file[3]["spec"]["passwordSecret"] = key;
    file[5] = secret("key", PASSWORD);
    write(site, &file)?;
    for router in &routers {
        NODE.into_iter().try_for_each(|node| wait_for_routes(router, node, &VIPS).map(drop))?;
    }
    shown += &running.log();
    assert!(!shown.contains(PASSWORD), "{shown}");
    Ok(())
}
