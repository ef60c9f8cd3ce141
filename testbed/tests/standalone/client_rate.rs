//! `limits.perClient`, with real sockets.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::socket::{setsockopt, sockopt};
use serde_json::json;
use ulb_testbed::{Client, Traffic, wait_until};

use crate::site::{PORT, Site};
use crate::verbs::{ask, explain, manifest, trace};

in_variants!([v4_native, v6_offload]: a_loud_source_is_cut_to_its_rate_and_a_quiet_one_loses_nothing);

const RATE: f64 = 200.0;

fn a_loud_source_is_cut_to_its_rate_and_a_quiet_one_loses_nothing(site: &Site) -> Result<()> {
    let limits = json!({"limits": {"perClient": {"packetsPerSecond": RATE as u32}}});
    fs::write(site.file("ulb.yaml"), manifest(site, "limited", PORT, limits))?;
    let _agent = site.start("eth0 -f ulb.yaml -ma 512 --http-port 9478")?;
    let following = trace(site, "--drops --count 1")?;
    let quiet = Traffic::start(site.clients(1)?, Duration::from_millis(20));
    let loud = Client::connect_from(&site.outside, (site.on_lan(100), 0).into(), site.vip())?;

    // With offload, each write is one GSO packet of several datagrams, and a drop counts it once.
    let segments = if site.variant.offload { 10 } else { 1 };
    setsockopt(loud.socket(), sockopt::UdpGsoSegment, &i32::from(site.variant.offload))?;
    let payload = vec![b'?'; segments as usize];
    let (started, mut sent, mut busy) = (Instant::now(), 0_u32, Duration::ZERO);
    while started.elapsed() < Duration::from_secs(2) {
        let round = Instant::now();
        std::thread::sleep(Duration::from_millis(20));
        let burst = RATE as u32;
        (0..burst).try_for_each(|_| loud.socket().send(&payload).map(drop))?;
        // A long pause forfeits some of the rate, so it does not count toward the least.
        (sent, busy) = (sent + burst, busy + round.elapsed().min(Duration::from_millis(500)));
    }
    let most = RATE * 1.1 * (1.0 + started.elapsed().as_secs_f64());
    let passed = || {
        let dropped = site.balancer.metric("ulb_dropped_packets_total", &[r#"reason="client_rate""#])?;
        anyhow::Ok((f64::from(sent) - dropped) * f64::from(segments))
    };
    wait_until("all drops to be counted", || Ok(passed()? <= most))?;
    let (passed, least) = (passed()?, RATE * 0.9 * busy.as_secs_f64());
    assert!(passed >= least, "{passed} of at least {least}");
    let (_, histories) = quiet.stop()?;
    assert_eq!(histories[0].lost(), 0);

    following.wait_for_log("client_rate")?;
    assert!(explain(site, "limited", &loud)?["why"].to_string().contains("Beyond 200 packets a second"));
    assert_eq!(ask(site, "status")?[0]["settings"]["clientPacketsPerSecondLimit"], 200);
    Ok(())
}
