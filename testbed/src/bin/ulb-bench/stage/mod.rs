//! A cluster of two nodes with ulb in native XDP, a pod on each, and Services that both ulb and
//! kube-proxy balance.

mod changes;
mod creations;
mod large_service;
pub mod objects;

use std::net::{IpAddr, Ipv4Addr, SocketAddrV4};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use ulb_testbed::cluster::{Cluster, Node, Outside, Pod, ULB_IMAGE, manifests};
use ulb_testbed::{Client, checkout};

pub use self::changes::Changes;
pub use self::creations::{CLIENTS, Creations};
pub use self::large_service::LargeService;
pub use self::objects::Port;
use self::objects::{BALANCERS, Endpoint, SERVICES, SLICES};
use crate::options::Options;
use crate::{cpu, progress};

pub const SYSTEMS: [&str; 2] = ["ulb", "kube-proxy"];
/// The first two lead to the pods of the same names. The last has both, and one is ready at a time.
pub const NAMES: [&str; 3] = ["local", "remote", "changing"];
const CHANGING: usize = 2;
const WRITERS: usize = 4;

pub struct Stage {
    pub cluster: Cluster,
    /// On the ingress node, and on the other.
    pub pods: Vec<Pod>,
}

impl Stage {
    pub fn set(options: &Options) -> Result<Self> {
        progress("Starting a Kubernetes cluster of two nodes");
        let cluster = Cluster::start(2)?;
        for (name, node) in NAMES.iter().zip(&cluster.nodes) {
            cluster.apply("default", &manifests::pod(name, node.name()).to_string())?;
        }
        progress("Installing ulb");
        install(options, &cluster, &["agent.xdpMode=native"])?;
        let stage = Self { pods: cluster.wait_for_pods("default", "app=echo", 2)?, cluster };
        stage.balance().with_context(|| stage.cluster.ulb_logs())?;
        Ok(stage)
    }

    fn balance(&self) -> Result<()> {
        for (number, name) in NAMES.into_iter().enumerate() {
            let slice = match self.pods.get(number) {
                Some(pod) => objects::slice(name, &[Endpoint::of(pod, true)?]),
                None => self.changing_slice(0)?,
            };
            self.cluster.send("POST", SERVICES, &objects::node_port_service(name, number))?;
            self.cluster.send("POST", SLICES, &slice)?;
            self.cluster.send("POST", BALANCERS, &objects::balancer(name, vip(number)))?;
        }
        self.cluster.kubectl("wait udpbalancers --all --for=condition=Ready --timeout=90s")?;
        let host = self.client_host()?;
        for number in 0..NAMES.len() {
            for frontend in self.frontends(number, Port::Echo)? {
                Client::connect(&host, frontend.into())?
                    .wait_until_answered()
                    .with_context(|| format!("ask {frontend}"))?;
            }
        }
        Ok(())
    }

    fn changing_slice(&self, ready: usize) -> Result<Value> {
        let endpoints = self.pods.iter().enumerate().map(|(index, pod)| Endpoint::of(pod, index == ready));
        Ok(objects::slice(NAMES[CHANGING], &endpoints.collect::<Result<Vec<_>>>()?))
    }

    pub fn ingress(&self) -> &Node {
        &self.cluster.nodes[0]
    }

    /// The frontends of a Service, in the order of [`SYSTEMS`].
    pub fn frontends(&self, service: usize, port: Port) -> Result<[SocketAddrV4; 2]> {
        let IpAddr::V4(node) = self.ingress().addresses[0] else { bail!("the node has no IPv4 address") };
        Ok([SocketAddrV4::new(vip(service), port.number()), SocketAddrV4::new(node, port.node_port(service))])
    }

    /// A new host, whose packets arrive as from a cable: with their checksums finished.
    pub fn client_host(&self) -> Result<Outside> {
        let host = self.cluster.outside_host("client")?;
        host.interface("eth0").set_checksum_offload(false)?;
        host.route_through(self.ingress())?;
        Ok(host)
    }

    /// Makes many objects, several at a time.
    pub fn create(&self, collection: &str, objects: &[Value]) -> Result<()> {
        let write = |first| {
            let mut share = objects.iter().skip(first).step_by(WRITERS);
            share.try_for_each(|object| self.cluster.send("POST", collection, object))
        };
        std::thread::scope(|scope| {
            let writers: Vec<_> = (0..WRITERS).map(|first| scope.spawn(move || write(first))).collect();
            writers.into_iter().try_for_each(|writer| writer.join().expect("a writer does not panic"))
        })
    }
}

/// The processes of a program on a cluster's nodes, whose cgroups bear the lab's name.
pub fn processes(cluster: &Cluster, program: &str) -> Result<Vec<u32>> {
    let lab = cluster.lab().dir().file_name().unwrap_or_default().to_string_lossy();
    let mut processes = cpu::processes_named(program)?;
    processes.retain(|pid| {
        std::fs::read_to_string(format!("/proc/{pid}/cgroup")).is_ok_and(|cgroups| cgroups.contains(&*lab))
    });
    ensure!(!processes.is_empty(), "no {program} runs on the cluster");
    Ok(processes)
}

/// Installs the programs that are to be measured, with these chart values.
pub fn install(options: &Options, cluster: &Cluster, values: &[&str]) -> Result<()> {
    cluster.load_files(ULB_IMAGE, &[options.program("ulb-agent")?, options.program("ulb-operator")?])?;
    cluster.install_chart(&checkout().join("charts/ulb"), values)
}

fn vip(service: usize) -> Ipv4Addr {
    Ipv4Addr::new(203, 0, 113, 100 + service as u8)
}
