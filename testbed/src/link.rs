use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Result, ensure};

use crate::host::search_path;
use crate::{Host, wait_for};

/// A host's network interface.
#[derive(Clone)]
pub struct Interface {
    host: Host,
    name: String,
}

impl Interface {
    pub(crate) fn new(host: &Host, name: &str) -> Self {
        Self { host: host.clone(), name: name.to_owned() }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn host(&self) -> &Host {
        &self.host
    }

    /// Makes this interface and `peer` as the two ends of a veth pair, and brings them up.
    pub fn wire_to(&self, peer: &Interface) -> Result<()> {
        self.wire_with(&[], peer)
    }

    /// As [`Self::wire_to`], and gives this interface that index.
    pub fn wire_to_at(&self, index: u32, peer: &Interface) -> Result<()> {
        self.wire_with(&["index", &index.to_string()], peer)
    }

    fn wire_with(&self, options: &[&str], peer: &Interface) -> Result<()> {
        // With the machine's mounts, since a node's own /proc doesn't show the peer.
        let made = self.host.within(&["net"], || {
            Ok(Command::new("ip")
                .args(["link", "add", "name", &self.name])
                .args(options)
                .args(["type", "veth", "peer", "name", &peer.name])
                .args(["netns", &peer.host.namespace("net")])
                .env("PATH", search_path())
                .output()?)
        })?;
        ensure!(made.status.success(), "make {}: {}", self.name, String::from_utf8_lossy(&made.stderr));
        self.set("up")?;
        peer.set("up")?;
        self.wait_until_up()?;
        peer.wait_until_up()
    }

    /// Adds addresses such as `10.0.0.1/24` and `fd00::1/64`. They are usable at once.
    pub fn add_addresses(&self, addresses: &[&str]) -> Result<()> {
        addresses.iter().try_for_each(|address| {
            let flags = if address.contains(':') { "nodad" } else { "" };
            self.host.sh(&format!("ip address add {address} dev {} {flags}", self.name)).map(drop)
        })
    }

    /// Applies `ip link set` arguments, such as `down` or `mtu 1400`.
    pub fn set(&self, arguments: &str) -> Result<()> {
        self.host.sh(&format!("ip link set dev {} {arguments}", self.name)).map(drop)
    }

    /// With offload on, as a new veth has it, packets leave with unfinished checksums.
    pub fn set_checksum_offload(&self, on: bool) -> Result<()> {
        self.set_feature("tx", on)
    }

    /// Native XDP can send through a veth only if the other end has GRO on.
    pub fn set_gro(&self, on: bool) -> Result<()> {
        self.set_feature("gro", on)
    }

    pub fn mac(&self) -> Result<String> {
        let path = self.host.path(&format!("/sys/class/net/{}/address", self.name));
        Ok(std::fs::read_to_string(path)?.trim().to_owned())
    }

    fn set_feature(&self, feature: &str, on: bool) -> Result<()> {
        let state = if on { "on" } else { "off" };
        self.host.run(Command::new("ethtool").args(["-K", &self.name, feature, state])).map(drop)
    }

    fn wait_until_up(&self) -> Result<()> {
        wait_for(&format!("{} to come up on {}", self.name, self.host.name()), || {
            let link = self.host.run(Command::new("ip").args(["link", "show", "dev", &self.name]))?;
            ensure!(link.contains("state UP"), "{link}");
            Ok(())
        })
    }
}

/// A bridge in a host of its own.
pub struct Switch {
    host: Host,
    ports: AtomicUsize,
}

impl Switch {
    pub(crate) fn start(host: Host) -> Result<Self> {
        host.sh("sysctl -qw net.ipv6.conf.default.disable_ipv6=1
                 ip link add name bridge up type bridge mcast_snooping 0")?;
        Ok(Self { host, ports: AtomicUsize::new(0) })
    }

    /// Gives `host` an interface on this segment. Returns the switch's end of the cable, on which
    /// native XDP in `host` needs [`Interface::set_gro`].
    pub fn connect(&self, host: &Host, interface: &str, addresses: &[&str]) -> Result<Interface> {
        let port = self.host.interface(&format!("port{}", self.ports.fetch_add(1, Ordering::Relaxed)));
        let interface = host.interface(interface);
        port.wire_to(&interface)?;
        port.set("master bridge")?;
        self.host.interface("bridge").wait_until_up()?;
        interface.add_addresses(addresses)?;
        Ok(port)
    }

    pub fn host(&self) -> &Host {
        &self.host
    }
}
