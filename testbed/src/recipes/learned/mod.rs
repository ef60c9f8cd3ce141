//! Servers that know nothing of ulb, and clients whose NAT gives them new addresses.

mod nat;
pub mod wireguard;

use std::any::Any;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use self::nat::Nat;
use self::wireguard::Keys;
use super::{Environment, dtls, quic};
use crate::{Answer, Host};

/// A client program with an open session.
pub(super) trait Talk {
    /// Only QUIC sends anything twice, so elsewhere a lost datagram is an error.
    fn ask(&mut self) -> Result<Answer>;

    /// Has the server issue a new id, if the protocol has a way.
    fn shake_hands_again(&mut self) -> Result<()> {
        Ok(())
    }
}

#[derive(Clone, Copy)]
pub enum Protocol<'a> {
    WireGuard(&'a Keys),
    Dtls,
    Quic,
}

impl Protocol<'_> {
    /// Of its example, and of the balancer in that.
    pub fn name(self) -> &'static str {
        match self {
            Self::WireGuard(_) => "wireguard",
            Self::Dtls => "dtls-learned",
            Self::Quic => "quic-learned",
        }
    }

    pub fn port(self) -> u16 {
        match self {
            Self::WireGuard(_) => wireguard::PORT,
            Self::Dtls => dtls::PORT,
            Self::Quic => quic::PORT,
        }
    }

    /// The server runs until the result is dropped.
    pub fn serve(self, host: &Host) -> Result<Box<dyn Any>> {
        Ok(match self {
            Self::WireGuard(keys) => Box::new(wireguard::serve(host, keys)?),
            Self::Dtls => Box::new(dtls::serve(host, None)?),
            Self::Quic => Box::new(quic::start(host, None)?),
        })
    }

    /// The example's balancer, with outside servers and round robin.
    pub fn balancer(self, vip: IpAddr, servers: impl Iterator<Item = IpAddr>) -> Result<Value> {
        let mut balancer = super::balancer(&format!("{}.yaml", self.name()), self.name())?;
        let spec = &mut balancer["spec"];
        (spec["addresses"], spec["algorithm"]) = (json!([vip]), json!("RoundRobin"));
        spec["backends"] =
            json!({"static": Vec::from_iter(servers.map(|address| json!({"address": address})))});
        Ok(balancer)
    }

    /// Shakes hands from a new device behind a NAT on `world`.
    pub fn connect(self, world: &Host, source: IpAddr, vip: IpAddr) -> Result<Session> {
        let host = world.lab().host("device")?;
        let nat = Nat::start(&host, world, source, (vip, self.port()).into())?;
        let mut device: Box<dyn Talk> = match self {
            Self::WireGuard(keys) => Box::new(wireguard::Device::connect(&host, keys, nat.gateway()?)?),
            Self::Dtls => Box::new(dtls::Device::connect(&host, nat.gateway()?)?),
            Self::Quic => Box::new(quic::Device::connect(&host, nat.gateway()?)?),
        };
        let server = device.ask().with_context(|| format!("connect to {} at {vip}", self.name()))?.server;
        Ok(Session { server, name: self.name(), device, nat, _host: host })
    }
}

pub struct Session {
    pub server: String,
    /// See [`Protocol::name`].
    pub name: &'static str,
    device: Box<dyn Talk>,
    nat: Nat,
    _host: Host,
}

impl Session {
    /// As the balancer sees it.
    pub fn address(&self) -> Result<SocketAddr> {
        self.nat.address()
    }

    /// The NAT gives the client a new port on this address. The next question must get its answer there.
    pub fn move_to(&mut self, source: IpAddr) -> Result<()> {
        self.nat.rebind(source)?;
        self.check("a move")
    }

    pub fn change_port(&mut self) -> Result<()> {
        self.move_to(self.address()?.ip())
    }

    pub fn shake_hands_again(&mut self) -> Result<()> {
        self.device.shake_hands_again()?;
        self.check("a new handshake")
    }

    fn check(&mut self, after: &str) -> Result<()> {
        let what =
            format!("a {} session with {} at {}, after {after}", self.name, self.server, self.address()?);
        let server = self.device.ask().context(what.clone())?.server;
        ensure!(server == self.server, "{server} answered {what}");
        Ok(())
    }
}

/// A session with each server. Each moves twice in a row, so round robin could not keep it with its server.
pub fn with_quic(environment: &Environment) -> Result<()> {
    let protocol = Protocol::Quic;
    let Environment { control, vip, client, sources, servers } = environment;
    let _servers = environment.start(|host, _| protocol.serve(host))?;
    control.apply(&protocol.balancer(*vip, servers.iter().map(|server| server.address))?)?;
    let mut sessions =
        servers.iter().map(|_| protocol.connect(client, sources[0], *vip)).collect::<Result<Vec<_>>>()?;
    assert_eq!(Vec::from_iter(sessions.iter().map(|it| &*it.server)), environment.names());
    for session in &mut sessions {
        session.change_port()?;
        session.move_to(sources[1])?;
    }
    Ok(())
}
