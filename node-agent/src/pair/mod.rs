//! Standalone hosts that share their VIPs and associations. They are a cluster with no operator: [`crate::cluster`]
//! runs its election and replication.

mod comparison;
mod members;

use std::sync::Arc;

use anyhow::Result;
use tokio::sync::watch;
use ulb_core::desired::{Cluster, Config, paired};

pub use self::comparison::{Comparison, PeerState, PeerStates};
pub use self::members::cluster;
use crate::channel::{Latest, Publisher};

/// The stage after the file. A host can't be cordoned, so it counts as leaving once its agent is `stopping`, and
/// then gives its routes up too.
pub async fn join(
    mut cluster: Arc<Cluster>,
    force_announce: bool,
    mut file: Latest<Config>,
    stopping: watch::Receiver<bool>,
    output: Publisher<Config>,
) -> Result<()> {
    let mut stopping = Some(stopping);
    loop {
        let (latest, last) = (file.borrow_and_update().clone(), output.borrow().clone().unwrap_or_default());
        output.send_replace(latest.map(|latest| Arc::new(paired(&latest, &cluster, force_announce, &last))));
        tokio::select! {
            changed = file.changed() => changed?,
            Some(()) = async { stopping.as_mut()?.changed().await.ok() } => {
                stopping = None;
                Arc::make_mut(&mut cluster).leaving = [cluster.this_node.clone()].into();
            }
        }
    }
}
