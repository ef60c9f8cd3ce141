//! What one endpoint's change in a large Service costs an agent.

use std::net::Ipv4Addr;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use ulb_testbed::cluster::Node;
use ulb_testbed::wait_for;

use super::objects::{self, BALANCERS, SERVICES, SLICES};
use super::{Stage, processes};
use crate::statistics::Samples;
use crate::{cpu, progress};

const NAME: &str = "large";
const VIP: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 99);
/// As many as Kubernetes puts into a slice.
const ENDPOINTS_A_SLICE: u32 = 100;
/// Keeps their addresses clear of the small Services'.
const FIRST_SLICE: u32 = 200;
/// All that an agent does in this time counts toward the change before it.
const WINDOW: Duration = Duration::from_millis(200);

pub struct LargeService<'a>(&'a Stage);

impl<'a> LargeService<'a> {
    pub const ENDPOINTS: u32 = 5000;

    /// Makes the Service and its balancer.
    pub fn new(stage: &'a Stage) -> Result<Self> {
        progress("Making a large Service");
        stage.cluster.send("POST", SERVICES, &objects::hidden_from_kube_proxy(objects::service(NAME)))?;
        stage.create(SLICES, &Vec::from_iter((0..Self::ENDPOINTS / ENDPOINTS_A_SLICE).map(slice)))?;
        stage.cluster.send("POST", BALANCERS, &objects::balancer(NAME, VIP))?;
        stage.cluster.kubectl(&format!("wait udpbalancer/{NAME} --for=condition=Ready --timeout=90s"))?;
        Ok(Self(stage))
    }

    /// Changes one endpoint again and again. Returns the busier agent's CPU for each change, in milliseconds.
    pub fn change(&self, count: u32) -> Result<Samples> {
        progress(&format!("Changing one of its endpoints, {count} in a row"));
        let (cluster, mut samples) = (&self.0.cluster, Samples::default());
        let (agents, mut slice) = (processes(cluster, "ulb-agent")?, slice(0));
        let (mut round, mut late) = (0, 0);
        self.wait_for_ready_backends(Self::ENDPOINTS)?;
        while round - late < count {
            let ready = Self::ENDPOINTS - u32::from(!change_endpoint(&mut slice["endpoints"][0], round));
            let ((), [most]) = cpu::most_during([&agents], || {
                cluster.send("PUT", &format!("{SLICES}/{NAME}-0"), &slice)?;
                sleep(WINDOW);
                Ok(())
            })?;
            round += 1;
            // A scrape costs far more than a change, so it comes after the window.
            if self.ready_backends()?.iter().all(|it| *it == f64::from(ready)) {
                samples.push(most.as_secs_f64() * 1e3);
                continue;
            }
            late += 1;
            ensure!(late <= count, "{late} of {round} changes took over {WINDOW:?}: use an idle machine");
            progress("An agent was late, so another change replaces this one");
            self.wait_for_ready_backends(ready)?;
        }
        Ok(samples)
    }

    /// How many each agent has programmed. All are asked at once, so that none gains time from another's scrape.
    fn ready_backends(&self) -> Result<Vec<f64>> {
        let name = format!("=\"{NAME}\"");
        let ask = |node: &Node| node.metric("ulb_backends", &[&name, "state=\"ready\""]);
        std::thread::scope(|scope| {
            let scrapes = Vec::from_iter(self.0.cluster.nodes.iter().map(|node| scope.spawn(|| ask(node))));
            scrapes.into_iter().map(|scrape| scrape.join().expect("a scrape does not panic")).collect()
        })
    }

    fn wait_for_ready_backends(&self, count: u32) -> Result<()> {
        wait_for(&format!("each agent to have {count} ready backends"), || {
            let ready = self.ready_backends()?;
            ensure!(ready.iter().all(|it| *it == f64::from(count)), "they have {ready:?}");
            Ok(())
        })
    }
}

/// In turn, its pod ceases to be ready, is ready again, ends, and is followed by a new one. The last two remove and add
/// a backend at once, where an endpoint that just vanished would linger into later rounds. Says whether it is ready.
fn change_endpoint(endpoint: &mut Value, round: u32) -> bool {
    let (ready, has_ended, is_new) = (round % 2 == 1, round % 4 == 2, round % 4 == 3);
    endpoint["conditions"] = json!({"ready": ready, "serving": !has_ended, "terminating": has_ended});
    if is_new {
        let pod = format!("{NAME}-new-{round}");
        endpoint["targetRef"]["name"] = pod.as_str().into();
        endpoint["targetRef"]["uid"] = pod.into();
    }
    ready
}

fn slice(number: u32) -> Value {
    let mut slice =
        objects::slice_without_pods(&format!("{NAME}-{number}"), FIRST_SLICE + number, ENDPOINTS_A_SLICE);
    slice["metadata"]["labels"]["kubernetes.io/service-name"] = NAME.into();
    objects::hidden_from_kube_proxy(slice)
}
