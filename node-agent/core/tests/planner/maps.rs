//! The config maps as the kernel would hold them, read as the programs would read them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use ulb_core::image::{HostImage, Image, Indexes, Write};
use ulb_layout::{
    Address, Backend, BackendId, Endpoint, Frontend, FrontendId, HandOffSettings, Homes, Hop, MAX_PORTS,
    PICKS_PER_PAGE, Page, PageKey, Peer, Pool, PoolId, Port, Prefix, Vip,
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Maps {
    pub pools: BTreeMap<PoolId, Pool>,
    pub frontends: BTreeMap<FrontendId, Frontend>,
    pub backends: BTreeMap<BackendId, Backend>,
    /// Each page, and the ids on it.
    pub pages: BTreeMap<PageKey, (Page, BTreeSet<BackendId>)>,
    pub ranges: BTreeMap<Prefix, ()>,
    pub server_ids: BTreeMap<u64, BackendId>,
    pub homes: BTreeMap<PoolId, Box<Homes>>,
    pub vips: BTreeMap<Address, Vip>,
    pub indexes: Indexes,
    pub hand_off: HandOffSettings,
    pub nodes: BTreeMap<Address, Peer>,
    pub routes: BTreeMap<Prefix, Hop>,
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
            Write::ResetPoolCounters(id) => assert!(!self.pools.contains_key(&id), "pool {id} is in use"),
            Write::ResetBackendCounters(id) => {
                assert!(!self.backends.contains_key(&id), "backend {id} is in use")
            }
            Write::HandOff(settings) => self.hand_off = settings,
            Write::Node(address, peer) => set(&mut self.nodes, address, peer),
            Write::Route(prefix, hop) => set(&mut self.routes, prefix, hop),
            Write::Pool(id, pool) => set(&mut self.pools, id, pool),
            Write::Range(range, present) => set(&mut self.ranges, range, present),
            Write::ServerId(key, id) => set(&mut self.server_ids, key, id),
            Write::Homes(id, homes) => set(&mut self.homes, id, homes),
            Write::Vip(address, vip) => set(&mut self.vips, address, vip),
            Write::PortRange(ports, sender) => set(&mut self.indexes.port_ranges, ports, sender),
            Write::Features(features) => self.indexes.features = features,
            Write::Page(key, page) => set(&mut self.pages, key, page.map(|page| (*page, (*page).into()))),
            Write::Backend(id, backend) => set(&mut self.backends, id, backend.map(|backend| *backend)),
            Write::Frontend(id, frontend) => set(&mut self.frontends, id, frontend),
            Write::Target(target, id) => set(&mut self.indexes.targets, target, id),
            Write::Sender(endpoint, sender) => set(&mut self.indexes.senders, endpoint, sender),
            Write::FrontendIndex(endpoint, id) => set(&mut self.indexes.frontends, endpoint, id),
        }
    }

    /// What a new agent reads back.
    pub fn image(&self) -> Image {
        let (nodes, routes, vips) = (self.nodes.clone(), self.routes.clone(), self.vips.clone());
        let host = HostImage { hand_off: self.hand_off, nodes, routes, vips, ..HostImage::default() };
        let mut image = Image { indexes: self.indexes.clone(), host, ..Image::default() };
        self.ranges.keys().for_each(|range| image.add_range(*range));
        self.server_ids.iter().for_each(|(key, id)| image.add_server_id(*key, *id));
        let pools = &mut image.pools;
        for (id, pool) in &self.pools {
            pools.entry(*id).or_default().pool = *pool;
        }
        for (id, frontend) in &self.frontends {
            pools.entry(frontend.pool).or_default().frontends.insert(*id, *frontend);
        }
        for (id, backend) in &self.backends {
            pools.entry(backend.pool).or_default().backends.insert(*id, *backend);
        }
        for (id, homes) in &self.homes {
            pools.entry(*id).or_default().homes = Some(homes.clone());
        }
        for key in self.pages.keys() {
            pools.entry(key.pool).or_default().pages.insert(key.page);
        }
        image
    }

    /// The first pointer that a packet could follow to nothing.
    pub fn dangling(&self) -> Option<String> {
        let pool_of = |id| self.backends.get(&id).map(|backend| backend.pool);
        for (vip, id) in &self.indexes.frontends {
            let frontend =
                self.frontends.get(id).filter(|entry| Endpoint::new(entry.address, entry.port) == *vip);
            if !frontend.is_some_and(|frontend| self.pools.contains_key(&frontend.pool)) {
                return Some(format!("{vip:?} leads to no frontend with a pool"));
            }
        }
        for (&pool, entry) in &self.pools {
            for page in 0..(entry.picks as usize).div_ceil(PICKS_PER_PAGE) as u16 {
                let ids = self.pages.get(&PageKey { pool, page }).map(|(_, ids)| ids);
                if !ids.is_some_and(|ids| ids.iter().all(|id| pool_of(*id) == Some(pool))) {
                    return Some(format!("page {page} of pool {pool} has {ids:?}"));
                }
            }
        }
        for (endpoint, sender) in self.indexes.senders.iter().filter(|(key, _)| key.port() != Port::NONE) {
            let pool = self.frontends.get(&sender.frontend).map(|frontend| frontend.pool);
            if pool.is_none() || pool != pool_of(sender.backend) {
                return Some(format!("{endpoint:?} leads to {sender:?}"));
            }
        }
        let target =
            self.indexes.targets.values().chain(self.server_ids.values()).find(|id| pool_of(**id).is_none());
        target.map(|id| format!("a target leads to backend {id}"))
    }

    pub fn frontend(&self, vip: &str) -> &Frontend {
        &self.frontends[&self.indexes.frontends[&Endpoint::from(crate::scene::socket(vip))]]
    }

    /// The entry for this address in the VIP's pool.
    pub fn backend(&self, vip: &str, address: &str) -> &Backend {
        let (pool, address) = (self.frontend(vip).pool, crate::scene::ip(address));
        self.backends
            .values()
            .find(|entry| entry.pool == pool && IpAddr::from(entry.address) == address)
            .unwrap()
    }

    fn picks(&self, pool: PoolId) -> impl Iterator<Item = &Backend> {
        let page =
            move |index: usize| &self.pages[&PageKey { pool, page: (index / PICKS_PER_PAGE) as u16 }].0;
        (0..self.pools[&pool].picks as usize)
            .map(move |index| &self.backends[&page(index)[index % PICKS_PER_PAGE]])
    }

    /// Each VIP and port, and where its new clients may go.
    pub fn forwarding(&self) -> Vec<String> {
        let describe = |(vip, id): (&Endpoint, &FrontendId)| {
            let frontend = &self.frontends[id];
            let socket = |backend: &Backend| {
                SocketAddr::from(Endpoint::new(backend.address, backend.port_for(frontend, frontend.port)))
            };
            let takers: BTreeSet<_> = self.picks(frontend.pool).map(socket).collect();
            format!("{vip:?} -> {takers:?}")
        };
        self.indexes.frontends.iter().map(describe).collect()
    }

    /// Every entry, without the ids and port slots that depend on what came before.
    pub fn meaning(&self) -> Vec<String> {
        let pool = |id| self.pools.get(&id).map(|pool| pool.identity);
        let mut lines =
            vec![format!("{:?} {:?} {:?} {} pages", self.nodes, self.routes, self.vips, self.pages.len())];
        for (id, entry) in &self.pools {
            let picks =
                self.picks(*id).fold(0, |digest, backend| ulb_layout::table::mix(digest ^ backend.identity));
            lines.push(format!("{entry:?} picks {picks}"));
        }
        for entry in self.frontends.values() {
            let backends = self.backends.values().filter(|backend| backend.pool == entry.pool);
            let ports: BTreeMap<_, _> =
                backends.map(|backend| (backend.identity, backend.port_for(entry, entry.port))).collect();
            lines.push(format!(
                "{:?} {:?} {ports:?}",
                pool(entry.pool),
                Frontend { pool: 0, port_slot: 0, ..*entry }
            ));
        }
        lines.extend(self.backends.values().map(|entry| {
            format!(
                "{:?} {:?}",
                pool(entry.pool),
                Backend { pool: 0, ports: [Port::NONE; MAX_PORTS], ..*entry }
            )
        }));
        let ranges = self.ranges.keys();
        lines
            .extend(ranges.map(|range| {
                format!("{:?} {:?}/{}", pool(range.scope as PoolId), range.address, range.bits)
            }));
        lines.extend(
            self.indexes
                .frontends
                .iter()
                .map(|(vip, id)| format!("{vip:?} {:?}", pool(self.frontends[id].pool))),
        );
        lines.extend(self.indexes.senders.keys().map(|sender| format!("sender {sender:?}")));
        lines.extend(
            self.indexes
                .targets
                .iter()
                .map(|(target, id)| format!("{target} {}", self.backends[id].identity)),
        );
        lines.sort();
        lines
    }

    /// Each id that packets can have seen, under a name for what has it.
    pub fn ids(&self) -> BTreeMap<(u64, String), u16> {
        let named = |pool, name, id: &u16| self.pools.get(&pool).map(|pool| ((pool.identity, name), *id));
        let pools = self.pools.keys().map(|id| named(*id, "pool".to_owned(), id));
        let frontends = self
            .frontends
            .iter()
            .map(|(id, entry)| named(entry.pool, format!("{:?} {:?}", entry.address, entry.port), id));
        let backends =
            self.backends.iter().map(|(id, entry)| named(entry.pool, entry.identity.to_string(), id));
        pools.chain(frontends).chain(backends).flatten().collect()
    }
}
