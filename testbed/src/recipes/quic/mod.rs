//! A `quinn` transfer that outlasts changes of the client's address.

mod device;
mod server;
mod tls;

use std::net::{IpAddr, SocketAddr};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use quinn::{Endpoint, EndpointConfig, RecvStream, SendStream, TokioRuntime, TransportConfig};
use tokio::time::timeout;

pub(super) use self::device::Device;
pub use self::server::serve;
use super::{Environment, MOVES, wait_until_reached};
use crate::{Answer, DEADLINE, Host, Process, program};

pub const PORT: u16 = 443;
const SERVER_PORT: u16 = 4433;
/// The server sends each chunk back, and after it a label in the echo backend's format.
const CHUNK: usize = 16 * 1024;
const LABEL: usize = 128;

pub fn with_outside_servers(environment: &Environment) -> Result<()> {
    let _servers = environment.start(|host, id| start(host, Some(id)))?;
    environment.control.apply(&environment.balancer("quic.yaml", "quic")?)?;
    check(&environment.client, &environment.sources, environment.frontend(PORT), &environment.names())
}

pub(super) fn start(host: &Host, id: Option<u8>) -> Result<Process> {
    let mut command = Command::new(program("ulb-quic")?);
    let server =
        host.spawn(command.args([host.name(), &SERVER_PORT.to_string()]).args(id.map(|id| id.to_string())))?;
    server.wait_for_log("listening")?;
    Ok(server)
}

/// One stream goes on through migrations, which the client knows of, and then through rebindings of
/// a NAT, which it does not. QUIC retransmits by itself, so this can't see a single lost packet.
pub fn check(client: &Host, sources: &[IpAddr], vip: SocketAddr, servers: &[&str]) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let _context = runtime.enter();
    let open = || runtime.block_on(Transfer::open(client, sources[0], vip));
    wait_until_reached(servers, || Ok(runtime.block_on(open()?.exchange())?.server))?;

    let mut transfer = open()?;
    runtime.block_on(transfer.exchange())?;
    for source in sources.iter().cycle().skip(1).take(MOVES) {
        let socket = client.udp_socket((*source, 0).into())?;
        let address = socket.local_addr()?;
        transfer.endpoint.rebind(socket)?;
        runtime.block_on(transfer.go_on_as(address)).context("after a migration")?;
    }
    for (source, port) in sources.iter().cycle().zip(2000..).take(MOVES) {
        let address = SocketAddr::new(*source, port);
        rebind_nat(client, vip, address)?;
        runtime.block_on(transfer.go_on_as(address)).context("after a NAT rebinding")?;
    }
    client.sh("nft delete table inet rebinding").map(drop)
}

/// The host's own NAT forgets its flows, and gives the next one this address. Like any NAT it drops what comes for
/// a forgotten flow. Otherwise a late packet from the server would open a flow that is not translated.
fn rebind_nat(client: &Host, vip: SocketAddr, address: SocketAddr) -> Result<()> {
    let (family, port) = (if vip.is_ipv4() { "ip" } else { "ip6" }, vip.port());
    let script = format!(
        "nft 'add table inet rebinding; flush table inet rebinding
            add chain inet rebinding out {{ type nat hook postrouting priority srcnat; }}
            add rule inet rebinding out udp dport {port} snat {family} to {address}
            add chain inet rebinding in {{ type filter hook input priority filter; }}
            add rule inet rebinding in udp sport {port} ct state new drop'
        conntrack --flush"
    );
    client.sh(&script).map(drop)
}

struct Transfer {
    endpoint: Endpoint,
    send: SendStream,
    receive: RecvStream,
    chunks: u8,
}

impl Transfer {
    async fn open(client: &Host, source: IpAddr, vip: SocketAddr) -> Result<Self> {
        let socket = client.udp_socket((source, 0).into())?;
        let (mut config, mut transport) = (tls::client()?, TransportConfig::default());
        // Without checksum offload, Linux's NAT gives a segmented send wrong checksums.
        transport.enable_segmentation_offload(false);
        transport.keep_alive_interval(Some(Duration::from_secs(5)));
        config.transport_config(transport.into());
        let endpoint = Endpoint::new(EndpointConfig::default(), None, socket, Arc::new(TokioRuntime))?;
        let (send, receive) = endpoint.connect_with(config, vip, "server.test")?.await?.open_bi().await?;
        Ok(Self { endpoint, send, receive, chunks: 0 })
    }

    /// Returns once the server knows the client by this address, and has used it for a while.
    async fn go_on_as(&mut self, address: SocketAddr) -> Result<()> {
        // The server renews the client's stock of connection ids in these round trips.
        for _ in 0..2 {
            let seen_as = self.exchange().await?.seen_as;
            ensure!(seen_as == address, "the server saw {address} as {seen_as}");
        }
        Ok(())
    }

    async fn exchange(&mut self) -> Result<Answer> {
        self.chunks += 1;
        let (chunk, mut echo) = (vec![self.chunks; CHUNK], vec![0; CHUNK + LABEL]);
        self.send.write_all(&chunk).await?;
        timeout(DEADLINE, self.receive.read_exact(&mut echo)).await??;
        ensure!(echo[..CHUNK] == chunk, "chunk {} came back changed", self.chunks);
        Answer::parse(&echo[CHUNK..])
    }
}
