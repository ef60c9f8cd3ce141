//! The EndpointSlices that the agent has seen, by Service, and which Services it knows that way.

use std::collections::{BTreeMap, BTreeSet};

use ulb_crds::endpoints::{Endpoint, EndpointId, ServiceKey, Slice, merge_endpoints};

use super::change::{ObjectKey, Update};
use super::listings::Endpoints;
use super::scope::Scope;

#[derive(Default)]
pub struct Slices {
    owners: BTreeMap<ObjectKey, ServiceKey>,
    by_service: BTreeMap<ServiceKey, Vec<(String, Slice)>>,
    scope: Scope,
    is_listing: bool,
    was_listed: bool,
}

impl Slices {
    /// Notes that the watch starts anew. The slices stay as they are until its list has come.
    pub fn rewatch(&mut self, scope: Scope) {
        (self.scope, self.is_listing) = (scope, true);
    }

    pub fn is_listing(&self) -> bool {
        self.is_listing
    }

    pub fn was_listed(&self) -> bool {
        self.was_listed
    }

    /// Whether the Service's slices are all here, so that having none means that it has no endpoints.
    pub fn knows(&self, service: &ServiceKey) -> bool {
        self.was_listed && !self.is_listing && self.scope.covers(service)
    }

    /// As the Service's slices list them, so one may come twice.
    pub fn listed(&self, service: &ServiceKey) -> impl Iterator<Item = &Endpoint> + Clone + use<'_> {
        self.by_service.get(service).into_iter().flatten().flat_map(|(_, slice)| &slice.endpoints)
    }

    /// The Service's endpoints, or `only` those.
    pub fn endpoints(&self, service: &ServiceKey, only: Option<&BTreeSet<EndpointId>>) -> Endpoints {
        let Some(only) = only else { return merge_endpoints(self.listed(service)) };
        // Making each endpoint's identity would copy its UID.
        let (mut uids, mut servers) = (BTreeSet::new(), BTreeSet::new());
        for identity in only {
            match identity {
                EndpointId::Pod { uid, ipv6 } => uids.insert((uid, *ipv6)),
                EndpointId::Outside(address) => servers.insert(address),
            };
        }
        merge_endpoints(self.listed(service).filter(|it| match &it.pod {
            Some(pod) => uids.contains(&(&pod.uid, it.address.is_ipv6())),
            None => servers.contains(&it.address),
        }))
    }

    /// Tells `on_change` of each endpoint that a slice has lost, gained or changed.
    pub fn apply(&mut self, update: Update<Slice>, mut on_change: impl FnMut(&ServiceKey, &Endpoint)) {
        if matches!(update, Update::All(_)) {
            (self.was_listed, self.is_listing) = (true, false);
        }
        for (key, new) in update.split(self.owners.keys()) {
            let old = self.remove(&key);
            for (one, other) in [(&old, &new), (&new, &old)] {
                let Some(one) = one else { continue };
                let other =
                    other.as_ref().filter(|it| it.service == one.service).map_or(&[][..], |it| &it.endpoints);
                let differs =
                    |(place, it): &(usize, &Endpoint)| other.get(*place) != Some(it) && !other.contains(it);
                one.endpoints
                    .iter()
                    .enumerate()
                    .filter(differs)
                    .for_each(|(_, it)| on_change(&one.service, it));
            }
            new.into_iter().for_each(|slice| self.insert(key.clone(), slice));
        }
    }

    fn remove(&mut self, key: &ObjectKey) -> Option<Slice> {
        let service = self.owners.remove(key)?;
        let siblings = self.by_service.get_mut(&service)?;
        let (_, slice) = siblings.remove(siblings.iter().position(|(name, _)| *name == key.name)?);
        if siblings.is_empty() {
            self.by_service.remove(&service);
        }
        Some(slice)
    }

    /// Siblings are in the order of their names, so that a tie between two listings does not depend on which came last.
    fn insert(&mut self, key: ObjectKey, mut slice: Slice) {
        slice.endpoints.shrink_to_fit();
        self.owners.insert(key.clone(), slice.service.clone());
        let siblings = self.by_service.entry(slice.service.clone()).or_insert_with(|| Vec::with_capacity(1));
        siblings.insert(siblings.partition_point(|(name, _)| *name < key.name), (key.name, slice));
    }
}
