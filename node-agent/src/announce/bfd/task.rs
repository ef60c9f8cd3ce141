//! Runs one session: its sockets, its timers and its status.

use std::io;
use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use tokio::sync::watch;
use tokio::time::{sleep, sleep_until, timeout};
use tracing::{info, warn};
use ulb_core::announce::bfd::{BfdState, NotUp, Session};
use ulb_core::desired::BfdTimers;

use super::listener::{Arrival, Inbox, Listeners, Refusal};
use super::sender::Sender;
use super::{BfdPath, BfdStatus};
use crate::channel::replace_if_changed;

const REOPEN_AFTER: Duration = Duration::from_secs(1);
/// How long a step of the handshake may take before that is a problem. A router sends once a second until then.
const PATIENCE: Duration = Duration::from_secs(3);
/// `AdminDown` is repeated this often, so that several fit into the shortest usual detection time.
const FAREWELL_GAP: Duration = Duration::from_millis(25);
const FAREWELLS: usize = 6;

pub struct Task {
    pub path: BfdPath,
    /// Its sender's end closes the session.
    pub timers: watch::Receiver<BfdTimers>,
    pub status: watch::Sender<BfdStatus>,
    pub listeners: Listeners,
}

impl Task {
    pub async fn run(mut self, random: u64) {
        let discriminator = NonZeroU32::new((random >> 32) as u32).unwrap_or(NonZeroU32::MIN);
        let (inbox, sender) = loop {
            match self.open_sockets(discriminator, random) {
                Ok(sockets) => break sockets,
                Err(problem) => {
                    self.publish(BfdStatus { state: BfdState::Down, failures: 0, problem: Some(problem) })
                }
            }
            if let Ok(Err(_closed)) = timeout(REOPEN_AFTER, self.timers.changed()).await {
                return;
            }
        };
        let session = Session::new(discriminator, *self.timers.borrow_and_update(), random);
        let mut running = Running { session, inbox, sender, refusal: None, send_error: None };
        let (mut cause, mut since) = (None, Instant::now());
        loop {
            running.step();
            let (state, failures) = (running.session.state(), running.session.failures());
            if std::mem::replace(&mut cause, running.session.why_not_up()) != cause {
                since = Instant::now();
            }
            let problem = if cause.is_some() && since.elapsed() < PATIENCE {
                self.status.borrow().problem.clone()
            } else {
                running.problem(&self.path)
            };
            self.publish(BfdStatus { state, failures, problem });

            let due = running.session.next_due();
            tokio::select! {
                arrival = running.inbox.next() => take(&mut running.session, &mut running.refusal, arrival),
                changed = self.timers.changed() => match changed {
                    Ok(()) => running.session.set_timers(*self.timers.borrow_and_update()),
                    Err(_closed) => break,
                },
                () = sleep_until(due.unwrap_or(since).into()), if due.is_some() => {}
            }
        }
        running.close().await;
        self.status.send_modify(|status| (status.state, status.problem) = (BfdState::AdminDown, None));
    }

    fn open_sockets(&self, discriminator: NonZeroU32, random: u64) -> Result<(Inbox, Sender), String> {
        let (local, port) = (self.path.local, self.path.port());
        let inbox = self.listeners.subscribe(&self.path, discriminator).map_err(|error| match error.kind() {
            io::ErrorKind::AddrInUse => format!(
                "another program, such as FRR's bfdd or BIRD, holds UDP port {port} of {local}, which BFD needs. \
                 Turn its BFD off, or remove bfd from the BgpPeer, or announce through that program with mode Route"
            ),
            _ => format!("BFD can't listen on UDP port {port} of {local}: {error}"),
        })?;
        let sender = Sender::open(&self.path, random);
        Ok((inbox, sender.map_err(|error| format!("BFD can't open a socket on {local}: {error}"))?))
    }

    fn publish(&self, new: BfdStatus) {
        let (old, peer) = (self.status.borrow().clone(), self.path.peer);
        match &new.problem {
            Some(problem) if new.problem != old.problem => warn!(%peer, "{problem}"),
            _ if new.failures > old.failures => warn!(%peer, "BFD has gone down"),
            None if new.state == BfdState::Up && old.state != BfdState::Up => info!(%peer, "BFD is up"),
            _ => {}
        }
        replace_if_changed(&self.status, new);
    }
}

struct Running {
    session: Session,
    inbox: Inbox,
    sender: Sender,
    /// Of the peer's last datagram.
    refusal: Option<Refusal>,
    /// Of the last packet.
    send_error: Option<io::Error>,
}

impl Running {
    fn step(&mut self) {
        // The clock is read first, so that every packet that came by then counts, however long this thread stalls.
        let now = Instant::now();
        self.inbox.waiting().for_each(|arrival| take(&mut self.session, &mut self.refusal, arrival));
        while let Some(packet) = self.session.poll(now) {
            self.send_error = self.sender.send(&packet).err();
        }
    }

    async fn close(mut self) {
        for _ in 0..FAREWELLS {
            if self.session.state() == BfdState::AdminDown {
                sleep(FAREWELL_GAP).await;
            }
            self.session.close();
            self.step();
            if !matches!(self.session.remote_state(), Some(BfdState::Init | BfdState::Up)) {
                break;
            }
        }
    }

    fn problem(&self, path: &BfdPath) -> Option<String> {
        let (local, port) = (path.local, path.port());
        let kind = if path.is_multihop { "multihop" } else { "single-hop" };
        Some(match (self.session.why_not_up()?, &self.send_error, self.refusal) {
            (NotUp::Closed, ..) => return None,
            (_, Some(error), _) => {
                format!("BFD packets can't be sent: {error}. Check the node's link and firewall")
            }
            (NotUp::Silence, _, Some(refusal)) => {
                format!("the router's BFD packets are refused, because {refusal}")
            }
            (NotUp::Silence, ..) => format!(
                "no BFD packet comes from the router. Turn on {kind} BFD for {local} there, and let UDP port \
                 {port} through"
            ),
            (NotUp::NotHeard, ..) => format!(
                "the router does not hear this node's BFD packets. Let UDP port {port} through to it, and check \
                 the least TTL that it accepts"
            ),
            (NotUp::RemoteAdminDown, ..) => {
                format!("the router has shut BFD down (AdminDown). Turn it on for {local} there")
            }
        })
    }
}

fn take(session: &mut Session, refusal: &mut Option<Refusal>, arrival: Arrival) {
    *refusal = arrival.inspect(|packet| session.receive(packet, Instant::now())).err();
}
