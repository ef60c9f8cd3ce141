//! Associations in a form that means the same on every node and in every release. The tables name
//! pools, backends and frontends by ids, which only one set of maps knows.

use std::collections::HashMap;
use std::net::SocketAddr;

use ulb_layout::table::{Key, Value};
use ulb_layout::{BackendId, Endpoint, FrontendId, PoolId};

use crate::image::PoolImage;
use crate::plan::Family;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Association {
    /// The [`crate::plan::Family::identity`] of the balancer's UID.
    pub pool: u64,
    /// Its port is 0 where affinity is by address.
    pub client: SocketAddr,
    /// The [`crate::plan::Family::identity`] of the backend.
    pub backend: u64,
    /// The VIP and port last used, if the balancer still has them. A range goes by its first port.
    pub frontend: Option<SocketAddr>,
    pub tick: u32,
    pub established: bool,
}

/// What [`Association::pool`] can be for the balancer with this UID.
pub fn pool_identities(uid: &str) -> [u64; 2] {
    Family::BOTH.map(|family| family.identity(uid))
}

/// What stands for a node in [`ulb_layout::Homes::seeds`].
pub fn seed_of(node: &str) -> u32 {
    Family::V4.identity(node) as u32 | 1
}

/// What a set of maps lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unknown {
    #[error("its balancer is not programmed here")]
    Pool,
    #[error("its backend is not one of the balancer's")]
    Backend,
}

/// Translates between one set of maps and the portable form.
#[derive(Debug, Default)]
pub struct Dictionary {
    pools: HashMap<PoolId, PoolWords>,
    pool_ids: HashMap<u64, PoolId>,
    backends: HashMap<BackendId, (PoolId, u64)>,
    backend_ids: HashMap<(PoolId, u64), BackendId>,
    frontends: HashMap<FrontendId, (PoolId, SocketAddr)>,
    frontend_ids: HashMap<(PoolId, SocketAddr), FrontendId>,
}

#[derive(Debug)]
struct PoolWords {
    identity: u64,
    first_frontend: FrontendId,
    period_shift: u8,
}

impl Dictionary {
    pub fn new<'a>(pools: impl IntoIterator<Item = (PoolId, &'a PoolImage)>) -> Self {
        let mut words = Self::default();
        for (pool, image) in pools {
            let Some((&first_frontend, first)) = image.frontends.first_key_value() else { continue };
            let identity = image.pool.identity;
            words
                .pools
                .insert(pool, PoolWords { identity, first_frontend, period_shift: first.period_shift });
            words.pool_ids.insert(identity, pool);
            for (&id, backend) in &image.backends {
                words.backends.insert(id, (pool, backend.identity));
                words.backend_ids.insert((pool, backend.identity), id);
            }
            for (&id, frontend) in &image.frontends {
                let name = (pool, Endpoint::new(frontend.address, frontend.port).into());
                words.frontends.insert(id, name);
                words.frontend_ids.insert(name, id);
            }
        }
        words
    }

    /// `None` if its pool or its backend is gone.
    pub fn describe(&self, key: &Key<3>, value: Value) -> Option<Association> {
        let (_, backend) = self.backends.get(&value.backend()).filter(|(pool, _)| *pool == key.pool())?;
        let frontend = self.frontends.get(&value.frontend()).filter(|(pool, _)| *pool == key.pool());
        let (address, port) = key.client();
        Some(Association {
            pool: self.pools.get(&key.pool())?.identity,
            client: Endpoint::new(address, port).into(),
            backend: *backend,
            frontend: frontend.map(|(_, frontend)| *frontend),
            tick: value.tick(),
            established: value.established(),
        })
    }

    pub fn place(&self, association: &Association) -> Result<(Key<3>, Value), Unknown> {
        let pool = self.pool_id(association.pool).ok_or(Unknown::Pool)?;
        let backend = *self.backend_ids.get(&(pool, association.backend)).ok_or(Unknown::Backend)?;
        let frontend = association.frontend.and_then(|frontend| self.frontend_ids.get(&(pool, frontend)));
        let frontend = frontend.copied().unwrap_or_else(|| self.pools[&pool].first_frontend);
        let client = Endpoint::from(association.client);
        let value = Value::new(backend, frontend, association.tick, association.established);
        Ok((Key::association(pool, client.address, client.port()), value))
    }

    /// A reply record's value, in the ids of `other`.
    pub fn reply_record_in(&self, other: &Self, value: Value) -> Option<Value> {
        let (pool, backend) = self.backends.get(&value.backend())?;
        let pool = other.pool_id(self.pools.get(pool)?.identity)?;
        let frontend = match value.frontend() {
            0 => 0,
            id => *other.frontend_ids.get(&(pool, self.frontends.get(&id)?.1))?,
        };
        Some(Value::new(
            *other.backend_ids.get(&(pool, *backend))?,
            frontend,
            value.tick(),
            value.established(),
        ))
    }

    pub fn pool_id(&self, identity: u64) -> Option<PoolId> {
        self.pool_ids.get(&identity).copied()
    }

    pub fn backend_identity(&self, id: BackendId) -> Option<u64> {
        Some(self.backends.get(&id)?.1)
    }

    /// See [`Key::end_of_period`].
    pub fn period_shift(&self, pool: PoolId) -> Option<u8> {
        Some(self.pools.get(&pool)?.period_shift)
    }
}
