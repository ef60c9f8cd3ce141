//! What the watches report.

use std::collections::BTreeMap;
use std::sync::Arc;

use ulb_core::desired::HandOffKeys;
use ulb_core::presence::Presence;
use ulb_crds::config::{BalancerConfig, ClusterConfig};
use ulb_crds::endpoints::Slice;

use super::bgp_peers::Passwords;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct ObjectKey {
    pub namespace: String,
    pub name: String,
}

pub enum Update<T> {
    /// `None` if the object is gone.
    One(ObjectKey, Option<T>),
    /// A complete list: what it lacks is gone.
    All(BTreeMap<ObjectKey, T>),
}

impl<T> Update<T> {
    /// The value, for a watch of a single object.
    pub fn into_only(self) -> Option<T> {
        match self {
            Self::One(_, value) => value,
            Self::All(all) => all.into_values().next(),
        }
    }

    /// Splits this into updates of single objects, given the keys that were there before.
    pub fn split<'a>(self, known: impl Iterator<Item = &'a ObjectKey>) -> Vec<(ObjectKey, Option<T>)> {
        match self {
            Self::One(key, value) => vec![(key, value)],
            Self::All(all) => {
                let gone: Vec<_> =
                    known.filter(|key| !all.contains_key(key)).map(|key| (key.clone(), None)).collect();
                gone.into_iter().chain(all.into_iter().map(|(key, value)| (key, Some(value)))).collect()
            }
        }
    }
}

pub enum ConfigObject {
    Cluster(ClusterConfig),
    Balancer(Box<BalancerConfig>),
}

pub enum Change {
    Configs(Update<ConfigObject>),
    Keys(Update<HandOffKeys>),
    Passwords(Update<Passwords>),
    Slices(Update<Slice>),
    /// This comes from the agents, and not from the API server.
    Presence(Arc<Presence>),
}
