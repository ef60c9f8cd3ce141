//! XDP's cache of ports never changes what becomes of a packet. A client's second packet puts it there, and so does
//! its server's first.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use ulb_core::desired::Backend;
use ulb_layout::snat::PortKey;
use ulb_layout::snat::cache::{CacheLine, line_of_holder, line_of_mapping};
use ulb_layout::table::{Key, Value};
use ulb_layout::{Endpoint, TableUpdate};

use super::{NO_MAPPING, address, balancer, mapped, merge_copy, reaching, send_from, serve, write_to};
use crate::rig::scene::{SECOND_PORT, UPLINK, socket, vip};
use crate::rig::{CAPACITY, Datagram, FIRST_TICK, Fate, Rig, on_two_cpus, test_run, with_xdp};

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

/// Returns the first client's port, once a reply has put its association into the cache.
fn answered(rig: &Rig, server: &Backend) -> SocketAddr {
    let port = mapped(rig, 1);
    let answer = rig.arrive(&Datagram::new(socket(server), port).frame());
    assert_eq!((answer.by_xdp, answer.fate()), (true, reaching(rig.family, 1)));
    port
}

#[test]
fn a_swept_client_gets_no_more_replies() {
    with_xdp(|rig, _| {
        let server = serve(rig);
        let port = answered(rig, &server);
        rig.empty_tables();
        assert_eq!(write_to(rig, &server, port), NO_MAPPING);
    });
}

#[test]
fn an_evicted_client_gets_no_more_replies() {
    with_xdp(|rig, family| {
        let server = serve(rig);
        let port = answered(rig, &server);
        rig.pass_seconds(1);
        let client = Endpoint::from(family.client(1));
        let key = Key::association(rig.group_id(), client.address, client.port());
        let evictor = (2..16 * CAPACITY).find(|newcomer| {
            // Another client's eviction may have outdated the copy.
            assert_eq!(write_to(rig, &server, port), reaching(family, 1));
            send_from(rig, *newcomer);
            rig.maps().association(&key).unwrap().is_none()
        });
        assert!(evictor.is_some());
        assert_eq!(write_to(rig, &server, port), NO_MAPPING);
    });
}

#[test]
fn a_removed_or_moved_client_gets_no_more_replies_from_its_old_server() {
    for is_moved in [false, true] {
        with_xdp(|rig, family| {
            let servers = [family.server(0), family.server(1)];
            rig.program(&[balancer(family, &servers, &[0])]);
            let port = answered(rig, &servers[0]);
            mapped(rig, 2);
            let [(_, old), (_, others)] = rig.associations()[..] else { panic!("not two associations") };
            let client = Endpoint::from(family.client(1));
            let key = Key::association(rig.group_id(), client.address, client.port());
            let update = TableUpdate::new(key, if is_moved { others } else { Value::FREE });
            let update = TableUpdate { previous: old.backend(), ..update };
            rig.dataplane().merger().unwrap().merge(&mut [update]).unwrap();
            assert_eq!(write_to(rig, &servers[0], port), NO_MAPPING);
        });
    }
}

#[test]
fn replies_leave_from_the_vip_that_the_client_used_last() {
    with_xdp(|rig, family| {
        let server = family.server(0);
        let mut balancer = balancer(family, std::slice::from_ref(&server), &[0]);
        balancer.vips.push(vip(family.vip(1).ip()));
        rig.program(&[balancer]);
        let port = answered(rig, &server);
        for vip in [1, 0, 1, 0].map(|number| family.vip(number)) {
            rig.send(&Datagram::new(family.client(1), vip));
            let answer = Datagram::new(vip, family.client(1));
            assert_eq!(write_to(rig, &server, port), Fate::Sent(answer.after_a_hop()));
        }
    });
}

#[test]
fn more_ports_than_a_line_holds_each_lead_to_their_own_client_on_two_cpus() {
    with_xdp(|rig, family| {
        let servers = Vec::from_iter((0..16).map(|number| family.server(number)));
        rig.program(&[balancer(family, &servers, &[0])]);
        let line = |server: &Backend, port: SocketAddr| {
            line_of_holder(&PortKey { server: server.address.into(), mapped: port.into() })
        };
        let ports = || (1..=u16::MAX).map(|port| SocketAddr::new(address(family, 0), port));
        let wanted = line(&servers[0], SocketAddr::new(address(family, 0), 2000));
        let rival = |server| Some((server, ports().find(|port| line(server, *port) == wanted)?));
        let replies =
            Vec::from_iter((1..=3).zip(servers.iter().filter_map(rival)).map(|(client, (server, port))| {
                merge_copy(rig, client, server, port, FIRST_TICK);
                (Datagram::new(socket(server), port).frame(), family.client(client))
            }));
        assert_eq!(replies.len(), 3);
        let xdp = &rig.programs().xdp;
        on_two_cpus(|_| {
            for (frame, client) in replies.iter().cycle().take(5000) {
                assert_eq!(Datagram::parse(&test_run::xdp(xdp, UPLINK, frame).1).to, *client);
            }
        });
    });
}

#[test]
fn a_change_of_vips_counts_even_while_the_balancer_has_no_snat() {
    with_xdp(|rig, family| {
        let server = family.server(0);
        let program = |rig: &mut Rig, addresses: &[u16]| {
            let mut balancer = balancer(family, std::slice::from_ref(&server), addresses);
            balancer.vips.insert(1, vip(family.vip(1).ip()));
            rig.program(&[balancer]);
        };
        program(rig, &[0]);
        let port = answered(rig, &server);
        program(rig, &[]);
        rig.send(&Datagram::new(family.client(1), family.vip(1)));
        // That frees the retired id, so that the address gets it again.
        rig.restart_planner();
        program(rig, &[0]);
        let answer = Datagram::new(family.vip(1), family.client(1));
        assert_eq!(write_to(rig, &server, port), Fate::Sent(answer.after_a_hop()));
    });
}
