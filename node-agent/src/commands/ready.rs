//! Tells systemd when the host forwards.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use tokio::sync::watch;
use tokio::time::timeout;
use tracing::{info, warn};
use ulb_core::announce::probes::Conflicts;
use ulb_core::desired::Desired;
use ulb_core::programmed::Programmed;

use crate::channel::Latest;

const PATIENCE: Duration = Duration::from_secs(5);

/// Fails if nothing is forwarded within [`PATIENCE`] of the first attempt.
pub async fn notify(
    mut programmed: Latest<Programmed>,
    mut desired: Latest<Desired>,
    mut conflicts: watch::Receiver<Conflicts>,
    summary: String,
) -> Result<()> {
    programmed.wait_for(Option::is_some).await?;
    let complete = async {
        // Whoever restarts the hosts of a pair in turn may go on only once this one has the other's associations.
        desired.wait_for(has_caught_up).await?;
        while !is_complete(
            &programmed.borrow_and_update().clone().unwrap_or_default(),
            &conflicts.borrow_and_update(),
        ) {
            tokio::select! {
                changed = programmed.changed() => changed?,
                changed = conflicts.changed() => changed?,
            }
        }
        anyhow::Ok(())
    };
    if let Ok(waited) = timeout(PATIENCE, complete).await {
        waited?;
    }

    let now = programmed.borrow().clone().unwrap_or_default();
    if let Some(why) = obstacle(&now) {
        bail!("can't forward: {why}");
    }
    if now.unresolved > 0 {
        warn!(
            "the next hop of {} of the servers is unresolved after {PATIENCE:?}: \
             check that they are up, and see `ip route get` and `ip neighbour`",
            now.unresolved
        );
    }
    if !has_caught_up(&desired.borrow()) {
        warn!(
            "still waiting for the other hosts' associations: one that is up without its agent is given 30 s"
        );
    }
    info!("ready: {summary}");
    if let Err(error) = notify_systemd() {
        warn!("can't tell systemd that the agent is ready: {error}");
    }
    Ok(())
}

fn has_caught_up(desired: &Option<Arc<Desired>>) -> bool {
    desired.iter().flat_map(|desired| desired.roles.homes.values()).all(|homes| homes.has_copies)
}

/// A conflict may last, so only a probe that is still running is waited for.
fn is_complete(programmed: &Programmed, conflicts: &Conflicts) -> bool {
    let is_probed = programmed.held_back.iter().all(|(_, address)| conflicts.contains_key(address));
    obstacle(programmed).is_none() && programmed.unresolved == 0 && is_probed
}

/// Why no balancer at all runs.
fn obstacle(programmed: &Programmed) -> Option<&String> {
    let mut results = programmed.balancers.values().map(|outcome| &outcome.result);
    let none_runs = results.clone().all(Result::is_err);
    programmed.problem.as_ref().or(results.find_map(|result| result.as_ref().err()).filter(|_| none_runs))
}

/// As sd_notify(3) has it. The `sd-notify` crate can't reach an abstract socket.
fn notify_systemd() -> io::Result<()> {
    let Some(name) = std::env::var_os("NOTIFY_SOCKET") else { return Ok(()) };
    let address = match name.as_encoded_bytes() {
        [b'@', name @ ..] => SocketAddr::from_abstract_name(name)?,
        _ => SocketAddr::from_pathname(name)?,
    };
    UnixDatagram::unbound()?.send_to_addr(b"READY=1", &address).map(drop)
}
