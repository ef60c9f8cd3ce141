//! A balancer with one interface and IP forwarding off, three servers, and clients behind a gateway.

use std::net::{IpAddr, SocketAddr};
use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};
use ulb_testbed::{
    Client, Clients, EchoServer, Host, Interface, Lab, Process, Switch, Undo, program, wait_for,
};

pub const PORT: u16 = 5683;
pub const SERVERS: [&str; 3] = ["a", "b", "c"];

#[derive(Clone, Copy)]
pub struct Variant {
    pub ipv6: bool,
    pub xdp_mode: &'static str,
    /// With checksum offload, checksums are partial, and packets go by TC rather than XDP.
    pub offload: bool,
}

macro_rules! variants {
    ($($name:ident: $ipv6:literal, $xdp_mode:literal, $offload:literal;)+) => {
        impl Variant {
            $(pub fn $name() -> Self {
                Self { ipv6: $ipv6, xdp_mode: $xdp_mode, offload: $offload }
            })+
        }
    };
}

variants! {
    v4_native: false, "native", false;
    v6_native: true, "native", false;
    v4_generic: false, "generic", false;
    v6_generic: true, "generic", false;
    v4_no_xdp: false, "off", false;
    v6_no_xdp: true, "off", false;
    v4_offload: false, "auto", true;
    v6_offload: true, "auto", true;
}

pub struct Server {
    pub host: Host,
    pub address: IpAddr,
    pub echo: EchoServer,
}

pub struct Site {
    pub variant: Variant,
    /// The clients' host, which is also the balancer's gateway.
    /// The clients have an address that is not on the LAN.
    pub outside: Host,
    pub balancer: Host,
    pub servers: Vec<Server>,
    pub lan: Switch,
}

impl Site {
    pub fn new(variant: Variant) -> Result<Self> {
        let lab = Lab::new()?;
        let (outside, balancer, lan) = (lab.host("outside")?, lab.host("balancer")?, lab.switch("lan")?);
        let mut site = Self { variant, outside, balancer, servers: Vec::new(), lan };
        site.plug(&site.outside, 100)?;
        site.plug(&site.balancer, 1)?;
        site.outside.interface("lo").add_addresses(&[if variant.ipv6 {
            "fd01::2/128"
        } else {
            "10.1.0.2/32"
        }])?;
        site.balancer.sh("ip route add default via 10.0.0.100; ip route add default via fd00::100")?;
        for (number, name) in (11..).zip(SERVERS) {
            let host = lab.host(name)?;
            site.plug(&host, number)?;
            host.sh("ip route add default via 10.0.0.1; ip route add default via fd00::1")?;
            let echo = EchoServer::start(&host, name, PORT)?;
            site.servers.push(Server { host, address: site.on_lan(number), echo });
        }
        Ok(site)
    }

    pub fn plug(&self, host: &Host, number: u8) -> Result<Interface> {
        let addresses = [format!("10.0.0.{number}/24"), format!("fd00::{number}/64")];
        let port = self.lan.connect(host, "eth0", &addresses.each_ref().map(String::as_str))?;
        if !self.variant.offload {
            host.interface("eth0").set_checksum_offload(false)?;
            port.set_gro(true)?;
        }
        Ok(port)
    }

    /// The address of the variant's family.
    pub fn either(&self, ipv4: &str, ipv6: &str) -> IpAddr {
        (if self.variant.ipv6 { ipv6 } else { ipv4 }).parse().expect("an address")
    }

    pub fn on_lan(&self, number: u8) -> IpAddr {
        self.either(&format!("10.0.0.{number}"), &format!("fd00::{number}"))
    }

    /// The balancer's own address.
    pub fn vip(&self) -> SocketAddr {
        (self.on_lan(1), PORT).into()
    }

    pub fn client_of(&self, target: SocketAddr) -> Result<Client> {
        Client::connect_from(&self.outside, (self.either("10.1.0.2", "fd01::2"), 0).into(), target)
    }

    pub fn client(&self) -> Result<Client> {
        self.client_of(self.vip())
    }

    pub fn clients(&self, count: usize) -> Result<Clients> {
        (0..count).map(|_| self.client()).collect()
    }

    /// The addresses of the servers with these one-letter names, each followed by `separator`.
    pub fn addresses(&self, names: &str, separator: &str) -> String {
        let address = |name| self.servers[usize::from(name - b'a')].address.to_string() + separator;
        names.bytes().map(address).collect()
    }

    /// sbulb's command line for these servers.
    pub fn flags(&self, servers: &str) -> String {
        format!("eth0 -vs {} -rs {} -p {PORT}", self.vip().ip(), self.addresses(servers, " "))
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.balancer.lab().dir().join(name)
    }

    pub fn command(&self, flags: &str) -> Result<Command> {
        let mut command = agent(&format!("standalone {flags} --xdp-mode {}", self.variant.xdp_mode))?;
        command.current_dir(self.file(""));
        Ok(command)
    }

    pub fn start(&self, flags: &str) -> Result<Process> {
        self.start_command(&mut self.command(flags)?)
    }

    /// Returns once the agent has told systemd that it is ready.
    pub fn start_command(&self, command: &mut Command) -> Result<Process> {
        self.start_on(&self.balancer, command)
    }

    pub fn start_on(&self, host: &Host, command: &mut Command) -> Result<Process> {
        let path = self.file(&format!("notify-{}", host.name()));
        let systemd = UnixDatagram::bind(&path)?;
        let mut agent = host.spawn(command.env("NOTIFY_SOCKET", &path))?;
        wait_until_ready(&mut agent, &systemd)?;
        std::fs::remove_file(path)?;
        Ok(agent)
    }
}

/// A command for `ulb-agent`, with an empty `PATH` to show that it needs no other program.
pub fn agent(arguments: &str) -> Result<Command> {
    let mut command = Command::new(program("ulb-agent")?);
    command.args(arguments.split_whitespace()).env_clear().env("PATH", "/nonexistent");
    command.env("TMPDIR", std::env::temp_dir());
    Ok(command)
}

pub fn wait_until_ready(agent: &mut Process, systemd: &UnixDatagram) -> Result<()> {
    systemd.set_nonblocking(true)?;
    let mut message = [0; 64];
    let length = wait_for("READY=1", || match systemd.recv(&mut message) {
        Ok(length) => Ok(length),
        Err(_) if agent.is_running() => bail!("{}", agent.log()),
        Err(_) => Ok(0),
    })?;
    ensure!(&message[..length] == b"READY=1", "the agent did not get ready:\n{}", agent.log());
    Ok(())
}

/// The server of each client, as a string of names. Each sends one datagram, which must not be lost.
pub fn served_by(clients: &[Client]) -> Result<String> {
    clients.iter().map(Client::server).collect()
}

pub fn quick_health_check() -> Value {
    json!({"protocol": "Custom", "send": "?", "interval": "500ms", "failureThreshold": 3})
}

/// Makes a server's host drop what comes to its port.
pub fn silence(host: &Host) -> Result<Undo> {
    host.sh(&format!("nft 'table inet silence {{ chain input {{ type filter hook input priority 0; udp dport {PORT} drop; }}; }}'"))?;
    Ok(host.undo_with("nft delete table inet silence"))
}
