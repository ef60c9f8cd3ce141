//! Where the desired state comes from: a cluster, or a file.

mod config;
pub mod file;
pub mod kubernetes;

use std::sync::Arc;

use tokio::sync::watch;
use ulb_core::desired::Desired;

/// Holds `None` until the source knows the whole desired state.
pub type Publisher = watch::Sender<Option<Arc<Desired>>>;
