//! Which ids are learned, whom they steer, and when they end.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use ulb_agent::engine::learned_ids::{reindex, walk_if_due};
use ulb_agent::engine::sweep::Sweeper;
use ulb_core::desired::{Backend, Balancer};
use ulb_layout::connection_id::{IdFormat, IdProtocol};
use ulb_layout::hand_off::Purpose;
use ulb_layout::learned_ids::{ENTRIES_PER_ID, IDLE, IdCounters, IdsUpdate, LearnedId, LearnedIds};
use ulb_layout::table::{Key, Value};
use ulb_layout::{DropReason, Port, TableUpdate, UpdateFlags};

use crate::homes::set_homes;
use crate::rig::scene::{UPLINK, socket};
use crate::rig::{
    CAPACITY, Datagram, FIRST_TICK, Family, Fate, Mode, Rig, frame_on, in_each_mode, test_in, test_run,
    with_xdp,
};

const DTLS: IdFormat = IdFormat::learned(IdProtocol::STOCK_DTLS, 6);
const QUIC: IdFormat = IdFormat::learned(IdProtocol::STOCK_QUIC, 8);

/// A header, up to its id.
type Header = (IdFormat, &'static [u8]);

const WIREGUARD: Header = (IdFormat::WIREGUARD, b"\x04\0\0\0");
const HEADERS: [Header; 9] = [
    WIREGUARD,
    (IdFormat::WIREGUARD, b"\x02\0\0\0from"),
    (IdFormat::WIREGUARD, b"\x03\0\0\0"),
    (DTLS, b"\x19\xfe\xfd\0\x01\0\0\0\0\0\x07"),
    (DTLS, b"\x3f"),
    (IdFormat { length: 32, ..DTLS }, b"\x19\xfe\xfd\0\x01\0\0\0\0\0\x07"),
    (QUIC, b"\x41"),
    (QUIC, b"\xe1\0\0\0\x01\x08"),
    (IdFormat { length: 11, ..QUIC }, b"\x41"),
];

/// Round robin takes them in this order.
fn serve(rig: &mut Rig, format: IdFormat) -> [Backend; 3] {
    let backends = [rig.family.server(0), rig.family.local_pod(0), rig.family.remote_pod(0)];
    rig.program(&[Balancer { connection_id: Some(format), ..rig.family.balancer(&backends) }]);
    backends
}

/// Ids differ in their last bytes that count, and what follows them differs from client to client.
fn datagram(rig: &Rig, (format, header): Header, client: u16, id: u32) -> Datagram {
    let (length, rest) = (usize::from(format.length.min(16)), vec![client as u8; 24]);
    let payload = [header, &vec![0; length - 4], &id.to_le_bytes(), &rest].concat();
    Datagram { payload, ..Datagram::new(rig.family.client(client), rig.family.vip(0)) }
}

/// The backend that gets the datagram.
#[track_caller]
fn reached(rig: &Rig, backends: &[Backend], sent: &Datagram) -> usize {
    let fate = rig.send(sent);
    backends.iter().position(|it| fate == Fate::reaching(it, 0, sent)).unwrap_or_else(|| panic!("{fate:?}"))
}

/// A WireGuard balancer.
struct Scene<'a, 'b> {
    rig: &'a mut Rig<'b>,
    backends: [Backend; 3],
}

impl<'a, 'b> Scene<'a, 'b> {
    fn new(rig: &'a mut Rig<'b>) -> Self {
        Self { backends: serve(rig, IdFormat::WIREGUARD), rig }
    }

    #[track_caller]
    fn send(&self, client: u16, id: u32) -> usize {
        reached(self.rig, &self.backends, &datagram(self.rig, WIREGUARD, client, id))
    }

    /// A handshake initiation, which has no receiver index.
    #[track_caller]
    fn greet(&self, client: u16) -> usize {
        reached(
            self.rig,
            &self.backends,
            &datagram(self.rig, (IdFormat::WIREGUARD, b"\x01\0\0\0"), client, 7),
        )
    }

    #[track_caller]
    fn connect(&self, client: u16, id: u32) -> usize {
        let backend = self.greet(client);
        assert_eq!(self.send(client, id), backend);
        backend
    }

    fn key(&self, client: u16) -> Key<3> {
        let (client, group) = (self.rig.family.client(client), self.rig.group_id());
        Key::association(group, client.ip().into(), Port::new(client.port()))
    }

    fn value(&self, client: u16) -> Value {
        self.rig.maps().association(&self.key(client)).unwrap().unwrap()
    }

    fn ids(&self, client: u16) -> Vec<(u64, bool)> {
        let maps = self.rig.maps();
        let ids = maps.learned_ids.tables().ids_of(maps, &self.key(client), self.value(client)).unwrap();
        ids.iter().map(|(id, is_contested)| (id.word(), is_contested)).collect()
    }

    /// The clients that the index lists, in ascending order.
    fn holders(&self, id: u32) -> Vec<SocketAddr> {
        let (maps, id) = (self.rig.maps(), LearnedId::new(id.into()).unwrap());
        let group = (self.rig.group_id(), self.rig.family == Family::V4);
        let holders = maps.learned_ids.tables().holders(maps, group, id).unwrap();
        let clients = holders.iter().map(|(key, _)| key.client());
        let mut clients = Vec::from_iter(clients.map(|(ip, port)| SocketAddr::new(ip.into(), port.number())));
        clients.sort();
        clients
    }

    fn reindex(&self) {
        reindex(self.rig.maps(), &self.rig.dataplane().merger().unwrap()).unwrap();
    }

    fn remove(&self, client: u16) {
        self.replace(client, Value::FREE);
    }

    fn replace(&self, client: u16, value: Value) {
        let update = TableUpdate::new(self.key(client), value);
        let update = TableUpdate { previous: self.value(client).backend(), ..update };
        self.rig.dataplane().merger().unwrap().merge(&mut [update]).unwrap();
    }

    /// As replication would.
    fn merge_copy(&self, client: u16, backend: usize, tick: u32, ids: &[(u64, bool)]) {
        let (key, merger) = (self.key(client), self.rig.dataplane().merger().unwrap());
        let value = Value::new(self.rig.backend_id(&self.backends[backend]), 1, tick, true);
        let ids = LearnedIds::of(ids.iter().map(|(id, flag)| (LearnedId::new(*id).unwrap(), *flag)));
        merger.merge(&mut [TableUpdate::new(key, value)]).unwrap();
        merger.merge_ids(&[IdsUpdate { key, value, ids }]).unwrap();
    }

    fn counters(&self) -> IdCounters {
        self.rig.maps().learned_ids.counters(self.rig.group_id()).unwrap().unwrap()
    }

    fn set_age(&self, seconds: u32) {
        self.rig.maps().host.set_tick(FIRST_TICK + seconds);
    }
}

#[test]
fn a_client_with_a_new_address_reaches_its_backend_by_any_header_even_after_a_day() {
    in_each_mode(|rig, family| {
        for (number, header) in (0..).zip(HEADERS) {
            let backends = serve(rig, header.0);
            let (client, id) =
                (|index: u16| 20 * number + index, |index: u16| u32::from(20 * number + index));
            let send =
                |sender, owner| reached(rig, &backends, &datagram(rig, header, client(sender), id(owner)));
            let picks = [0, 1, 2].map(|index| {
                rig.send(&Datagram::new(family.client(client(index)), family.vip(0)));
                send(index, index)
            });
            assert_eq!(picks, [0, 1, 2]);
            rig.maps().host.set_tick(rig.maps().host.tick() + 24 * 3600);
            for (index, backend) in [(2, 2), (0, 0), (1, 1), (1, 1)] {
                assert_eq!(send(10 + index, index), backend, "{header:02x?}");
                let answer = Datagram::new(socket(&backends[backend]), family.client(client(10 + index)));
                if backend != 2 {
                    assert_eq!(
                        rig.answer(&backends[backend], &answer),
                        Fate::leaving_from(family.vip(0), &answer)
                    );
                }
            }
        }
    });
}

#[test]
fn a_session_goes_on_through_rekeys_and_only_the_latest_ids_are_held() {
    in_each_mode(|rig, _| {
        let scene = Scene::new(rig);
        assert_eq!([scene.connect(1, 10), scene.send(2, 10)], [0; 2]);
        assert_eq!([11, 12, 13].map(|id| scene.connect(2, id)), [0; 3]);
        assert_eq!(scene.ids(2), [(13, false), (12, false), (11, false)]);
        assert_eq!([scene.send(3, 13), scene.connect(2, 14), scene.send(4, 11)], [0, 0, 1]);
        assert_eq!(scene.counters(), IdCounters { learned: 7, steered: 2, ..IdCounters::default() });
    });
}

#[test]
fn a_first_packet_a_cut_id_and_a_header_without_one_teach_nothing() {
    in_each_mode(|rig, _| {
        let scene = Scene::new(rig);
        assert_eq!([scene.send(1, 10), scene.send(2, 10), scene.greet(1), scene.greet(1)], [0, 1, 0, 0]);
        let whole = datagram(scene.rig, WIREGUARD, 1, 10);
        for end in 0..8 {
            let cut = Datagram { payload: whole.payload[..end].to_vec(), ..whole.clone() };
            // Ethernet's padding may hold anything, even the rest of the id.
            scene.rig.arrive(&[&cut.frame(), &whole.payload[end..]].concat());
        }
        assert_eq!(scene.counters(), IdCounters::default());
    });
}

#[test]
fn the_id_in_a_first_fragment_counts() {
    in_each_mode(|rig, _| {
        let scene = Scene::new(rig);
        scene.connect(1, 10);
        let mut moved = datagram(scene.rig, WIREGUARD, 2, 10);
        moved.payload.resize(100, 0);
        for fragment in moved.fragments_split_at(32) {
            scene.rig.arrive(&frame_on(UPLINK, &fragment));
        }
        assert_eq!(scene.value(2).backend(), scene.value(1).backend());
    });
}

#[test]
fn of_two_backends_with_one_id_each_keeps_its_client_however_long_it_is_silent() {
    in_each_mode(|rig, family| {
        let scene = Scene::new(rig);
        assert_eq!([scene.connect(1, 10), scene.connect(2, 10)], [0, 1]);
        assert_eq!((scene.ids(2), scene.counters().contested), (vec![(10, true)], 1));
        scene.set_age(24 * 3600);
        assert_eq!([scene.send(2, 10), scene.send(1, 10)], [1, 0]);
        assert_eq!(scene.holders(10), [family.client(1)]);
        scene.remove(1);
        scene.reindex();
        assert_eq!(scene.holders(10), []);
    });
}

#[test]
fn an_id_steers_a_sender_whose_association_is_idle_and_leaves_that_as_it_is() {
    in_each_mode(|rig, family| {
        let scene = Scene::new(rig);
        assert_eq!([1, 2, 3, 4, 5, 6].map(|client| scene.connect(client, client.into())), [0, 1, 2, 0, 1, 2]);
        let answer = |backend: usize, client| {
            let answer = Datagram::new(socket(&scene.backends[backend]), family.client(client));
            let fate = scene.rig.answer(&scene.backends[backend], &answer);
            assert!(
                fate == Fate::leaving_from(family.vip(0), &answer)
                    || fate == Fate::Dropped(DropReason::WrongBackend)
            );
            matches!(fate, Fate::Sent(_))
        };
        scene.set_age(IDLE - 1);
        assert_eq!((scene.send(6, 1), answer(0, 6)), (2, false));
        scene.set_age(IDLE);
        let before = scene.value(3);
        assert_eq!([1, 2, 1].map(|id| scene.send(3, id)), [0, 1, 0]);
        assert!(answer(0, 3) && answer(1, 3));
        assert_eq!((scene.value(3), scene.ids(3)), (before, vec![(3, false)]));
        assert_eq!([scene.send(3, 3), scene.send(3, 1)], [2; 2]);
    });
}

#[test]
fn ids_end_with_their_association_or_its_backend_unless_a_later_address_has_them() {
    in_each_mode(|rig, family| {
        let scene = Scene::new(rig);
        assert_eq!([scene.connect(1, 10), scene.connect(2, 20), scene.send(3, 20)], [0, 1, 1]);
        [1, 2].into_iter().for_each(|client| scene.remove(client));
        assert_eq!([10, 20].map(|id| scene.holders(id)), [vec![], vec![family.client(3)]]);
        assert_eq!([scene.send(4, 20), scene.send(5, 10)], [1, 2]);

        let rest = family.balancer(&scene.backends[..1]);
        scene.rig.program(&[Balancer { connection_id: Some(IdFormat::WIREGUARD), ..rest }]);
        assert_eq!([scene.send(6, 20), scene.greet(3)], [0; 2]);
        assert_eq!(scene.ids(3), []);
    });
}

#[test]
fn a_stranger_cannot_take_a_roamed_clients_id_when_its_first_association_ends() {
    in_each_mode(|rig, family| {
        let scene = Scene::new(rig);
        assert_eq!([scene.connect(1, 10), scene.send(2, 10), scene.greet(3)], [0, 0, 1]);
        // The same on a node that has only copies.
        [4, 5].into_iter().for_each(|client| scene.merge_copy(client, 2, FIRST_TICK, &[(20, false)]));
        [1, 4].into_iter().for_each(|client| scene.remove(client));
        assert_eq!([scene.send(3, 10), scene.send(3, 20)], [1; 2]);
        assert_eq!(scene.ids(3), [(20, true), (10, true)]);
        scene.reindex();
        assert_eq!([10, 20].map(|id| scene.holders(id)), [[family.client(2)], [family.client(5)]]);
        assert_eq!([scene.send(6, 10), scene.send(7, 20)], [0, 2]);
    });
}

#[test]
fn an_id_passes_on_to_an_unlisted_association_when_the_listed_ones_get_another_backend() {
    with_xdp(|rig, family| {
        let (scene, last) = (Scene::new(rig), ENTRIES_PER_ID as u16 + 1);
        scene.connect(1, 10);
        (2..=last).for_each(|client| assert_eq!(scene.send(client, 10), 0));
        let dataplane = scene.rig.dataplane();
        let (sweeper, merger) = (Sweeper::new(Arc::clone(&dataplane.maps)), dataplane.merger().unwrap());
        let mut walk = walk_if_due(&sweeper, &merger, None).unwrap().unwrap();
        assert_eq!(scene.holders(10).len(), ENTRIES_PER_ID as usize);

        let other = Value::new(scene.rig.backend_id(&scene.backends[1]), 1, FIRST_TICK, true);
        (1..last).for_each(|client| scene.replace(client, other));
        assert_eq!(scene.holders(10), []);
        sweeper.replacements.note(scene.rig.group_id());
        walk.took = Duration::ZERO;
        walk_if_due(&sweeper, &merger, Some(walk)).unwrap();
        assert_eq!(scene.holders(10), [family.client(last)]);
    });
}

/// Those who fill the table have ids of their own, or share them so that each id takes as many entries as it may.
#[test]
fn a_client_rekeys_and_roams_in_a_table_that_is_full_of_other_clients_ids() {
    for (family, sharers) in [(Family::V4, 1), (Family::V6, ENTRIES_PER_ID)] {
        test_in(family, Mode::Xdp, |rig, _| {
            let scene = Scene::new(rig);
            for client in 0..3 * CAPACITY {
                let first = 1000 + u32::from(client) / sharers * 3;
                for id in [first, first, first + 1, first + 2] {
                    let frame = datagram(scene.rig, WIREGUARD, 1000 + client, id).frame();
                    test_run::xdp(&scene.rig.programs().xdp, UPLINK, &frame);
                }
            }
            assert!(scene.rig.maps().group_counters(scene.rig.group_id()).unwrap().evicted > 0);
            scene.reindex();
            scene.set_age(1);
            for client in 0..50 {
                let [old, new] = [0, 100].map(|key| key + u32::from(client));
                let backend = scene.connect(client, old);
                assert_eq!([scene.connect(client, new), scene.send(100 + client, new)], [backend; 2]);
            }
        });
    }
}

#[test]
fn another_balancers_id_leads_nowhere() {
    with_xdp(|rig, family| {
        let backends = [0, 1, 2].map(|number| family.server(number));
        let own = Balancer { connection_id: Some(IdFormat::WIREGUARD), ..family.balancer(&backends[..2]) };
        let vips = vec![crate::rig::scene::vip(family.vip(1).ip())];
        let other = Balancer {
            uid: "other".into(),
            vni: 9,
            vips,
            backends: backends[2..].to_vec().into(),
            ..own.clone()
        };
        rig.program(&[own, other]);
        let to_other = datagram(rig, WIREGUARD, 1, 10).with_destination(family.vip(1));
        assert_eq!([(); 2].map(|()| reached(rig, &backends, &to_other)), [2; 2]);
        assert_eq!(
            [2, 3].map(|client| reached(rig, &backends, &datagram(rig, WIREGUARD, client, 10))),
            [0, 1]
        );
    });
}

/// The stranger has many ports, so that the table fills up too. It sends twice from a few of them.
fn flood(family: Family, packets: u32) {
    const CLIENTS: u16 = CAPACITY / 2;
    test_in(family, Mode::Xdp, |rig, _| {
        let scene = Scene::new(rig);
        let ids = |client: u16| [0, 1, 2].map(|key| 3 * u32::from(client) + key);
        let picks =
            Vec::from_iter((0..CLIENTS).map(|client| ids(client).map(|id| scene.connect(client, id))[0]));
        let (template, program) = (datagram(scene.rig, WIREGUARD, 0, 0), &scene.rig.programs().xdp);
        let mut frame =
            Datagram { checksummed: family == Family::V6, ..template.with_source(family.client(9999)) }
                .frame();
        let port = crate::rig::ETHERNET + family.header_length() - 8;
        for number in 0..packets {
            let id = if number % 7 == 0 { number % u32::from(3 * CLIENTS) } else { 10_000 + number };
            let source = if number % 32 == 0 { 1000 + number / 32 } else { 1 + number % 200 } as u16;
            frame[port..][..2].copy_from_slice(&source.to_be_bytes());
            frame[port + 12..][..4].copy_from_slice(&id.to_le_bytes());
            test_run::xdp(program, UPLINK, &frame);
        }
        let counters = scene.counters();
        assert!(counters.learned > u64::from(packets) / 2 && counters.contested > 0, "{counters:?}");
        for (client, pick) in (0..).zip(picks) {
            assert!(ids(client).iter().all(|id| scene.holders(*id).contains(&family.client(client))));
            assert_eq!([scene.send(20_000 + client, ids(client)[2]), scene.greet(client)], [pick; 2]);
        }
    });
}

#[test]
fn a_million_made_up_or_repeated_ids_take_nothing_from_other_clients() {
    flood(Family::V4, 1_000_000);
    flood(Family::V6, 50_000);
}

#[test]
fn each_new_id_is_reported_up_to_a_limit_for_each_tick() {
    in_each_mode(|rig, _| {
        let scene = Scene::new(rig);
        scene.connect(1, 0);
        for first in [10, 100] {
            scene.rig.pass_seconds(1);
            scene.greet(1);
            scene.rig.changes();
            (first..first + 50).for_each(|id| _ = [(); 2].map(|()| scene.send(1, id)));
            let reports = Vec::from_iter(scene.rig.changes().iter().map(|it| (it.key, it.value, it.flags)));
            let [plain, last] =
                [UpdateFlags::empty(), UpdateFlags::SWITCHED].map(|it| (scene.key(1), scene.value(1), it));
            assert_eq!(reports, [plain, plain, plain, last]);
        }
    });
}

#[test]
fn a_copy_brings_its_ids_and_an_older_copy_displaces_none() {
    in_each_mode(|rig, _| {
        let scene = Scene::new(rig);
        scene.merge_copy(1, 1, FIRST_TICK, &[(10, true)]);
        scene.merge_copy(2, 2, FIRST_TICK, &[(12, false), (11, false), (10, false)]);
        scene.merge_copy(2, 2, FIRST_TICK - 1, &[(3, false), (2, false), (1, false)]);
        scene.merge_copy(2, 1, FIRST_TICK, &[(4, false)]);
        assert_eq!([10, 11, 12].map(|id| scene.send(100 + id as u16, id)), [2; 3]);
        assert_eq!([3, 4].map(|id| scene.holders(id)), [[]; 2]);
    });
}

#[test]
fn a_node_that_is_no_home_passes_a_moved_client_on() {
    in_each_mode(|rig, _| {
        set_homes(rig, &["other"], true);
        let scene = Scene::new(rig);
        scene.merge_copy(1, 0, FIRST_TICK, &[(10, false)]);
        let moved = datagram(scene.rig, WIREGUARD, 2, 10);
        assert_eq!(scene.rig.send(&moved), Fate::PassedOn(Purpose::FromClient, moved.clone()));
    });
}

#[test]
fn the_table_exists_only_while_a_balancer_learns() {
    with_xdp(|rig, family| {
        let exists = |rig: &Rig| {
            rig.maps().learned_ids.release_if_unused().unwrap();
            !rig.maps().learned_ids.tables().is_empty()
        };
        rig.serve(&[family.server(0)]);
        assert!(!exists(rig));
        serve(rig, QUIC);
        assert!(exists(rig));
        rig.serve(&[family.server(0)]);
        assert!(!exists(rig));
    });
}
