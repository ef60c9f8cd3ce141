//! A range of ports, with affinity by address.

use std::net::{IpAddr, Ipv6Addr, SocketAddr, UdpSocket};
use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::Environment;
use crate::{Client, DEADLINE, EchoServer, Host};

/// As in `deploy/examples/games.yaml`. An echo backend has the first.
pub const PORTS: RangeInclusive<u16> = 10000..=19999;
pub const JUST_OUTSIDE: [u16; 2] = [*PORTS.start() - 1, *PORTS.end() + 1];

pub fn with_outside_servers(environment: &Environment) -> Result<()> {
    let _servers = environment.start(|host, _| EchoServer::start(host, host.name(), *PORTS.start()))?;
    environment.control.apply(&environment.balancer("games.yaml", "games")?)?;
    check(&environment.client, environment.sources[0], environment.vip, |name| {
        let server = environment.servers.iter().find(|server| server.host.name() == name);
        server.context("no such server")?.host.enter(open_ports)
    })
}

/// A socket on each port but the echo backend's, and on those just outside.
pub fn open_ports() -> Result<Vec<UdpSocket>> {
    let ports = (JUST_OUTSIDE[0]..=JUST_OUTSIDE[1]).filter(|port| port != PORTS.start());
    ports.map(|port| Ok(UdpSocket::bind((Ipv6Addr::UNSPECIFIED, port))?)).collect()
}

/// Each port leads to the same port of one backend, and back. Those just outside do not.
/// `open_ports_of` calls [`open_ports`] on the backend that it is given the name of.
pub fn check(
    client: &Host,
    source: IpAddr,
    vip: IpAddr,
    open_ports_of: impl Fn(&str) -> Result<Vec<UdpSocket>>,
) -> Result<()> {
    let first = Client::connect_from(client, (source, 0).into(), (vip, *PORTS.start()).into())?;
    let sockets = open_ports_of(&first.ask()?.server)?;
    let [below, within @ .., above] = sockets.as_slice() else { anyhow::bail!("too few sockets") };
    ensure!(within.len() + 1 == PORTS.len(), "{} ports are open", within.len());

    for port in JUST_OUTSIDE {
        client.udp_socket((source, 0).into())?.send_to(b"stray", (vip, port))?;
    }
    client.enter(|| {
        within.iter().try_for_each(|server| {
            let port = server.local_addr()?.port();
            exchange(source, (vip, port).into(), server).with_context(|| format!("port {port}"))
        })
    })?;
    for server in [below, above] {
        server.set_read_timeout(Some(Duration::from_millis(1)))?;
        ensure!(server.recv(&mut [0; 8]).is_err(), "{} was reached", server.local_addr()?);
    }
    Ok(())
}

fn exchange(source: IpAddr, frontend: SocketAddr, server: &UdpSocket) -> Result<()> {
    // Below the ephemeral ports, where a client's own port differs for each of the range's.
    let client = UdpSocket::bind((source, frontend.port() + 10000))?;
    client.connect(frontend)?;
    for socket in [&client, server] {
        socket.set_read_timeout(Some(DEADLINE))?;
    }
    client.send(b"ping")?;
    let (_, seen_as) = server.recv_from(&mut [0; 8]).context("nothing reached the backend")?;
    ensure!(seen_as.ip().to_canonical() == source, "the backend saw {seen_as}");
    server.send_to(b"pong", seen_as)?;
    client.recv(&mut [0; 8]).context("no answer came from that port").map(drop)
}
