//! SNAT: which port a client gets, who may write to it, and when it is another's.

mod cache;

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use ulb_agent::engine::snat::{PortSweeper, PortUsage, adopt};
use ulb_core::desired::{Backend, Balancer};
use ulb_core::family::Family as CoreFamily;
use ulb_core::image::Write;
use ulb_core::network::Route;
use ulb_core::portable::{Association, SnatMapping};
use ulb_core::snat::{CommonPorts, PortShare, REST};
use ulb_layout::hand_off::Purpose;
use ulb_layout::snat::{PortSpan, SnatPool};
use ulb_layout::{DropReason, TableUpdate};

use crate::drops::with_wrong_lengths;
use crate::homes::set_homes;
use crate::proxy_protocol::proxied;
use crate::rig::scene::{self, SECOND_PORT, UPLINK, neighbour_mac, socket, vip};
use crate::rig::{Datagram, FIRST_TICK, Family, Fate, Mode, Rig, frame_on, in_each_mode, with_xdp};

const NO_MAPPING: Fate = Fate::Dropped(DropReason::NoSnatMapping);

fn address(family: Family, number: u16) -> IpAddr {
    family.vip(100 + number).ip()
}

fn balancer(family: Family, servers: &[Backend], numbers: &[u16]) -> Balancer {
    let mut balancer = family.balancer(servers);
    balancer.snat = numbers.iter().map(|number| address(family, *number)).collect();
    balancer.vips.extend(balancer.snat.iter().copied().map(vip));
    balancer
}

/// One server, and one SNAT address.
fn serve(rig: &mut Rig) -> Backend {
    let server = rig.family.server(0);
    rig.program(&[balancer(rig.family, std::slice::from_ref(&server), &[0])]);
    server
}

fn leave_one_port(rig: &Rig) {
    let (key, pool) = rig.maps().snat.pools.entries().unwrap().pop_first().unwrap();
    let pool = SnatPool { spans: [PortSpan { first: 2000, count: 1 }, PortSpan::default()], ..pool };
    rig.maps().write(&Write::SnatPool(key.group(), Some(Box::new(pool)))).unwrap();
}

fn send_from(rig: &Rig, client: u16) -> Fate {
    rig.send(&Datagram::new(rig.family.client(client), rig.family.vip(0)))
}

#[track_caller]
fn mapped(rig: &Rig, client: u16) -> SocketAddr {
    match send_from(rig, client) {
        Fate::Sent(datagram) => datagram.from,
        other => panic!("client {client} reached no server: {other:?}"),
    }
}

fn write_to(rig: &Rig, server: &Backend, mapped: SocketAddr) -> Fate {
    rig.answer(server, &Datagram::new(socket(server), mapped))
}

fn reaching(family: Family, client: u16) -> Fate {
    Fate::Sent(Datagram::new(family.vip(0), family.client(client)).after_a_hop())
}

fn sweep(rig: &Rig, sweeper: &mut PortSweeper) -> Option<PortUsage> {
    sweeper.sweep(rig.maps(), || rig.id_map()).unwrap().into_values().next()
}

/// As replication or, with the tick 0, an import would.
fn merge_copy(rig: &Rig, client: u16, server: &Backend, mapped: SocketAddr, made_at: u32) {
    let (family, ids) = (CoreFamily::of(server.address), rig.id_map());
    let copy = Association {
        group: family.identity("echo"),
        client: rig.family.client(client),
        backend: family.identity(&server.identity),
        frontend: Some(rig.family.vip(0)),
        tick: FIRST_TICK,
        established: true,
        snat: Some(SnatMapping { mapped, made_at }),
        ids: Default::default(),
    };
    adopt(rig.maps().snat.tables().as_deref(), &ids, &copy).unwrap();
    let (key, value) = ids.to_entry(&copy).unwrap();
    rig.dataplane().merger().unwrap().merge(&mut [TableUpdate::new(key, value)]).unwrap();
}

#[test]
fn each_client_keeps_a_port_of_its_own_and_xdp_forwards_both_ways() {
    in_each_mode(|rig, family| {
        let server = family.server(0);
        rig.program(&[balancer(family, std::slice::from_ref(&server), &[0, 1])]);
        let ports = Vec::from_iter((0..600).map(|client| mapped(rig, client)));
        assert_eq!(BTreeSet::from_iter(&ports).len(), ports.len());
        let addresses = BTreeSet::from_iter(ports.iter().map(SocketAddr::ip));
        assert_eq!(addresses, [0, 1].map(|number| address(family, number)).into());

        rig.maps().host.set_tick(FIRST_TICK + 24 * 3600);
        let mut sweeper = PortSweeper::default();
        assert_eq!([(); 3].map(|()| sweep(rig, &mut sweeper).unwrap().used), [600; 3]);
        for (client, port) in (0..).zip(ports) {
            let answer = rig.arrive(&Datagram::new(socket(&server), port).frame());
            let sent = Datagram::new(family.client(client), family.vip(0));
            let result = rig.arrive(&sent.frame());
            assert_eq!(answer.fate(), reaching(family, client));
            assert_eq!(result.fate(), Fate::reaching(&server, 0, &sent.with_source(port)));
            // The first reply in a while goes by the kernel, which confirms the neighbour.
            assert!(rig.mode == Mode::TcOnly || result.by_xdp && (answer.by_xdp || client == 0));
        }
    });
}

#[test]
fn now_and_then_a_reply_goes_by_the_kernel_which_confirms_the_neighbour() {
    with_xdp(|rig, _| {
        let server = serve(rig);
        let answer = Datagram::new(socket(&server), mapped(rig, 1)).frame();
        rig.arrive(&answer);
        rig.pass_seconds(8);
        assert_eq!([(); 2].map(|()| rig.arrive(&answer).by_xdp), [false, true]);
    });
}

#[test]
fn with_forwarding_off_replies_follow_the_agents_routes_as_they_change() {
    with_xdp(|rig, family| {
        let server = family.server(0);
        let balancers = [balancer(family, std::slice::from_ref(&server), &[0])];
        rig.program(&balancers);
        rig.set_forwarding(false);
        // Of the scene's routes, only the default has any of this client's /8.
        let client = if server.address.is_ipv4() { ([100, 64, 0, 1], 9).into() } else { family.client(1) };
        let Fate::Sent(sent) = rig.send(&Datagram::new(client, family.vip(0))) else { panic!("not sent") };
        let other = family.server(1).address;
        for next_hop in [family.gateway(), other, family.gateway()] {
            let mut network = scene::network();
            let route = Route { ifindex: UPLINK, gateway: Some(other), mtu: None };
            network.routes.extend((next_hop == other).then_some((client.ip().into(), Some(route))));
            rig.program_for(&balancers, network);
            let is_divided = next_hop == other && client.is_ipv4();
            assert_eq!(rig.maps().image().unwrap().host.octet_routes.contains_key(&100), !is_divided);
            for _ in 0..2 {
                let answer = rig.arrive(&Datagram::new(socket(&server), sent.from).frame());
                assert_eq!(answer.fate(), Fate::Sent(Datagram::new(family.vip(0), client).after_a_hop()));
                assert_eq!((answer.by_xdp, &answer.frame[..6]), (true, &neighbour_mac(next_hop)[..]));
            }
        }
    });
}

#[test]
fn the_proxy_header_names_the_client_and_not_its_port() {
    in_each_mode(|rig, family| {
        let server = family.server(0);
        rig.program(&[Balancer {
            proxy_protocol: true,
            ..balancer(family, std::slice::from_ref(&server), &[0])
        }]);
        let (port, sent) = (mapped(rig, 1), Datagram::new(family.client(1), family.vip(0)));
        let result = rig.arrive(&sent.frame());
        assert_eq!(result.fate(), Fate::reaching(&server, 0, &proxied(&sent).with_source(port)));
        assert_eq!((port.ip(), result.by_xdp), (address(family, 0), rig.mode == Mode::Xdp));
    });
}

#[test]
fn lengths_that_contradict_each_other_are_dropped_both_ways_even_for_a_known_client() {
    in_each_mode(|rig, family| {
        let server = serve(rig);
        let port = mapped(rig, 1);
        assert_eq!((mapped(rig, 1), write_to(rig, &server, port)), (port, reaching(family, 1)));
        let [known, new] = [1, 2].map(|client| Datagram::new(family.client(client), family.vip(0)));
        for datagram in [known, new, Datagram::new(socket(&server), port)] {
            for frame in with_wrong_lengths(&datagram, family) {
                assert_eq!(rig.arrive(&frame).dropped_for, Some(DropReason::Malformed), "{frame:02x?}");
            }
        }
        assert_eq!(rig.associations().len(), 1);
    });
}

#[test]
fn only_the_clients_own_server_may_write_to_its_port() {
    in_each_mode(|rig, family| {
        let servers = [family.server(0), family.server(1)];
        rig.program(&[balancer(family, &servers, &[0])]);
        let port = mapped(rig, 1);
        assert_eq!(write_to(rig, &servers[1], port), NO_MAPPING);
        assert_eq!(write_to(rig, &family.server(5), port), NO_MAPPING);
        let from = |number| rig.send(&Datagram::new((servers[0].address, number).into(), port));
        assert_eq!(from(9), Fate::Dropped(DropReason::NoBackendPort));
        let by_second_port = Datagram::new((family.vip(0).ip(), SECOND_PORT).into(), family.client(1));
        assert_eq!(from(7001), Fate::Sent(by_second_port.after_a_hop()));
    });
}

#[test]
fn each_server_has_all_the_ports_and_past_the_last_only_new_clients_are_dropped() {
    in_each_mode(|rig, family| {
        let servers = [family.server(0), family.server(1)];
        rig.program(&[balancer(family, &servers, &[0])]);
        leave_one_port(rig);
        let port = mapped(rig, 1);
        assert_eq!(mapped(rig, 2), port);
        assert_eq!(send_from(rig, 3), Fate::Dropped(DropReason::NoSnatPort));
        assert_eq!(sweep(rig, &mut PortSweeper::default()), Some(PortUsage { used: 1, limit: 1 }));
        for (client, server) in (1..).zip(&servers) {
            assert_eq!((write_to(rig, server, port), mapped(rig, client)), (reaching(family, client), port));
        }
    });
}

#[test]
fn a_freed_port_leads_nowhere_and_rests_before_it_is_anothers() {
    with_xdp(|rig, family| {
        let (server, mut sweeper) = (serve(rig), PortSweeper::default());
        leave_one_port(rig);
        let port = mapped(rig, 1);
        rig.empty_tables();
        assert_eq!(write_to(rig, &server, port), NO_MAPPING);
        for seconds in [0, 0, REST] {
            rig.pass_seconds(seconds);
            sweep(rig, &mut sweeper);
            assert_eq!(send_from(rig, 2), Fate::Dropped(DropReason::NoSnatPort));
            assert_eq!(write_to(rig, &server, port), NO_MAPPING);
        }
        rig.pass_seconds(1);
        sweep(rig, &mut sweeper);
        assert_eq!((mapped(rig, 2), write_to(rig, &server, port)), (port, reaching(family, 2)));
        assert_eq!(send_from(rig, 1), Fate::Dropped(DropReason::NoSnatPort));
    });
}

#[test]
fn a_removed_server_loses_its_clients_ports_and_a_removed_address_its_clients() {
    with_xdp(|rig, family| {
        let (old, new) = (serve(rig), family.server(1));
        let port = mapped(rig, 1);
        rig.program(&[balancer(family, std::slice::from_ref(&new), &[0])]);
        assert_eq!([write_to(rig, &old, port), write_to(rig, &new, port)], [NO_MAPPING; 2]);
        mapped(rig, 1);
        rig.program(&[balancer(family, std::slice::from_ref(&new), &[1])]);
        let port = mapped(rig, 1);
        assert_eq!((port.ip(), write_to(rig, &new, port)), (address(family, 1), reaching(family, 1)));
    });
}

#[test]
fn the_large_maps_exist_only_from_the_first_balancer_to_the_last_ports_rest() {
    with_xdp(|rig, family| {
        rig.serve(&[family.server(0)]);
        assert_eq!(mapped(rig, 1), family.client(1));
        assert!(rig.maps().snat.tables().is_none());
        let (server, mut sweeper) = (serve(rig), PortSweeper::default());
        assert_eq!(mapped(rig, 1).ip(), address(family, 0));
        rig.serve(&[server]);
        assert_eq!(mapped(rig, 1), family.client(1));
        let exists = [0, 0, REST + 1].map(|seconds| {
            rig.pass_seconds(seconds);
            sweep(rig, &mut sweeper);
            rig.maps().snat.tables().is_some()
        });
        assert_eq!(exists, [true, true, false]);
    });
}

#[test]
fn a_node_that_is_no_home_passes_both_directions_on_until_it_has_the_mapping() {
    in_each_mode(|rig, family| {
        set_homes(rig, &["other"], true);
        let candidates = Arc::new(["other".into(), "this".into()].into());
        rig.roles
            .port_shares
            .insert("echo".into(), PortShare { candidates, has_leader: true, common: CommonPorts::None });
        let (server, port) = (serve(rig), SocketAddr::new(address(family, 0), 60000));
        let (sent, answer) =
            (Datagram::new(family.client(1), family.vip(0)), Datagram::new(socket(&server), port));
        assert_eq!(write_to(rig, &server, port), Fate::PassedOn(Purpose::FromClient, answer));
        assert_eq!(write_to(rig, &family.server(5), port), NO_MAPPING);
        // The address is another balancer's, so the copy comes without a mapping.
        merge_copy(rig, 1, &server, (address(family, 7), 60000).into(), FIRST_TICK);
        assert_eq!(rig.send(&sent), Fate::PassedOn(Purpose::FromClient, sent.clone()));
        merge_copy(rig, 1, &server, port, FIRST_TICK);
        assert_eq!((write_to(rig, &server, port), mapped(rig, 1)), (reaching(family, 1), port));
    });
}

#[test]
fn of_two_mappings_for_one_port_or_one_client_the_later_stands_and_never_an_imported_one() {
    with_xdp(|rig, family| {
        let server = serve(rig);
        let port = mapped(rig, 1);
        let other_port = SocketAddr::new(port.ip(), port.port() ^ 1);
        for made_at in [0, FIRST_TICK - 1] {
            merge_copy(rig, 2, &server, port, made_at);
            merge_copy(rig, 1, &server, other_port, made_at);
            assert_eq!((mapped(rig, 1), write_to(rig, &server, port)), (port, reaching(family, 1)));
        }
        merge_copy(rig, 2, &server, port, FIRST_TICK + 1);
        assert_eq!((mapped(rig, 2), write_to(rig, &server, port)), (port, reaching(family, 2)));
        assert_ne!(mapped(rig, 1), port);
    });
}

#[test]
fn two_clients_fragments_with_one_id_get_different_ids() {
    in_each_mode(|rig, family| {
        serve(rig);
        let id_in =
            |packet: &[u8]| if family == Family::V4 { &packet[4..6] } else { &packet[44..48] }.to_vec();
        let ids = [1, 2].map(|client| {
            let sent =
                Datagram { payload: vec![7; 100], ..Datagram::new(family.client(client), family.vip(0)) };
            sent.fragments().map(|fragment| match rig.arrive(&frame_on(UPLINK, &fragment)).raw_fate() {
                Fate::Sent(packet) => id_in(&packet),
                other => panic!("{other:?}"),
            })
        });
        assert!(ids.iter().all(|[first, later]| first == later) && ids[0] != ids[1], "{ids:?}");
    });
}
