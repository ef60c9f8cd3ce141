//! Holds the hand-offs that came before this node knew their balancer, port or pod, and replays them.

mod queue;
mod replay;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use futures::TryFutureExt;
use tokio::time::sleep;
use tracing::{debug, error, warn};
use ulb_layout::hand_off::{self, Purpose};
use ulb_layout::held::HeldHeader;
use ulb_layout::{Backend, Port};

use self::queue::HoldQueue;
use super::handles::Inspector;
use crate::dataplane::{AsyncRing, HeldHandOff, HeldRing};

/// A round takes and replays at most this many hand-offs, so that a flood can't take the agent's CPU. What
/// the ring has no room for meanwhile, the programs drop and count.
const ROUND: usize = 128;
const PAUSE: Duration = Duration::from_millis(5);

/// The task ends with the engine.
pub fn start(ring: HeldRing, inspector: Inspector) -> Result<()> {
    let holding = run(ring.into_async()?, inspector);
    tokio::spawn(holding.inspect_err(|error| error!("early hand-offs are dropped from now on: {error:#}")));
    Ok(())
}

async fn run(mut ring: AsyncRing<HeldHandOff>, inspector: Inspector) -> Result<()> {
    let (mut queue, mut snapshots) = (HoldQueue::default(), inspector.snapshot.clone());
    loop {
        let (mut arrived, mut known) = (Vec::new(), BTreeMap::new());
        let mut can_forward = |header: &HeldHeader| {
            *known.entry((header.vni, header.backend_name, header.vip)).or_insert_with(|| {
                knows_target(&inspector, header).inspect_err(|error| debug!("{error:#}")).unwrap_or(false)
            })
        };
        let idle = queue.idle_for(monotonic_time());
        tokio::select! {
            read = ring.read(&mut arrived, ROUND) => read?,
            changed = snapshots.changed() => match changed {
                Ok(()) => queue.release(&mut can_forward),
                Err(_) => return Ok(()),
            },
            () = sleep(idle.unwrap_or_default()), if idle.is_some() => {}
        }
        for held in arrived {
            let is_ready = can_forward(&held.header);
            queue.push(held, is_ready);
        }
        let due = queue.take_due(ROUND, monotonic_time());
        if let Err(error) = replay::send(&due, &inspector.maps.host.hand_off()) {
            warn!("can't replay hand-offs that came before their pod was known here: {error:#}");
        }
        sleep(PAUSE).await;
    }
}

/// Whether the maps have all that the programs will look up for this hand-off.
fn knows_target(inspector: &Inspector, header: &HeldHeader) -> Result<bool> {
    let (maps, Some(purpose)) = (&inspector.maps, Purpose::of(header.backend_name)) else { return Ok(false) };
    let target = hand_off::target(header.vni, header.backend_name);
    let backend_at = |target| -> Result<_> {
        let backend = maps.targets.get(&target)?.map(|id| maps.backends.get(&id.into())).transpose()?;
        Ok(backend.flatten().filter(|backend| purpose != Purpose::Deliver || backend.is_local()))
    };
    if header.vip.port() == Port::NONE {
        return Ok(backend_at(target)?.is_some());
    }
    let frontend = inspector.frontend_at(header.vip.into())?.filter(|(_, it)| it.vni == header.vni);
    let Some((_, frontend)) = frontend else { return Ok(false) };
    let backends = [backend_at(target)?, backend_at(hand_off::second_target(target, frontend.group))?];
    let fits = |it: &Backend| it.group == frontend.group && it.serves(&frontend);
    Ok(!purpose.needs_backend() || backends.iter().flatten().any(fits))
}

/// The clock of [`HeldHeader::arrived_at`].
#[expect(unsafe_code, reason = "an `Instant` does not show its value")]
fn monotonic_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the kernel writes one `timespec`.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &raw mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
