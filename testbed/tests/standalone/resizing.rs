//! Moving to maps of another size or layout, under traffic.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Result, anyhow};
use ulb_testbed::{Client, Process, Signal, Traffic};

use crate::site::{Site, served_by};

in_variants!([v4_native, v6_offload]: a_table_grows_and_shrinks_and_no_client_moves);
in_variants!([v4_generic]: maps_of_an_earlier_layout_are_taken_over_and_a_later_ones_are_left_running);

const PINS: &str = "/sys/fs/bpf/ulb";

fn start(site: &Site, servers: &str, capacity: u32) -> Result<Process> {
    site.start(&format!("{} -ma {capacity}", site.flags(servers)))
}

/// Clients that each come once while `work` runs, and who answered them.
pub fn newcomers_during(site: &Site, work: impl FnOnce() -> Result<()>) -> Result<(Vec<Client>, String)> {
    let (clients, servers) = arrivals_during(site, Client::server, work)?.into_iter().unzip();
    Ok((clients, servers))
}

/// The same, each with what `ask` made of its answer.
pub fn arrivals_during<T: Send>(
    site: &Site,
    ask: fn(&Client) -> Result<T>,
    work: impl FnOnce() -> Result<()>,
) -> Result<Vec<(Client, T)>> {
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let arrivals = scope.spawn(|| {
            let mut clients = Vec::new();
            while !done.load(Ordering::Relaxed) && clients.len() < 600 {
                let client = site.client()?;
                let answer = ask(&client)?;
                clients.push((client, answer));
                std::thread::sleep(Duration::from_millis(10));
            }
            Ok(clients)
        });
        let worked = work();
        done.store(true, Ordering::Relaxed);
        worked.and(arrivals.join().map_err(|_| anyhow!("the newcomers' thread panicked"))?)
    })
}

fn a_table_grows_and_shrinks_and_no_client_moves(site: &Site) -> Result<()> {
    let mut agent = start(site, "abc", 1024)?;
    let silent = site.clients(100)?;
    let before = served_by(&silent)?;
    let traffic = Traffic::start(site.clients(4)?, Duration::from_millis(5));
    let (newcomers, their_servers) = newcomers_during(site, || {
        // In another order, so that the servers get other ids, and a new pick shows.
        for (servers, capacity) in [("cab", 65536), ("bca", 2048)] {
            agent.stop(Signal::SIGTERM)?;
            agent = start(site, servers, capacity)?;
        }
        traffic.wait_for_answers(3)
    })?;
    let (_, histories) = traffic.stop()?;
    assert!(histories.iter().all(|history| history.lost() == 0 && !history.moved()), "{histories:?}");
    assert_eq!(crate::verbs::ask(site, "associations sbulb")?.len(), 104 + newcomers.len());
    assert_eq!((served_by(&silent)?, served_by(&newcomers)?), (before, their_servers));
    assert_eq!(
        site.balancer.sh(&format!("ls {PINS}"))?.split_whitespace().collect::<Vec<_>>(),
        ["links", "v1"]
    );
    Ok(())
}

fn maps_of_an_earlier_layout_are_taken_over_and_a_later_ones_are_left_running(site: &Site) -> Result<()> {
    start(site, "abc", 1024)?.stop(Signal::SIGTERM)?;
    let clients = site.clients(10)?;
    let before = served_by(&clients)?;

    site.balancer.sh(&format!("mv {PINS}/v1 {PINS}/v2"))?;
    let mut refused = site.balancer.spawn(&mut site.command(&site.flags("abc"))?)?;
    assert!(
        !refused.wait()?.success() && refused.log().contains("from a later release"),
        "{}",
        refused.log()
    );
    assert_eq!(served_by(&clients)?, before);

    // A layout that lacks one of today's maps, and has another in a different shape.
    site.balancer.sh(&format!(
        "mv {PINS}/v2 {PINS}/v0; cd {PINS}/v0/maps; rm HOMES POOL_COUNTERS
         bpftool map create $PWD/POOL_COUNTERS type array key 4 value 8 entries 1 name counters"
    ))?;
    let _agent = start(site, "cab", 1024)?;
    assert_eq!(served_by(&clients)?, before);
    assert!(!site.balancer.path(&format!("{PINS}/v0")).exists());
    Ok(())
}
