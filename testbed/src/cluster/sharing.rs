//! Which cluster a test gets.

use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use anyhow::{Result, anyhow};

use super::{Cluster, Layout, Tenant};

/// Runs a test beside others, on the two nodes that its test program shares. ulb is installed with
/// the chart's defaults. The test must change nothing that another could notice.
pub fn shared(test: impl FnOnce(&Tenant) -> Result<()>) -> Result<()> {
    static CLUSTER: LazyLock<Result<Arc<Cluster>>> = LazyLock::new(|| start(&Layout::TWO_NODES));
    let cluster = CLUSTER.as_ref().map_err(|error| anyhow!("{error:#}"))?;
    Tenant::move_in(cluster.clone())?.run(|tenant| test(tenant))
}

/// Runs a test with a cluster to itself, on which ulb is installed.
///
/// The next such test that asks for an equal layout gets the same cluster, so a test that passes
/// must first undo what it did to nodes and to ulb, or call [`Tenant::spoil`]. After a failure the
/// cluster is replaced.
pub fn alone(layout: &Layout, test: impl FnOnce(&mut Tenant) -> Result<()>) -> Result<()> {
    static SPARE: Mutex<Option<Arc<Cluster>>> = Mutex::new(None);
    let mut spare = SPARE.lock().unwrap_or_else(PoisonError::into_inner);
    let fitting = spare.take().filter(|cluster| cluster.layout == *layout);
    let mut tenant = Tenant::move_in(fitting.map_or_else(|| start(layout), Ok)?)?;
    tenant.run(test)?;
    *spare = tenant.move_out()?;
    Ok(())
}

fn start(layout: &Layout) -> Result<Arc<Cluster>> {
    let cluster = Cluster::start_with(layout)?;
    cluster.install_ulb(layout.values)?;
    Ok(Arc::new(cluster))
}
