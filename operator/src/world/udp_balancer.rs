//! What the operator keeps of a `UdpBalancer`.

use k8s_openapi::jiff::Timestamp;
use kube::api::ObjectMeta;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use ulb_crds::{Invalid, UdpBalancer, UdpBalancerSpec, UdpBalancerStatus};

use super::cache::{Cache, Cached, Delta};
use super::kind::{BalancerId, Kind};
use super::stale::StaleBalancers;

/// A `UdpBalancer` with its spec left as JSON, so that one whose spec does not decode still gets a status.
#[derive(Clone, Debug, Deserialize, kube::Resource)]
#[resource(inherit = UdpBalancer)]
pub struct RawUdpBalancer {
    metadata: ObjectMeta,
    #[serde(default)]
    spec: Value,
    #[serde(default)]
    status: Value,
}

#[derive(Debug, PartialEq)]
pub struct CachedUdpBalancer {
    pub uid: String,
    pub resource_version: String,
    pub generation: i64,
    pub created: Timestamp,
    /// A valid spec, or what is wrong with it.
    pub spec: Result<UdpBalancerSpec, Vec<String>>,
    pub status: UdpBalancerStatus,
}

impl Cached for CachedUdpBalancer {
    type Object = RawUdpBalancer;

    fn new(RawUdpBalancer { metadata, spec, status }: RawUdpBalancer) -> Option<Self> {
        if metadata.deletion_timestamp.is_some() {
            return None;
        }
        Some(Self {
            uid: metadata.uid?,
            resource_version: metadata.resource_version?,
            generation: metadata.generation?,
            created: metadata.creation_timestamp?.0,
            spec: checked(spec, ulb_crds::validate),
            status: serde_json::from_value(status).unwrap_or_default(),
        })
    }
}

/// A valid spec, or what is wrong with it.
pub(super) fn checked<T: DeserializeOwned>(
    spec: Value,
    validate: fn(&T) -> Result<(), Vec<Invalid>>,
) -> Result<T, Vec<String>> {
    let spec = serde_json::from_value(spec).map_err(|error| vec![format!("spec: {error}")])?;
    validate(&spec).map_err(|found| Vec::from_iter(found.iter().map(ToString::to_string)))?;
    Ok(spec)
}

/// A change to the status alone, such as our own write, needs no new plan, unless it gives up an address.
pub fn update(
    cache: &mut Cache<CachedUdpBalancer>,
    delta: Delta<CachedUdpBalancer>,
    stale: &mut StaleBalancers,
) {
    let needs_plan = |old: &CachedUdpBalancer, new: &CachedUdpBalancer| {
        (&old.uid, old.generation) != (&new.uid, new.generation)
            || old.status.addresses.iter().any(|address| !new.status.addresses.contains(address))
    };
    for (key, old) in cache.apply(delta) {
        stale.plan |= old.as_ref().zip(cache.get(&key)).is_none_or(|(old, new)| needs_plan(old, new));
        stale.statuses.insert(BalancerId::new(Kind::UdpBalancer, key));
    }
}
