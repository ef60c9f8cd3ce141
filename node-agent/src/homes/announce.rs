//! What the kernel programs, which answer ARP and neighbour solicitations, can't do themselves: tell
//! the segment that an address has come here, and have solicitations for it delivered.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::socket::{AddressFamily, LinkAddr, MsgFlags, SockFlag, SockType, SockaddrLike, sendto, socket};
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep_until};
use tracing::warn;
use ulb_core::desired::Balancer;
use ulb_core::homes::Outcome;
use ulb_core::network::Mac;
use ulb_core::programmed::Programmed;

use super::{Latest, frames, replace_if_changed};
use crate::engine::{Engine, Snapshot};
use crate::netlink::Netlink;

/// Between the first announcements, any of which may be lost.
const REPEATS: [Duration; 3] =
    [Duration::from_millis(100), Duration::from_millis(400), Duration::from_millis(1500)];
/// Between later ones. They win back hosts that heard a node which this one never knew of.
const REFRESH: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Announcement {
    address: IpAddr,
    ifindex: u32,
    mac: Mac,
}

pub struct Announcer {
    snapshot: watch::Receiver<Arc<Snapshot>>,
    programmed: Latest<Programmed>,
    outcome: watch::Receiver<Arc<Outcome>>,
    vnis: watch::Sender<BTreeSet<u32>>,
}

impl Announcer {
    pub fn new(engine: &Engine, outcome: watch::Receiver<Arc<Outcome>>) -> Self {
        let (snapshot, programmed) = (engine.inspector().snapshot, engine.programmed());
        Self { snapshot, programmed, outcome, vnis: watch::Sender::default() }
    }

    /// Of the balancers that this node answers for.
    pub fn vnis(&self) -> watch::Receiver<BTreeSet<u32>> {
        self.vnis.subscribe()
    }

    pub fn run(self) -> impl Future<Output = Result<()>> {
        announce(self)
    }
}

/// The balancers whose addresses the kernel answers for.
pub fn announced(snapshot: &Snapshot) -> impl Iterator<Item = &Balancer> {
    let addresses: BTreeSet<_> = snapshot.needs.announced.iter().map(|(_, address)| *address).collect();
    let balancers = snapshot.placed.values().map(|placed| &*placed.balancer);
    balancers.filter(move |it| it.announce && it.vips.iter().any(|vip| addresses.contains(&vip.address)))
}

async fn announce(Announcer { mut snapshot, mut programmed, mut outcome, vnis }: Announcer) -> Result<()> {
    // Until then the snapshot is blank, and the groups that an earlier agent joined are still needed.
    programmed.wait_for(Option::is_some).await?;
    let netlink = Netlink::connect()?;
    // How often each has been sent, and when it is next due.
    let mut schedule = BTreeMap::<Announcement, (usize, Instant)>::new();
    let (mut contested, mut joined, mut last_problem) = (BTreeSet::new(), None, None);
    loop {
        let (now, uplinks) = (Instant::now(), programmed.borrow_and_update().clone().unwrap_or_default());
        let latest = snapshot.borrow_and_update().clone();
        let wanted = wanted(&latest, &uplinks);
        // A rival that has given up may have had the last word.
        let was_contested = std::mem::replace(&mut contested, outcome.borrow_and_update().contested.clone());
        let won = &was_contested - &contested;
        schedule.retain(|it, _| wanted.contains(it) && !won.contains(&it.address));
        let mut due = Vec::new();
        for announcement in &wanted {
            let (sent, at) = schedule.entry(*announcement).or_insert((0, now));
            if *at <= now {
                (*sent, *at) = (*sent + 1, now + *REPEATS.get(*sent).unwrap_or(&REFRESH));
                due.push(*announcement);
            }
        }

        if !due.is_empty() || joined.as_ref() != Some(&wanted) {
            let sent = spawn_blocking(move || send(&due)).await?;
            let solicited = wanted.iter().map(|it| (it.ifindex, it.address)).collect();
            let problem =
                sent.and(netlink.keep_solicited_groups(solicited).await).err().map(|it| format!("{it:#}"));
            if let Some(problem) = problem.as_ref().filter(|_| problem != last_problem) {
                warn!("{problem}");
            }
            (joined, last_problem) = (Some(wanted), problem);
        }
        replace_if_changed(&vnis, announced(&latest).map(|balancer| balancer.vni).collect());
        let next = schedule.values().map(|(_, at)| *at).min();
        tokio::select! {
            changed = snapshot.changed() => changed?,
            changed = programmed.changed() => changed?,
            Ok(()) = outcome.changed() => {}
            () = sleep_until(next.unwrap_or(now)), if next.is_some() => {}
        }
    }
}

/// A link that returns, or gets another MAC address, makes for a new announcement.
fn wanted(snapshot: &Snapshot, programmed: &Programmed) -> BTreeSet<Announcement> {
    let on_uplinks = |&(ifindex, address): &(u32, IpAddr)| {
        let uplinks = programmed.uplinks.iter().filter(move |uplink| [0, uplink.ifindex].contains(&ifindex));
        uplinks.filter_map(move |uplink| {
            let link = snapshot.network.links.get(&uplink.ifindex).filter(|link| link.up)?;
            Some(Announcement { address, ifindex: uplink.ifindex, mac: link.mac? })
        })
    };
    snapshot.needs.announced.iter().flat_map(on_uplinks).collect()
}

/// Sends each, and returns the first failure.
fn send(announcements: &[Announcement]) -> Result<()> {
    if announcements.is_empty() {
        return Ok(());
    }
    let socket = socket(AddressFamily::Packet, SockType::Raw, SockFlag::SOCK_CLOEXEC, None)
        .context("can't tell the network that an address has moved here: the agent needs CAP_NET_RAW")?;
    let send = |&Announcement { address, ifindex, mac }| {
        sendto(
            socket.as_raw_fd(),
            &frames::announcement(address, mac)?,
            &interface(ifindex)?,
            MsgFlags::empty(),
        )
        .with_context(|| format!("can't announce {address} on interface {ifindex}"))
    };
    announcements.iter().map(send).fold(Ok(0), Result::and).map(drop)
}

fn interface(ifindex: u32) -> Result<LinkAddr> {
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: 0,
        sll_ifindex: ifindex.try_into()?,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    // SAFETY: it points to a whole `sockaddr_ll`, as its family says.
    unsafe { LinkAddr::from_raw((&raw const address).cast(), None) }.context("making a link address")
}
