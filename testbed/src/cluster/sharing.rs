//! Which cluster a test gets.

use std::sync::{Arc, Condvar, LazyLock, Mutex, MutexGuard, PoisonError};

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
/// cluster is replaced. `ULB_TEST_CLUSTERS` says how many may run at once; the default is one.
pub fn alone(layout: &Layout, test: impl FnOnce(&mut Tenant) -> Result<()>) -> Result<()> {
    let mut turn = Turn::wait(layout);
    let fitting = turn.cluster.take().filter(|cluster| cluster.layout == *layout);
    let mut tenant = Tenant::move_in(fitting.map_or_else(|| start(layout), Ok)?)?;
    let began = std::time::Instant::now();
    tenant.run(test)?;
    turn.cluster = tenant.move_out()?;
    println!("had its cluster for {:.0?}", began.elapsed());
    Ok(())
}

fn start(layout: &Layout) -> Result<Arc<Cluster>> {
    // A start keeps two cores busy, so several at once would only bring each nearer its deadlines.
    // The lock is on the folder that all test programs lie in.
    let one_at_a_time = std::fs::File::open(std::env::current_exe()?.with_file_name(""))?;
    one_at_a_time.lock()?;
    let cluster = Cluster::start_with(layout)?;
    cluster.install_ulb(layout.values)?;
    Ok(Arc::new(cluster))
}

struct Pool {
    /// One for each cluster that may run and that no test has: a spare one, or room for a new one.
    free: Vec<Option<Arc<Cluster>>>,
    waiting: Vec<Layout>,
}

static POOL: LazyLock<Mutex<Pool>> = LazyLock::new(|| {
    let most = std::env::var("ULB_TEST_CLUSTERS").map_or(1, |text| {
        text.parse::<std::num::NonZeroUsize>().expect("ULB_TEST_CLUSTERS is a count").get()
    });
    Mutex::new(Pool { free: vec![None; most], waiting: Vec::new() })
});
static POOL_CHANGED: Condvar = Condvar::new();

fn pool() -> MutexGuard<'static, Pool> {
    POOL.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Pool {
    /// A cluster that fits, or else a place whose cluster no waiting test could use.
    fn place_for(&self, layout: &Layout) -> Option<usize> {
        let layouts = || self.free.iter().map(|spare| spare.as_ref().map(|cluster| &cluster.layout));
        (layouts().position(|spare| spare == Some(layout)))
            .or_else(|| layouts().position(|spare| spare.is_none_or(|spare| !self.waiting.contains(spare))))
    }
}

/// The right to run one cluster. It returns to the pool on a panic too.
struct Turn {
    cluster: Option<Arc<Cluster>>,
}

impl Turn {
    fn wait(layout: &Layout) -> Self {
        let mut pool = pool();
        pool.waiting.push(layout.clone());
        let place = loop {
            match pool.place_for(layout) {
                Some(place) => break place,
                None => pool = POOL_CHANGED.wait(pool).unwrap_or_else(PoisonError::into_inner),
            }
        };
        let own = pool.waiting.iter().position(|waiting| waiting == layout).expect("it was added above");
        pool.waiting.swap_remove(own);
        POOL_CHANGED.notify_all();
        Self { cluster: pool.free.swap_remove(place) }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        pool().free.push(self.cluster.take());
        POOL_CHANGED.notify_all();
    }
}
