//! The task that keeps the mirror current, publishes it, and mends our neighbour entries.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use rtnetlink::packet_core::NetlinkPayload;
use rtnetlink::packet_route::RouteNetlinkMessage;
use rtnetlink::{Handle, MulticastGroup as Group};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::warn;
use ulb_core::network::Network;

use super::mirror::{Consequences, Mirror};
use super::neighbours::{self, Keeper, Key, Neighbour, Step};

/// Catches what the kernel never announces, such as routes that go with a nexthop object.
const FULL_DUMP_EVERY: Duration = Duration::from_secs(30);
/// The kernel announces a lost link or address before it flushes the routes, so we look twice.
const SECOND_LOOK_AFTER: Duration = Duration::from_millis(200);
const RETRY_AFTER: Duration = Duration::from_secs(1);
const LONGEST_REST: Duration = Duration::from_millis(100);

type Order = (BTreeSet<Key>, oneshot::Sender<Result<()>>);

pub struct Following {
    pub network: watch::Receiver<Arc<Network>>,
    orders: mpsc::Sender<Order>,
}

impl Following {
    pub async fn keep_neighbours(&self, wanted: BTreeSet<Key>) -> Result<()> {
        const GONE: &str = "the task that follows the network has ended";
        let (answer, answered) = oneshot::channel();
        self.orders.send((wanted, answer)).await.context(GONE)?;
        answered.await.context(GONE)?
    }
}

pub async fn start(handle: Handle) -> Result<Following> {
    let events = Events::subscribe()?;
    let mirror = Mirror::dump(&handle).await?;
    let (publisher, network) = watch::channel(Arc::new(mirror.network()));
    let (orders, inbox) = mpsc::channel(1);
    let follower = Follower {
        handle,
        events: Some(events),
        mirror,
        publisher,
        wanted: None,
        releasing: false,
        full_dump_at: Instant::now() + FULL_DUMP_EVERY,
        second_look_at: None,
    };
    tokio::spawn(follower.run(inbox));
    Ok(Following { network, orders })
}

struct Events {
    stream: BoxStream<'static, NetlinkPayload<RouteNetlinkMessage>>,
    reader: JoinHandle<()>,
}

impl Events {
    fn subscribe() -> Result<Self> {
        let groups = [
            Group::Link,
            Group::Neigh,
            Group::Ipv4Ifaddr,
            Group::Ipv6Ifaddr,
            Group::Ipv4Route,
            Group::Ipv6Route,
        ];
        let (connection, _, messages) =
            rtnetlink::new_multicast_connection(&groups).context("subscribing to network changes")?;
        Ok(Self {
            stream: messages.map(|(message, _)| message.payload).boxed(),
            reader: tokio::spawn(connection),
        })
    }

    /// `None` if some were lost. Without a subscription it waits for ever.
    async fn next(events: &mut Option<Self>) -> Option<RouteNetlinkMessage> {
        let Some(events) = events else { return std::future::pending().await };
        match events.stream.next().await {
            Some(NetlinkPayload::InnerMessage(event)) => Some(event),
            _ => None,
        }
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        self.reader.abort();
    }
}

struct Follower {
    handle: Handle,
    /// `None` after an overrun: what the socket still holds is older than what was lost.
    events: Option<Events>,
    mirror: Mirror,
    publisher: watch::Sender<Arc<Network>>,
    /// `None` until we are told, so that a restart releases nothing.
    wanted: Option<BTreeSet<Key>>,
    /// Only once for each new `wanted`, or two agents on one host would undo each other without end.
    releasing: bool,
    full_dump_at: Instant,
    second_look_at: Option<Instant>,
}

impl Follower {
    async fn run(mut self, mut inbox: mpsc::Receiver<Order>) {
        loop {
            let wake_at = self.second_look_at.map_or(self.full_dump_at, |at| at.min(self.full_dump_at));
            let mut next = Consequences::default();
            tokio::select! {
                () = self.publisher.closed() => return,
                () = sleep_until(wake_at) => {}
                event = Events::next(&mut self.events) => self.take(event, &mut next),
                Some((wanted, answer)) = inbox.recv() => {
                    self.releasing |= self.wanted.as_ref() != Some(&wanted);
                    self.wanted = Some(wanted);
                    // The caller may have stopped waiting.
                    let _ = answer.send(self.mend_neighbours().await);
                    continue;
                }
            }
            let started = Instant::now();
            while let Some(event) = Events::next(&mut self.events).now_or_never() {
                self.take(event, &mut next);
            }
            if let Err(error) = self.catch_up(next).await {
                warn!("following the network failed, and will be retried: {error:#}");
                self.full_dump_at = Instant::now() + RETRY_AFTER;
            }
            // Resting in proportion to the work turns a burst into a few large batches.
            sleep((started.elapsed() * 3).min(LONGEST_REST)).await;
        }
    }

    fn take(&mut self, event: Option<RouteNetlinkMessage>, next: &mut Consequences) {
        match event {
            Some(event) => self.mirror.apply(&event, next),
            None => (self.events, self.full_dump_at) = (None, Instant::now()),
        }
    }

    async fn catch_up(&mut self, mut next: Consequences) -> Result<()> {
        let now = Instant::now();
        let second_look = self.second_look_at.take_if(|at| *at <= now).is_some();
        if next.dump_routes {
            self.second_look_at = Some(now + SECOND_LOOK_AFTER);
        }
        if self.full_dump_at <= now {
            if self.events.is_none() {
                self.events = Some(Events::subscribe()?);
            }
            self.mirror = Mirror::dump(&self.handle).await?;
            self.full_dump_at = now + FULL_DUMP_EVERY;
            (next.publish, next.check_neighbours) = (true, true);
        } else if next.dump_routes || second_look {
            self.mirror.dump_routes(&self.handle).await?;
            next.publish = true;
        }
        if next.publish {
            self.publish();
        }
        if next.check_neighbours
            && let Err(error) = self.mend_neighbours().await
        {
            warn!("{error:#}");
        }
        Ok(())
    }

    fn publish(&self) {
        let network = self.mirror.network();
        if **self.publisher.borrow() != network {
            self.publisher.send_replace(Arc::new(network));
        }
    }

    fn neighbour_steps(&self) -> Vec<(Step, Key)> {
        let Some(wanted) = &self.wanted else { return Vec::new() };
        let mut steps =
            neighbours::plan(&self.mirror.neighbours, wanted, |ifindex| self.mirror.is_up(ifindex));
        steps.retain(|(step, _)| self.releasing || matches!(step, Step::Manage));
        steps
    }

    /// Takes every step, and returns the first failure.
    async fn mend_neighbours(&mut self) -> Result<()> {
        if self.neighbour_steps().is_empty() {
            self.releasing = false;
            return Ok(());
        }
        // Managing an entry that has just been made permanent would undo that, so look afresh.
        self.mirror.dump_neighbours(&self.handle).await?;
        self.publish();
        let mut result = Ok(());
        for (step, key @ (ifindex, address)) in self.neighbour_steps() {
            let outcome = neighbours::apply(&self.handle, step, key).await;
            if outcome.is_ok() {
                // The kernel announces a new entry only once it has resolved it, or failed to.
                let keeper = if matches!(step, Step::Manage) { Keeper::Ulb } else { Keeper::Nobody };
                self.mirror.neighbours.entry(key).or_insert(Neighbour { mac: None, keeper }).keeper = keeper;
            }
            let what = || format!("updating the neighbour entry of {address} on interface {ifindex}");
            result = result.and(outcome.with_context(what));
        }
        self.releasing &= result.is_err();
        result
    }
}
