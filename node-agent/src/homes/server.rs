//! Takes other agents' connections.

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_rustls::TlsAcceptor;
use tracing::{debug, warn};
use ulb_core::homes::SLOW_BEAT;
use ulb_core::homes::wire::{Malformed, Request};

use super::link::{HANDSHAKE, Link};
use super::metrics::Refusal;
use super::strangers::Strangers;
use super::{Node, feed, heartbeats, tls};

pub async fn listen(port: u16) -> Result<TcpListener> {
    let remedy = "free it, or give every node another --hand-off-port";
    crate::http::listen_everywhere(port)
        .await
        .with_context(|| format!("can't listen on TCP port {port}: {remedy}"))
}

pub async fn serve(node: Arc<Node>, listener: TcpListener) -> Result<()> {
    let (mut strangers, mut sessions) = (Strangers::default(), JoinSet::new());
    let mut keys = node.cluster.borrow().keys;
    let mut acceptor = tls::acceptor(keys)?;
    loop {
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
        let cluster = node.cluster.borrow().clone();
        if !cluster.nodes.values().flatten().any(|known| *known == from) {
            node.metrics.count_refusal(&Refusal::NotANode.into());
            debug!(%from, "a connection is from no node");
            continue;
        }
        if cluster.keys != keys {
            (keys, acceptor) = (cluster.keys, tls::acceptor(cluster.keys)?);
        }
        let (node, acceptor, ousted) = (Arc::clone(&node), acceptor.clone(), strangers.admit(from));
        sessions.spawn(async move {
            if let Err(error) = session(&node, stream, from, &acceptor, ousted).await {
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
    acceptor: &TlsAcceptor,
    ousted: oneshot::Receiver<()>,
) -> Result<()> {
    let Link { mut input, output, peer_key } = tokio::select! {
        link = Link::accept(stream, acceptor) => link?,
        _ = ousted => bail!("it had shown no key, and newer connections needed its place"),
    };
    let Request::Hello { from, to, for_associations } = input.receive_within(HANDSHAKE).await? else {
        bail!(Malformed);
    };
    let cluster = node.cluster.borrow().clone();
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
