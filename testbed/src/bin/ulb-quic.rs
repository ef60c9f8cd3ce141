#![forbid(unsafe_code)]

use std::net::{Ipv6Addr, UdpSocket};

use anyhow::{Context, Result};
use clap::Parser;
use tokio::signal::unix::{SignalKind, signal};
use ulb_testbed::recipes::quic;

/// A QUIC server that sends back what it is sent.
#[derive(Parser)]
struct Options {
    name: String,
    port: u16,
    /// With this, its connection ids are QUIC-LB's. Without, they are quinn's own.
    server_id: Option<u32>,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let Options { name, port, server_id } = Options::parse();
    let socket =
        UdpSocket::bind((Ipv6Addr::UNSPECIFIED, port)).with_context(|| format!("bind port {port}"))?;
    // A container's first process gets no default action for a signal.
    let mut terminate = signal(SignalKind::terminate())?;
    tokio::select! {
        result = quic::serve(socket, &name, server_id) => result,
        _ = terminate.recv() => Ok(()),
    }
}
