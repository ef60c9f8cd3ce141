//! What the operator keeps of a `BgpPeer`, and of the Secrets that hold passwords.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use k8s_openapi::jiff::Timestamp;
use kube::api::ObjectMeta;
use serde::Deserialize;
use serde_json::Value;
use ulb_crds::{BgpPeer, BgpPeerSpec, BgpPeerStatus, SecretRef, validate_bgp_peer};

use super::cache::{Cache, Cached, Delta};
use super::stale::StaleBalancers;
use super::udp_balancer::checked;

/// A `BgpPeer` with its spec left as JSON, so that one whose spec does not decode still gets a status.
#[derive(Clone, Debug, Deserialize, kube::Resource)]
#[resource(inherit = BgpPeer)]
pub struct RawBgpPeer {
    metadata: ObjectMeta,
    #[serde(default)]
    spec: Value,
    #[serde(default)]
    status: Value,
}

#[derive(Debug, PartialEq)]
pub struct CachedPeer {
    pub uid: String,
    pub resource_version: String,
    pub generation: i64,
    pub created: Timestamp,
    /// A valid spec, or what is wrong with it.
    pub spec: Result<BgpPeerSpec, Vec<String>>,
    pub status: BgpPeerStatus,
}

impl Cached for CachedPeer {
    type Object = RawBgpPeer;

    fn new(RawBgpPeer { metadata, spec, status }: RawBgpPeer) -> Option<Self> {
        if metadata.deletion_timestamp.is_some() {
            return None;
        }
        Some(Self {
            uid: metadata.uid?,
            resource_version: metadata.resource_version?,
            generation: metadata.generation?,
            created: metadata.creation_timestamp?.0,
            spec: checked(spec, validate_bgp_peer),
            status: serde_json::from_value(status).unwrap_or_default(),
        })
    }
}

/// A change to the status alone, such as our own write, needs no new plan.
pub fn update(cache: &mut Cache<CachedPeer>, delta: Delta<CachedPeer>, stale: &mut StaleBalancers) {
    for (key, old) in cache.apply(delta) {
        let [old, new] = [old.as_ref(), cache.get(&key)].map(|peer| peer.map(|it| (&it.uid, it.generation)));
        stale.plan |= old != new;
        stale.peer_statuses = true;
    }
}

/// It is not `Debug`, so that no log can show it.
#[derive(Clone, PartialEq)]
pub struct Password(pub Vec<u8>);

/// Any Secret in ulb's namespace. Only the key that a `BgpPeer` would read is kept.
#[derive(PartialEq)]
pub struct PasswordSecret(pub Option<Password>);

impl Cached for PasswordSecret {
    type Object = Secret;

    fn new(secret: Secret) -> Option<Self> {
        let value = secret.data.and_then(|mut data| data.remove(SecretRef::KEY));
        Some(Self(value.map(|bytes| Password(bytes.0))))
    }
}

/// The Secret from which the agents read the passwords.
#[derive(PartialEq)]
pub struct AgentPasswords {
    pub resource_version: String,
    pub owners: Vec<OwnerReference>,
    pub by_peer: BTreeMap<String, Password>,
}

impl Cached for AgentPasswords {
    type Object = Secret;

    fn new(Secret { metadata, data, .. }: Secret) -> Option<Self> {
        Some(Self {
            resource_version: metadata.resource_version?,
            owners: metadata.owner_references.unwrap_or_default(),
            by_peer: data.into_iter().flatten().map(|(peer, bytes)| (peer, Password(bytes.0))).collect(),
        })
    }
}
