//! Sessions of each kind, and the routes that they carry.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use ulb_testbed::router::{Daemon, Families, Neighbor, Router, RouterConfig};
use ulb_testbed::wait_for;

use super::scene::*;
use crate::site::Site;

with_daemons!([frr = Frr, bird = Bird, gobgp = GoBgp]:
    each_kind_of_session_carries_both_families_with_their_attributes_and_edits_flap_no_other,
);

const LONG_ROUTER_ASN: u32 = 4_200_000_001;
const LONG_NODE_ASN: u32 = 4_200_000_002;

/// A router with an IPv4 and an IPv6 session.
struct Kind {
    name: &'static str,
    router: Router,
    /// The specs of its two peers.
    specs: [Value; 2],
    as_path: Vec<u32>,
    has_extended_next_hop: bool,
}

fn kinds(site: &Site, daemon: Daemon) -> Result<[Kind; 3]> {
    let start = |host, asn, change: &dyn Fn(Neighbor) -> Neighbor| {
        Router::start(host, daemon, &RouterConfig::new(asn, NODE.map(neighbor).map(change)))
    };
    let long = |it| Neighbor { asn: LONG_NODE_ASN, ..it };
    let signed = |it: Neighbor| {
        let extended_next_hop = it.addresses.addr().is_ipv6();
        Neighbor { password: Some(PASSWORD.into()), extended_next_hop, ..long(it) }
    };
    Ok([
        Kind {
            name: "gateway",
            router: start(&site.outside, ROUTER_ASN, &|it| it)?,
            specs: [json!({"gateway": {}}), json!({"gateway": {"family": "IPv6"}})],
            as_path: vec![NODE_ASN],
            has_extended_next_hop: daemon == Daemon::GoBgp,
        },
        Kind {
            name: "signed",
            router: start(&site.servers[1].host, LONG_ROUTER_ASN, &signed)?,
            specs: on_lan(12).map(|address| {
                json!({"address": address, "asn": LONG_ROUTER_ASN, "localAsn": LONG_NODE_ASN,
                       "passwordSecret": {"name": "key"}})
            }),
            as_path: vec![LONG_NODE_ASN],
            has_extended_next_hop: true,
        },
        Kind {
            name: "internal",
            router: start(&site.servers[2].host, LONG_NODE_ASN, &long)?,
            specs: on_lan(13)
                .map(|it| json!({"address": it, "asn": LONG_NODE_ASN, "localAsn": LONG_NODE_ASN})),
            as_path: vec![],
            has_extended_next_hop: daemon == Daemon::GoBgp,
        },
    ])
}

fn file(kinds: &[Kind], balancers: &[Value]) -> Vec<Value> {
    let peers = kinds.iter().flat_map(|kind| {
        [4, 6]
            .iter()
            .zip(&kind.specs)
            .map(|(family, spec)| peer(&format!("{}-{family}", kind.name), spec.clone()))
    });
    peers.chain([secret("key", PASSWORD)]).chain(balancers.iter().cloned()).collect()
}

fn sessions(kinds: &[Kind]) -> impl Iterator<Item = (&Kind, IpAddr)> {
    kinds.iter().flat_map(|kind| NODE.map(|from| (kind, from)))
}

fn connections(kinds: &[Kind]) -> Result<Vec<Option<u16>>> {
    sessions(kinds).map(|(kind, from)| Ok(kind.router.wait_for_session(from)?.connection)).collect()
}

fn each_kind_of_session_carries_both_families_with_their_attributes_and_edits_flap_no_other(
    site: &Site,
    daemon: Daemon,
) -> Result<()> {
    let mut kinds = kinds(site, daemon)?;
    let bgp = json!({"communities": ["64512:100", "65535:65281", "4200000001:1:2"], "localPreference": 200});
    let _agent = start(site, &file(&kinds, &[balancer(1, bgp)]))?;
    for (kind, from) in sessions(&kinds) {
        check_attributes(kind, from).with_context(|| format!("{} from {from}", kind.name))?;
    }
    let before = connections(&kinds)?;
    if daemon != Daemon::GoBgp {
        NODE.into_iter().try_for_each(|from| check_refresh(&kinds[0].router, from))?;
    }

    // So many need a length of two bytes.
    let many: Vec<_> = (10..40).map(|number| format!("1:2:{number}")).collect();
    let balancers = [balancer(1, json!({"communities": many})), balancer(2, json!({"peers": ["gateway-4"]}))];
    kinds[2].specs[1]["holdTime"] = json!("30m");
    write(site, &file(&kinds, &balancers))?;
    wait_for_status(site, "internal-6", |status| status["timesEstablished"] == 2)?;
    for (index, (kind, from)) in sessions(&kinds).enumerate() {
        let addresses = if index == 0 { &[VIPS[0], vips(2)[0], VIPS[1], vips(2)[1]][..] } else { &VIPS };
        wait_for("the edited communities", || {
            let routes = wait_for_routes(&kind.router, from, addresses)?;
            for route in routes.iter().filter(|route| VIPS.contains(&route.prefix.addr())) {
                ensure!(
                    route.large_communities.iter().eq(&many) && route.communities.is_empty(),
                    "{route:?}"
                );
            }
            Ok(())
        })?;
    }

    // A new name, and the end of the second balancer.
    kinds[1].name = "renamed";
    let updates = kinds[1].router.wait_for_session(NODE[0])?.updates;
    write(site, &file(&kinds, &balancers[..1]))?;
    wait_for_routes(&kinds[0].router, NODE[0], &VIPS)?;
    wait_for_status(site, "renamed-4", |status| status["routes"] == json!(VIPS))?;
    assert_eq!(kinds[1].router.wait_for_session(NODE[0])?.updates, updates);
    assert_eq!(connections(&kinds)?[..5], before[..5]);
    Ok(())
}

fn check_attributes(kind: &Kind, from: IpAddr) -> Result<()> {
    let routes = wait_for_routes(&kind.router, from, &VIPS)?;
    let next_hops = if kind.has_extended_next_hop { [from, NODE[1]] } else { NODE };
    for (route, next_hop) in routes.iter().zip(next_hops) {
        let is_right = route.next_hop == next_hop
            && route.as_path == kind.as_path
            && route.communities.iter().eq(["64512:100", "65535:65281"])
            && route.large_communities.iter().eq(["4200000001:1:2"])
            && (route.local_preference == Some(200)) == kind.as_path.is_empty();
        ensure!(is_right, "{route:#?}");
    }
    Ok(())
}

fn check_refresh(router: &Router, from: IpAddr) -> Result<()> {
    let before = router.wait_for_session(from)?.updates;
    router.request_refresh(from)?;
    wait_for("both families' routes to come again", || {
        let after = router.wait_for_session(from)?.updates;
        ensure!(after >= before + 2, "{before} updates became {after}");
        Ok(())
    })
}

#[test]
fn a_family_that_the_router_does_not_take_is_held_back_with_the_remedy() -> Result<()> {
    let site = site()?;
    let only_ipv4 = Neighbor { families: Families::Ipv4, ..neighbor(NODE[0]) };
    let router = Router::start(&site.outside, Daemon::Frr, &router_config([only_ipv4]))?;
    let _agent = start(&site, &[peer("tor", json!({"gateway": {}})), balancer(1, json!({}))])?;
    wait_for_routes(&router, NODE[0], &VIPS[..1])?;
    let status = wait_for_problem(&site, "tor", &["takes no IPv6 routes", "turn on IPv6 unicast"])?;
    assert_eq!(status["routes"], json!(VIPS[..1]));
    Ok(())
}

#[test]
fn a_link_local_gateway_gets_both_families() -> Result<()> {
    let site = site()?;
    site.outside.interface("eth0").add_addresses(&["fe80::100/64"])?;
    site.balancer
        .sh("ip -6 address flush dev eth0 scope link; ip -6 route replace default via fe80::100 dev eth0")?;
    site.balancer.interface("eth0").add_addresses(&["fe80::1/64"])?;
    let config = format!(
        "router id 10.0.0.100; log stderr all; protocol device {{}}
         protocol bfd {{ interface \"*\" {{}}; }}
         protocol bgp {{
             local fe80::100 as {ROUTER_ASN}; neighbor fe80::1%eth0 as {NODE_ASN}; passive; bfd;
             ipv4 {{ import all; export none; extended next hop; }}; ipv6 {{ import all; export none; }};
         }}"
    );
    let router = Router::start_with_text(&site.outside, Daemon::Bird, &config)?;
    let tor = peer("tor", json!({"gateway": {"family": "IPv6"}, "bfd": {"interval": "1s"}}));
    let _agent = start(&site, &[tor, balancer(1, json!({}))])?;
    let routes = wait_for_routes(&router, "fe80::1".parse()?, &VIPS)?;
    assert!(routes.iter().all(|route| route.next_hop == NODE[1]), "{routes:#?}");
    wait_for_status(&site, "tor", |status| status["bfd"] == "Up").map(drop)
}
