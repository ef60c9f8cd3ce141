//! A connection between two agents: messages in TLS, each after its length in four bytes.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::socket::{setsockopt, sockopt};
use rustls::pki_types::CertificateDer;
use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_rustls::{TlsAcceptor, TlsStream};
use ulb_core::desired::{Cluster, HandOffKeys};
use ulb_core::homes::wire::{LONGEST, Malformed, PROTOCOL, Request, Wire};

use super::{Node, tls};

/// Less than the kernel's wait before a second SYN: a new attempt finds a healed network sooner.
const CONNECT: Duration = Duration::from_millis(800);
pub const HANDSHAKE: Duration = Duration::from_secs(5);
/// After this long with nothing received, or nothing acknowledged, a connection is given up.
pub const IDLE: Duration = Duration::from_secs(15);

pub struct Link {
    pub input: Input,
    pub output: Output,
    pub peer_key: PeerKey,
}

pub struct Input(ReadHalf<TlsStream<TcpStream>>);
pub struct Output(WriteHalf<TlsStream<TcpStream>>);
pub struct PeerKey(CertificateDer<'static>);

impl Link {
    pub async fn dial(node: &Node, peer: &str, for_associations: bool) -> Result<Self> {
        let cluster = node.cluster.borrow().clone();
        let (from, to) =
            addresses(&cluster, peer).context("it has no address of a family that this node has")?;
        let mut link = Self::connect(from, (to, node.port).into(), cluster.keys).await?;
        link.output
            .send(&Request::Hello { from: node.name.clone(), to: peer.to_owned(), for_associations })
            .await?;
        Ok(link)
    }

    pub async fn connect(from: IpAddr, to: SocketAddr, keys: HandOffKeys) -> Result<Self> {
        let socket = if to.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.bind((from, 0).into()).with_context(|| format!("binding to this node's address, {from}"))?;
        let no_answer = || format!("{to} does not answer; firewalls must admit that TCP port between nodes");
        let stream = tuned(timeout(CONNECT, socket.connect(to)).await.with_context(no_answer)??)?;
        Self::new(timeout(HANDSHAKE, tls::connector(keys)?.connect(to.ip().into(), stream)).await??.into())
    }

    pub async fn accept(stream: TcpStream, acceptor: &TlsAcceptor) -> Result<Self> {
        Self::new(timeout(HANDSHAKE, acceptor.accept(tuned(stream)?)).await??.into())
    }

    fn new(stream: TlsStream<TcpStream>) -> Result<Self> {
        let (_, session) = stream.get_ref();
        ensure!(session.alpn_protocol() == Some(PROTOCOL), Malformed);
        let peer_key = PeerKey(session.peer_certificates().and_then(<[_]>::first).ok_or(Malformed)?.clone());
        let (input, output) = tokio::io::split(stream);
        Ok(Self { input: Input(input), output: Output(output), peer_key })
    }
}

fn tuned(stream: TcpStream) -> Result<TcpStream> {
    stream.set_nodelay(true)?;
    setsockopt(&stream, sockopt::TcpUserTimeout, &IDLE.as_millis().try_into()?)?;
    Ok(stream)
}

/// This node's and the peer's. They are those of hand-offs: IPv4 if both have it.
fn addresses(cluster: &Cluster, peer: &str) -> Option<(IpAddr, IpAddr)> {
    let of =
        |node: &str, v4| cluster.nodes.get(node)?.iter().copied().find(|address| address.is_ipv4() == v4);
    [true, false].into_iter().find_map(|v4| of(&cluster.this_node, v4).zip(of(peer, v4)))
}

impl Input {
    /// After it is cancelled, the link is of no more use.
    pub async fn receive<T: Wire>(&mut self) -> Result<T> {
        let length = self.0.read_u32().await? as usize;
        ensure!(length <= LONGEST, Malformed);
        let mut message = vec![0; length];
        self.0.read_exact(&mut message).await?;
        Ok(T::decode(&message)?)
    }

    pub async fn receive_within<T: Wire>(&mut self, patience: Duration) -> Result<T> {
        timeout(patience, self.receive()).await.context("it has fallen silent")?
    }
}

impl Output {
    pub async fn send(&mut self, message: &impl Wire) -> Result<()> {
        let mut frame = vec![0; 4];
        message.put(&mut frame);
        let length = u32::try_from(frame.len() - 4)?;
        frame[..4].copy_from_slice(&length.to_be_bytes());
        self.0.write_all(&frame).await?;
        Ok(self.0.flush().await?)
    }
}

impl PeerKey {
    /// Does `work`, but only while the key is accepted: whoever stole it must not outstay a rotation.
    pub async fn guard(
        &self,
        mut cluster: watch::Receiver<Arc<Cluster>>,
        work: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let retired = async {
            loop {
                let keys = cluster.borrow_and_update().keys;
                if tls::Accepted::new(keys)?.check(&self.0).is_err() {
                    bail!("its key has been retired");
                }
                cluster.changed().await?;
            }
        };
        tokio::select! {
            result = work => result,
            result = retired => result,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use tokio::net::TcpListener;
    use ulb_core::homes::wire::Response;

    use super::super::metrics::Refusal;
    use super::*;

    fn keys(current: u8, other: Option<u8>) -> HandOffKeys {
        HandOffKeys { current: [current; 16], other: other.map(|key| [key; 16]) }
    }

    /// Sends a message each way. Returns each end's refusal, or `None` if neither failed.
    async fn talk(dialler: HandOffKeys, listener: HandOffKeys) -> Option<[Option<Refusal>; 2]> {
        let socket = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let address = socket.local_addr().unwrap();
        let dial = async {
            let mut link = Link::connect(address.ip(), address, dialler).await?;
            assert_eq!(link.input.receive::<Response>().await?, Response::CaughtUp);
            link.output.send(&Response::Beat).await
        };
        let accept = async {
            let mut link = Link::accept(socket.accept().await?.0, &tls::acceptor(listener)?).await?;
            link.output.send(&Response::CaughtUp).await?;
            assert_eq!(link.input.receive::<Response>().await?, Response::Beat);
            anyhow::Ok(())
        };
        match tokio::join!(dial, accept) {
            (Ok(()), Ok(())) => None,
            (one, other) => Some([one, other].map(|result| Refusal::of(&result.err()?))),
        }
    }

    #[tokio::test]
    async fn nodes_that_are_one_step_apart_in_a_rotation_talk() {
        let steps = [keys(1, None), keys(1, Some(2)), keys(2, Some(1)), keys(2, None)];
        for pair in steps.windows(2) {
            assert_eq!([talk(pair[0], pair[1]).await, talk(pair[1], pair[0]).await], [None, None]);
        }
    }

    #[tokio::test]
    async fn either_end_refuses_a_wrong_key() {
        let (right, wrong) = (keys(1, None), keys(2, Some(1)));
        assert_eq!(talk(right, wrong).await.unwrap()[0], Some(Refusal::WrongKey));
        assert_eq!(talk(wrong, right).await.unwrap()[1], Some(Refusal::WrongKey));
    }
}
