//! Which nodes take part, and which paths are tried.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Result, bail, ensure};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use ulb_crds::UdpBalancerStatus;
pub use ulb_verbs::check::Family;
use ulb_verbs::check::{Probe, SkippedNode};

use crate::cli::Announce;

/// Of three nodes, one is always neither a path's ingress node nor its pod's.
const SENDERS: usize = 3;
/// Up to this many nodes, every pair is tried. With more, an ingress node sends to its own pod and the next's.
const ALL_PAIRS: usize = 4;
pub const HOSTNAME: &str = "kubernetes.io/hostname";

#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    pub name: String,
    /// The value of its label [`HOSTNAME`], which need not be its name.
    pub hostname: String,
    pub addresses: Vec<IpAddr>,
}

pub struct Fleet {
    /// Each gets an echo pod, whose server id is the node's index.
    pub targets: Vec<Member>,
    /// Each gets a sender pod.
    pub senders: Vec<Member>,
    /// How the VIP is announced. `None` if the nodes' own addresses are used.
    announce: Option<Announce>,
}

impl Fleet {
    /// `chosen` is empty for all nodes.
    pub fn new(
        nodes: &[Node],
        has_agent: impl Fn(&str) -> bool,
        chosen: &[String],
        skipped: &mut Vec<SkippedNode>,
    ) -> Result<Self> {
        let is_chosen = |name: &String| chosen.is_empty() || chosen.contains(name);
        if let Some(name) = chosen.iter().find(|name| nodes.iter().all(|node| node.name_any() != **name)) {
            bail!("there is no node {name:?}: `kubectl get nodes` lists them");
        }
        let mut members = Vec::new();
        for node in nodes {
            let (name, status) = (node.name_any(), node.status.clone().unwrap_or_default());
            let reason = if !has_agent(&name) {
                "no agent is there"
            } else if !status.conditions.iter().flatten().any(|it| it.type_ == "Ready" && it.status == "True")
            {
                "the node is not Ready"
            } else {
                let addresses = status.addresses.iter().flatten().filter_map(|it| it.address.parse().ok());
                let hostname = node.labels().get(HOSTNAME).unwrap_or(&name).clone();
                members.push(Member { name, hostname, addresses: addresses.collect() });
                continue;
            };
            ensure!(!chosen.contains(&name), "can't check {name}: {reason}");
            skipped.extend(chosen.is_empty().then(|| SkippedNode { node: name, reason: reason.into() }));
        }
        ensure!(!members.is_empty(), "no Ready node has an agent: see `kubectl ulb doctor`");
        let (targets, others): (Vec<_>, Vec<_>) = members.into_iter().partition(|it| is_chosen(&it.name));
        Ok(Self {
            senders: others.iter().chain(&targets).take(SENDERS).cloned().collect(),
            targets,
            announce: None,
        })
    }

    /// Each ingress node of a routed VIP takes its own pods' datagrams, so the senders must be on those nodes.
    pub fn with_vip(mut self, announce: Option<Announce>) -> Self {
        self.announce = announce;
        if self.is_routed() {
            self.senders = self.targets.iter().take(SENDERS).cloned().collect();
        }
        self
    }

    fn is_routed(&self) -> bool {
        matches!(self.announce, Some(Announce::Bgp | Announce::Route))
    }

    /// Each ingress node has a balancer to itself. It is then its clients' home, and no third node lies on a path.
    /// A VIP has one balancer.
    pub fn balancers(&self) -> Vec<Balancer> {
        let count = self.targets.len();
        if self.announce.is_some() {
            return vec![Balancer { ingress: None, pods: (0..count).collect() }];
        }
        let pods =
            |index| if count <= ALL_PAIRS { (0..count).collect() } else { vec![index, (index + 1) % count] };
        (0..count).map(|index| Balancer { ingress: Some(index), pods: pods(index) }).collect()
    }

    /// Each pod's role, index and node.
    pub fn pods(&self) -> impl Iterator<Item = (Role, usize, &str)> {
        let roles = [(Role::Echo, &self.targets), (Role::Sender, &self.senders)].into_iter();
        roles.flat_map(|(role, nodes)| {
            nodes.iter().enumerate().map(move |(index, it)| (role, index, &*it.name))
        })
    }
}

/// Its numbers are indexes of [`Fleet::targets`].
pub struct Balancer {
    /// `None` for the node that comes to announce it, or the sender's if it is routed.
    pub ingress: Option<usize>,
    pub pods: Vec<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Echo,
    Sender,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ReadyPod {
    pub name: String,
    pub addresses: Vec<IpAddr>,
}

/// Each pod by its role and its node's name, or why it did not start.
pub type Pods = HashMap<(Role, String), Result<ReadyPod, String>>;

#[derive(Clone, Debug)]
pub struct Path {
    pub ingress: String,
    pub pod_node: String,
    pub pod: Option<ReadyPod>,
    /// The index of its balancer.
    pub balancer: usize,
    pub sender: Option<(Member, ReadyPod)>,
    pub probe: Probe,
    /// Why nothing is sent.
    pub obstacle: Option<String>,
}

pub fn paths<'a>(
    fleet: &Fleet,
    pods: &Pods,
    balancers: impl Iterator<Item = (&'a Balancer, &'a UdpBalancerStatus)>,
    families: &[Family],
    port: u16,
) -> Vec<Path> {
    let pod = |role, node: &Member| {
        let started =
            pods.get(&(role, node.name.clone())).cloned().unwrap_or_else(|| Err("it is gone".into()));
        let what = if role == Role::Echo { "echo" } else { "sender" };
        started.map_err(|why| format!("The {what} pod on {} did not start: {why}.", node.name))
    };
    let mut paths = Vec::new();
    for (number, (balancer, status)) in balancers.enumerate() {
        let own = balancer.ingress.map(|index| &fleet.targets[index].name);
        let fixed = own.or(status.announcing_node.as_ref());
        for &index in &balancer.pods {
            let node = &fleet.targets[index];
            let echo = pod(Role::Echo, node);
            let senders = fleet.senders.iter().map(|sender| (sender, pod(Role::Sender, sender)));
            let sender =
                senders.min_by_key(|(it, pod)| (pod.is_err(), Some(&it.name) == fixed, it.name == node.name));
            let of_sender = sender.as_ref().map(|(it, _)| &it.name).filter(|_| fleet.is_routed());
            let Some(ingress) = fixed.or(of_sender).cloned() else { continue };
            let sender = sender.map(|(sender, pod)| pod.map(|pod| (sender.clone(), pod)));
            let vips = status.addresses.iter().filter_map(|address| address.parse().ok());
            for vip in vips.filter(|vip| families.contains(&Family::of(*vip))) {
                paths.push(Path {
                    ingress: ingress.clone(),
                    pod_node: node.name.clone(),
                    pod: echo.clone().ok(),
                    balancer: number,
                    sender: sender.clone().and_then(Result::ok),
                    probe: Probe {
                        path: paths.len() as u32,
                        to: SocketAddr::new(vip, port),
                        server_id: index as u16,
                    },
                    obstacle: echo.clone().err().or_else(|| sender.clone()?.err()),
                });
            }
        }
    }
    paths
}
