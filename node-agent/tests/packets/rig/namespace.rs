//! A mount and a network namespace, in which the kernel has the scene's network.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};
use ulb_core::network::{Mac, Network};

use super::scene::{self, link_name};

/// On a BPF file system that only the thread that made the namespace, and its children, can see.
pub const PINS: &str = "/sys/fs/bpf/ulb";

pub struct Namespace {
    network: File,
    bpffs: File,
}

impl Namespace {
    /// Moves this thread into it.
    pub fn make() -> Self {
        unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWNET)
            .expect("the packet tests make namespaces and load BPF programs: run them as root");
        let none = None::<&str>;
        mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_PRIVATE, none).expect("making mounts private");
        mount(Some("bpf"), "/sys/fs/bpf", Some("bpf"), MsFlags::empty(), none).expect("mounting a bpffs");
        let mut ip = Command::new("ip")
            .args(["-batch", "-"])
            .stdin(Stdio::piped())
            .spawn()
            .expect("the packet tests need `ip`: install iproute2");
        ip.stdin.take().unwrap().write_all(commands(&scene::network()).join("\n").as_bytes()).unwrap();
        assert!(ip.wait().unwrap().success(), "`ip` could not build the test network");
        Self {
            network: File::open("/proc/thread-self/ns/net").unwrap(),
            bpffs: File::open("/sys/fs/bpf").unwrap(),
        }
    }

    /// [`PINS`], by a path that every thread can follow.
    pub fn pins(&self) -> PathBuf {
        format!("/proc/self/fd/{}/ulb", self.bpffs.as_raw_fd()).into()
    }

    /// Moves this thread into the network namespace.
    pub fn enter(&self) {
        setns(&self.network, CloneFlags::CLONE_NEWNET).expect("entering the test's network namespace");
    }

    pub fn set_forwarding(&self, on: bool) {
        self.enter();
        for switch in ["ipv4/ip_forward", "ipv6/conf/all/forwarding"] {
            fs::write(format!("/proc/sys/net/{switch}"), u8::from(on).to_string()).unwrap();
        }
    }
}

fn commands(network: &Network) -> Vec<String> {
    let spell = |mac: Mac| mac.map(|byte| format!("{byte:02x}")).join(":");
    let mut commands = vec!["link set lo up".to_owned()];
    for (ifindex, link) in &network.links {
        let (name, mac, mtu) = (&link.name, spell(link.mac.unwrap()), link.mtu);
        commands.extend([
            format!("link add {name} index {ifindex} address {mac} mtu {mtu} type veth peer name {name}-peer index 1{ifindex}"),
            format!("link set {name}-peer up"),
            format!("link set {name} up"),
        ]);
    }
    for (address, ifindex) in &network.addresses {
        let flags = if address.is_ipv6() { "nodad" } else { "" };
        commands.push(format!("address add {address} dev {} {flags}", link_name(*ifindex)));
    }
    // A gateway must be reachable before a route can name it.
    let mut routes: Vec<_> = network.routes.iter().collect();
    routes.sort_by_key(|(_, route)| route.and_then(|route| route.gateway));
    commands.extend(routes.into_iter().map(|(prefix, route)| match route {
        None => format!("route add blackhole {prefix}"),
        Some(route) => {
            let via = route.gateway.map_or(String::new(), |gateway| format!("via {gateway}"));
            format!("route add {prefix} {via} dev {}", link_name(route.ifindex))
        }
    }));
    commands.extend(network.neighbours.iter().map(|((ifindex, address), mac)| {
        format!("neighbour add {address} lladdr {} dev {} nud permanent", spell(*mac), link_name(*ifindex))
    }));
    commands.push(String::new());
    commands
}
