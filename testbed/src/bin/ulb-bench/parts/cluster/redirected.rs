//! A second balancer for each of the stage's pods, with `delivery: Redirect`.

use std::net::{Ipv4Addr, SocketAddrV4};

use anyhow::Result;
use serde_json::Value;
use ulb_testbed::Client;

use crate::stage::objects::{self, BALANCERS};
use crate::stage::{Port, Stage};

pub const SYSTEMS: [&str; 3] = ["ulb with Redirect", "ulb with Stack", "kube-proxy"];
pub const STACK: usize = 1;
pub const PROXY: usize = 2;

pub struct Redirected<'a> {
    pub stage: &'a Stage,
}

impl<'a> Redirected<'a> {
    pub fn balance(stage: &'a Stage) -> Result<Self> {
        for (service, pod) in stage.pods.iter().enumerate() {
            stage.cluster.send("POST", BALANCERS, &balancer(&pod.name, vip(service)))?;
        }
        stage.cluster.kubectl("wait udpbalancers --all --for=condition=Ready --timeout=90s")?;
        let (redirected, host) = (Self { stage }, stage.client_host()?);
        for service in 0..stage.pods.len() {
            Client::connect(&host, redirected.frontends(service, Port::Echo)?[0].into())?
                .wait_until_answered()?;
        }
        Ok(redirected)
    }

    /// The frontends of a pod's Service, in the order of [`SYSTEMS`].
    pub fn frontends(&self, service: usize, port: Port) -> Result<[SocketAddrV4; 3]> {
        let [stack, proxy] = self.stage.frontends(service, port)?;
        Ok([SocketAddrV4::new(vip(service), port.number()), stack, proxy])
    }

    pub fn remove(self) -> Result<()> {
        self.stage.pods.iter().try_for_each(|pod| remove(self.stage, &pod.name))
    }
}

pub fn balancer(service: &str, vip: Ipv4Addr) -> Value {
    let mut balancer = objects::balancer(service, vip);
    balancer["metadata"]["name"] = format!("{service}-redirected").into();
    balancer["spec"]["delivery"] = "Redirect".into();
    balancer
}

pub fn remove(stage: &Stage, service: &str) -> Result<()> {
    stage.cluster.kubectl(&format!("delete udpbalancer {service}-redirected")).map(drop)
}

pub fn vip(service: usize) -> Ipv4Addr {
    Ipv4Addr::new(203, 0, 113, 110 + service as u8)
}
