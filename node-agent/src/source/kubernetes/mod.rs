//! The Kubernetes source: builds this host's config from the operator's ConfigMaps and the
//! EndpointSlices, and reports back to the operator.

mod announcing;
mod backends;
mod backlog;
mod bgp_peers;
mod change;
mod holds;
mod listings;
mod member;
mod objects;
mod own_pods;
mod pacer;
mod reporter;
mod scope;
mod settings;
mod slices;
mod state;
mod target_ports;
#[cfg(test)]
mod tests;
mod watches;

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::{FutureExt, StreamExt, stream};
use kube::Client;
use tokio::sync::watch;
use tokio::time::sleep_until;
use tracing::info;
use ulb_core::desired::Config;
use ulb_core::presence::Presence;

use crate::channel::Publisher;
use backlog::Backlog;
use change::Change;
pub use own_pods::list_own_pods;
pub use reporter::{ReportInputs, report};
pub use settings::NodeSettings;
use state::State;

/// A config costs the later stages time for each backend of a changed balancer. So the next one waits this many times as
/// long as the last took to make, and a burst of thousands of changes comes in few configs.
const PACE: u32 = 20;
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// Keeps `config` current, and until its first value, names in `awaited` what that waits for.
pub async fn follow(
    client: &Client,
    settings: &NodeSettings,
    mut presence: watch::Receiver<Arc<Presence>>,
    config: &Publisher<Config>,
    awaited: &watch::Sender<Vec<&'static str>>,
) {
    let mut changes =
        stream::select(watches::configs(client, &settings.namespace), stream::pending().boxed());
    let mut state = State::new(settings.node.clone(), settings.not_serving_grace);
    let mut backlog = Backlog::default();
    loop {
        let began = Instant::now();
        backlog.release_if_due(&mut state, began);
        if let Some(next) = state.advance(began).map(Arc::new) {
            let last = config.send_replace(Some(Arc::clone(&next))).unwrap_or_default();
            if next.affects_roles(&last) {
                backlog.pacer.charge(next.balancers.len(), began);
            }
        }
        let pause_ends = began + LONGEST_PAUSE.min(began.elapsed() * PACE);
        if let Some(scope) = state.next_scope() {
            // The old watch ends first, so that the new list is never older than what has been seen.
            *changes.get_mut().1 = watches::slices(client, &scope);
        }
        let missing = state.awaited();
        if *awaited.borrow() != missing {
            match missing.as_slice() {
                [] => info!("in step with the cluster"),
                missing => info!("waiting for {}", missing.join(", ")),
            }
            awaited.send_replace(missing);
        }

        let deadlines = state.next_deadline().into_iter().chain(backlog.release_at());
        let mut due = deadlines.min().map(|deadline| deadline.max(pause_ends));
        // Returns when the change calls for a new config.
        let mut take = |state: &mut State, change| {
            backlog.offer(change, state, Instant::now()).map_or(pause_ends, |at| at.max(pause_ends))
        };
        loop {
            tokio::select! {
                Some(change) = changes.next() => {
                    due = due.into_iter().chain([take(&mut state, change)]).min();
                }
                // News of a dead node does not wait for the pause.
                Ok(()) = presence.changed() => {
                    state.apply(Change::Presence(presence.borrow_and_update().clone()));
                    break;
                }
                () = sleep_until(due.unwrap_or(began).into()), if due.is_some() => {}
                else => return,
            }
            if due.is_some_and(|due| due <= Instant::now()) {
                break;
            }
        }
        // What has arrived together is published together.
        while let Some(Some(change)) = changes.next().now_or_never() {
            take(&mut state, change);
        }
    }
}
