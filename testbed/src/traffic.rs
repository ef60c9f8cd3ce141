use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::ops::Range;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};

use crate::echo::make_room;
use crate::{ANSWER_TIMEOUT, Answer, Client, Clients, Host, wait_for, wait_for_within};

/// How long after the last round's answers an earlier datagram counts as lost.
const DRAIN: Duration = Duration::from_secs(3);

impl Host {
    /// Sends one datagram from each of these ports of `source`.
    pub fn flood(&self, source: IpAddr, ports: Range<u16>, target: SocketAddr) -> Result<()> {
        self.enter(|| {
            ports.into_iter().try_for_each(|port| {
                UdpSocket::bind((source, port))?.send_to(b"once", target)?;
                Ok(())
            })
        })
    }
}

/// Clients that keep sending in the background, until this is stopped or dropped.
pub struct Traffic {
    histories: Arc<Histories>,
    stop: mpsc::Sender<()>,
    thread: JoinHandle<Result<Clients>>,
}

/// What one client has seen.
#[derive(Clone, Debug)]
pub struct History {
    pub client: SocketAddr,
    pub sent: u64,
    pub answered: u64,
    /// The servers that answered, in order, without repeats. A client that never moved has one.
    pub servers: Vec<String>,
    /// The longest time between two answers, to within one interval.
    pub longest_gap: Duration,
}

impl History {
    pub fn lost(&self) -> u64 {
        self.sent - self.answered
    }

    pub fn moved(&self) -> bool {
        self.servers.len() > 1
    }
}

struct Histories(Mutex<Vec<History>>);

impl Histories {
    fn lock(&self) -> MutexGuard<'_, Vec<History>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Traffic {
    /// Each client sends one datagram every `interval`.
    pub fn start(clients: Clients, interval: Duration) -> Self {
        let blank = |client: &Client| History {
            client: client.address(),
            sent: 0,
            answered: 0,
            servers: vec![],
            longest_gap: Duration::ZERO,
        };
        let histories = Arc::new(Histories(Mutex::new(clients.iter().map(blank).collect())));
        let (stop, stopped) = mpsc::channel();
        let sender = Sender {
            unanswered: vec![BTreeSet::new(); clients.len()],
            last_answers: vec![None; clients.len()],
            clients,
            histories: histories.clone(),
        };
        Self { histories, stop, thread: std::thread::spawn(move || sender.run(interval, &stopped)) }
    }

    /// Has the clients send from before `step` until after it, and fails if a datagram gets no answer.
    pub fn across(clients: Clients, step: impl FnOnce() -> Result<()>) -> Result<(Clients, Vec<History>)> {
        let traffic = Self::start(clients, Duration::from_millis(20));
        traffic.wait_for_answers(1)?;
        step()?;
        traffic.wait_for_answers(5)?;
        let (clients, histories) = traffic.stop()?;
        ensure!(histories.iter().all(|history| history.lost() == 0), "datagrams were lost: {histories:?}");
        Ok((clients, histories))
    }

    /// What each client has seen so far.
    pub fn histories(&self) -> Vec<History> {
        self.histories.lock().clone()
    }

    /// Waits until every client has had `count` more answers.
    pub fn wait_for_answers(&self, count: u64) -> Result<()> {
        let before = self.histories();
        wait_for(&format!("{count} more answers to every client"), || {
            for (now, before) in self.histories().iter().zip(&before) {
                ensure!(now.answered >= before.answered + count, "this one is stuck: {now:?}");
            }
            Ok(())
        })
    }

    /// Stops sending, waits for the last answers, and gives the clients back.
    pub fn stop(self) -> Result<(Clients, Vec<History>)> {
        drop(self.stop);
        let clients = self.thread.join().map_err(|_| anyhow!("the traffic thread panicked"))??;
        Ok((clients, self.histories.lock().clone()))
    }
}

struct Sender {
    clients: Clients,
    unanswered: Vec<BTreeSet<u64>>,
    last_answers: Vec<Option<Instant>>,
    histories: Arc<Histories>,
}

impl Sender {
    fn run(mut self, interval: Duration, stopped: &mpsc::Receiver<()>) -> Result<Clients> {
        self.clients.iter().try_for_each(|client| make_room(client.socket()))?;
        let mut last = vec![0; self.clients.len()];
        loop {
            for (index, client) in self.clients.iter().enumerate() {
                last[index] = client.send_next()?;
                self.unanswered[index].insert(last[index]);
                self.histories.lock()[index].sent += 1;
            }
            let next = stopped.recv_timeout(interval);
            self.collect()?;
            if next != Err(RecvTimeoutError::Timeout) {
                break;
            }
        }
        // A server that is short of CPU may still have datagrams in its queue.
        let _ = wait_for_within(ANSWER_TIMEOUT, "the answers to the last round", || {
            self.collect()?;
            ensure!(self.unanswered.iter().zip(&last).all(|(unanswered, last)| !unanswered.contains(last)));
            Ok(())
        });
        // What is still missing after this shows in the histories as lost.
        let _ = wait_for_within(DRAIN, "the last answers", || {
            self.collect()?;
            ensure!(self.unanswered.iter().all(BTreeSet::is_empty));
            Ok(())
        });
        Ok(self.clients)
    }

    fn collect(&mut self) -> Result<()> {
        for (index, client) in self.clients.iter().enumerate() {
            while let Some(datagram) = client.receive(Duration::ZERO)? {
                let answer = Answer::parse(&datagram)?;
                if !self.unanswered[index].remove(&answer.text.parse()?) {
                    continue;
                }
                let history = &mut self.histories.lock()[index];
                history.answered += 1;
                if let Some(last) = self.last_answers[index].replace(Instant::now()) {
                    history.longest_gap = history.longest_gap.max(last.elapsed());
                }
                if history.servers.last() != Some(&answer.server) {
                    history.servers.push(answer.server);
                }
            }
        }
        Ok(())
    }
}
