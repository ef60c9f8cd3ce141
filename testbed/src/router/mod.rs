//! Real routing daemons on the lab's hosts. `scripts/setup.sh routers` installs them.
//!
//! ```no_run
//! use ulb_testbed::router::{Daemon, Neighbor, Router, RouterConfig};
//!
//! # fn main() -> anyhow::Result<()> {
//! # let host = ulb_testbed::Lab::new()?.host("router")?;
//! let node = "10.0.0.2".parse()?;
//! let config = RouterConfig::new(64512, [Neighbor { bfd: true, ..Neighbor::at(node, 64513) }]);
//! let router = Router::start(&host, Daemon::Frr, &config)?;
//! let session = router.wait_for_session(node)?;
//! router.wait_for_next_hops("192.0.2.1".parse()?, &[node])?;
//! assert_eq!(router.wait_for_session(node)?.connection, session.connection, "the session flapped");
//! # Ok(()) }
//! ```

mod bird;
mod config;
mod frr;
mod gobgp;
mod state;

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

pub use self::config::{Families, Neighbor, RouterConfig};
pub use self::state::{BfdState, Route, Session};
use crate::{Host, Process, Signal, wait_for};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Daemon {
    Frr,
    Bird,
    /// It has no BFD, sends no ROUTE-REFRESH, and puts no route into the kernel.
    #[value(skip)]
    GoBgp,
}

impl Daemon {
    pub const ALL: [Self; 3] = [Self::Frr, Self::Bird, Self::GoBgp];

    fn driver(self) -> &'static dyn Driver {
        match self {
            Self::Frr => &frr::Frr,
            Self::Bird => &bird::Bird,
            Self::GoBgp => &gobgp::GoBgp,
        }
    }
}

/// What differs between the daemons.
trait Driver: Sync {
    fn render(&self, config: &RouterConfig) -> Result<String>;
    /// Returns once the daemon has taken [`Place::config`].
    fn launch(&self, place: &Place) -> Result<Vec<Process>>;
    /// Leaves [`Session::connection`] unset.
    fn sessions(&self, place: &Place) -> Result<Vec<Session>>;
    fn routes(&self, place: &Place) -> Result<Vec<Route>>;
    fn bfd(&self, place: &Place, peer: IpAddr) -> Result<Option<BfdState>>;
    fn request_refresh(&self, place: &Place, peer: IpAddr) -> Result<()>;
    fn command(&self, place: &Place, line: &str) -> Result<String>;
}

/// Where a daemon runs, and keeps its config and sockets.
struct Place {
    host: Host,
    folder: PathBuf,
}

impl Place {
    fn config(&self) -> PathBuf {
        self.folder.join("config")
    }

    fn socket(&self) -> PathBuf {
        self.folder.join("control")
    }

    fn spawn(&self, command: &mut Command) -> Result<Process> {
        self.host.spawn(command).context("run `scripts/setup.sh routers`")
    }
}

/// A running daemon. Dropping it kills it.
pub struct Router {
    daemon: Daemon,
    place: Place,
    processes: Vec<Process>,
}

impl Router {
    pub fn start(host: &Host, daemon: Daemon, config: &RouterConfig) -> Result<Self> {
        Self::start_with_text(host, daemon, &daemon.driver().render(config)?)
    }

    /// With a config in the daemon's own language, which for GoBGP is YAML.
    pub fn start_with_text(host: &Host, daemon: Daemon, config: &str) -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("router-").tempdir_in(host.lab().dir())?.keep();
        let place = Place { host: host.clone(), folder };
        std::fs::write(place.config(), config)?;
        let mut router = Self { daemon, place, processes: Vec::new() };
        router.start_again()?;
        Ok(router)
    }

    pub fn daemon(&self) -> Daemon {
        self.daemon
    }

    pub fn host(&self) -> &Host {
        &self.place.host
    }

    /// After `SIGTERM` a daemon sends NOTIFICATIONs and removes its routes from the kernel.
    pub fn stop(&mut self, signal: Signal) -> Result<()> {
        // FRR's bgpd ends before the zebra that it needs.
        self.processes.drain(..).rev().try_for_each(|mut process| process.stop(signal).map(drop))
    }

    pub fn start_again(&mut self) -> Result<()> {
        ensure!(self.processes.is_empty(), "{:?} is still running", self.daemon);
        self.processes = self.daemon.driver().launch(&self.place)?;
        Ok(())
    }

    /// Such as `SIGSTOP`, which makes it fall silent.
    pub fn signal(&mut self, signal: Signal) -> Result<()> {
        self.processes.iter_mut().try_for_each(|process| process.signal(signal))
    }

    /// Since its last start.
    pub fn log(&self) -> String {
        self.processes.iter().map(Process::log).collect()
    }

    /// Runs a line of `vtysh`, `birdc` or `gobgp`. For `vtysh` there may be several.
    pub fn command(&self, line: &str) -> Result<String> {
        self.daemon.driver().command(&self.place, line)
    }

    /// A neighbour of a range is listed only once it has connected.
    pub fn sessions(&self) -> Result<Vec<Session>> {
        let mut sessions = self.daemon.driver().sessions(&self.place)?;
        let sockets = self.host().sh("ss -Htn state established 'sport = :179'")?;
        let peers: Vec<_> = sockets.lines().filter_map(remote_end).collect();
        for session in sessions.iter_mut().filter(|session| session.established) {
            let peer = peers.iter().find(|peer| peer.ip().to_canonical() == session.peer);
            session.connection = peer.map(SocketAddr::port);
        }
        Ok(sessions)
    }

    /// The session with `peer`, if it is established.
    pub fn session(&self, peer: IpAddr) -> Result<Option<Session>> {
        Ok(self.sessions()?.into_iter().find(|session| session.peer == peer && session.connection.is_some()))
    }

    pub fn wait_for_session(&self, peer: IpAddr) -> Result<Session> {
        wait_for(&format!("{:?}'s session with {peer}", self.daemon), || {
            self.session(peer)?.with_context(|| format!("it has {:?}\n{}", self.sessions(), self.log()))
        })
    }

    /// Every path that it has learnt by BGP, not only the best ones.
    pub fn routes(&self) -> Result<Vec<Route>> {
        self.daemon.driver().routes(&self.place)
    }

    /// The paths of the host route to `address`.
    pub fn routes_to(&self, address: IpAddr) -> Result<Vec<Route>> {
        Ok(self.routes()?.into_iter().filter(|route| route.prefix == address.into()).collect())
    }

    /// Waits until the host route to `address` has just these next hops, and no path is stale.
    pub fn wait_for_next_hops(&self, address: IpAddr, next_hops: &[IpAddr]) -> Result<Vec<Route>> {
        let wanted: BTreeSet<_> = next_hops.iter().copied().collect();
        wait_for(&format!("{:?} to route {address} to {wanted:?}", self.daemon), || {
            let routes = self.routes_to(address)?;
            let found: BTreeSet<_> = routes.iter().map(|route| route.next_hop).collect();
            ensure!(found == wanted && routes.iter().all(|route| !route.stale), "it has {routes:#?}");
            Ok(routes)
        })
    }

    /// The gateways of the kernel's host route to `address`.
    pub fn installed_next_hops(&self, address: IpAddr) -> Result<Vec<IpAddr>> {
        let family = if address.is_ipv4() { "-4" } else { "-6" };
        let route = self.host().sh(&format!("ip {family} route show {address}"))?.replace("inet6 ", "");
        let gateways = route.split("via ").skip(1).filter_map(|rest| rest.split(' ').next());
        Ok(gateways.map(str::parse).collect::<Result<_, _>>()?)
    }

    /// `None` if it has no BFD session with `peer`.
    pub fn bfd(&self, peer: IpAddr) -> Result<Option<BfdState>> {
        self.daemon.driver().bfd(&self.place, peer)
    }

    pub fn wait_for_bfd(&self, peer: IpAddr, state: BfdState) -> Result<()> {
        wait_for(&format!("{:?}'s BFD session with {peer} to be {state:?}", self.daemon), || {
            let found = self.bfd(peer)?;
            ensure!(found == Some(state), "it is {found:?}");
            Ok(())
        })
    }

    /// Sends ROUTE-REFRESH for each family. The answer raises [`Session::updates`].
    pub fn request_refresh(&self, peer: IpAddr) -> Result<()> {
        self.daemon.driver().request_refresh(&self.place, peer)
    }
}

/// The last column of a line from `ss`.
fn remote_end(line: &str) -> Option<SocketAddr> {
    line.split_whitespace().last()?.parse().ok()
}

/// Waits until `check` succeeds, unless the daemon ends first, as it does over a bad config.
fn wait_until_ready(process: &mut Process, config: &Path, check: impl Fn() -> Result<String>) -> Result<()> {
    wait_for("a routing daemon to start", || if process.is_running() { check().map(drop) } else { Ok(()) })?;
    let running = process.is_running();
    ensure!(running, "the daemon ended:\n{}\nwith:\n{}", process.log(), std::fs::read_to_string(config)?);
    Ok(())
}
