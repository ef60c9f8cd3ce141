//! XDP's cache of ports never changes what becomes of a packet. A client's second packet puts it there.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use ulb_layout::Endpoint;
use ulb_layout::snat::cache::{CacheLine, line_of_mapping};
use ulb_layout::table::Key;

use super::{address, balancer, mapped, merge_copy, reaching, serve, write_to};
use crate::rig::scene::{SECOND_PORT, UPLINK};
use crate::rig::{Datagram, FIRST_TICK, Fate, Rig, on_two_cpus, test_run, with_xdp};

const THIRD_PORT: u16 = SECOND_PORT + 1;

/// A frame from each of the clients that share a line with the client of this number.
fn rivals_of(rig: &Rig, client: u16) -> impl Iterator<Item = Vec<u8>> {
    let (family, group) = (rig.family, rig.group_id());
    let line = move |client: SocketAddr| {
        let client = Endpoint::from(client);
        line_of_mapping(&Key::association(group, client.address, client.port()))
    };
    let wanted = line(family.client(client));
    (1..=u16::MAX)
        .flat_map(move |port| (100..200).map(move |host| SocketAddr::new(family.client(host).ip(), port)))
        .filter(move |rival| line(*rival) == wanted)
        .map(move |rival| Datagram::new(rival, family.vip(0)).frame())
}

#[test]
fn more_clients_than_a_line_holds_each_keep_their_port_on_two_cpus() {
    const RIVALS: usize = CacheLine::ENTRY_WORDS / 2 + 1;
    with_xdp(|rig, _| {
        serve(rig);
        let xdp = &rig.programs().xdp;
        let source = |frame: &[u8]| Datagram::parse(&test_run::xdp(xdp, UPLINK, frame).1).from;
        let rivals = BTreeMap::from_iter(rivals_of(rig, 1).take(RIVALS).map(|frame| (source(&frame), frame)));
        assert_eq!(rivals.len(), RIVALS);
        on_two_cpus(|_| {
            for (port, frame) in rivals.iter().cycle().take(5000) {
                assert_eq!(source(frame), *port);
            }
        });
    });
}

#[test]
fn filling_an_emptied_line_revives_none_of_its_entries() {
    with_xdp(|rig, _| {
        let server = serve(rig);
        let port = mapped(rig, 1);
        assert_eq!(mapped(rig, 1), port);
        merge_copy(rig, 2, &server, port, FIRST_TICK + 1);
        let rival = rivals_of(rig, 1).next().unwrap();
        assert_eq!([(); 2].map(|()| rig.arrive(&rival).by_xdp), [true; 2]);
        assert_ne!(mapped(rig, 1), port);
    });
}

#[test]
fn a_new_address_with_an_old_ones_id_gets_none_of_its_cached_ports() {
    with_xdp(|rig, family| {
        let server = serve(rig);
        let id_of = |rig: &Rig| rig.maps().snat.pools.entries().unwrap().pop_first().unwrap().1.frontends[0];
        let (id, old) = (id_of(rig), mapped(rig, 1));
        assert_eq!((mapped(rig, 1), write_to(rig, &server, old)), (old, reaching(family, 1)));
        rig.program(&[balancer(family, std::slice::from_ref(&server), &[1])]);
        // That frees the retired id.
        rig.restart_planner();
        rig.program(&[balancer(family, std::slice::from_ref(&server), &[2])]);
        assert_eq!(id_of(rig), id);
        let new = mapped(rig, 1);
        assert_eq!((new.ip(), write_to(rig, &server, new)), (address(family, 2), reaching(family, 1)));
    });
}

#[test]
fn a_cached_clients_packets_still_leave_reply_records() {
    with_xdp(|rig, family| {
        let mut server = family.server(0);
        // The first two lead to one port, whose answers only a record tells apart once the client has used the third.
        server.ports.insert(0, server.ports[0]);
        let mut balancer = balancer(family, std::slice::from_ref(&server), &[0]);
        balancer.ports.push(THIRD_PORT.into());
        rig.program(&[balancer]);
        let port = mapped(rig, 1);
        let vips =
            [family.vip(0).port(), SECOND_PORT, THIRD_PORT].map(|port| (family.vip(0).ip(), port).into());
        for (place, vip) in vips.into_iter().enumerate() {
            let sent = Datagram::new(family.client(1), vip);
            assert_eq!(rig.send(&sent), Fate::reaching(&server, place, &sent.with_source(port)));
        }
        let answer = Datagram::new(vips[1], family.client(1));
        assert_eq!(write_to(rig, &server, port), Fate::Sent(answer.after_a_hop()));
    });
}
