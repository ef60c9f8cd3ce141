//! A view of the running data plane, for metrics and for people.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::watch;
use ulb_core::network::Network;
use ulb_core::plan::Placed;
use ulb_layout::table::{Key, Value};
use ulb_layout::{Address, Endpoint, PoolId, Port};

use super::sweep::Sweeper;
use crate::dataplane::Maps;

/// What the last reconciliation left.
#[derive(Debug, Default)]
pub struct Snapshot {
    /// By UID.
    pub placed: BTreeMap<String, Arc<Placed>>,
    pub network: Arc<Network>,
    /// How long the last reconciliation that wrote anything took, and how many such there have been.
    pub last_change: Duration,
    pub changes: u64,
    pub failures: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Association {
    pub pool: PoolId,
    /// Its port is 0 where affinity is by address.
    pub client: Endpoint,
    pub value: Value,
}

impl Association {
    pub(super) fn new<const W: usize>(key: &Key<W>, value: Value) -> Self {
        let (address, port) = key.client();
        Self { pool: key.pool(), client: Endpoint::new(address, port), value }
    }
}

#[derive(Clone)]
pub struct Inspector {
    pub(super) sweeper: Arc<Sweeper>,
    pub snapshot: watch::Receiver<Arc<Snapshot>>,
}

impl Inspector {
    pub fn maps(&self) -> &Maps {
        &self.sweeper.maps
    }

    /// How many associations the pool has. It reads counters, not the table.
    pub fn count(&self, pool: PoolId) -> Result<u64> {
        self.sweeper.associations(pool)
    }

    /// `client`'s port must be 0 where affinity is by address. The backend that it names may be gone.
    pub fn association(&self, pool: PoolId, client: SocketAddr) -> Result<Option<Value>> {
        let (maps, address, port) = (self.maps(), Address::from(client.ip()), Port::new(client.port()));
        if address.is_v4() {
            maps.associations_v4.find(&Key::association(pool, address, port), &maps.host.secret())
        } else {
            maps.associations_v6.find(&Key::association(pool, address, port), &maps.host.secret())
        }
    }

    /// Blocks while it walks both tables. An error from `visit` ends the walk.
    pub fn associations(&self, mut visit: impl FnMut(Association) -> Result<()>) -> Result<()> {
        self.maps().associations_v4.walk(|key, value| visit(Association::new(key, value)))?;
        self.maps().associations_v6.walk(|key, value| visit(Association::new(key, value)))
    }

    /// Blocks while it removes the associations that `chosen` picks. Returns how many.
    pub fn forget(&self, chosen: impl Fn(&Association) -> bool) -> Result<u64> {
        self.sweeper.remove_associations(chosen)
    }
}
