//! What a balancer's Services list. An endpoint is one backend, however many of them list it.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use ulb_core::desired::ServiceSet;
use ulb_crds::config::{PortConfig, PortTarget, WeightedService};
use ulb_crds::endpoints::{Endpoint, EndpointId};

use super::slices::Slices;
use super::target_ports::WantedPort;

pub type Endpoints = BTreeMap<EndpointId, Endpoint>;

pub struct Listings<'a> {
    /// In the order of the balancer's list.
    services: Vec<ListedService<'a>>,
}

struct ListedService<'a> {
    config: &'a WeightedService,
    endpoints: Endpoints,
    wanted: Vec<WantedPort<'a>>,
}

impl<'a> Listings<'a> {
    /// With `only`, it leaves out all other endpoints.
    pub fn new(
        services: &'a [WeightedService],
        ports: &[PortConfig],
        slices: &Slices,
        only: Option<&BTreeSet<EndpointId>>,
    ) -> Self {
        let service = |config: &'a WeightedService| {
            let key = config.key();
            let (endpoints, listed) = (slices.endpoints(&key, only), slices.listed(&key));
            let wanted = (ports.iter().zip(&config.targets))
                .map(|(port, target)| WantedPort::new(port.port, target, listed.clone()));
            ListedService { config, endpoints, wanted: wanted.collect() }
        };
        Self { services: services.iter().map(service).collect() }
    }

    /// Each endpoint once.
    pub fn merged(&self) -> BTreeMap<&EndpointId, Cow<'_, Endpoint>> {
        let mut merged = BTreeMap::<_, Cow<Endpoint>>::new();
        for (identity, endpoint) in self.services.iter().flat_map(|service| &service.endpoints) {
            let entry = merged.entry(identity).and_modify(|known| known.to_mut().merge_listing(endpoint));
            entry.or_insert(Cow::Borrowed(endpoint));
        }
        merged
    }

    /// Each Service's listing of an endpoint, with the ports to look for there.
    pub fn of(&self, identity: &EndpointId) -> impl Iterator<Item = (&Endpoint, &[WantedPort<'a>])> + Clone {
        self.services.iter().filter_map(|service| Some((service.endpoints.get(identity)?, &*service.wanted)))
    }

    /// The Services in whose shares an endpoint takes part. One that has none of the balancer's ports does not
    /// get to serve through another's.
    pub fn services_of(&self, identity: &EndpointId) -> ServiceSet {
        let listing = self.indexes(|service| service.endpoints.contains_key(identity));
        let is_shared = listing.clone().count() > 1;
        let has_port = |index: usize| {
            self.services[index].config.targets.iter().any(|target| *target != PortTarget::missing())
        };
        listing.filter(|&index| !is_shared || has_port(index)).collect()
    }

    /// The Services whose weight is above 0.
    pub fn weighted(&self) -> ServiceSet {
        self.indexes(|service| service.config.weight > 0).collect()
    }

    fn indexes(&self, fits: impl Fn(&ListedService) -> bool + Clone) -> impl Iterator<Item = usize> + Clone {
        (0..self.services.len()).filter(move |&index| fits(&self.services[index]))
    }
}
