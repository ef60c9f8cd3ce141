//! `wireguard-go` at both ends of a tunnel, and an echo backend behind it.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::Talk;
use crate::recipes::installed;
use crate::{Answer, Client, EchoServer, Host, Process, program, wait_for, wait_until};

pub const PORT: u16 = 51820;
/// As in `deploy/examples/wireguard.yaml`.
const APP: (Ipv4Addr, u16) = (Ipv4Addr::new(10, 99, 0, 1), 7000);
const PEERS: usize = 8;

/// What the example's pods run.
pub(in crate::recipes) fn programs() -> Result<Vec<PathBuf>> {
    ["wireguard-go", "wg", "ip", "sh", "sleep"]
        .map(installed)
        .into_iter()
        .chain([program("ulb-echo")])
        .collect()
}

struct KeyPair {
    private: String,
    public: String,
}

/// The key that all servers share, and those of their peers.
pub struct Keys {
    server: KeyPair,
    peers: Vec<KeyPair>,
    taken: AtomicUsize,
}

impl Keys {
    pub fn generate(host: &Host) -> Result<Self> {
        installed("wg")?;
        let script = format!(
            "for _ in $(seq 0 {PEERS}); do key=$(wg genkey); echo $key $(echo $key | wg pubkey); done"
        );
        let pair =
            |(private, public): (&str, &str)| KeyPair { private: private.into(), public: public.into() };
        let mut peers =
            Vec::from_iter(host.sh(&script)?.lines().filter_map(|line| line.split_once(' ')).map(pair));
        Ok(Self { server: peers.pop().context("wg made no key")?, peers, taken: 0.into() })
    }

    /// The Secret that the example mounts.
    pub fn secret(&self) -> Value {
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "wireguard"},
               "stringData": {"wg0.conf": self.server_config()}})
    }

    fn server_config(&self) -> String {
        let peer = |(index, key): (usize, &KeyPair)| {
            format!("[Peer]\nPublicKey = {}\nAllowedIPs = {}/32\n", key.public, peer_address(index))
        };
        let peers = String::from_iter(self.peers.iter().enumerate().map(peer));
        format!("[Interface]\nPrivateKey = {}\nListenPort = {PORT}\n{peers}", self.server.private)
    }
}

fn peer_address(index: usize) -> Ipv4Addr {
    Ipv4Addr::from_bits(APP.0.to_bits() + 1 + index as u32)
}

/// Makes the interface `wg0`.
fn start(host: &Host, config: &str, address: Ipv4Addr) -> Result<Process> {
    // Hosts share the machine's files, and the daemon's socket is named for its interface.
    host.sh("mount -t tmpfs tmpfs /run")?;
    std::fs::write(host.path("/run/wg0.conf"), config)?;
    let daemon = host.spawn(Command::new(installed("wireguard-go")?).args(["--foreground", "wg0"]))?;
    wait_for("wireguard-go", || host.sh("wg setconf wg0 /run/wg0.conf").with_context(|| daemon.log()))?;
    host.sh(&format!("ip address add {address}/24 dev wg0; ip link set wg0 mtu 1280 up"))?;
    // The daemon binds its port once it has noticed that the interface is up.
    wait_until("its socket", || Ok(!host.sh(&format!("ss -Hlun sport = :{PORT}"))?.is_empty()))?;
    Ok(daemon)
}

pub(super) fn serve(host: &Host, keys: &Keys) -> Result<(Process, EchoServer)> {
    Ok((start(host, &keys.server_config(), APP.0)?, EchoServer::start(host, host.name(), APP.1)?))
}

pub(super) struct Device {
    client: Client,
    host: Host,
    _daemon: Process,
}

impl Device {
    /// It takes the next of the peers' keys. Its keepalives make it renew the session's keys every two minutes.
    pub fn connect(host: &Host, keys: &Keys, server: SocketAddr) -> Result<Self> {
        let index = keys.taken.fetch_add(1, Ordering::Relaxed);
        let config = format!(
            "[Interface]\nPrivateKey = {}\nListenPort = {PORT}\n\
             [Peer]\nPublicKey = {}\nAllowedIPs = {}/32\nEndpoint = {server}\nPersistentKeepalive = 5\n",
            keys.peers.get(index).context("no key is left")?.private,
            keys.server.public,
            APP.0
        );
        let daemon = start(host, &config, peer_address(index))?;
        Ok(Self { client: Client::connect(host, APP.into())?, host: host.clone(), _daemon: daemon })
    }
}

impl Talk for Device {
    fn ask(&mut self) -> Result<Answer> {
        self.client.ask()
    }

    /// A peer that is configured anew has no session.
    fn shake_hands_again(&mut self) -> Result<()> {
        self.host.sh("wg setconf wg0 /run/wg0.conf").map(drop)
    }
}
