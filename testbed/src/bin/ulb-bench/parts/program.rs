//! The XDP program's own time a packet, beside the least that a stateful balancer can do.

use std::net::{Ipv6Addr, SocketAddr};

use anyhow::Result;
use ulb_testbed::Lab;

use crate::cpu::Core;
use crate::load::{Drivers, Scene};
use crate::options::Options;
use crate::report::{Findings, Table, Target, figure};
use crate::standalone::{CAPACITY, SERVERS, VIP, resolve, start_agent, start_with, wire};
use crate::statistics::Samples;
use crate::{progress, row};

const VIP_V6: Ipv6Addr = Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, 1);
/// The clients, whether they use IPv6, and the target.
const CASES: [(u32, bool, f64); 3] = [(CAPACITY, false, 0.5), (1024, false, 2.0), (CAPACITY, true, 0.6)];

pub fn run(options: &Options, core: Core) -> Result<Findings> {
    let mut table = Table::new(
        &format!("A known client's packet to an outside server; medians of {} rounds", options.rounds),
        &["clients", "ulb, ns", "reference, ns"],
    );
    let mut findings = Findings::default();
    for (clients, is_v6, at_most) in CASES {
        let case = format!("{} IPv{}", figure(clients.into()), if is_v6 { 6 } else { 4 });
        progress(&format!("{case} clients through the program alone"));
        let [ulb, reference] = measure(options, core, clients, is_v6)?;
        table.push(row![&*case, ulb.median(), reference.median()]);
        let name = format!("the XDP program alone, {case} clients: ulb ÷ reference");
        findings.targets.push(Target::at_most(&name, ulb.paired_ratio(&reference), at_most));
    }
    findings.tables.push(table);
    Ok(findings)
}

fn measure(options: &Options, core: Core, clients: u32, is_v6: bool) -> Result<[Samples; 2]> {
    let (world, balancer) = wire(&Lab::new()?)?;
    let (far, uplink) = (world.interface("eth0"), balancer.interface("eth0"));
    // Without it, a veth's peer takes no frames from XDP.
    far.set_gro(true)?;
    let (_agent, target): (_, SocketAddr) = if is_v6 {
        uplink.add_addresses(&[&format!("{VIP_V6}/64")])?;
        resolve(&["fd00::11".parse()?, "fd00::12".parse()?], &uplink, &far)?;
        let flags = format!("-vs {VIP_V6} -rs fd00::11 fd00::12 -p {}", VIP.port());
        (start_with(options, &balancer, &flags)?, (VIP_V6, VIP.port()).into())
    } else {
        resolve(&SERVERS.map(Into::into), &uplink, &far)?;
        (start_agent(options, &balancer, "")?, VIP.into())
    };
    let drivers = Drivers::new(&uplink, Scene::new(&uplink, target, clients)?)?;
    let measure = || {
        let mut samples = <[Samples; 2]>::default();
        drivers.meet_each_client()?;
        for _ in 0..options.rounds {
            samples.iter_mut().zip(drivers.round()?).for_each(|(samples, time)| samples.push(time));
        }
        drivers.ensure_packets_are_forwarded().map(|()| samples)
    };
    balancer.enter(|| core.run(measure))
}
