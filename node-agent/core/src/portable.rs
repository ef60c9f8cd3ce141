//! Associations in a form that means the same on every node and in every release. The tables name
//! groups, backends and frontends by ids, which only one set of maps knows.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::sync::Arc;

use ulb_layout::learned_ids::{IdsUpdate, LearnedIds};
use ulb_layout::snat::{Mapping, MappingKey, PORTS};
use ulb_layout::table::{Key, Value};
use ulb_layout::{Address, Backend, BackendId, Endpoint, FrontendId, GroupId};

use crate::collections::Difference;
use crate::family::Family;
use crate::image::{GroupImage, GroupImages, NO_GROUP};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Association {
    /// The [`Family::identity`] of the balancer's UID.
    pub group: u64,
    /// The port is 0 where affinity is by address.
    pub client: SocketAddr,
    /// The [`Family::identity`] of the backend.
    pub backend: u64,
    /// The VIP and port last used, if the balancer still has them. A port range is named by its first port.
    pub frontend: Option<SocketAddr>,
    pub tick: u32,
    pub established: bool,
    pub snat: Option<SnatMapping>,
    pub ids: LearnedIds,
}

impl Association {
    /// A SNAT mapping counts for one server only. The ids keep this client from being led back, but must not lead here:
    /// the client may be using them at a later address, with the backend that issued them.
    #[must_use]
    pub fn moved_to(self, backend: u64) -> Self {
        Self { backend, snat: None, ids: self.ids.all_contested(), ..self }
    }
}

/// The address and port from which the backend sees the client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SnatMapping {
    pub mapped: SocketAddr,
    /// See [`Mapping::made_at`].
    pub made_at: u32,
}

/// The values of [`Association::group`] for the balancer with this UID, one for each family.
pub fn group_identities(uid: &str) -> [u64; 2] {
    Family::BOTH.map(|family| family.identity(uid))
}

/// The number that represents a node in [`ulb_layout::HomeSet::seeds`].
pub fn seed_of(node: &str) -> u32 {
    Family::V4.identity(node) as u32 | 1
}

/// Why a portable association has no entry in a set of maps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unknown {
    #[error("its balancer is not programmed here")]
    BackendGroup,
    #[error("its backend is not one of the balancer's")]
    Backend,
}

/// Translates between one set of maps and the portable form.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct IdMap {
    /// Only those with a frontend.
    groups: HashMap<GroupId, GroupInfo>,
    group_ids: HashMap<u64, GroupId>,
    backends: HashMap<BackendId, (GroupId, u64)>,
    backend_ids: HashMap<(GroupId, u64), BackendId>,
    frontends: HashMap<FrontendId, (GroupId, SocketAddr)>,
    frontend_ids: HashMap<(GroupId, SocketAddr), FrontendId>,
    /// The addresses of the backends of groups with SNAT.
    snat_servers: HashMap<(GroupId, BackendId), Address>,
    snat_frontends: BTreeMap<(GroupId, Address), FrontendId>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct GroupInfo {
    identity: u64,
    first_frontend: FrontendId,
    period_shift: u8,
    learns_ids: bool,
}

type Entry<'a> = (&'a BackendId, &'a Backend);

/// The backends that one version of a group has, and the other lacks or has otherwise.
fn own_backends<'a>(
    one: &'a GroupImage,
    other: Option<&'a Arc<GroupImage>>,
) -> impl Iterator<Item = Entry<'a>> {
    // The frontends decide whether a group's backends are listed, and how.
    let other = other.filter(|other| other.frontends == one.frontends).map_or(&*NO_GROUP, Arc::as_ref);
    one.backends.diff_by(&other.backends, Backend::eq).filter_map(|it| Some((it.key, it.new?)))
}

impl IdMap {
    pub fn new<'a>(groups: impl IntoIterator<Item = (GroupId, &'a GroupImage)>) -> Self {
        let mut ids = Self::default();
        groups.into_iter().for_each(|(group, image)| ids.add(group, image, image.backends.iter()));
        ids
    }

    /// Takes time only for what differs between `old`, which this map is of, and `new`.
    pub fn follow(&mut self, old: &GroupImages, new: &GroupImages) {
        // An id may pass from one group to another, so all removals come first.
        for Difference { key, old, new } in new.changes_since(old) {
            old.inspect(|old| self.remove(*key, old, own_backends(old, new)));
        }
        for Difference { key, old, new } in new.changes_since(old) {
            new.inspect(|new| self.add(*key, new, own_backends(new, old)));
        }
        // After a half-written plan, two ids may have one name, which went with the first of them.
        let has_lost_a_name = (self.group_ids.len(), self.backend_ids.len(), self.frontend_ids.len())
            != (new.len(), self.backends.len(), self.frontends.len());
        let is_oversized = self.backends.len() < self.backends.capacity() / 8;
        if has_lost_a_name || is_oversized {
            *self = Self::new(new.iter().map(|(id, image)| (*id, image.as_ref())));
        }
    }

    fn add<'a>(&mut self, group: GroupId, image: &GroupImage, backends: impl Iterator<Item = Entry<'a>>) {
        let identity = image.group.identity;
        self.group_ids.insert(identity, group);
        let Some((&first_frontend, first)) = image.vip_frontends().next() else { return };
        let (period_shift, learns_ids) = (first.period_shift, image.group.connection_id.is_learned());
        self.groups.insert(group, GroupInfo { identity, first_frontend, period_shift, learns_ids });
        let has_snat = image.snat_frontends().next().is_some();
        for (&id, backend) in backends {
            self.backends.insert(id, (group, backend.identity));
            self.backend_ids.insert((group, backend.identity), id);
            self.snat_servers.extend(has_snat.then_some(((group, id), backend.address)));
        }
        self.snat_frontends.extend(image.snat_frontends().map(|(id, it)| ((group, it.address), *id)));
        for (&id, frontend) in image.vip_frontends() {
            let name = (group, Endpoint::new(frontend.address, frontend.port).into());
            self.frontends.insert(id, name);
            self.frontend_ids.insert(name, id);
        }
    }

    fn remove<'a>(&mut self, group: GroupId, image: &GroupImage, backends: impl Iterator<Item = Entry<'a>>) {
        self.group_ids.remove(&image.group.identity);
        self.groups.remove(&group);
        for (id, backend) in backends {
            self.backends.remove(id);
            self.backend_ids.remove(&(group, backend.identity));
            self.snat_servers.remove(&(group, *id));
        }
        for (id, frontend) in &image.frontends {
            self.frontends.remove(id).and_then(|name| self.frontend_ids.remove(&name));
            self.snat_frontends.remove(&(group, frontend.address));
        }
    }

    /// `None` if the entry's group or backend is gone. The result lacks its SNAT mapping and its learned ids, which are in
    /// other maps.
    pub fn to_portable(&self, key: &Key<3>, value: Value) -> Option<Association> {
        let (_, backend) = self.backends.get(&value.backend()).filter(|(group, _)| *group == key.group())?;
        let frontend = self.frontends.get(&value.frontend()).filter(|(group, _)| *group == key.group());
        let (address, port) = key.client();
        Some(Association {
            group: self.groups.get(&key.group())?.identity,
            client: Endpoint::new(address, port).into(),
            backend: *backend,
            frontend: frontend.map(|(_, frontend)| *frontend),
            tick: value.tick(),
            established: value.established(),
            snat: None,
            ids: LearnedIds::NONE,
        })
    }

    /// `None` unless the entry's group has SNAT.
    pub fn mapping_key(&self, key: &Key<3>, value: Value) -> Option<MappingKey> {
        Some(MappingKey { client: *key, server: *self.snat_servers.get(&(key.group(), value.backend()))? })
    }

    pub fn group_of_snat_address(&self, address: Address) -> Option<GroupId> {
        self.snat_frontends.keys().find(|(_, own)| *own == address).map(|(group, _)| *group)
    }

    /// `None` if the mapping is void, because its address is no longer the group's.
    pub fn to_portable_mapping(&self, group: GroupId, mapping: &Mapping) -> Option<SnatMapping> {
        (self.snat_frontends.get(&(group, mapping.address)) == Some(&mapping.frontend))
            .then(|| SnatMapping { mapped: mapping.mapped().into(), made_at: mapping.made_at })
    }

    /// `None` if the association has no mapping, or one that its group can't have here.
    pub fn to_mapping(&self, association: &Association) -> Option<(MappingKey, Mapping)> {
        let SnatMapping { mapped, made_at } = association.snat?;
        let ((key, value), mapped) = (self.to_entry(association).ok()?, Endpoint::from(mapped));
        let frontend = *self.snat_frontends.get(&(key.group(), mapped.address))?;
        let mapping = Mapping { address: mapped.address, port: mapped.port(), frontend, made_at };
        Some((self.mapping_key(&key, value)?, mapping)).filter(|_| PORTS.contains(mapping.port))
    }

    pub fn to_entry(&self, association: &Association) -> Result<(Key<3>, Value), Unknown> {
        let group = self.group_id(association.group).ok_or(Unknown::BackendGroup)?;
        let first_frontend = self.groups.get(&group).ok_or(Unknown::BackendGroup)?.first_frontend;
        let backend = *self.backend_ids.get(&(group, association.backend)).ok_or(Unknown::Backend)?;
        let frontend = association.frontend.and_then(|frontend| self.frontend_ids.get(&(group, frontend)));
        let frontend = frontend.copied().unwrap_or(first_frontend);
        let client = Endpoint::from(association.client);
        let value = Value::new(backend, frontend, association.tick, association.established);
        Ok((Key::association(group, client.address, client.port()), value))
    }

    pub fn learns_ids(&self, group: GroupId) -> bool {
        self.groups.get(&group).is_some_and(|group| group.learns_ids)
    }

    /// `None` if the association has no ids, or its group learns none here.
    pub fn to_ids_update(&self, association: &Association) -> Option<IdsUpdate> {
        let ids = Some(association.ids).filter(|ids| !ids.is_empty())?;
        let (key, value) = self.to_entry(association).ok()?;
        self.learns_ids(key.group()).then_some(IdsUpdate { key, value, ids })
    }

    /// A reply record's value, in the ids of `other`.
    pub fn reply_record_in(&self, other: &Self, value: Value) -> Option<Value> {
        let (group, backend) = self.backends.get(&value.backend())?;
        let group = other.group_id(self.groups.get(group)?.identity)?;
        let frontend = match value.frontend() {
            0 => 0,
            id => *other.frontend_ids.get(&(group, self.frontends.get(&id)?.1))?,
        };
        Some(Value::new(
            *other.backend_ids.get(&(group, *backend))?,
            frontend,
            value.tick(),
            value.established(),
        ))
    }

    pub fn group_id(&self, identity: u64) -> Option<GroupId> {
        self.group_ids.get(&identity).copied()
    }

    pub fn backend_identity(&self, id: BackendId) -> Option<u64> {
        Some(self.backends.get(&id)?.1)
    }

    /// See [`Key::end_of_period`].
    pub fn period_shift(&self, group: GroupId) -> Option<u8> {
        Some(self.groups.get(&group)?.period_shift)
    }
}
