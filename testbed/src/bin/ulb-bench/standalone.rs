//! What the parts without a cluster share: one VIP, two servers, and the agent in native XDP.

use std::net::{IpAddr, Ipv4Addr, SocketAddrV4};
use std::os::unix::net::UnixDatagram;
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use ulb_testbed::cluster::manifests;
use ulb_testbed::{DEADLINE, Host, Interface, Lab, Process};

use crate::options::Options;

/// The balancer's own address.
pub const VIP: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(10, 0, 0, 1), 5683);
pub const SERVERS: [Ipv4Addr; 2] = [Ipv4Addr::new(10, 0, 0, 11), Ipv4Addr::new(10, 0, 0, 12)];
pub const CAPACITY: u32 = 1 << 20;

/// A host that plays the clients and both servers, and the balancer's, with one cable between them.
pub fn wire(lab: &Lab) -> Result<(Host, Host)> {
    wire_at(lab, &format!("{}/24", VIP.ip()))
}

/// The same, for a balancer with another address than the VIP.
pub fn wire_at(lab: &Lab, address: &str) -> Result<(Host, Host)> {
    let (world, balancer) = (lab.host("world")?, lab.host("balancer")?);
    let (far, near) = (world.interface("eth0"), balancer.interface("eth0"));
    far.wire_to(&near)?;
    let [first, second] = SERVERS;
    far.add_addresses(&["10.0.0.100/24", &format!("{first}/24"), &format!("{second}/24")])?;
    near.add_addresses(&[address])?;
    balancer.sh("ip route add default via 10.0.0.100")?;
    Ok((world, balancer))
}

/// Tells `near`'s host that these servers are at `far`, so that no packet has to wait for that.
pub fn resolve(servers: &[IpAddr], near: &Interface, far: &Interface) -> Result<()> {
    servers.iter().try_for_each(|server| {
        near.host()
            .sh(&format!("ip neighbour replace {server} lladdr {} dev {}", far.mac()?, near.name()))
            .map(drop)
    })
}

/// Returns once it forwards on `eth0`.
pub fn start_agent(options: &Options, host: &Host, more_flags: &str) -> Result<Process> {
    let ([first, second], vip, port) = (SERVERS, VIP.ip(), VIP.port());
    start_with(options, host, &format!("-vs {vip} -rs {first} {second} -p {port} {more_flags}"))
}

/// The same balancer, with SNAT.
pub fn start_agent_with_snat(options: &Options, host: &Host) -> Result<Process> {
    start_with_fields(options, host, json!({"snat": {"addresses": ["10.0.0.200/30"]}}))
}

/// The same balancer, which learns WireGuard's ids.
pub fn start_agent_learning_ids(options: &Options, host: &Host) -> Result<Process> {
    start_with_fields(options, host, json!({"connectionId": {"wireGuard": {}}}))
}

fn start_with_fields(options: &Options, host: &Host, mut fields: Value) -> Result<Process> {
    (fields["ports"], fields["algorithm"]) = (json!([{"port": VIP.port()}]), json!("RoundRobin"));
    fields["backends"] = json!({"static": SERVERS.map(|address| json!({"address": address}))});
    start_agent_with_spec(options, host, fields)
}

/// A balancer on the VIP's address, with these fields in its spec.
pub fn start_agent_with_spec(options: &Options, host: &Host, fields: Value) -> Result<Process> {
    let file = host.lab().dir().join("balancer.json");
    std::fs::write(&file, manifests::balancer("bench", &[(*VIP.ip()).into()], fields).to_string())?;
    start_with(options, host, &format!("-f {}", file.display()))
}

pub fn start_with(options: &Options, host: &Host, flags: &str) -> Result<Process> {
    let path = host.lab().dir().join(format!("notify-{}", host.pid()));
    let notices = UnixDatagram::bind(&path)?;
    notices.set_read_timeout(Some(DEADLINE))?;
    let flags = format!("eth0 --xdp-mode native -ma {CAPACITY} {flags}");
    let mut command = Command::new(options.program("ulb-agent")?);
    let agent =
        host.spawn(command.arg("standalone").args(flags.split_whitespace()).env("NOTIFY_SOCKET", &path))?;
    notices.recv(&mut [0; 64]).with_context(|| format!("the agent did not get ready:\n{}", agent.log()))?;
    std::fs::remove_file(path)?;
    Ok(agent)
}
