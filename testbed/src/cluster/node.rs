use std::fs::File;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, setns};
use serde_json::{Value, json};

use super::addresses::{self, Addresses, PODS};
use super::{ECHO_IMAGE, Layout, Outside, Pod, fabric, script};
use crate::tether::Tether;
use crate::{Capture, Host, Interface, Lab, Process, Switch, wait_for};

/// The node's end of the veth that all pods share under [`PodNetwork::RedirectedWithoutVeths`](super::PodNetwork).
const SHARED_VETH: &str = "datapath";

/// A host that runs containerd, kubelet and kube-proxy. Its uplink is `eth0`.
pub struct Node {
    programs: Option<Process>,
    pub host: Host,
    pub addresses: Addresses,
    /// The switch's end of its uplink.
    pub port: Interface,
    pub(super) index: u16,
    pub(super) pod_ranges: [String; 2],
    cgroup: Cgroup,
}

impl Node {
    pub(super) fn plug_in(lab: &Lab, switch: &Switch, index: u16, mtu: u16) -> Result<Self> {
        let host = lab.host(&format!("node{}", index + 1))?;
        let addresses = addresses::on_segment(addresses::FIRST_NODE + index);
        let port = addresses::plug_in(switch, &host, addresses, mtu)?;
        // Native XDP can then send through the uplink.
        port.set_gro(true)?;
        addresses::route(&host, ["default"; 2], addresses::on_segment(addresses::CONTROL))?;
        Self::new(host, index, addresses, port)
    }

    /// A node of [`Network::Routed`](super::Network::Routed).
    pub(super) fn wire_to(lab: &Lab, routers: &[Outside], index: u16) -> Result<Self> {
        let host = lab.host(&format!("node{}", index + 1))?;
        let (addresses, port) = fabric::plug_in(&host, index, routers)?;
        Self::new(host, index, addresses, port)
    }

    fn new(host: Host, index: u16, addresses: Addresses, port: Interface) -> Result<Self> {
        host.enable_forwarding()?;
        let (pod_ranges, cgroup) = (addresses::pod_ranges(index + 1), Cgroup::create(&host)?);
        Ok(Self { programs: None, host, addresses, port, index, pod_ranges, cgroup })
    }

    /// The Node object. It is made ahead of kubelet, to fix its pod ranges.
    pub(super) fn manifest(&self) -> Value {
        json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": self.name()},
               "spec": {"podCIDR": self.pod_ranges[0], "podCIDRs": self.pod_ranges}})
    }

    pub(super) fn boot(&mut self, layout: &Layout) -> Result<()> {
        // The host can't see the machine's cgroups, so it joins through a file opened here.
        let members = File::options().write(true).open(self.cgroup.path.join("cgroup.procs"))?;
        let join = r#"echo 0 >&0 && exec unshare --cgroup bash -c "$0" </dev/null"#;
        let mut command = script(self.lab(), layout, join);
        command.arg(include_str!("node.sh")).stdin(members);
        command.env("NODE", self.name()).env("SANDBOX_IMAGE", ECHO_IMAGE);
        command.env("CNI_CONFIG", layout.cni_config(&self.pod_ranges).to_string());
        command.env("REDIRECT_PLUGIN", include_str!("redirect.sh"));
        command.env("PROXY_MODE", format!("{:?}", layout.proxy_mode).to_lowercase());
        let [ipv4, ipv6] = self.addresses;
        command.env("ADDRESSES", if layout.ipv6_nodes { ipv6.to_string() } else { format!("{ipv4},{ipv6}") });
        for (index, family) in ["4", "6"].into_iter().enumerate() {
            command.env(format!("PODS{family}"), &self.pod_ranges[index]);
            command.env(format!("ALL_PODS{family}"), PODS[index]);
        }
        self.programs = Some(self.spawn_with_input(&mut command)?);
        // Until its own /run is mounted, the host would see a containerd of the machine's.
        wait_for(&format!("containerd on {}", self.name()), || {
            Ok(std::fs::metadata(self.path("/run/node/kube-proxy.yaml"))
                .and_then(|_| std::fs::metadata(self.path("/run/containerd/containerd.sock")))?)
        })
        .map(drop)
    }

    pub(super) fn halt(&mut self) -> Result<()> {
        std::fs::write(self.cgroup.path.join("cgroup.kill"), "1")?;
        self.programs = None;
        Ok(())
    }

    pub(super) fn load_image(&self, archive: &Path) -> Result<()> {
        let mut import = Command::new("ctr");
        import.args([
            "--timeout=80s",
            "--connect-timeout=60s",
            "--namespace=k8s.io",
            "images",
            "import",
            "-",
        ]);
        self.run(import.stdin(File::open(archive).with_context(|| format!("open {}", archive.display()))?))
            .map(drop)
    }

    /// Sends SIGKILL to the containers of one of this node's pods.
    pub fn kill(&self, pod: &Pod) -> Result<()> {
        self.signal(pod, crate::Signal::SIGKILL)
    }

    pub fn signal(&self, pod: &Pod, signal: crate::Signal) -> Result<()> {
        let containers = r#"labels."io.cri-containerd.kind"==container"#;
        self.sh(&format!(
            r#"export CONTAINERD_NAMESPACE=k8s.io
            ctr containers list --quiet '{containers},labels."io.kubernetes.pod.uid"=={}' >/run/node/of-pod
            running=$(ctr tasks list --quiet | grep -Ff /run/node/of-pod)
            for id in $running; do ctr tasks kill --signal {signal} "$id"; done"#,
            pod.uid
        ))
        .map(drop)
    }

    /// Makes the node's next pod get the addresses that `pod`, which is gone, had.
    pub fn reuse_addresses_of(&self, pod: &Pod) -> Result<()> {
        let leases = self.path("/var/lib/cni/networks/pods");
        for (range, address) in pod.addresses.iter().enumerate() {
            wait_for(&format!("{address} to be free"), || {
                (!leases.join(address.to_string()).exists()).then_some(()).context("it is taken")
            })?;
            // The kernel would send to the old pod's MAC address for up to a minute, with or without ulb.
            self.sh(&format!("ip neighbour flush to {address}"))?;
            // The host-local plugin takes the first free address after the one that it gave last.
            let previous: IpAddr = match address {
                IpAddr::V4(address) => Ipv4Addr::from_bits(address.to_bits() - 1).into(),
                IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() - 1).into(),
            };
            std::fs::write(leases.join(format!("last_reserved_ip.{range}")), previous.to_string())?;
        }
        Ok(())
    }

    /// This node's end of a pod's veth.
    pub fn veth_of(&self, pod: &Pod) -> Result<crate::Interface> {
        Ok(self.interface(&self.veth_and_netns(pod)?.0))
    }

    /// Records what one of this node's pods sends and receives. From now on the node finishes every
    /// checksum on the way to that pod, as a real cable would have it, so that they can be judged.
    pub fn capture(&self, pod: &Pod) -> Result<Capture> {
        let (veth, _) = self.veth_and_netns(pod)?;
        self.interface(&veth).set_checksum_offload(false)?;
        self.enter_pod(pod, Capture::start_here)
    }

    /// Calls `work` on a thread that has the network of one of this node's pods.
    pub fn enter_pod<T: Send>(&self, pod: &Pod, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        let (_, namespace) = self.veth_and_netns(pod)?;
        self.enter(|| {
            setns(File::open(namespace)?, CloneFlags::CLONE_NEWNET)?;
            work()
        })
    }

    /// Whether the pod has an IPv6 or dual-stack UDP socket, which is the last that each test server binds.
    pub(super) fn is_listening(&self, pod: &Pod) -> Result<bool> {
        let (namespace, port) = match pod.host_network_port {
            Some(port) => (File::open(self.namespace("net"))?, format!(":{port:04X} ")),
            None => {
                let (_, path) = self.veth_and_netns(pod)?;
                (self.enter(|| Ok(File::open(path)?))?, String::new())
            }
        };
        // The thread keeps the machine's mounts, because the node's /proc does not show it.
        self.within(&[], || {
            setns(namespace, CloneFlags::CLONE_NEWNET)?;
            let sockets = std::fs::read_to_string("/proc/thread-self/net/udp6")?;
            Ok(sockets.lines().skip(1).any(|socket| socket.contains(&port)))
        })
    }

    pub(crate) fn has_veth_of(&self, pod: &Pod) -> bool {
        self.veth_and_netns(pod).is_ok_and(|(veth, _)| veth != SHARED_VETH)
    }

    /// Whether containerd runs the containers that the pod's status names.
    pub(super) fn runs(&self, pod: &Pod) -> Result<bool> {
        let tasks = self.sh("ctr --namespace k8s.io tasks list --quiet")?;
        Ok(!pod.containers.is_empty() && pod.containers.iter().all(|id| tasks.contains(id)))
    }

    /// The node's end of a pod's veth, and the pod's network namespace, from what CNI recorded. A pod that has
    /// no veth gets [`SHARED_VETH`].
    pub(super) fn veth_and_netns(&self, pod: &Pod) -> Result<(String, String)> {
        let of_this_pod = |file: PathBuf| {
            let record: Value = serde_json::from_slice(&std::fs::read(file).ok()?).ok()?;
            let is_its_own = record["cniArgs"].as_array()?.contains(&json!(["K8S_POD_UID", pod.uid]));
            // The pod's loopback has a record too, and either may be written first.
            (is_its_own && record["ifName"] != "lo").then_some(())?;
            let interfaces = record["result"]["interfaces"].as_array()?;
            let names = interfaces.iter().filter_map(|interface| interface["name"].as_str());
            let veth = names.into_iter().find(|name| name.starts_with("veth")).unwrap_or(SHARED_VETH);
            let namespace = interfaces.iter().find_map(|interface| interface["sandbox"].as_str())?;
            Some((veth.to_owned(), namespace.to_owned()))
        };
        let records = std::fs::read_dir(self.path("/var/lib/cni/results"))?;
        (records.flatten().find_map(|record| of_this_pod(record.path())))
            .with_context(|| format!("{} has no network on {}", pod.name, self.name()))
    }
}

impl Deref for Node {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

/// A node's subtree of the machine's cgroups.
struct Cgroup {
    path: PathBuf,
    _remover: Tether,
}

impl Cgroup {
    fn create(host: &Host) -> Result<Self> {
        let mounts = std::fs::read_to_string("/proc/self/mounts")?;
        let root = (mounts.lines().map(|line| line.split(' ').collect::<Vec<_>>()))
            .find_map(|fields| (fields.get(2) == Some(&"cgroup2")).then(|| PathBuf::from(fields[1])))
            .context("the lab's nodes need cgroup2, and it is not mounted")?;
        let lab = host.lab().dir().file_name().unwrap_or_default();
        let path = root.join(format!("{}-{}-{}", lab.display(), host.name(), host.pid()));
        // A cgroup can be removed only once its processes are gone.
        let remove = r#"echo 1 >"$1/cgroup.kill"
            for _ in $(seq 300); do find "$1" -depth -type d -delete 2>/dev/null && break; sleep 0.1; done"#;
        let remover = Tether::finally(remove, &path)?;
        std::fs::create_dir(&path).with_context(|| format!("create {}", path.display()))?;
        Ok(Self { path, _remover: remover })
    }
}
