//! One core's limit with outside servers, beside nftables and nginx.

use anyhow::{Context, Result};

use super::peers::{Rig, System};
use crate::cpu::Core;
use crate::load::{Comparison, Cost, Hook, compare};
use crate::memory::{self, MEGABYTE};
use crate::options::Options;
use crate::report::{Findings, Table, Target, figure};
use crate::standalone::CAPACITY;
use crate::{progress, row};

/// The middle one is there because conntrack's usual limit lies below the last.
const CLIENTS: [u32; 3] = [1024, 131_072, CAPACITY];
const SYSTEMS: [System; 3] = [System::Ulb, System::Nftables, System::Nginx];
/// The share of each peer's CPU that ulb may take.
const SHARES: [f64; 2] = [1.0 / 3.0, 1.0 / 10.0];

pub fn run(options: &Options, core: Core) -> Result<Findings> {
    let mut table = Table::new(
        &format!("64-byte packets to outside servers, on one core; medians of {} rounds", options.rounds),
        &["clients", "system", "keeps every client", "packets a second", "ns a packet", "lost, %"],
    );
    let mut findings = Findings::default();
    for clients in CLIENTS {
        let size = figure(clients.into());
        progress(&format!("{size} clients through ulb, nftables and nginx"));
        let start = |&system| Rig::start(options, core, system, clients);
        let rigs = SYSTEMS.iter().map(start).collect::<Result<Vec<_>>>()?;
        let routes = rigs.iter().map(Rig::route).collect::<Result<Vec<_>>>()?;
        let Comparison { baselines, costs } = compare(core, &routes, options.rounds)?;

        let mut push = |name: &str, keeps: &str, cost: &Cost| {
            let (rate, nanoseconds) = ((cost.rate.median() / 1e3).round() * 1e3, cost.nanoseconds.median());
            table.push(row![&*size, name, keeps, rate, nanoseconds, cost.lost_percent()]);
        };
        for (route, cost) in routes.iter().zip(&costs) {
            push(&route.name, if route.keeps_clients { "yes" } else { "no" }, cost);
        }
        if clients == CAPACITY {
            push("baseline for ulb", "", &baselines[Hook::Xdp as usize]);
            push("baseline for the others", "", &baselines[Hook::Tc as usize]);
        }
        // A peer that forgets clients does other work, and beating that proves little.
        let peers = routes.iter().zip(&costs).skip(1).zip(SHARES);
        for ((peer, cost), share) in peers.filter(|((peer, _), _)| peer.keeps_clients) {
            let name = format!("CPU a packet, {size} clients: ulb ÷ {}", peer.name);
            let ratio = costs[0].nanoseconds.paired_ratio(&cost.nanoseconds);
            findings.targets.push(Target::at_most(&name, ratio, share));
        }
        if clients == CAPACITY {
            weigh_maps(&rigs[0], &mut findings)?;
        }
    }
    findings.tables.insert(0, table.plotting(2, "ns a packet"));
    super::own_ports::measure(options, core, &mut findings)?;
    Ok(findings)
}

fn weigh_maps(ulb: &Rig, findings: &mut Findings) -> Result<()> {
    let maps = memory::maps(&ulb.balancer)?;
    let associations = *maps.get("ASSOCIATIONS_V4").context("ulb has no map ASSOCIATIONS_V4")? as f64;
    let mut table = Table::new("Kernel memory, with room for 1,048,576 IPv4 associations", &["maps", "MB"]);
    table.push(row!["the association table", associations / MEGABYTE]);
    table.push(row!["all others", (maps.values().sum::<u64>() as f64 - associations) / MEGABYTE]);
    findings.tables.push(table);
    let each = associations / f64::from(CAPACITY);
    findings.targets.push(Target::at_most(
        "kernel memory for an IPv4 association with an outside server, bytes",
        each,
        40.0,
    ));
    Ok(())
}
