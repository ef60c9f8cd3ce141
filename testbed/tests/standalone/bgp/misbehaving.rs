//! Routers that send too much, send nonsense, or stop reading. The clients must notice nothing.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::json;
use ulb_testbed::Traffic;

use super::mock::*;
use super::scene::*;
use crate::site::Site;

/// Less than the 500 kB that 100,000 routes take on the wire.
const HEAP_NOISE: f64 = 256.0 * 1024.0;

fn heap(site: &Site) -> Result<f64> {
    let bytes = site.balancer.metric("ulb_agent_heap_bytes", &[])?;
    ensure!(bytes > 0.0, "the agent does not tell its heap");
    Ok(bytes)
}

#[test]
fn a_hundred_thousand_routes_take_no_memory_and_reach_no_table() -> Result<()> {
    let site = site()?;
    let mock = Mock::listen(&site.outside, GATEWAY[0])?;
    let _agent = start(&site, &[peer("tor", json!({"gateway": {}})), balancer(1, json!({}))])?;
    let mut connection = mock.accept()?;
    connection.send(&handshake())?;
    connection.read_route(VIPS[0])?;
    let tables = || site.balancer.sh("ip -4 route show table all");

    Traffic::across(clients_with_static_route(&site)?, || {
        let (heap_before, tables_before) = (heap(&site)?, tables()?);
        // ORIGIN, AS_PATH and NEXT_HOP.
        let attributes = [0, 0, 0, 18, 0x40, 1, 1, 0, 0x40, 2, 4, 2, 1, 0xfc, 0, 0x40, 3, 4, 10, 0, 0, 100];
        let update = |number: u32| {
            message(UPDATE, &[&attributes[..], &[32], &(0x0b00_0000 + number).to_be_bytes()].concat())
        };
        connection.send(&(0..100_000).flat_map(update).collect::<Vec<_>>())?;
        // The answer shows that the agent has read them all.
        connection.send(&ipv4_refresh())?;
        connection.read_route(VIPS[0])?;
        let growth = heap(&site)? - heap_before;
        println!("the heap has grown by {growth} bytes");
        ensure!(growth < HEAP_NOISE, "the heap has grown by {growth} bytes");
        assert_eq!(tables()?, tables_before);
        Ok(())
    })
    .map(drop)
}

#[test]
fn each_malformed_message_gets_its_notification() -> Result<()> {
    let established = |bytes: Vec<u8>| [handshake(), bytes].concat();
    let cases: [(Vec<u8>, &[u8]); _] = [
        (b"HTTP/1.1 400 Bad Request\r\n".into(), &[1, 1]),
        (established([&[0xff; 16][..], &[0x10, 1, UPDATE]].concat()), &[1, 2, 0x10, 1]),
        (established(message(9, &[])), &[1, 3, 9]),
        (open(3, 0), &[2, 1, 0, 4]),
        (open(4, 2), &[2, 6]),
        (established(message(UPDATE, &[0, 0, 0, 9])), &[3, 1]),
        (established(message(UPDATE, &[0, 0, 0, 3, 0x40, 99, 0])), &[3, 2, 0x40, 99, 0]),
        (established(message(UPDATE, &[0, 2, 33, 0, 0, 0])), &[3, 10]),
        ([open(4, 3), message(KEEPALIVE, &[])].concat(), &[4, 0]),
        (message(KEEPALIVE, &[]), &[5, 1, KEEPALIVE]),
        (established(open(4, 0)), &[5, 3, OPEN]),
    ];
    // Each has a router of its own, as one would wait ever longer for the next connection.
    let (site, mut file, mut mocks) = (site()?, vec![balancer(1, json!({}))], Vec::new());
    for number in (101..).take(cases.len()) {
        let address = on_lan(number)[0];
        site.outside.interface("eth0").add_addresses(&[&format!("{address}/24")])?;
        mocks.push(Mock::listen(&site.outside, address)?);
        file.push(peer(&format!("mock-{number}"), json!({"address": address})));
    }
    let _agent = start(&site, &file)?;
    Traffic::across(clients_with_static_route(&site)?, || {
        // The agent waits only 30 s for an OPEN, on all connections at once.
        let mut connections = Vec::new();
        for (mock, (bytes, _)) in mocks.iter().zip(&cases) {
            let mut connection = mock.accept()?;
            connection.send(bytes)?;
            connections.push(connection);
        }
        for ((mut connection, (bytes, expected)), number) in connections.into_iter().zip(cases).zip(101..) {
            assert_eq!(connection.read_until(NOTIFICATION)?, expected, "for {bytes:?}");
            let code = format!("({}/{}", expected[0], expected[1]);
            wait_for_problem(&site, &format!("mock-{number}"), &["ulb sent", &code])?;
        }
        Ok(())
    })
    .map(drop)
}

#[test]
fn a_routers_words_are_shown_as_one_plain_line_and_retries_back_off() -> Result<()> {
    let site = site()?;
    let mock = Mock::listen(&site.outside, GATEWAY[0])?;
    let agent = start(&site, &[peer("tor", json!({"gateway": {}})), balancer(1, json!({}))])?;
    let words = b"back\x1b[2J\nat noon";
    let mut connection = mock.accept()?;
    // A wait is at least three quarters of its nominal length.
    for least_wait in [187, 375, 750].map(Duration::from_millis) {
        let sent = Instant::now();
        connection.send(&message(NOTIFICATION, &[&[6, 2, words.len() as u8][..], words].concat()))?;
        drop(connection);
        connection = mock.accept()?;
        assert!(sent.elapsed() >= least_wait, "{:?} is less than {least_wait:?}", sent.elapsed());
    }
    let shown = r#"Administrative Shutdown (6/2, "back?[2J?at noon")"#;
    wait_for_problem(&site, "tor", &[shown, "enable the neighbour"])?;
    assert_eq!(agent.log().matches(shown).count(), 1, "{}", agent.log());
    Ok(())
}

#[test]
fn a_router_that_stops_reading_is_dropped_and_holds_up_no_other() -> Result<()> {
    let site = site()?;
    let (stuck, healthy) =
        (Mock::listen(&site.outside, GATEWAY[0])?, Mock::listen(&site.servers[1].host, on_lan(12)[0])?);
    // Routes that share no UPDATE, and fill the mock's window many times over.
    let heavy = |number| {
        let communities: Vec<_> = (0..32).map(|index| format!("1:{number}:{index}")).collect();
        balancer(number, json!({"communities": communities}))
    };
    let mut file: Vec<_> = (1..=40).map(heavy).collect();
    file.push(peer("stuck", json!({"gateway": {}, "holdTime": "3s"})));
    file.push(peer("healthy", json!({"address": on_lan(12)[0]})));
    let _agent = start(&site, &file)?;

    Traffic::across(clients_with_static_route(&site)?, || {
        let (mut silent, mut reading) = (stuck.accept()?, healthy.accept()?);
        let heap_before = heap(&site)?;
        // To queue an answer to each would take 17 MB.
        silent.send(&[handshake(), ipv4_refresh().repeat(1000)].concat())?;
        reading.send(&handshake())?;
        reading.read_route(vips(40)[0])?;
        let growth = heap(&site)? - heap_before;
        ensure!(growth < HEAP_NOISE, "the heap has grown by {growth} bytes");

        wait_for_problem(&site, "stuck", &["Send Hold Timer Expired", "stopped reading"])?;
        // The agent comes back only once it has let go of the old connection.
        let mut next = stuck.accept()?;
        assert_eq!(silent.read_until(NOTIFICATION)?, [8, 0]);
        next.send(&handshake())?;
        next.read_route(vips(40)[0])?;
        wait_for_status(&site, "healthy", |it| it["state"] == "Established" && it["timesEstablished"] == 1)
            .map(drop)
    })
    .map(drop)
}
