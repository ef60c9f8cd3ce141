//! Shares of the table, the limit on new clients, and backends that are awaited.

use std::time::Instant;

use ulb_core::desired::{Backend, BackendState, Balancer, Limits};
use ulb_layout::DropReason;

use crate::rig::scene::{self, socket};
use crate::rig::{CAPACITY, Datagram, Fate, in_each_mode, with_xdp};

#[test]
fn a_flood_of_established_clients_evicts_none_of_a_pool_within_its_share() {
    with_xdp(|rig, family| {
        let vips = vec![scene::vip(family.vip(1).ip())];
        let flooded =
            Balancer { uid: "flooded".into(), vni: 1, vips, ..family.balancer(&[family.server(1)]) };
        rig.program(&[family.balancer(&[family.server(0)]), flooded]);
        let quiet = rig.maps().backends.get(&rig.backend_id(&family.server(0)).into()).unwrap().unwrap().pool;
        rig.maps().host.set_shielded([(quiet, true)]);
        // They sent once and long ago, so nothing but their pool's share speaks for them.
        (0..CAPACITY / 2).for_each(|number| _ = rig.backend_of(family.client(number)));
        rig.maps().host.set_tick(crate::rig::FIRST_TICK + 1000);

        for number in (0..5 * CAPACITY).flat_map(|number| [number; 2]) {
            let sent = Datagram::new(family.client(number), family.vip(1));
            assert_eq!(rig.send(&sent), Fate::reaching(&family.server(1), 0, &sent));
        }
        assert_eq!((rig.pool_counters().made, rig.pool_counters().evicted), (u64::from(CAPACITY / 2), 0));
    });
}

#[test]
fn new_clients_past_the_rate_are_dropped_and_known_ones_are_not() {
    const RATE: u16 = 20;
    in_each_mode(|rig, family| {
        let limits = Limits { new_clients_per_second: Some(RATE.into()), ..Limits::default() };
        rig.program(&[Balancer { limits, ..family.balancer(&[family.server(0)]) }]);
        let started = Instant::now();
        let is_dropped = |number: &u16| {
            rig.send(&Datagram::new(family.client(*number), family.vip(0)))
                == Fate::Dropped(DropReason::NewClientRate)
        };
        let admitted = 500 - (0..500).filter(is_dropped).count();
        let most = f64::from(RATE) * (1.0 + started.elapsed().as_secs_f64()) + 1.0;
        assert!(admitted >= RATE.into() && admitted as f64 <= most, "{admitted} of at most {most}");
        assert_eq!((0..RATE).filter(is_dropped).count(), 0);
        assert_eq!(rig.associations().len(), admitted);
    });
}

#[test]
fn an_absent_backends_clients_wait_and_then_reach_it_at_its_new_address() {
    in_each_mode(|rig, family| {
        let (first, other) = (family.local_pod(0), family.local_pod(1));
        rig.serve(&[first.clone(), other.clone()]);
        let sent = Datagram::new(family.client(1), family.vip(0));
        assert_eq!(rig.backend_of(sent.from), socket(&first));

        rig.serve(&[Backend { state: BackendState::Absent, ..first.clone() }, other.clone()]);
        assert_eq!(rig.send(&sent), Fate::Dropped(DropReason::BackendAbsent));
        assert_eq!(rig.backend_of(family.client(2)), socket(&other));

        let successor = Backend { address: family.local_pod(2).address, ..first };
        rig.serve(&[other, successor.clone()]);
        assert_eq!(rig.backend_of(sent.from), socket(&successor));
    });
}
