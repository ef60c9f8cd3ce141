//! A balancer between a gateway and a server, on links without checksum offload.

use std::net::{IpAddr, SocketAddr};
use std::os::unix::net::UnixDatagram;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use ulb_testbed::cluster::manifests;
use ulb_testbed::paths::{self, Check, Endpoint, Netns, PORTS, Path};
use ulb_testbed::{Client, Clients, Host, Interface, Lab, Process, Switch};

use crate::site::{agent, wait_until_ready};

const CLIENT: [&str; 2] = ["10.1.0.2", "fd01::2"];
/// For each family, a VIP that is routed to the balancer, and the balancer's own.
const VIPS: [[&str; 2]; 2] = [["203.0.113.10", "10.0.0.1"], ["2001:db8::10", "fd00::1"]];
pub const FLAGS: &str = "-f ulb.yaml --max-associations 10000";

pub struct Topology {
    /// The gateway is also the client, with an address that is not on the LAN.
    pub gateway: Host,
    pub balancer: Host,
    pub server: Host,
    pub lan: Switch,
    /// The server's addresses start with these.
    server_network: [&'static str; 2],
    mtu: usize,
}

impl Topology {
    /// Puts all hosts on one LAN, with the balancer on `eth0`.
    pub fn new() -> Result<Self> {
        Self::with_uplink(|topology| topology.plug(&topology.balancer, "eth0").map(|_| "eth0"))
    }

    /// `plug` puts the balancer on the LAN, and returns the interface that gets its addresses.
    pub fn with_uplink(plug: impl FnOnce(&Self) -> Result<&'static str>) -> Result<Self> {
        let lab = Lab::new()?;
        let topology = Self {
            gateway: lab.host("gateway")?,
            balancer: lab.host("balancer")?,
            server: lab.host("server")?,
            lan: lab.switch("lan")?,
            server_network: ["10.0.0.", "fd00::"],
            mtu: 1500,
        };
        for host in [&topology.gateway, &topology.server] {
            topology.plug(host, "eth0")?.set_checksum_offload(false)?;
        }
        let ([client4, client6], [[vip4, _], [vip6, _]]) = (CLIENT, VIPS);
        topology.gateway.sh(&format!(
            "{} ip address add {client4} dev lo; ip address add {client6} dev lo
             ip route add {vip4} via 10.0.0.1; ip route add {vip6} via fd00::1",
            join("eth0", topology.server_network, 100, None)
        ))?;
        topology.server.sh(&join("eth0", topology.server_network, 11, Some(1)))?;
        topology.address_uplink(plug(&topology)?)?;
        topology.write_manifest(json!({}))?;
        Ok(topology)
    }

    /// Returns the switch's end of the cable.
    pub fn plug(&self, host: &Host, interface: &str) -> Result<Interface> {
        let port = self.lan.connect(host, interface, &[])?;
        port.set_gro(true)?;
        Ok(port)
    }

    pub fn address_uplink(&self, interface: &str) -> Result<()> {
        self.balancer.sh(&join(interface, ["10.0.0.", "fd00::"], 1, Some(100))).map(drop)
    }

    /// XDP leaves a packet with an offloaded checksum to TC.
    pub fn send_without_offload(&self) -> Result<()> {
        [&self.gateway, &self.server]
            .iter()
            .try_for_each(|host| host.interface("eth0").set_checksum_offload(false))
    }

    /// Takes the server off the LAN, and gives it addresses that [`Self::reach_server_by`] leads to.
    pub fn move_server(&mut self) -> Result<()> {
        self.server_network = ["10.2.0.", "fd02::"];
        self.server
            .sh("ip address flush dev eth0 scope global; ip route flush all; ip -6 route del default")?;
        self.write_manifest(json!({}))
    }

    pub fn reach_server_by(&self, interface: &str) -> Result<()> {
        self.server.sh(&join("eth0", self.server_network, 11, Some(1)))?;
        self.balancer.sh(&join(interface, self.server_network, 1, None)).map(drop)
    }

    /// Raises the MTU of every link that exists so far.
    pub fn use_jumbo_frames(&mut self) -> Result<()> {
        self.mtu = 9000;
        let script =
            "for end in $(ls /sys/class/net | grep -E '^(eth|port)'); do ip link set $end mtu 9000; done";
        [self.lan.host(), &self.gateway, &self.balancer, &self.server]
            .iter()
            .try_for_each(|host| host.sh(script).map(drop))
    }

    fn servers(&self) -> [IpAddr; 2] {
        self.server_network.map(|network| address(&format!("{network}11")))
    }

    pub fn write_manifest(&self, mut fields: Value) -> Result<()> {
        fields["ports"] = PORTS.iter().map(|(port, to)| json!({"port": port, "backendPort": to})).collect();
        if fields["backends"].is_null() {
            fields["backends"] = json!({"static": self.servers().map(|address| json!({"address": address}))});
        }
        let vips: Vec<_> = VIPS.as_flattened().iter().map(|vip| address(vip)).collect();
        self.write(&manifests::balancer("echo", &vips, fields).to_string())
    }

    pub fn write(&self, manifests: &str) -> Result<()> {
        Ok(std::fs::write(self.balancer.lab().dir().join("ulb.yaml"), manifests)?)
    }

    pub fn spawn(&self, arguments: &str) -> Result<Process> {
        let folder = self.balancer.lab().dir();
        let mut command = agent(&format!("standalone {arguments} {FLAGS}"))?;
        self.balancer.spawn(command.current_dir(folder).env("NOTIFY_SOCKET", folder.join("notify")))
    }

    pub fn start(&self, arguments: &str) -> Result<Process> {
        let path = self.balancer.lab().dir().join("notify");
        let systemd = UnixDatagram::bind(&path)?;
        let mut agent = self.spawn(arguments)?;
        wait_until_ready(&mut agent, &systemd)?;
        std::fs::remove_file(path)?;
        Ok(agent)
    }

    /// What `ulb-agent status` says of the host.
    pub fn status(&self) -> Result<Value> {
        let mut status: Value = serde_json::from_str(&self.balancer.run(&mut agent("status -o json")?)?)?;
        Ok(status["nodes"][0].take())
    }

    /// The first of `doctor`'s findings of this check.
    pub fn finding(&self, check: &str) -> Result<Value> {
        let run = self.balancer.output(&mut agent("doctor -o json")?)?;
        let report: Value = serde_json::from_slice(&run.stdout).with_context(|| format!("{run:?}"))?;
        let mut findings = report["findings"].as_array().into_iter().flatten();
        findings.find(|finding| finding["check"] == check).cloned().with_context(|| report.to_string())
    }

    /// A kernel without TCX gets filters. A later one keeps those that an earlier agent has noted, as here.
    pub fn use_clsact_filters(&self) -> Result<()> {
        let script = "index=$(cat /sys/class/net/eth0/ifindex); mkdir -p /sys/fs/bpf/ulb/links
            cd /sys/fs/bpf/ulb/links; mkdir filter-uplink-in-$index filter-uplink-out-$index";
        self.balancer.sh(script).map(drop)
    }

    /// The XDP mode of an uplink, and the reason for it.
    pub fn xdp_of(&self, interface: &str) -> Result<(String, String)> {
        let status = self.status()?;
        let uplink = status["uplinks"].as_array().into_iter().flatten().find(|it| it["name"] == interface);
        let uplink = uplink.with_context(|| format!("{interface} is no uplink: {status}"))?;
        let text = |field: &str| uplink[field].as_str().unwrap_or_default().to_owned();
        Ok((text("xdpMode"), text("reason")))
    }

    /// A client of each family, of the routed VIP.
    pub fn clients(&self) -> Result<Clients> {
        let client = |family: usize| self.client(family, (address(VIPS[family][0]), PORTS[0].0).into());
        (0..2).map(client).collect()
    }

    /// Waits until probes of both families are answered, and then sends once from each of `clients`.
    pub fn check_recovery(&self, clients: &Clients) -> Result<()> {
        self.clients()?.wait_until_answered()?;
        clients.servers().map(drop)
    }

    pub fn client(&self, family: usize, target: SocketAddr) -> Result<Client> {
        Client::connect_from(&self.gateway, (address(CLIENT[family]), 0).into(), target)
    }

    /// The path of each family, through the routed VIP.
    pub fn paths(&self, offload: bool) -> [Path<'_>; 2] {
        [0, 1].map(|family| Path {
            client: Endpoint { netns: Netns::Host(&self.gateway), address: address(CLIENT[family]) },
            vips: VIPS[family].map(address),
            ingress_node: &self.balancer,
            backend_node: &self.balancer,
            backend: Endpoint { netns: Netns::Host(&self.server), address: self.servers()[family] },
            gateway: &self.gateway,
            mtu: self.mtu,
            offload,
            proxy_protocol: false,
            snat: false,
        })
    }

    pub fn failures(&self, offload: bool, checks: &[&[Check]]) -> Result<Vec<String>> {
        let [ipv4, ipv6] = self.paths(offload);
        Ok([ipv4.failures(checks)?, ipv6.failures(checks)?].concat())
    }

    pub fn check(&self, checks: &[&[Check]]) -> Result<()> {
        paths::ensure_no_failures(&self.failures(false, checks)?)
    }
}

pub fn address(text: &str) -> IpAddr {
    text.parse().expect("an address")
}

/// The commands that give an interface its number on a network, and perhaps a default route.
fn join(interface: &str, [ipv4, ipv6]: [&str; 2], number: u8, gateway: Option<u8>) -> String {
    let routes =
        gateway.map(|it| format!("route add default via {ipv4}{it}\nroute add default via {ipv6}{it}\n"));
    format!(
        "ip -batch - <<END
address add {ipv4}{number}/24 dev {interface}
address add {ipv6}{number}/64 dev {interface} nodad
{}END
sysctl -qw net/ipv4/conf/all/accept_redirects=0 net/ipv4/conf/{interface}/accept_redirects=0 \
           net/ipv6/conf/{interface}/accept_redirects=0\n",
        routes.unwrap_or_default()
    )
}
