//! TURN, with Debian's coturn as `deploy/examples/turn.yaml` starts it.

mod client;
mod message;

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

pub use self::client::{Allocation, wait_until_answering};
use self::client::{PASSWORD, USER};
use super::{Environment, Server, example, installed};
use crate::cluster::Tenant;
use crate::{DEADLINE, Host, Process};

pub const PORT: u16 = 3478;
const EXAMPLE: &str = "turn.yaml";
const IMAGE: &str = concat!("localhost/ulb-coturn:", env!("CARGO_PKG_VERSION"));
const ROUNDS: usize = 20;

/// The block of relay ports that has this one.
pub fn server_id_of(relay: SocketAddr) -> u16 {
    relay.port().wrapping_sub(20000) / 1000
}

/// Applies the example as it is, once the nodes have coturn.
pub fn deploy(tenant: &Tenant) -> Result<()> {
    tenant.cluster.load_files(IMAGE, &[installed("turnserver")?, installed("sh")?])?;
    tenant.apply(&example(EXAMPLE)?)
}

/// Two clients on each of the servers with these ids, in their order.
pub fn two_on_each(host: &Host, source: IpAddr, vip: IpAddr, server_ids: &[u16]) -> Result<Vec<Allocation>> {
    let mut kept = Vec::<Allocation>::new();
    // By chance, a hash takes more tries than this less than once in a billion runs.
    for _ in 0..30 * server_ids.len() {
        let new = Allocation::new(host, source, (vip, PORT).into())?;
        let id = server_id_of(new.relay);
        ensure!(new.relay.ip() == vip && server_ids.contains(&id), "a server advertised {}", new.relay);
        if kept.iter().filter(|it| server_id_of(it.relay) == id).count() < 2 {
            kept.push(new);
        }
        if kept.len() == 2 * server_ids.len() {
            kept.sort_by_key(|it| it.relay);
            return Ok(kept);
        }
    }
    anyhow::bail!("the clients got only {:?}", Vec::from_iter(kept.iter().map(|it| it.relay)))
}

/// All clients talk to one socket, which must see each at its advertised relay. On each server, one client sends
/// first, and the other hears first.
pub fn check_shared_peer(clients: &[Allocation], peer: &UdpSocket) -> Result<()> {
    let address = peer.local_addr()?;
    peer.set_read_timeout(Some(DEADLINE))?;
    clients.iter().try_for_each(|client| client.permit(address))?;
    for round in 0..ROUNDS {
        for (number, client) in clients.iter().enumerate() {
            let text = format!("{round} {number}").into_bytes();
            if (round + number) % 2 == 0 {
                peer.send_to(&text, client.relay)?;
                client.expect(&text, address)?;
                continue;
            }
            client.send_to(&text, address)?;
            let mut buffer = [0; 16];
            let (length, source) =
                peer.recv_from(&mut buffer).with_context(|| format!("nothing came from {}", client.relay))?;
            ensure!(source == client.relay && buffer[..length] == text, "{} came as {source}", client.relay);
        }
    }
    Ok(())
}

/// Each client sends to each other one's relay, on its own server and on the others.
pub fn check_relay_to_relay(clients: &[Allocation]) -> Result<()> {
    clients.iter().try_for_each(|client| client.permit(client.relay))?;
    for round in 0..ROUNDS / 4 {
        for (from, to) in clients.iter().flat_map(|from| clients.iter().map(move |to| (from, to))) {
            if from.relay != to.relay {
                let text = format!("{round} {} {}", from.relay, to.relay).into_bytes();
                from.send_to(&text, to.relay)?;
                to.expect(&text, from.relay)?;
            }
        }
    }
    Ok(())
}

pub fn with_outside_servers(environment: &Environment) -> Result<()> {
    let (client, sources, vip) = (&environment.client, &environment.sources, environment.vip);
    let start = |(server, id)| start_coturn(environment, server, id);
    let servers = environment.servers.iter().zip(1..).map(start).collect::<Result<Vec<_>>>()?;
    let check = || {
        for Server { host, address } in &environment.servers {
            wait_until_answering(host, (*address, PORT).into())?;
        }
        environment.control.apply(&environment.balancer(EXAMPLE, "turn")?)?;
        let clients = two_on_each(client, sources[0], vip, &[1, 2, 3])?;
        check_shared_peer(&clients, &client.udp_socket((sources[1], 0).into())?)?;
        check_relay_to_relay(&clients)
    };
    check().with_context(|| format!("the first coturn's log is:\n{}", servers[0].log()))
}

/// Runs the example's script. The peer has a private address, which needs an exception.
fn start_coturn(environment: &Environment, server: &Server, id: u8) -> Result<Process> {
    let is_the_set = |object: &Value| object["kind"] == "StatefulSet";
    let set = example(EXAMPLE)?.into_iter().find(is_the_set).context("there is no StatefulSet")?;
    let script =
        set["spec"]["template"]["spec"]["containers"][0]["command"][2].as_str().context("no script")?;
    installed("turnserver")?;
    let files = server.host.lab().dir().join(format!("coturn-{id}"));
    let mut command = Command::new("sh");
    command.args(["-c", script, "sh", "--relay-threads=1"]);
    command.arg(format!("--allowed-peer-ip={}", environment.sources[1]));
    command.args(["pidfile", "userdb"].map(|file| format!("--{file}={}.{file}", files.display())));
    command.envs(["VIP4", "VIP6"].map(|name| (name, environment.vip.to_string())));
    command.env("POD_IPS", server.address.to_string()).env("SERVER_ID", id.to_string());
    server.host.spawn(command.env("TURN_USER", format!("{USER}:{PASSWORD}")))
}
