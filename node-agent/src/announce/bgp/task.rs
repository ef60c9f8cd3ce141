//! Runs one session: gives its state machine the socket, the clock and BFD.

use std::future::pending;
use std::io::ErrorKind;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use anyhow::Result;
use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::sleep_until;
use ulb_core::announce::bgp::{Action, ConnectError, Identity, Path, Session, Target};
use ulb_core::announce::routes::PeerRoutes;
use ulb_core::network::Network;

use super::detector::Detector;
use super::socket;
use super::statuses::Reporter;

/// Read at a time, so that a router's flood of routes delays no timer and no other session.
const READ_BYTES: usize = 16 * 1024;

pub struct Inputs {
    pub target: Target,
    /// `None` while the routes and the peers stem from different configs. The session then keeps those that it has.
    pub routes: Option<Arc<PeerRoutes>>,
    pub is_complete: bool,
    pub identity: Identity,
    pub network: Arc<Network>,
}

#[derive(Clone)]
pub enum Order {
    Run(Arc<Inputs>),
    /// The router should drop the routes.
    Remove,
    /// The router should keep them for the next agent.
    Stop,
}

enum Link {
    None,
    Connecting(BoxFuture<'static, Result<TcpStream, ConnectError>>),
    /// With its own address.
    Connected(TcpStream, IpAddr),
}

pub struct Task {
    inputs: Arc<Inputs>,
    session: Session,
    link: Link,
    detector: Detector,
    reporter: Reporter,
}

impl Task {
    pub fn new(inputs: Arc<Inputs>, is_successor: bool, detector: Detector, reporter: Reporter) -> Self {
        // It only spreads the nodes' retries.
        let seed = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        let session = Session::new(inputs.target.clone(), is_successor, seed, Instant::now());
        Self { inputs, session, link: Link::None, detector, reporter }
    }

    /// Drops `orders` once the session has ended.
    pub async fn run(mut self, mut orders: watch::Receiver<Order>) -> Result<()> {
        let mut buffer = vec![0; READ_BYTES];
        orders.mark_changed();
        let is_removed = loop {
            let (deadline, has_output) = (self.session.deadline(), !self.session.output().is_empty());
            tokio::select! {
                changed = orders.changed() => match changed.map_or(Order::Stop, |()| orders.borrow().clone()) {
                    Order::Run(inputs) => self.follow(inputs),
                    Order::Remove => break true,
                    Order::Stop => break false,
                },
                made = self.link.wait(has_output) => made.into_iter().for_each(|made| self.on_connect(made)),
                () = self.detector.changed() => {}
                () = sleep_until(deadline.unwrap_or_else(Instant::now).into()), if deadline.is_some() => {}
            }
            self.step(&mut buffer).await?;
            tokio::task::yield_now().await;
        };
        let (Self { session, mut link, mut detector, .. }, _orders) = (self, orders);
        if is_removed {
            let last_words = session.remove();
            tokio::join!(link.close(&last_words), detector.close());
        } else {
            // FRR before 10.7 takes AdminDown for a failure, unless graceful restart has already begun.
            link.close(&[]).await;
            detector.close().await;
        }
        Ok(())
    }

    fn follow(&mut self, inputs: Arc<Inputs>) {
        self.session.configure(inputs.target.clone(), Instant::now());
        if let Some(routes) = &inputs.routes {
            self.session.set_routes(routes.clone(), inputs.is_complete);
        }
        self.inputs = inputs;
        if let Link::Connected(_, local) = self.link {
            self.session.set_path(self.path(local));
        }
    }

    fn path(&self, local: IpAddr) -> Path {
        Path::new(local, self.inputs.target.endpoint, &self.inputs.identity, &self.inputs.network)
    }

    fn on_connect(&mut self, made: Result<TcpStream, ConnectError>) {
        let with_address = |stream: TcpStream| match stream.local_addr() {
            Ok(local) => Ok((stream, local.ip())),
            Err(error) => Err(ConnectError::Other(error.to_string())),
        };
        match made.and_then(with_address) {
            Ok((stream, local)) => {
                self.session.connected(self.path(local), Instant::now());
                self.link = Link::Connected(stream, local);
                self.detector.set_local(local);
            }
            Err(error) => {
                self.link = Link::None;
                self.session.connect_failed(error, Instant::now());
            }
        }
    }

    /// It reads before it runs the timers, since this host may be the one that was slow.
    async fn step(&mut self, buffer: &mut [u8]) -> Result<()> {
        self.read(buffer);
        let report = self.detector.follow(&self.inputs.target, &self.inputs.network).await?;
        self.session.set_bfd(report, Instant::now());
        loop {
            let action = self.session.poll(Instant::now());
            let has_written = action.is_none() && self.write();
            self.reporter.report(&self.session, &self.inputs.network);
            match action {
                Some(Action::Connect) => {
                    self.link = Link::Connecting(socket::connect(self.inputs.target.clone()).boxed());
                }
                Some(Action::Close(last_words)) => self.link.close(&last_words).await,
                None if has_written => {}
                None => return Ok(()),
            }
        }
    }

    fn read(&mut self, buffer: &mut [u8]) {
        let Link::Connected(stream, _) = &self.link else { return };
        match stream.try_read(buffer) {
            Ok(count @ 1..) => self.session.received(&buffer[..count], Instant::now()),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            _ => self.session.disconnected(Instant::now()),
        }
    }

    /// An error is left for `read` to find, because the router's NOTIFICATION may lie before it.
    fn write(&mut self) -> bool {
        let (Link::Connected(stream, _), output @ [_, ..]) = (&self.link, self.session.output()) else {
            return false;
        };
        socket::try_write(stream, output).map(|count| self.session.sent(count, Instant::now())).is_ok()
    }
}

impl Link {
    /// Returns when a connection is made or has failed, and with `None` when one can be read or written.
    async fn wait(&mut self, has_output: bool) -> Option<Result<TcpStream, ConnectError>> {
        match self {
            Self::None => pending().await,
            Self::Connecting(connecting) => Some(connecting.await),
            Self::Connected(stream, _) => tokio::select! {
                _ = stream.readable() => None,
                _ = stream.writable(), if has_output => None,
            },
        }
    }

    async fn close(&mut self, last_words: &[u8]) {
        if let Self::Connected(stream, _) = std::mem::replace(self, Self::None) {
            socket::close(stream, last_words).await;
        }
    }
}
