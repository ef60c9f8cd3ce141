//! The config maps as the kernel would hold them, read as the programs would read them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use ulb_core::image::{HostImage, Image, Indexes, Write};
use ulb_layout::{
    Address, Backend, BackendGroup, BackendId, Endpoint, Frontend, FrontendFlags, FrontendId, GroupId,
    HandOffSettings, HomeSet, Hop, MAX_PORTS, NodeRoute, PICKS_PER_PAGE, Page, PageKey, Port, Prefix, Vip,
    connection_id,
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Maps {
    pub groups: BTreeMap<GroupId, BackendGroup>,
    pub frontends: BTreeMap<FrontendId, Frontend>,
    pub backends: BTreeMap<BackendId, Backend>,
    /// Each page, and the ids on it.
    pub pages: BTreeMap<PageKey, (Page, BTreeSet<BackendId>)>,
    pub ranges: BTreeMap<Prefix, ()>,
    pub client_rates: BTreeMap<GroupId, u64>,
    pub server_ids: BTreeMap<u64, BackendId>,
    pub homes: BTreeMap<GroupId, Box<HomeSet>>,
    pub snat_pools: BTreeMap<GroupId, Box<ulb_layout::snat::SnatPool>>,
    pub vips: BTreeMap<Address, Vip>,
    pub indexes: Indexes,
    pub hand_off: HandOffSettings,
    pub nodes: BTreeMap<Address, NodeRoute>,
    pub routes: BTreeMap<Prefix, Hop>,
    pub octet_routes: BTreeMap<u8, Hop>,
}

fn set<K: Ord, V>(map: &mut BTreeMap<K, V>, key: K, value: Option<V>) {
    match value {
        Some(value) => map.insert(key, value),
        None => map.remove(&key),
    };
}

impl Maps {
    pub fn write(&mut self, write: Write) {
        match write {
            Write::ResetGroupCounters(id) => assert!(!self.groups.contains_key(&id), "group {id} is in use"),
            Write::ResetBackendCounters(id) => {
                assert!(!self.backends.contains_key(&id), "backend {id} is in use")
            }
            Write::HandOff(settings) => self.hand_off = settings,
            Write::Node(address, peer) => set(&mut self.nodes, address, peer),
            Write::Route(prefix, hop) => set(&mut self.routes, prefix, hop),
            Write::OctetRoute(octet, hop) => set(&mut self.octet_routes, octet, hop),
            Write::BackendGroup(id, group) => set(&mut self.groups, id, group),
            Write::Range(range, present) => set(&mut self.ranges, range, present),
            Write::ServerId(key, id) => set(&mut self.server_ids, key, id),
            Write::ClientRate(id, interval) => set(&mut self.client_rates, id, interval),
            Write::Homes(id, homes) => set(&mut self.homes, id, homes),
            Write::SnatPool(id, pool) => set(&mut self.snat_pools, id, pool),
            Write::Vip(address, vip) => set(&mut self.vips, address, vip),
            Write::PortRange(ports, sender) => _ = self.indexes.port_ranges.set(ports, sender),
            Write::Features(features) => self.indexes.features = features,
            Write::Page(key, page) => set(&mut self.pages, key, page.map(|page| (*page, (*page).into()))),
            Write::Backend(id, backend) => set(&mut self.backends, id, backend.map(|backend| *backend)),
            Write::Frontend(id, frontend) => set(&mut self.frontends, id, frontend),
            Write::Target(target, id) => _ = self.indexes.targets.set(target, id),
            Write::Sender(endpoint, sender) => _ = self.indexes.senders.set(endpoint, sender),
            Write::FrontendIndex(endpoint, id) => _ = self.indexes.frontends.set(endpoint, id),
        }
    }

    /// What a new agent reads back.
    pub fn image(&self) -> Image {
        let (nodes, routes, vips) = (self.nodes.clone(), self.routes.clone(), self.vips.clone());
        let host = HostImage {
            hand_off: self.hand_off,
            nodes,
            routes,
            octet_routes: self.octet_routes.clone(),
            vips,
            ..HostImage::default()
        };
        let mut image = Image { indexes: self.indexes.clone(), host, ..Image::default() };
        self.ranges.keys().for_each(|range| image.add_range(*range));
        self.server_ids.iter().for_each(|(key, id)| image.add_server_id(*key, *id));
        let groups = &mut image.groups;
        for (id, group) in &self.groups {
            groups.entry(*id).or_default().group = *group;
        }
        for (id, frontend) in &self.frontends {
            groups.entry(frontend.group).or_default().frontends.insert(*id, *frontend);
        }
        for (id, backend) in &self.backends {
            groups.entry(backend.group).or_default().backends.insert(*id, *backend);
        }
        for (id, interval) in &self.client_rates {
            groups.entry(*id).or_default().client_interval = Some(*interval);
        }
        for (id, homes) in &self.homes {
            groups.entry(*id).or_default().homes = Some(homes.clone());
        }
        for (id, pool) in &self.snat_pools {
            groups.entry(*id).or_default().snat = Some(pool.clone());
        }
        for key in self.pages.keys() {
            groups.entry(key.group).or_default().pages.insert(key.page);
        }
        image
    }

    /// The first pointer that a packet could follow to nothing.
    pub fn dangling(&self) -> Option<String> {
        let group_of = |id| self.backends.get(&id).map(|backend| backend.group);
        for (vip, id) in &self.indexes.frontends {
            let frontend =
                self.frontends.get(id).filter(|entry| Endpoint::new(entry.address, entry.port) == *vip);
            if !frontend.is_some_and(|frontend| self.groups.contains_key(&frontend.group)) {
                return Some(format!("{vip:?} leads to no frontend with a group"));
            }
        }
        for (&group, entry) in &self.groups {
            for page in 0..(entry.picks as usize).div_ceil(PICKS_PER_PAGE) as u16 {
                let ids = self.pages.get(&PageKey { group, page }).map(|(_, ids)| ids);
                if !ids.is_some_and(|ids| ids.iter().all(|id| group_of(*id) == Some(group))) {
                    return Some(format!("page {page} of group {group} has {ids:?}"));
                }
            }
        }
        for (endpoint, sender) in self.indexes.senders.iter().filter(|(key, _)| key.port() != Port::NONE) {
            let group = self.frontends.get(&sender.frontend).map(|frontend| frontend.group);
            if group.is_none() || group != group_of(sender.backend) {
                return Some(format!("{endpoint:?} leads to {sender:?}"));
            }
        }
        let target =
            self.indexes.targets.values().chain(self.server_ids.values()).find(|id| group_of(**id).is_none());
        target.map(|id| format!("a target leads to backend {id}"))
    }

    pub fn frontend(&self, vip: &str) -> &Frontend {
        &self.frontends[&self.indexes.frontends[&Endpoint::from(crate::scene::socket(vip))]]
    }

    /// The entry for this address in the VIP's group.
    pub fn backend(&self, vip: &str, address: &str) -> &Backend {
        let (group, address) = (self.frontend(vip).group, crate::scene::ip(address));
        self.backends
            .values()
            .find(|entry| entry.group == group && IpAddr::from(entry.address) == address)
            .unwrap()
    }

    fn picks(&self, group: GroupId) -> impl Iterator<Item = &Backend> {
        let page =
            move |index: usize| &self.pages[&PageKey { group, page: (index / PICKS_PER_PAGE) as u16 }].0;
        (0..self.groups[&group].picks as usize)
            .map(move |index| &self.backends[&page(index)[index % PICKS_PER_PAGE]])
    }

    /// Each VIP and port, and where its new clients may go.
    pub fn forwarding(&self) -> Vec<String> {
        let describe = |(vip, id): (&Endpoint, &FrontendId)| {
            let frontend = &self.frontends[id];
            let socket = |backend: &Backend| {
                SocketAddr::from(Endpoint::new(
                    backend.address,
                    backend.port_for(frontend, frontend.port).unwrap_or_default(),
                ))
            };
            let eligible: BTreeSet<_> = self.picks(frontend.group).map(socket).collect();
            format!("{vip:?} -> {eligible:?}")
        };
        self.indexes.frontends.iter().map(describe).collect()
    }

    /// Every entry, without the ids and port slots that depend on what came before.
    pub fn meaning(&self) -> Vec<String> {
        let group = |id| self.groups.get(&id).map(|group| group.identity);
        let routes = (&self.routes, &self.octet_routes);
        let mut lines =
            vec![format!("{:?} {routes:?} {:?} {} pages", self.nodes, self.vips, self.pages.len())];
        for (id, entry) in &self.groups {
            let picks = self.picks(*id).fold(0, |digest, backend| ulb_layout::mix(digest ^ backend.identity));
            lines.push(format!("{entry:?} picks {picks}"));
        }
        for entry in self.frontends.values() {
            // A SNAT address leads to no backend's port.
            let is_vip = !entry.has(FrontendFlags::SNAT_ADDRESS);
            let backends = self.backends.values().filter(|backend| is_vip && backend.group == entry.group);
            let ports: BTreeMap<_, _> =
                backends.map(|backend| (backend.identity, backend.port_for(entry, entry.port))).collect();
            lines.push(format!(
                "{:?} {:?} {ports:?}",
                group(entry.group),
                Frontend { group: 0, port_slot: 0, ..*entry }
            ));
        }
        lines.extend(self.backends.values().map(|entry| {
            let mut without_ids = *entry;
            (without_ids.group, without_ids.ports) = (0, [Port::NONE; MAX_PORTS]);
            format!("{:?} {without_ids:?}", group(entry.group))
        }));
        let ranges = self.ranges.keys();
        lines.extend(
            ranges.map(|range| {
                format!("{:?} {:?}/{}", group(range.scope as GroupId), range.address, range.bits)
            }),
        );
        lines.extend(
            self.indexes
                .frontends
                .iter()
                .map(|(vip, id)| format!("{vip:?} {:?}", group(self.frontends[id].group))),
        );
        lines.extend(self.indexes.senders.keys().map(|sender| format!("sender {sender:?}")));
        lines.extend(
            self.indexes
                .targets
                .iter()
                .map(|(target, id)| format!("{target} {}", self.backends[id].identity)),
        );
        lines.extend(self.server_ids.iter().map(|(key, id)| {
            let server_id = key ^ connection_id::key(connection_id::group_of(*key), 0);
            format!("server id {server_id} {}", self.backends[id].identity)
        }));
        lines.sort();
        lines
    }

    /// Each id that packets can have seen, under a name for what has it.
    pub fn ids(&self) -> BTreeMap<(u64, String), u16> {
        let named =
            |group, name, id: &u16| self.groups.get(&group).map(|group| ((group.identity, name), *id));
        let groups = self.groups.keys().map(|id| named(*id, "group".to_owned(), id));
        let frontends = self
            .frontends
            .iter()
            .map(|(id, entry)| named(entry.group, format!("{:?} {:?}", entry.address, entry.port), id));
        let backends =
            self.backends.iter().map(|(id, entry)| named(entry.group, entry.identity.to_string(), id));
        groups.chain(frontends).chain(backends).flatten().collect()
    }
}
