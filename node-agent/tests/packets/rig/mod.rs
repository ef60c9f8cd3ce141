//! One loaded data plane, which the tests take in turn and program through the real planner.

mod cpus;
mod datagram;
pub mod namespace;
mod run;
pub mod scene;
pub mod test_run;
mod unusual;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use aya::maps::{Array, MapData};
use ulb_agent::dataplane::{self, ChangesRing, Dataplane, Maps, Programs, Sizes};
use ulb_agent::engine::sweep::Sweeper;
use ulb_core::desired::{Backend, Balancer, Cluster, Desired, Roles};
use ulb_core::image::Write;
use ulb_core::network::Network;
use ulb_core::plan::{HandOffDevice, Placed, Planner};
use ulb_core::portable::IdMap;
use ulb_layout::table::{Key, Value};
use ulb_layout::{BackendCounters, BackendId, GroupCounters, GroupId, Host, Uplink, UplinkMode};

pub use self::cpus::on_two_cpus;
pub use self::datagram::{Datagram, ETHERNET, frame_on};
use self::namespace::{Namespace, PINS};
pub use self::run::{Fate, RunResult};
pub use self::scene::Family;
use self::scene::{HAND_OFF_PORT, SECOND_UPLINK, UPLINK};

/// How many associations a family has room for.
pub const CAPACITY: u16 = 1024;
/// How many ports of local and outside backends there is room for.
pub const SENDERS: u16 = 256;
pub const FIRST_TICK: u32 = 1000;

pub fn sizes(backends: u32) -> Sizes {
    let mut sizes = Sizes::cluster(CAPACITY.into());
    (sizes.config.groups, sizes.config.frontends, sizes.config.senders) = (8, 128, SENDERS.into());
    sizes.config.backends = backends;
    sizes
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Xdp,
    TcOnly,
}

struct Loaded {
    namespace: Namespace,
    dataplane: Dataplane,
    changes: ChangesRing,
    host: Array<MapData, [u8; size_of::<Host>()]>,
}

static LOADED: LazyLock<Mutex<Loaded>> = LazyLock::new(|| {
    let namespace = Namespace::make();
    let dataplane = Dataplane::open(&namespace.pins(), &sizes(128)).expect("loading the programs");
    let host = MapData::from_pin(format!("{PINS}/v{}/maps/HOST", ulb_layout::VERSION)).unwrap();
    Mutex::new(Loaded {
        namespace,
        changes: dataplane.changes_ring().unwrap(),
        dataplane,
        host: aya::maps::Map::Array(host).try_into().unwrap(),
    })
});

pub struct Rig<'a> {
    pub family: Family,
    pub mode: Mode,
    /// For the next call of [`Self::program`].
    pub cluster: Cluster,
    pub roles: Roles,
    loaded: &'a mut Loaded,
    planner: Planner,
}

/// Runs `test` on an empty data plane for each family, with XDP and with TC alone.
pub fn in_each_mode(test: impl Fn(&mut Rig, Family)) {
    for mode in [Mode::Xdp, Mode::TcOnly] {
        Family::BOTH.into_iter().for_each(|family| test_in(family, mode, &test));
    }
}

/// Runs `test` on an empty data plane for each family.
pub fn with_xdp(test: impl Fn(&mut Rig, Family)) {
    Family::BOTH.into_iter().for_each(|family| test_in(family, Mode::Xdp, &test));
}

pub fn test_in(family: Family, mode: Mode, test: impl FnOnce(&mut Rig, Family)) {
    // What a failed test left behind is wiped like any other's.
    let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
    println!("{family:?}, {mode:?}");
    let planner = planner_from(&loaded.dataplane.maps);
    let mut rig = Rig {
        family,
        mode,
        cluster: scene::cluster(&[family]),
        roles: Roles::default(),
        loaded: &mut loaded,
        planner,
    };
    rig.wipe();
    test(&mut rig, family);
}

fn planner_from(maps: &Maps) -> Planner {
    Planner::new(maps.image().unwrap(), maps.capacity())
}

impl Rig<'_> {
    pub fn maps(&self) -> &Maps {
        &self.loaded.dataplane.maps
    }

    pub fn programs(&self) -> &Programs {
        &self.loaded.dataplane.programs
    }

    pub fn dataplane(&self) -> &Dataplane {
        &self.loaded.dataplane
    }

    /// What the programs have reported since the last call.
    pub fn changes(&mut self) -> Vec<ulb_layout::TableUpdate> {
        self.maps().host.start_reporting();
        std::iter::from_fn(|| self.loaded.changes.pop()).collect()
    }

    /// One balancer, as the scene has it, with these backends.
    pub fn serve(&mut self, backends: &[Backend]) {
        self.program(&[self.family.balancer(backends)]);
    }

    pub fn program(&mut self, balancers: &[Balancer]) {
        self.program_for(balancers, scene::network());
    }

    /// The kernel keeps the scene's network.
    pub fn program_for(&mut self, balancers: &[Balancer], network: Network) {
        let roles = Arc::new(self.roles.clone());
        let desired = Desired { roles, ..scene::desired(balancers, Some(self.cluster.clone())) };
        let device = HandOffDevice { ifindex: 99, port: HAND_OFF_PORT };
        let plan = self.planner.plan(&desired, &Arc::new(network), Some(device));
        assert_eq!(plan.refused, BTreeMap::new());
        plan.writes.iter().for_each(|write| self.maps().write(write).unwrap());
    }

    /// Forgets all that the maps don't hold, as a new agent has.
    pub fn restart_planner(&mut self) {
        self.planner = planner_from(self.maps());
    }

    /// Moves this thread into the scene's network namespace.
    pub fn enter_network(&self) {
        self.loaded.namespace.enter();
    }

    pub fn set_forwarding(&self, on: bool) {
        self.loaded.namespace.set_forwarding(on);
        if !on {
            // The programs remember for the rest of the tick that it is off, and the next test starts at the first.
            self.maps().host.set_tick(FIRST_TICK + 7);
        }
    }

    pub fn set_uplinks(&self, modes: [UplinkMode; 2]) {
        let uplinks = [UPLINK, SECOND_UPLINK].into_iter().zip(modes).map(|(ifindex, mode)| {
            let mut mac = [0; 8];
            mac[..6].copy_from_slice(&scene::link_mac(ifindex));
            (Uplink::slot(ifindex), Uplink { mac: u64::from_ne_bytes(mac), ifindex, mode })
        });
        self.maps().host.set_uplinks(&uplinks.collect());
    }

    /// Takes or frees every lock of the tables, as other CPUs might.
    pub fn set_locks(&mut self, taken: bool) {
        self.fill_host(std::mem::offset_of!(Host, locks), Host::LOCKS * size_of::<u64>(), taken.into());
    }

    fn fill_host(&mut self, offset: usize, length: usize, byte: u8) {
        let mut host = self.loaded.host.get(&0, 0).unwrap();
        host[offset..][..length].fill(byte);
        self.loaded.host.set(0, host, 0).unwrap();
    }

    /// Sorted by client. One that has two entries comes twice.
    pub fn associations(&self) -> Vec<(SocketAddr, Value)> {
        fn list<const W: usize>(table: &dataplane::Table<W>, all: &mut Vec<(SocketAddr, Value)>) {
            let note = |key: &Key<W>, value| {
                let (address, port) = key.client();
                all.push((SocketAddr::new(address.into(), port.number()), value));
                Ok(())
            };
            table.walk(note).unwrap();
        }
        let mut all = Vec::new();
        list(&self.maps().associations_v4, &mut all);
        list(&self.maps().associations_v6, &mut all);
        all.sort_by_key(|(client, _)| *client);
        all
    }

    /// The scene's balancer.
    pub fn placed(&self) -> &Placed {
        &self.planner.placed()["echo"]
    }

    pub fn backend_id(&self, backend: &Backend) -> BackendId {
        let placed = self.placed();
        let mut backends = placed.groups.iter().flat_map(|group| &group.backends);
        backends.find(|entry| placed.balancer.backends[entry.index].identity == backend.identity).unwrap().id
    }

    pub fn backend_counters(&self, backend: &Backend) -> BackendCounters {
        self.maps().backend_counters(self.backend_id(backend)).unwrap()
    }

    /// Of the scene's balancer.
    pub fn group_counters(&self) -> GroupCounters {
        self.maps().group_counters(self.group_id()).unwrap()
    }

    /// Of the scene's balancer.
    pub fn group_id(&self) -> GroupId {
        self.planner.placed()["echo"].groups[0].id
    }

    pub fn empty_tables(&self) {
        let maps = self.maps();
        Sweeper::new(Arc::clone(&self.dataplane().maps)).remove_associations(|_| true, |_| {}).unwrap();
        maps.reply_records.sweep(|_, _| dataplane::SweepAction::Remove, |_, _| {}).unwrap();
    }

    pub fn id_map(&self) -> Arc<IdMap> {
        Arc::new(IdMap::new(self.planner.groups().iter().map(|(id, image)| (*id, image.as_ref()))))
    }

    pub fn forget_recent_senders(&self) {
        let slots = &self.maps().recent_senders;
        slots.used().unwrap().iter().for_each(|(slot, _)| slots.put(slot, &Default::default()).unwrap());
    }

    /// Moves the tick on one second at a time, as a running agent does.
    pub fn pass_seconds(&self, seconds: u32) {
        (0..seconds).for_each(|_| self.maps().host.set_tick(self.maps().host.tick() + 1));
    }

    /// How many replies of all groups have left untranslated.
    pub fn untranslated(&self) -> u64 {
        let counts = &self.maps().untranslated_counts;
        (0..counts.length()).map(|group| counts.get(&group).unwrap().unwrap()).sum()
    }

    fn wipe(&mut self) {
        self.set_forwarding(true);
        self.program(&[]);
        self.empty_tables();
        self.maps().snat.release_if_unused().unwrap();
        self.maps().learned_ids.release_if_unused().unwrap();
        self.restart_planner();
        self.maps().write(&Write::ResetGroupCounters(0)).unwrap();
        self.forget_recent_senders();
        let Maps { untranslated, own_flows, own_clients, .. } = self.maps();
        untranslated.keys().unwrap().iter().for_each(|backend| untranslated.set(backend, None).unwrap());
        own_flows.keys().unwrap().iter().for_each(|flow| own_flows.set(flow, None).unwrap());
        if let Some(clients) = own_clients.table() {
            clients.keys().unwrap().iter().for_each(|client| clients.set(client, None).unwrap());
        }
        self.set_locks(false);
        self.fill_host(std::mem::offset_of!(Host, icmp_clocks), size_of::<[u64; 4]>(), 0);
        self.fill_host(std::mem::offset_of!(Host, confirmed), size_of::<[u8; 256]>(), 0);
        self.maps().host.set_shielded((0..8).map(|group| (group, false)));
        (FIRST_TICK - 4..=FIRST_TICK).for_each(|tick| self.maps().host.set_tick(tick));
        self.set_uplinks([if self.mode == Mode::Xdp { UplinkMode::NATIVE } else { UplinkMode::NO_XDP }; 2]);
    }
}
