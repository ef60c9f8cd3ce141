//! A NAT for one client, which can give it a new address at any moment. The client does not notice.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};
use std::time::Duration;

use anyhow::Result;
use nix::sys::socket::{setsockopt, sockopt};

use crate::Host;

/// How soon a thread notices that its socket is no longer wanted.
const PATIENCE: Duration = Duration::from_millis(200);

pub struct Nat {
    inside: Arc<UdpSocket>,
    outside: Arc<Mutex<Arc<UdpSocket>>>,
    client: Arc<OnceLock<SocketAddr>>,
    world: Host,
}

impl Nat {
    /// What a client on `device` sends to [`Self::gateway`] leaves `world` from `source`, for `server`.
    pub fn start(device: &Host, world: &Host, source: IpAddr, server: SocketAddr) -> Result<Self> {
        let inside = open(device, Ipv4Addr::LOCALHOST.into())?;
        let outside = Arc::new(Mutex::new(open(world, source)?));
        let nat = Self { inside, outside, client: Arc::default(), world: world.clone() };
        nat.let_answers_in(&current(&nat.outside), server)?;
        let (outside, client) = (Arc::clone(&nat.outside), Arc::clone(&nat.client));
        relay(Arc::downgrade(&nat.inside), move |datagram, sender| {
            client.get_or_init(|| sender);
            let _ = current(&outside).send(datagram);
        });
        Ok(nat)
    }

    pub fn gateway(&self) -> Result<SocketAddr> {
        Ok(self.inside.local_addr()?)
    }

    /// The client's address and port in the world.
    pub fn address(&self) -> Result<SocketAddr> {
        Ok(current(&self.outside).local_addr()?)
    }

    /// Gives the client a port that it has not had, on this address. What comes for the old one is lost.
    pub fn rebind(&self, source: IpAddr) -> Result<()> {
        let socket = open(&self.world, source)?;
        self.let_answers_in(&socket, current(&self.outside).peer_addr()?)?;
        *self.outside.lock().unwrap_or_else(PoisonError::into_inner) = socket;
        Ok(())
    }

    fn let_answers_in(&self, socket: &Arc<UdpSocket>, server: SocketAddr) -> Result<()> {
        socket.connect(server)?;
        let (inside, client, own) =
            (Arc::downgrade(&self.inside), Arc::clone(&self.client), Arc::downgrade(socket));
        let outside = Arc::downgrade(&self.outside);
        relay(own.clone(), move |datagram, _| {
            let is_bound = outside.upgrade().is_some_and(|it| Arc::as_ptr(&current(&it)) == own.as_ptr());
            if let Some((inside, client)) = inside.upgrade().zip(client.get()).filter(|_| is_bound) {
                let _ = inside.send_to(datagram, client);
            }
        });
        Ok(())
    }
}

fn current(outside: &Mutex<Arc<UdpSocket>>) -> Arc<UdpSocket> {
    Arc::clone(&outside.lock().unwrap_or_else(PoisonError::into_inner))
}

fn open(host: &Host, address: IpAddr) -> Result<Arc<UdpSocket>> {
    let socket = host.udp_socket((address, 0).into())?;
    socket.set_read_timeout(Some(PATIENCE))?;
    setsockopt(&socket, sockopt::RcvBufForce, &(1 << 20))?;
    Ok(Arc::new(socket))
}

/// Passes each datagram to `forward`, for as long as the socket has another owner.
fn relay(socket: Weak<UdpSocket>, forward: impl Fn(&[u8], SocketAddr) + Send + 'static) {
    std::thread::spawn(move || {
        let mut buffer = [0; 2048];
        while let Some(socket) = socket.upgrade() {
            if let Ok((length, sender)) = socket.recv_from(&mut buffer) {
                forward(&buffer[..length], sender);
            }
        }
    });
}
