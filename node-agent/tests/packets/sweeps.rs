//! Sweeps and the count of associations, under the real engine in a namespace of its own.

mod own_ports;
mod take_over;

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aya::programs::{ProgramFd, ProgramInfo};
use tokio::sync::watch;
use ulb_agent::dataplane::{Maps, Sizes};
use ulb_agent::engine::{Engine, EngineSettings, Forgetter, Importer, Inspector, TableEntry, XdpChoice};
use ulb_core::desired::{Affinity, Backend, BackendState, Balancer, Desired};
use ulb_layout::table::{Key, Value};
use ulb_layout::{BackendId, ClosedPort, GroupId, Port};

use crate::rig::namespace::{Namespace, PINS};
use crate::rig::scene::{self, UPLINK};
use crate::rig::{self, Datagram, Family, test_run};

const PATIENCE: Duration = Duration::from_secs(60);

struct Agent {
    desired: watch::Sender<Option<Arc<Desired>>>,
    inspector: Inspector,
    forgetter: Forgetter,
    importer: Importer,
    xdp: ProgramFd,
}

/// Runs `test` beside an engine that has ids for two pods of each family, and no more.
async fn with_agent(test: impl AsyncFnOnce(&Agent)) {
    with_agent_of(rig::sizes(5), test).await;
}

async fn with_agent_of(sizes: Sizes, test: impl AsyncFnOnce(&Agent)) {
    let settings = EngineSettings {
        interfaces: vec![scene::link_name(UPLINK)],
        xdp_mode: XdpChoice::Generic,
        pin_dir: PINS.into(),
        sizes,
        demand: Some(ulb_core::room::Demand::BOUNDLESS),
        hand_off_port: None,
    };
    let engine = Engine::start(settings).await.unwrap();
    let xdp = ProgramInfo::from_pin(format!("{PINS}/v{}/programs/ulb_xdp", ulb_layout::VERSION)).unwrap();
    let agent = Agent {
        desired: watch::Sender::new(None),
        inspector: engine.inspector(),
        forgetter: engine.forgetter(),
        importer: engine.importer(),
        xdp: xdp.fd().unwrap(),
    };
    tokio::select! {
        ended = engine.run(agent.desired.subscribe()) => panic!("the engine ended: {ended:?}"),
        () = test(&agent) => {}
    }
}

async fn until(what: &str, condition: impl Fn() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition() {
        assert!(Instant::now() < deadline, "waited in vain until {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

/// In both families.
fn balancer(pods: &[(u16, BackendState)]) -> Balancer {
    let of_family = |family: Family| {
        pods.iter().map(move |&(number, state)| Backend { state, ..family.local_pod(number) })
    };
    let backends: Vec<_> = Family::BOTH.into_iter().flat_map(of_family).collect();
    let vips = Family::BOTH.map(|family| scene::vip(family.vip(0).ip())).to_vec();
    Balancer { vips, ..Family::V4.balancer(&backends) }
}

impl Agent {
    async fn program(&self, balancer: Balancer) {
        self.desired.send_replace(Some(Arc::new(scene::desired(std::slice::from_ref(&balancer), None))));
        let placed = || self.inspector.snapshot.borrow().placed.get("echo").cloned();
        until("the balancer is placed", || placed().is_some_and(|placed| *placed.balancer == balancer)).await;
    }

    fn groups(&self) -> Vec<GroupId> {
        self.inspector.snapshot.borrow().placed["echo"].groups.iter().map(|group| group.id).collect()
    }

    fn backend_ids(&self) -> BTreeSet<BackendId> {
        let snapshot = self.inspector.snapshot.borrow();
        snapshot.placed["echo"]
            .groups
            .iter()
            .flat_map(|group| &group.backends)
            .map(|backend| backend.id)
            .collect()
    }

    /// The pods that these clients of each family reach.
    fn reached_by(&self, clients: Range<u16>) -> BTreeSet<IpAddr> {
        let reach = |family: Family, number| {
            let frame = Datagram::new(family.client(number), family.vip(0)).frame();
            Datagram::parse(&test_run::xdp(&self.xdp, UPLINK, &frame).1).to.ip()
        };
        clients.flat_map(|number| Family::BOTH.map(|family| reach(family, number))).collect()
    }

    /// Associations in each of these groups, and reply records in all.
    fn entries(&self, groups: &[GroupId]) -> (Vec<u64>, usize) {
        let (mut associations, mut records) = (Vec::new(), 0);
        let note = |association: TableEntry| {
            associations.push(association.group);
            Ok(())
        };
        self.inspector.associations(note).unwrap();
        let count = |_: &_, _| {
            records += 1;
            Ok(())
        };
        pinned_maps().reply_records.walk(count).unwrap();
        let of = |group| associations.iter().filter(|owner| *owner == group).count() as u64;
        (groups.iter().map(of).collect(), records)
    }

    fn counts(&self) -> Vec<u64> {
        self.groups()
            .into_iter()
            .map(|group| self.inspector.counters().associations(group).unwrap())
            .collect()
    }
}

fn pinned_maps() -> Maps {
    Maps::open(format!("{PINS}/v{}/maps", ulb_layout::VERSION).as_ref(), &rig::sizes(5)).unwrap()
}

/// The clients with a revoked reply record.
fn revoked() -> BTreeSet<IpAddr> {
    let mut clients = BTreeSet::new();
    let note = |key: &Key<3>, value: Value| {
        clients.extend(value.is_revoked().then(|| IpAddr::from(key.client().0)));
        Ok(())
    };
    pinned_maps().reply_records.walk(note).unwrap();
    clients
}

fn pod(number: u16) -> BTreeSet<IpAddr> {
    Family::BOTH.map(|family| family.local_pod(number).address).into()
}

#[tokio::test]
async fn an_id_is_used_again_only_after_its_sweep_and_the_count_follows_the_table() {
    use BackendState::{Lingering, Ready};
    let _namespace = Namespace::make();
    with_agent(async |agent| {
        agent.program(balancer(&[(0, Ready)])).await;
        assert_eq!(agent.reached_by(0..30), pod(0));
        agent.program(balancer(&[(0, Lingering), (1, Ready)])).await;
        assert_eq!(agent.reached_by(30..50), pod(1));
        let (groups, ids) = (agent.groups(), agent.backend_ids());
        assert_eq!((agent.counts(), agent.entries(&groups)), (vec![50, 50], (vec![50, 50], 100)));

        // The new pod must wait for the dead one's id. It takes no clients, so any that it gets are inherited.
        agent.program(balancer(&[(1, Ready)])).await;
        agent.program(balancer(&[(1, Ready), (2, Lingering)])).await;
        assert_eq!(agent.backend_ids(), ids);
        assert_eq!((agent.counts(), agent.entries(&groups)), (vec![20, 20], (vec![20, 20], 40)));
        assert_eq!(agent.reached_by(0..50), pod(1));

        let forgotten = Family::V4.client(7);
        assert_eq!(agent.forgetter.forget(|entry| SocketAddr::from(entry.client) == forgotten).unwrap(), 1);
        assert_eq!(agent.counts(), [49, 50]);
    })
    .await;

    // The next agent counts afresh, and a deleted balancer leaves nothing.
    with_agent(async |agent| {
        agent.program(balancer(&[(1, Ready)])).await;
        assert_eq!(agent.counts(), [49, 50]);
        let groups = agent.groups();
        agent.desired.send_replace(Some(Arc::default()));
        until("the tables are empty", || agent.entries(&groups) == (vec![0, 0], 0)).await;
        let image = pinned_maps().image().unwrap();
        assert_eq!((image.groups, image.indexes), Default::default());
    })
    .await;
}

#[tokio::test]
async fn a_pod_that_gets_a_new_id_keeps_its_reply_records_revoked_and_leaves_no_closed_port_behind() {
    let _namespace = Namespace::make();
    with_agent(async |agent| {
        let before = balancer(&[(0, BackendState::Ready)]);
        agent.program(before.clone()).await;
        agent.reached_by(0..3);
        let closed = ClosedPort { backend: agent.backend_ids().pop_first().unwrap(), port: Port::new(7000) };
        pinned_maps().closed_ports.put(&closed, &1).unwrap();

        agent.program(Balancer { affinity: Affinity::Address, ..before }).await;
        until("the old ids are swept", || agent.inspector.closed_ports().unwrap().is_empty()).await;
        until("the associations are gone", || agent.counts() == [0, 0]).await;
        let mut owners = BTreeSet::new();
        let note = |_: &Key<3>, value: Value| {
            owners.insert(value.backend());
            Ok(())
        };
        pinned_maps().reply_records.walk(note).unwrap();
        assert_eq!((revoked().len(), owners), (6, agent.backend_ids()));
    })
    .await;
}

#[tokio::test]
async fn forget_and_expiry_revoke_just_their_clients_reply_records() {
    let _namespace = Namespace::make();
    with_agent(async |agent| {
        let by_address = Balancer { affinity: Affinity::Address, ..balancer(&[(0, BackendState::Ready)]) };
        // As on a single host, where no association is a copy that may be younger than it looks.
        let by_address = Balancer { vni: 0, ..by_address };
        agent.program(by_address.clone()).await;
        agent.reached_by(0..3);
        let forgotten = SocketAddr::new(Family::V6.client(1).ip(), 0);
        assert_eq!(agent.forgetter.forget(|entry| SocketAddr::from(entry.client) == forgotten).unwrap(), 1);
        assert_eq!(revoked(), [forgotten.ip()].into());

        agent.program(Balancer { idle_timeout: Some(Duration::from_secs(1)), ..by_address }).await;
        until("the idle clients' records are revoked", || revoked().len() == 6).await;
        assert_eq!(agent.counts(), [0, 0]);
    })
    .await;
}
