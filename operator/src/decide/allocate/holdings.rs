//! Who holds which pool address, and who else uses one.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::IpAddr;

use ulb_crds::IpFamily;

use super::pools::Pools;
use crate::decide::intent::{AddressSource, Intent};
use crate::decide::plan::PreviousConfigs;
use crate::settings::Settings;
use crate::world::{BalancerId, Kind, World};

/// Holders go by their UID, since the ledger may name one that no watch has reported yet.
#[derive(Default)]
pub struct Holdings<'a> {
    /// A holder has at most one address of each family.
    by_holder: BTreeMap<&'a str, BTreeMap<IpFamily, IpAddr>>,
    by_address: HashMap<IpAddr, Vec<&'a str>>,
}

impl<'a> Holdings<'a> {
    /// Replaces the holder's address of that family.
    pub fn insert(&mut self, uid: &'a str, address: IpAddr) {
        self.release(uid, IpFamily::of(address));
        self.by_holder.entry(uid).or_default().insert(IpFamily::of(address), address);
        self.by_address.entry(address).or_default().push(uid);
    }

    pub fn release(&mut self, uid: &str, family: IpFamily) {
        let Some(held) = self.by_holder.get_mut(uid) else { return };
        let Some(address) = held.remove(&family) else { return };
        if held.is_empty() {
            self.by_holder.remove(uid);
        }
        self.by_address.entry(address).or_default().retain(|holder| *holder != uid);
    }

    pub fn get(&self, uid: &str, family: IpFamily) -> Option<IpAddr> {
        self.by_holder.get(uid)?.get(&family).copied()
    }

    /// IPv4 comes first.
    pub fn of(&self, uid: &str) -> Vec<IpAddr> {
        self.by_holder.get(uid).into_iter().flat_map(BTreeMap::values).copied().collect()
    }

    pub fn holders_of(&self, address: IpAddr) -> &[&'a str] {
        self.by_address.get(&address).map_or(&[], Vec::as_slice)
    }

    pub fn is_held(&self, address: IpAddr) -> bool {
        !self.holders_of(address).is_empty()
    }

    pub fn holder_count(&self) -> usize {
        self.by_holder.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&'a str, IpAddr)> {
        self.by_holder.iter().flat_map(|(&uid, held)| held.values().map(move |&address| (uid, address)))
    }
}

/// The pool addresses that are in use whether or not the ledger has them. They are handed to no one else.
pub struct InUse {
    users: HashMap<IpAddr, Vec<(BalancerId, Use)>>,
    of_nodes: HashSet<IpAddr>,
}

#[derive(Clone, Copy, PartialEq)]
enum Use {
    /// A spec lists the address, and may yet be refused.
    Listed,
    /// A config or a status has it.
    Served,
}

impl InUse {
    pub fn new(
        intents: &[&Intent],
        previous: &PreviousConfigs<'_>,
        pools: &Pools<'_>,
        world: &World,
        settings: &Settings,
    ) -> Self {
        let mut users = HashMap::<_, Vec<_>>::new();
        let mut add = |address: IpAddr, user: &BalancerId, use_: Use| {
            if pools.containing(address).is_some() {
                users.entry(address).or_default().push((user.clone(), use_));
            }
        };
        for intent in intents {
            let (id, namespace) = (&intent.id, intent.id.namespace());
            let listed = match intent.source() {
                Some(AddressSource::Listed(addresses)) => addresses.as_slice(),
                // Its addresses are another's, and it lets go of them when that one does.
                Some(AddressSource::ServiceStatus(_) | AddressSource::SharedWith { .. }) => continue,
                Some(AddressSource::Pool(_) | AddressSource::IngressNodes(_)) | None => &[],
            };
            // Or a tenant could empty any pool by listing its addresses.
            let may_list = |address: &&IpAddr| {
                settings.grant(namespace, intent.is_tenant).is_none_or(|grant| grant.has_address(**address))
                    || pools.offering(**address, namespace).is_some()
            };
            let running = previous.get(&*intent.uid).into_iter();
            let running = running.flat_map(|config| config.addresses.iter().chain(&config.snat_addresses));
            let for_snat = intent.spec.iter().flat_map(|spec| &spec.draft.snat_addresses);
            listed.iter().chain(for_snat).filter(may_list).for_each(|&address| add(address, id, Use::Listed));
            running.chain(&intent.recorded.addresses).for_each(|&address| add(address, id, Use::Served));
        }
        for (key, service) in world.services.iter() {
            for &address in &service.ingress {
                add(address, &BalancerId::new(Kind::Service, key.clone()), Use::Served);
            }
        }
        let of_nodes = world.nodes.values().flat_map(|node| &node.addresses).copied();
        Self { users, of_nodes: of_nodes.filter(|&address| pools.containing(address).is_some()).collect() }
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        self.users.contains_key(&address) || self.of_nodes.contains(&address)
    }

    /// Who, apart from this balancer, uses the address.
    pub fn other_user(&self, address: IpAddr, id: &BalancerId) -> Option<String> {
        let user =
            self.users.get(&address).into_iter().flatten().map(|(user, _)| user).find(|user| *user != id);
        user.map(ToString::to_string).or_else(|| self.of_nodes.contains(&address).then(|| "a node".into()))
    }

    /// Who serves the address in another namespace.
    pub fn served_outside(&self, address: IpAddr, namespace: &str) -> Option<&BalancerId> {
        let mut users = self.users.get(&address).into_iter().flatten();
        users.find(|(user, use_)| *use_ == Use::Served && user.namespace() != namespace).map(|(user, _)| user)
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.users.keys().chain(&self.of_nodes).copied()
    }
}
