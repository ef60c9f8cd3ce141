//! CPU per packet. On veths a packet's whole path runs on the thread that receives it, so the cost of a
//! route is that thread's time, less that of a baseline whose packets are dropped as they arrive.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ulb_testbed::{Interface, Lab};

use super::{Generator, Hook, Receiver, Sink};
use crate::cpu::{self, Core};
use crate::standalone::VIP;
use crate::statistics::Samples;

/// A path from a generator, through a system, to a sink.
pub struct Route<'a> {
    pub name: String,
    pub generator: Generator,
    pub receiver: &'a Receiver,
    /// Where the system first sees a packet, and so where its baseline drops it.
    pub hook: Hook,
    /// How many packets have reached a backend so far.
    pub arrived: Box<dyn Fn() -> Result<u64> + 'a>,
    /// The system's own processes, whose CPU time counts too.
    pub processes: Vec<u32>,
    /// Whether it can remember all the clients, and so should meet each before it is measured.
    pub keeps_clients: bool,
}

/// A sample for each round.
#[derive(Clone, Default)]
pub struct Cost {
    /// The cost of each packet that arrived, less the baseline.
    pub nanoseconds: Samples,
    /// Arrivals for each second of CPU, with nothing subtracted.
    pub rate: Samples,
    sent: u64,
    arrived: u64,
}

impl Cost {
    pub fn lost_percent(&self) -> f64 {
        100.0 * self.sent.saturating_sub(self.arrived) as f64 / self.sent as f64
    }

    fn record(&mut self, turn: &Turn, baseline: f64) {
        let own = turn.cpu.as_secs_f64() - baseline * turn.sent as f64;
        self.nanoseconds.push(own * 1e9 / turn.arrived as f64);
        self.rate.push(turn.arrived as f64 / turn.cpu.as_secs_f64());
        self.sent += turn.sent;
        self.arrived += turn.arrived;
    }
}

pub struct Comparison {
    /// One entry for each [`Hook`].
    pub baselines: [Cost; 2],
    /// One entry for each route.
    pub costs: Vec<Cost>,
}

struct Turn {
    sent: u64,
    arrived: u64,
    cpu: Duration,
}

/// Gives the baselines and each route a turn in every round.
pub fn compare(core: Core, routes: &[Route], rounds: u32) -> Result<Comparison> {
    let [xdp, tc] = [Baseline::new(core, Hook::Xdp)?, Baseline::new(core, Hook::Tc)?];
    let baselines = [xdp.route()?, tc.route()?];
    baselines.iter().chain(routes).try_for_each(|route| route.warm_up(core))?;
    let mut found = Comparison { baselines: Default::default(), costs: vec![Cost::default(); routes.len()] };
    for _ in 0..rounds {
        let turns = [baselines[0].turn(core)?, baselines[1].turn(core)?];
        found.baselines.iter_mut().zip(&turns).for_each(|(cost, turn)| cost.record(turn, 0.0));
        let floors = turns.map(|turn| turn.cpu.as_secs_f64() / turn.sent as f64);
        for (route, cost) in routes.iter().zip(&mut found.costs) {
            cost.record(&route.turn(core)?, floors[route.hook as usize]);
        }
    }
    Ok(found)
}

struct Baseline {
    sink: Sink,
    receiver: Receiver,
    hook: Hook,
    cable: [Interface; 2],
}

impl Baseline {
    fn new(core: Core, hook: Hook) -> Result<Self> {
        let lab = Lab::new()?;
        let (from, to) = (lab.host("generator")?.interface("eth0"), lab.host("sink")?.interface("eth0"));
        from.wire_to(&to)?;
        Ok(Self {
            sink: Sink::attach(&to, hook)?,
            receiver: Receiver::new(&from, &to, core)?,
            hook,
            cable: [from, to],
        })
    }

    fn route(&self) -> Result<Route<'_>> {
        Ok(Route {
            name: "a baseline".to_owned(),
            generator: Generator::new(&self.cable[0], &self.cable[1], VIP, 1024)?,
            receiver: &self.receiver,
            hook: self.hook,
            arrived: Box::new(|| self.sink.arrived(&[*VIP.ip()])),
            processes: Vec::new(),
            keeps_clients: false,
        })
    }
}

impl Route<'_> {
    pub fn warm_up(&self, core: Core) -> Result<()> {
        self.turn(core)?;
        if self.keeps_clients {
            let generator = &self.generator;
            core.run(|| generator.send_from(generator.clients.clone()))?;
        }
        Ok(())
    }

    fn turn(&self, core: Core) -> Result<Turn> {
        let (arrived_before, cpu_before) = ((self.arrived)()?, self.cpu()?);
        let (generator, stages) = (&self.generator, self.processes.len());
        // Each of the route's threads may have to pass the last batch on to the next.
        let flood = || generator.flood().inspect(|_| (1..stages).for_each(|_| std::thread::yield_now()));
        let sent = core.run(flood).with_context(|| format!("send through {}", self.name))?;
        let (arrived, cpu) = ((self.arrived)()? - arrived_before, self.cpu()? - cpu_before);
        ensure!(arrived > 0, "none of {sent} packets came through {}", self.name);
        ensure!(!cpu.is_zero(), "packets came through {} past its receiving thread", self.name);
        Ok(Turn { sent, arrived, cpu })
    }

    fn cpu(&self) -> Result<Duration> {
        self.processes.iter().map(|&pid| cpu::of_process(pid)).chain([self.receiver.cpu()]).sum()
    }
}
