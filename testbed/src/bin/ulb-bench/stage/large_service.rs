//! What one endpoint's change in a large Service costs an agent.

use std::net::Ipv4Addr;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::Value;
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

    /// Has one endpoint cease and begin to be ready. Returns the busier agent's CPU for each change, in milliseconds.
    pub fn change(&self, count: u32) -> Result<Samples> {
        progress(&format!("Changing one of its endpoints, {count} in a row"));
        let (cluster, mut samples) = (&self.0.cluster, Samples::default());
        let (agents, mut slice) = (processes(cluster, "ulb-agent")?, slice(0));
        let programmed = || self.0.ingress().metric("ulb_programming_duration_seconds_count", &[]);
        let mut last = programmed()?;
        for ready in [false, true].into_iter().cycle().take(count as usize) {
            slice["endpoints"][0]["conditions"]["ready"] = ready.into();
            let ((), [most]) = cpu::most_during([&agents], || {
                cluster.send("PUT", &format!("{SLICES}/{NAME}-0"), &slice)?;
                sleep(WINDOW);
                Ok(())
            })?;
            samples.push(most.as_secs_f64() * 1e3);
            // A scrape costs far more than a change, so it comes after the window.
            last = wait_for("the agent to program the change", || {
                let now = programmed()?;
                ensure!(now > last, "it has not written to its maps");
                Ok(now)
            })?;
        }
        Ok(samples)
    }
}

fn slice(number: u32) -> Value {
    let mut slice =
        objects::slice_without_pods(&format!("{NAME}-{number}"), FIRST_SLICE + number, ENDPOINTS_A_SLICE);
    slice["metadata"]["labels"]["kubernetes.io/service-name"] = NAME.into();
    objects::hidden_from_kube_proxy(slice)
}
