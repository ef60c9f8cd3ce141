//! A `quinn` server whose connection ids are quinn's own, or follow QUIC-LB's plaintext form.

use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use quinn::{ConnectionId, ConnectionIdGenerator, Endpoint, EndpointConfig, Incoming, TokioRuntime};
use ring::rand::{SecureRandom, SystemRandom};

use super::{CHUNK, LABEL, tls};

/// As in `deploy/examples/quic.yaml`: config 0, three bytes of server id and four of nonce.
struct QuicLb {
    server_id: u32,
}

impl ConnectionIdGenerator for QuicLb {
    fn generate_cid(&mut self) -> ConnectionId {
        let mut id = [0; 8];
        SystemRandom::new().fill(&mut id).expect("the kernel gives random bytes");
        // The config id. The length bits stay random, as the draft allows.
        id[0] &= 0b0001_1111;
        id[1..4].copy_from_slice(&self.server_id.to_be_bytes()[1..]);
        ConnectionId::new(&id)
    }

    fn cid_len(&self) -> usize {
        8
    }

    fn cid_lifetime(&self) -> Option<Duration> {
        None
    }
}

pub async fn serve(socket: UdpSocket, name: &str, server_id: Option<u32>) -> Result<()> {
    let mut config = EndpointConfig::default();
    if let Some(server_id) = server_id {
        config.cid_generator(move || Box::new(QuicLb { server_id }));
    }
    let endpoint = Endpoint::new(config, Some(tls::server()?), socket, Arc::new(TokioRuntime))?;
    println!("listening");
    while let Some(incoming) = endpoint.accept().await {
        tokio::spawn(echo(incoming, name.to_owned()));
    }
    Ok(())
}

/// Ends with the connection. The client notices if that is too early.
async fn echo(incoming: Incoming, name: String) -> Result<()> {
    let connection = incoming.await?;
    let (mut send, mut receive) = connection.accept_bi().await?;
    let mut chunk = vec![0; CHUNK];
    loop {
        receive.read_exact(&mut chunk).await?;
        let client = connection.remote_address();
        let label = format!("{name} {}", SocketAddr::new(client.ip().to_canonical(), client.port()));
        send.write_all(&chunk).await?;
        send.write_all(format!("{label:LABEL$}").as_bytes()).await?;
    }
}
