//! The desired state from the operator's config and the EndpointSlices, and the report back.

mod holds;
mod objects;
pub mod refusals;
mod reporter;
mod roster;
mod state;
#[cfg(test)]
mod tests;
mod watches;

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::{FutureExt, StreamExt};
use kube::Client;
use tokio::sync::watch;
use tokio::time::sleep_until;
use tracing::info;

use super::Publisher;
pub use reporter::report;
use state::State;

#[derive(Clone)]
pub struct Settings {
    pub node: String,
    /// Holds the config, the keys and the reports.
    pub namespace: String,
    pub not_serving_grace: Duration,
}

/// Keeps `desired` current, and until its first value, names in `awaited` what that waits for.
pub async fn follow(
    client: &Client,
    settings: &Settings,
    desired: &Publisher,
    awaited: &watch::Sender<Vec<&'static str>>,
) {
    let mut changes = watches::changes(client, &settings.namespace);
    let mut state = State::new(settings.node.clone(), settings.not_serving_grace);
    loop {
        if let Some(next) = state.advance(Instant::now()) {
            desired.send_replace(Some(Arc::new(next)));
        }
        let missing = state.awaited();
        if *awaited.borrow() != missing {
            match missing.as_slice() {
                [] => info!("in step with the cluster"),
                missing => info!("waiting for {}", missing.join(", ")),
            }
            awaited.send_replace(missing);
        }

        let deadline = state.next_deadline();
        tokio::select! {
            Some(change) = changes.next() => state.apply(change),
            () = sleep_until(deadline.unwrap_or_else(Instant::now).into()), if deadline.is_some() => {}
            else => return,
        }
        // What has arrived together is published together.
        while let Some(Some(change)) = changes.next().now_or_never() {
            state.apply(change);
        }
    }
}
