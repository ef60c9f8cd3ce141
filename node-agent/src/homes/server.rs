//! Takes other agents' connections.

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::JoinSet;
use tokio::time::sleep;
use tracing::{debug, warn};
use ulb_core::homes::SLOW_BEAT;
use ulb_core::homes::wire::{Malformed, Request};

use super::link::{HANDSHAKE, Link};
use super::metrics::Refusal;
use super::{Node, feed, heartbeats};

/// The most connections whose key is not known yet.
const MOST_STRANGERS: usize = 256;

pub async fn listen(port: u16) -> Result<TcpListener> {
    let remedy = "free it, or give every node another --hand-off-port";
    crate::http::listen_everywhere(port)
        .await
        .with_context(|| format!("can't listen on TCP port {port}: {remedy}"))
}

pub async fn serve(node: Arc<Node>, listener: TcpListener) -> Result<()> {
    let (strangers, mut sessions) = (Arc::new(Semaphore::new(MOST_STRANGERS)), JoinSet::new());
    loop {
        let stranger = Arc::clone(&strangers).acquire_owned().await?;
        let (stream, from) = match listener.accept().await {
            Ok((stream, from)) => (stream, from.ip().to_canonical()),
            Err(error) => {
                warn!("can't take another agent's connection: {error}");
                sleep(SLOW_BEAT).await;
                continue;
            }
        };
        while let Some(ended) = sessions.try_join_next() {
            ended?;
        }
        let node = Arc::clone(&node);
        sessions.spawn(async move {
            if let Err(error) = session(&node, stream, from, stranger).await {
                node.metrics.count_refusal(&error);
                debug!(%from, "a connection has ended: {error:#}");
            }
        });
    }
}

async fn session(
    node: &Node,
    stream: TcpStream,
    address: IpAddr,
    stranger: OwnedSemaphorePermit,
) -> Result<()> {
    let cluster = node.cluster.borrow().clone();
    ensure!(cluster.nodes.values().flatten().any(|known| *known == address), Refusal::NotANode);
    let Link { mut input, output, peer_key } = Link::accept(stream, cluster.keys).await?;
    drop(stranger);
    let Request::Hello { from, to, for_associations } = input.receive_within(HANDSHAKE).await? else {
        bail!(Malformed);
    };
    let is_as_named = to == node.name && cluster.nodes.get(&from).is_some_and(|its| its.contains(&address));
    ensure!(is_as_named, Refusal::NotANode);
    drop(cluster);

    let work = async {
        if for_associations {
            feed::serve(node, input, output).await
        } else {
            heartbeats::send(node, &from, output).await
        }
    };
    peer_key.guard(node.cluster.clone(), work).await
}
