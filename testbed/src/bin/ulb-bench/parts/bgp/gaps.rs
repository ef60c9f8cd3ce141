//! How long clients go without an answer when the router's choice of nodes changes.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use anyhow::Result;
use serde_json::json;
use ulb_testbed::cluster::{Cluster, Edge, ExpectedHomes, PORT, manifests};
use ulb_testbed::{Clients, Signal};

use super::{NAMESPACE, announced_by, wait_until_all_ready};
use crate::probe::longest_gap;
use crate::report::{Findings, Table, Target};
use crate::statistics::Samples;
use crate::{progress, row};

const VIP: IpAddr = IpAddr::V4(Ipv4Addr::new(203, 0, 113, 100));
/// The fourth node has the pod and the operator, and never fails.
const INGRESS: [usize; 3] = [0, 1, 2];
const FAILING: usize = 2;
const OTHERS: [usize; 2] = [0, 1];
/// All of them miss the failing node less than once in 10,000 runs.
const CLIENTS: usize = 24;
const INTERVAL: Duration = Duration::from_millis(5);
const ROUNDS: usize = 3;

#[derive(Clone, Copy)]
enum Event {
    Drain,
    Join,
    Kill,
    Roll,
    PowerCut,
    RouterRestart,
}

impl Event {
    /// A drained node is the one that joins.
    const ALL: [Self; 6] =
        [Self::Drain, Self::Join, Self::Kill, Self::Roll, Self::PowerCut, Self::RouterRestart];

    fn name(self) -> &'static str {
        match self {
            Self::Drain => "a node is drained",
            Self::Join => "a node joins",
            Self::Kill => "an agent is killed",
            Self::Roll => "the agents are rolled",
            Self::PowerCut => "a node loses power",
            Self::RouterRestart => "the only router restarts",
        }
    }

    /// In milliseconds. Without BFD, the hold time of 9 s ends a dead node's session.
    fn target(self, has_bfd: bool) -> Option<f64> {
        matches!(self, Self::PowerCut).then_some(if has_bfd { 500.0 } else { 9000.0 })
    }
}

struct Rig<'a> {
    cluster: &'a mut Cluster,
    edge: &'a mut Edge,
    has_bfd: bool,
}

pub fn measure(cluster: &mut Cluster, edge: &mut Edge, findings: &mut Findings) -> Result<()> {
    let balancer = manifests::balancer("echo", &[VIP], announced_by(INGRESS.len()));
    for object in [manifests::pod("echo", "node4"), manifests::service("echo"), balancer] {
        cluster.apply_object(NAMESPACE, &object)?;
    }
    wait_until_all_ready(cluster)?;
    let host = edge.client_host("client")?;
    let clients = Clients::connect(&host, (VIP, PORT).into(), CLIENTS)?;

    let mut table = Table::new("Gaps", &["what happens", "BFD", "median, ms", "worst, ms"]);
    for (has_bfd, label) in [(true, "with"), (false, "without")] {
        let mut rig = Rig { cluster, edge, has_bfd };
        for (event, gaps) in Event::ALL.into_iter().zip(rig.gaps(&clients)?) {
            table.push(row![event.name(), label, gaps.median(), gaps.percentile(100)]);
            let figure = format!("BGP {label} BFD: gap when {}, worst, ms", event.name());
            let target = |at_most| Target::at_most(&figure, gaps.percentile(100), at_most);
            findings.targets.extend(event.target(has_bfd).map(target));
        }
    }
    findings.tables.push(table);
    Ok(())
}

impl Rig<'_> {
    fn gaps(&mut self, clients: &Clients) -> Result<[Samples; Event::ALL.len()]> {
        let fields = if self.has_bfd { json!({"bfd": {}}) } else { json!({}) };
        self.cluster.apply_object("", &Edge::peer(fields))?;
        self.wait_until_settled()?;
        clients.wait_until_answered()?;
        let mut all = <[Samples; Event::ALL.len()]>::default();
        for round in 1..=ROUNDS {
            for (event, gaps) in Event::ALL.into_iter().zip(&mut all) {
                progress(&format!("Round {round} of {ROUNDS}: {}", event.name()));
                gaps.push(longest_gap(clients, INTERVAL, || self.cause(event))?);
                if matches!(event, Event::PowerCut) {
                    self.edge.restore_power(self.cluster, FAILING)?;
                    self.wait_until_settled()?;
                }
            }
        }
        Ok(all)
    }

    fn cause(&mut self, event: Event) -> Result<()> {
        match event {
            Event::Drain => self.cluster.cordon(|node| node == FAILING)?,
            Event::Join => self.cluster.cordon(|_| false)?,
            Event::Kill => drop(self.cluster.hold_agent_down(FAILING, Signal::SIGKILL)?),
            Event::Roll => self.cluster.roll_agents()?,
            Event::PowerCut => self.cluster.cut_power(FAILING)?,
            Event::RouterRestart => {
                self.edge.routers[0].stop(Signal::SIGTERM)?;
                self.edge.routers[0].start_again()?;
            }
        }
        match event {
            Event::Drain | Event::PowerCut => self.edge.wait_for_nodes(&[VIP], &OTHERS),
            _ => self.wait_until_settled(),
        }
    }

    fn wait_until_settled(&self) -> Result<()> {
        self.cluster.wait_until_in_step(INGRESS.len())?;
        self.edge.wait_for_nodes(&[VIP], &INGRESS)?;
        self.cluster.wait_for_homes(&[VIP], ExpectedHomes::Selected(INGRESS.len()))?;
        if self.has_bfd { self.edge.wait_for_bfd(&INGRESS) } else { Ok(()) }
    }
}
