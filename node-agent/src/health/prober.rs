//! Sends the probes. Each has a socket of its own, so a late answer can't pass for the next one's,
//! and a closed port shows at once.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use tokio::net::UdpSocket;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::JoinHandle;
use tokio::time::{Instant, MissedTickBehavior, interval_at, timeout};
use tracing::warn;
use ulb_core::desired::HealthCheck;
use ulb_core::health::{self, Nonce, ProbeTarget};
use ulb_layout::proxy_protocol::LOCAL_HEADER;

/// Half the usual limit on open files. Beyond this, probes wait their turn.
const MOST_IN_FLIGHT: usize = 512;
/// How much of an answer is read.
const ANSWER_ROOM: usize = 4096;

pub struct ProbeResult {
    pub target: ProbeTarget,
    pub result: Result<(), Miss>,
}

#[derive(Debug, thiserror::Error)]
pub enum Miss {
    #[error("no answer came in time")]
    Silence,
    #[error("its answer is not the expected one")]
    WrongAnswer,
    #[error(transparent)]
    Unreachable(#[from] io::Error),
}

pub struct Probers {
    running: BTreeMap<ProbeTarget, Prober>,
    sockets: Arc<Semaphore>,
    sender: mpsc::Sender<ProbeResult>,
    results: mpsc::Receiver<ProbeResult>,
}

struct Prober {
    check: HealthCheck,
    task: JoinHandle<()>,
}

impl Drop for Prober {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Probers {
    pub fn new() -> Self {
        let (sender, results) = mpsc::channel(MOST_IN_FLIGHT);
        Self { running: BTreeMap::new(), sockets: Semaphore::new(MOST_IN_FLIGHT).into(), sender, results }
    }

    /// From now on, probes just these.
    pub fn keep(&mut self, wanted: BTreeMap<ProbeTarget, &HealthCheck>) {
        self.running.retain(|target, prober| wanted.get(target) == Some(&&prober.check));
        for (target, check) in wanted {
            self.running.entry(target).or_insert_with_key(|target| {
                let work = repeat(target.clone(), check.clone(), self.sockets.clone(), self.sender.clone());
                Prober { check: check.clone(), task: tokio::spawn(work) }
            });
        }
    }

    /// Waits for one, and gives all that have come.
    pub async fn results(&mut self) -> Vec<ProbeResult> {
        let mut results = Vec::new();
        self.results.recv_many(&mut results, MOST_IN_FLIGHT).await;
        results
    }
}

async fn repeat(
    target: ProbeTarget,
    check: HealthCheck,
    sockets: Arc<Semaphore>,
    results: mpsc::Sender<ProbeResult>,
) {
    // The first probe goes at once. A random phase then spreads a balancer's probes over the interval.
    let phase = f64::from(getrandom::u32().unwrap_or_default()) / f64::from(u32::MAX);
    let mut turns = interval_at(Instant::now() + check.interval.mul_f64(1.0 + phase), check.interval);
    turns.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut has_warned = false;
    loop {
        let permit = sockets.acquire().await;
        let attempt = probe(target.address, &check).await;
        drop(permit);
        match attempt {
            Ok(result) => drop(results.send(ProbeResult { target: target.clone(), result }).await),
            Err(_) if has_warned => {}
            Err(error) => {
                warn!("can't probe {}, so its health stays as it is: {error}", target.address);
                has_warned = true;
            }
        }
        turns.tick().await;
    }
}

/// The outer error is this host's own, and says nothing of the backend.
async fn probe(target: SocketAddr, check: &HealthCheck) -> io::Result<Result<(), Miss>> {
    let any: IpAddr =
        if target.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let (socket, mut nonce) = (UdpSocket::bind((any, 0)).await?, Nonce::default());
    getrandom::fill(&mut nonce).map_err(|error| io::Error::other(error.to_string()))?;
    let mut miss = Miss::Silence;
    let answered = timeout(check.timeout, exchange(&socket, target, check, &nonce, &mut miss)).await;
    Ok(answered.map_or(Err(miss), |answered| Ok(answered?)))
}

async fn exchange(
    socket: &UdpSocket,
    target: SocketAddr,
    check: &HealthCheck,
    nonce: &Nonce,
    miss: &mut Miss,
) -> io::Result<()> {
    socket.connect(target).await?;
    let header: &[u8] = if check.proxy_protocol { &LOCAL_HEADER } else { &[] };
    socket.send(&[header, &health::request(&check.probe, nonce)].concat()).await?;
    let mut answer = vec![0; ANSWER_ROOM];
    loop {
        let length = socket.recv(&mut answer).await?;
        if health::passes(&check.probe, nonce, &answer[..length]) {
            return Ok(());
        }
        *miss = Miss::WrongAnswer;
    }
}
