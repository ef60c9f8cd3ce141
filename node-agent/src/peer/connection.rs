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
use ulb_core::peer::codec::{Malformed, Wire};
use ulb_core::peer::{MAX_MESSAGE_LENGTH, Protocol};

use super::tls;

/// Shorter than the kernel's wait before a second SYN: a new attempt finds a healed network sooner.
pub const CONNECT_TIMEOUT: Duration = Duration::from_millis(800);
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// After this long with nothing received, or nothing acknowledged, a connection is given up.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(15);

pub struct Connection {
    pub reader: Reader,
    pub writer: Writer,
    pub peer_key: PeerKey,
}

pub struct Reader(ReadHalf<TlsStream<TcpStream>>, Protocol);
pub struct Writer(WriteHalf<TlsStream<TcpStream>>);
pub struct PeerKey(CertificateDer<'static>);

impl Connection {
    pub async fn connect(from: IpAddr, to: SocketAddr, keys: HandOffKeys) -> Result<Self> {
        let stream = open(from, to).await?;
        Self::new(
            timeout(HANDSHAKE_TIMEOUT, tls::connector(keys)?.connect(to.ip().into(), stream)).await??.into(),
        )
    }

    pub async fn accept(stream: TcpStream, acceptor: &TlsAcceptor) -> Result<Self> {
        Self::new(timeout(HANDSHAKE_TIMEOUT, acceptor.accept(tuned(stream)?)).await??.into())
    }

    fn new(stream: TlsStream<TcpStream>) -> Result<Self> {
        let (_, session) = stream.get_ref();
        let protocol = session.alpn_protocol().and_then(Protocol::named).ok_or(Malformed)?;
        let peer_key = PeerKey(session.peer_certificates().and_then(<[_]>::first).ok_or(Malformed)?.clone());
        let (reader, writer) = tokio::io::split(stream);
        Ok(Self { reader: Reader(reader, protocol), writer: Writer(writer), peer_key })
    }
}

/// Makes the TCP connection, and no more.
pub async fn open(from: IpAddr, to: SocketAddr) -> Result<TcpStream> {
    let socket = if to.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.bind((from, 0).into()).with_context(|| format!("binding to this node's address, {from}"))?;
    let no_answer = || format!("{to} does not answer; firewalls must admit that TCP port between nodes");
    tuned(timeout(CONNECT_TIMEOUT, socket.connect(to)).await.with_context(no_answer)??)
}

fn tuned(stream: TcpStream) -> Result<TcpStream> {
    stream.set_nodelay(true)?;
    setsockopt(&stream, sockopt::TcpUserTimeout, &IDLE_TIMEOUT.as_millis().try_into()?)?;
    Ok(stream)
}

impl Reader {
    /// The latest version that both ends speak.
    pub fn protocol(&self) -> Protocol {
        self.1
    }

    /// Cancelling this leaves the connection unusable.
    pub async fn receive<T: Wire>(&mut self) -> Result<T> {
        let length = self.0.read_u32().await? as usize;
        ensure!(length <= MAX_MESSAGE_LENGTH, Malformed);
        let mut message = vec![0; length];
        self.0.read_exact(&mut message).await?;
        Ok(T::decode(&message)?)
    }

    pub async fn receive_within<T: Wire>(&mut self, limit: Duration) -> Result<T> {
        timeout(limit, self.receive()).await.context("it has fallen silent")?
    }
}

impl Writer {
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
                if tls::AcceptedKeys::new(keys)?.check(&self.0).is_err() {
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
    use ulb_core::replication::Response;

    use super::super::failure::HandshakeFailure;
    use super::*;

    fn keys(current: u8, other: Option<u8>) -> HandOffKeys {
        HandOffKeys { current: [current; 16], other: other.map(|key| [key; 16]) }
    }

    /// Sends a message each way. Returns each end's failure, or `None` if neither failed.
    async fn talk(dialler: HandOffKeys, listener: HandOffKeys) -> Option<[Option<HandshakeFailure>; 2]> {
        let socket = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let address = socket.local_addr().unwrap();
        let dial = async {
            let mut connection = Connection::connect(address.ip(), address, dialler).await?;
            assert_eq!(connection.reader.receive::<Response>().await?, Response::CaughtUp);
            connection.writer.send(&Response::KeepAlive).await
        };
        let accept = async {
            let mut connection =
                Connection::accept(socket.accept().await?.0, &tls::acceptor(listener)?).await?;
            connection.writer.send(&Response::CaughtUp).await?;
            assert_eq!(connection.reader.receive::<Response>().await?, Response::KeepAlive);
            anyhow::Ok(())
        };
        match tokio::join!(dial, accept) {
            (Ok(()), Ok(())) => None,
            (one, other) => Some([one, other].map(|result| HandshakeFailure::of(&result.err()?))),
        }
    }

    #[tokio::test]
    async fn the_framing_and_the_public_key_are_those_of_version_1() {
        let socket = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let (address, keys) = (socket.local_addr().unwrap(), keys(1, None));
        let accept = async { Connection::accept(socket.accept().await?.0, &tls::acceptor(keys)?).await };
        let (mut dialler, mut listener) =
            tokio::try_join!(Connection::connect(address.ip(), address, keys), accept).unwrap();
        dialler.writer.send(&Response::CaughtUp).await.unwrap();
        let mut frame = [0; 5];
        listener.reader.0.read_exact(&mut frame).await.unwrap();
        assert_eq!(frame, [0, 0, 0, 1, 4]);

        // Agents of all releases must derive the same public key from a hand-off key.
        let shown: String = listener.peer_key.0.iter().map(|byte| format!("{byte:02x}")).collect();
        assert_eq!(
            shown,
            "302a300506032b6570032100574d4deb67f31866cd9cca31b10b5df33e9bca32477949ee7315d4452c33de69"
        );
    }

    #[tokio::test]
    async fn two_agents_speak_the_latest_version_that_both_know() {
        let socket = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let (address, keys) = (socket.local_addr().unwrap(), keys(1, None));
        let (current, released) = (&Protocol::ALL[..], &[Protocol::V1][..]);
        let names = |all: &[Protocol]| all.iter().map(|protocol| protocol.name().to_vec()).collect();
        for (dialler, listener, spoken) in [
            (current, current, Protocol::V3),
            (&Protocol::ALL[1..], current, Protocol::V2),
            (released, current, Protocol::V1),
            (current, released, Protocol::V1),
        ] {
            let mut client = rustls::ClientConfig::clone(tls::connector(keys).unwrap().config());
            let mut server = rustls::ServerConfig::clone(tls::acceptor(keys).unwrap().config());
            (client.alpn_protocols, server.alpn_protocols) = (names(dialler), names(listener));
            let dial = async {
                let connector = tokio_rustls::TlsConnector::from(Arc::new(client));
                Connection::new(
                    connector.connect(address.ip().into(), TcpStream::connect(address).await?).await?.into(),
                )
            };
            let accept =
                async { Connection::accept(socket.accept().await?.0, &Arc::new(server).into()).await };
            let (one, other) = tokio::try_join!(dial, accept).unwrap();
            assert_eq!([one.reader.protocol(), other.reader.protocol()], [spoken; 2]);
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
    async fn a_wrong_key_fails_at_either_end() {
        let (right, wrong) = (keys(1, None), keys(2, Some(1)));
        assert_eq!(talk(right, wrong).await.unwrap()[0], Some(HandshakeFailure::WrongKey));
        assert_eq!(talk(wrong, right).await.unwrap()[1], Some(HandshakeFailure::WrongKey));
    }
}
