//! What a packet with a learned id costs, beside the same packet to a balancer that reads no ids.

use std::process::Command;

use anyhow::{Result, ensure};

use super::peers::{Rig, System};
use crate::cpu::Core;
use crate::load::compare;
use crate::options::Options;
use crate::report::{Findings, Table, Target, figure};
use crate::standalone::CAPACITY;
use crate::{progress, row};

const CLIENTS: [u32; 2] = [1024, CAPACITY];
const MOST_RATIO: f64 = 1.2;

pub fn run(options: &Options, core: Core) -> Result<Findings> {
    let mut table = Table::new(
        &format!(
            "64-byte WireGuard packets to outside servers, on one core; medians of {} rounds",
            options.rounds
        ),
        &["clients", "system", "ns a packet", "lost, %"],
    );
    let mut findings = Findings::default();
    for clients in CLIENTS {
        let size = figure(clients.into());
        progress(&format!("{size} clients with and without learned ids"));
        let [learning, plain] =
            [System::UlbLearningIds, System::Ulb].map(|it| Rig::start(options, core, it, clients));
        let (learning, plain) = (learning?, plain?);
        let routes = [learning.route()?, plain.route()?];
        // An id is learned from a client's second packet, which the comparison's warm-up sends.
        routes.iter().try_for_each(|route| route.warm_up(core))?;
        let costs = compare(core, &routes, options.rounds)?.costs;
        ensure_learned(options, &learning)?;
        for (route, cost) in routes.iter().zip(&costs) {
            table.push(row![&*size, &*route.name, cost.nanoseconds.median(), cost.lost_percent()]);
        }
        let name = format!("CPU a packet, {size} clients: ulb with learned ids ÷ ulb");
        findings.targets.push(Target::at_most(
            &name,
            costs[0].nanoseconds.paired_ratio(&costs[1].nanoseconds),
            MOST_RATIO,
        ));
    }
    findings.tables.push(table);
    Ok(findings)
}

/// Packets in which ulb finds no id would cost less.
fn ensure_learned(options: &Options, rig: &Rig) -> Result<()> {
    let mut agent = Command::new(options.program("ulb-agent")?);
    let listed = rig.balancer.run(agent.args(["associations", "--client", "100.64.0.1", "-o", "json"]))?;
    ensure!(listed.contains("learnedIds"), "ulb has learned no id from this client: {listed}");
    Ok(())
}
