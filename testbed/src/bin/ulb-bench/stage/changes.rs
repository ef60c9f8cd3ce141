//! The time from a change of an EndpointSlice to the first packet that follows it. ulb and
//! kube-proxy race to follow the same change.

use std::net::{Ipv4Addr, SocketAddrV4, UdpSocket};
use std::ops::Range;
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use ulb_testbed::cluster::Outside;
use ulb_testbed::{Client, DEADLINE};

use super::objects::SLICES;
use super::{CHANGING, NAMES, Port, SYSTEMS, Stage};
use crate::report::{Table, Target};
use crate::statistics::Samples;
use crate::{progress, row};

/// kube-proxy syncs at most once a second. After this pause, that does not hold it back.
const PAUSE: Duration = Duration::from_millis(1050);
const SHORTEST_GAP: Duration = Duration::from_micros(500);
const PROBE_TIMEOUT: Duration = Duration::from_millis(100);
/// More than a wait of [`DEADLINE`] takes.
const PORTS_A_CHANGE: usize = 1000;

/// In milliseconds from just before the request to the API server.
#[derive(Default)]
pub struct Changes {
    followed: [Samples; 2],
    accepted: Samples,
}

impl Changes {
    pub fn time(stage: &Stage, count: u32) -> Result<Self> {
        progress(&format!("Changing an EndpointSlice, {count} in a row"));
        let mut probers = [Prober::new(stage, 0)?, Prober::new(stage, 1)?];
        // From a known start, so that each write is a change.
        Self::default().change(stage, &mut probers, 0)?;
        let mut changes = Self::default();
        for ready in [1, 0].into_iter().cycle().take(count as usize) {
            for (system, prober) in probers.iter_mut().enumerate() {
                if prober.ports.len() < PORTS_A_CHANGE {
                    *prober = Prober::new(stage, system)?;
                }
            }
            sleep(PAUSE);
            changes.change(stage, &mut probers, ready)?;
        }
        Ok(changes)
    }

    fn change(&mut self, stage: &Stage, probers: &mut [Prober; 2], ready: usize) -> Result<()> {
        let (slice, pod) = (stage.changing_slice(ready)?, &stage.pods[ready].name);
        let milliseconds = |time: Duration| time.as_secs_f64() * 1e3;
        scope(|scope| {
            let start = Instant::now();
            let probes = probers.each_mut().map(|prober| scope.spawn(move || prober.wait_for(pod, start)));
            stage.cluster.send("PUT", &format!("{SLICES}/{}", NAMES[CHANGING]), &slice)?;
            self.accepted.push(milliseconds(start.elapsed()));
            for ((probe, samples), system) in probes.into_iter().zip(&mut self.followed).zip(SYSTEMS) {
                let took = probe.join().expect("a prober does not panic");
                samples
                    .push(milliseconds(took.with_context(|| format!("{system} did not follow a change"))?));
            }
            Ok(())
        })
    }

    pub fn table(count: u32) -> Table {
        let title =
            format!("From an EndpointSlice change to the first packet that follows it, {count} times");
        Table::new(&title, &["size", "until", "p50, ms", "p99, ms"]).plotting(2, "p99, ms")
    }

    /// For each change, from the API server's answer to ulb's first packet.
    pub fn beyond_api_server(&self) -> Samples {
        self.followed[0].beyond(&self.accepted)
    }

    pub fn report(&self, size: &str, table: &mut Table, targets: &mut Vec<Target>) {
        let [ulb, proxy] = &self.followed;
        let beyond = ("ulb, beyond that answer", &self.beyond_api_server());
        for (until, samples) in
            [("API server's answer", &self.accepted), ("ulb", ulb), beyond, ("kube-proxy", proxy)]
        {
            table.push(row![size, until, samples.median(), samples.percentile(99)]);
        }
        let (name, p99) = (format!("change to packet p99, {size}"), ulb.percentile(99));
        targets.push(Target::at_most(&format!("{name}, ms"), p99, 50.0));
        targets.push(Target::at_most(&format!("{name}: ulb ÷ kube-proxy"), p99 / proxy.percentile(99), 1.0));
    }
}

/// Asks from a port that it never used before, since both systems keep a client where it is.
struct Prober {
    host: Outside,
    frontend: SocketAddrV4,
    ports: Range<u16>,
}

impl Prober {
    fn new(stage: &Stage, system: usize) -> Result<Self> {
        let frontend = stage.frontends(CHANGING, Port::Echo)?[system];
        let host = stage.client_host()?;
        // Neighbours get resolved now, and not while the clock runs.
        Client::connect_from(&host, (Ipv4Addr::UNSPECIFIED, 9999).into(), frontend.into())?
            .wait_until_answered()?;
        Ok(Self { host, frontend, ports: 10_000..u16::MAX })
    }

    /// Returns the time from `start` to this pod's first answer, to within 2% or [`SHORTEST_GAP`].
    fn wait_for(&mut self, pod: &str, start: Instant) -> Result<Duration> {
        self.host.enter(|| {
            for port in self.ports.by_ref().take_while(|_| start.elapsed() < DEADLINE) {
                let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, port))?;
                let answer = Client::on_socket(socket, self.frontend.into())?.try_ask(PROBE_TIMEOUT)?;
                if answer.is_some_and(|answer| answer.server == pod) {
                    return Ok(start.elapsed());
                }
                sleep(SHORTEST_GAP.max(start.elapsed() / 50));
            }
            bail!("no new client reached the pod {pod}")
        })
    }
}
