//! `limits.perClient`, with real sockets.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::socket::{setsockopt, sockopt};
use serde_json::json;
use ulb_testbed::{Client, Traffic, wait_until};

use crate::site::{PORT, Site};
use crate::verbs::{ask, explain, manifest, trace};

in_variants!([v4_offload, v6_offload]: a_loud_source_is_cut_to_its_rate_and_a_quiet_one_loses_nothing);

const RATE: f64 = 200.0;
const SEGMENTS: u8 = 10;

fn a_loud_source_is_cut_to_its_rate_and_a_quiet_one_loses_nothing(site: &Site) -> Result<()> {
    let limits = json!({"limits": {"perClient": {"packetsPerSecond": RATE as u32}}});
    fs::write(site.file("ulb.yaml"), manifest(site, "limited", PORT, limits))?;
    let _agent = site.start("eth0 -f ulb.yaml -ma 512 --http-port 9478")?;
    let following = trace(site, "--drops --count 1")?;
    let quiet = Traffic::start(site.clients(1)?, Duration::from_millis(20));
    let loud = Client::connect_from(&site.outside, (site.on_lan(100), 0).into(), site.vip())?;

    // Each write is one GSO packet of several datagrams, and a drop counts it once.
    setsockopt(loud.socket(), sockopt::UdpGsoSegment, &1)?;
    let (started, mut sent, mut rounds) = (Instant::now(), 0_u32, Vec::new());
    while started.elapsed() < Duration::from_secs(2) {
        let round = Instant::now();
        std::thread::sleep(Duration::from_millis(20));
        let burst = RATE as u32;
        (0..burst).try_for_each(|_| loud.socket().send(&[b'?'; SEGMENTS as usize]).map(drop))?;
        sent += burst;
        // A long pause forfeits some of the rate, so it does not count toward the least.
        rounds.push(round.elapsed().min(Duration::from_millis(500)));
    }
    // The sender may have been stalled before its first packet, or after its last.
    let busy: Duration = rounds.iter().skip(1).rev().skip(1).sum();
    // One second's worth at once, and then the rate.
    let most = RATE * (1.0 + 1.1 * started.elapsed().as_secs_f64());
    let passed = || {
        let dropped = site.balancer.metric("ulb_dropped_packets_total", &[r#"reason="client_rate""#])?;
        anyhow::Ok((f64::from(sent) - dropped) * f64::from(SEGMENTS))
    };
    wait_until("all drops to be counted", || Ok(passed()? <= most))?;
    let (passed, least) = (passed()?, RATE * (1.0 + 0.9 * busy.as_secs_f64()) - f64::from(SEGMENTS));
    assert!(passed >= least, "{passed} of at least {least}");
    let (_, histories) = quiet.stop()?;
    assert_eq!(histories[0].lost(), 0);

    following.wait_for_log("client_rate")?;
    assert!(explain(site, "limited", &loud)?["why"].to_string().contains("Beyond 200 packets a second"));
    assert_eq!(ask(site, "status")?[0]["settings"]["clientPacketsPerSecondLimit"], 200);
    Ok(())
}
