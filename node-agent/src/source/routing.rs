//! Converts the configs' routing and peers, which both sources produce, into the core's.

use ulb_core::desired::{BfdTimers, BgpPeer, Password, PathAttributes, PeerAddress, Routing};
use ulb_core::family::Family;
use ulb_crds::config::{self, BgpPeerConfig};
use ulb_crds::{BgpOptions, Community, GatewayFamily};

pub fn routing(config: &config::Routing) -> Routing {
    match config {
        config::Routing::Bgp(options) => Routing::Bgp {
            peers: options.peers.as_ref().map(|peers| peers.iter().cloned().collect()),
            attributes: attributes(options),
        },
        config::Routing::Route => Routing::Kernel,
    }
}

fn attributes(options: &BgpOptions) -> PathAttributes {
    let mut attributes = PathAttributes { local_preference: options.local_preference, ..Default::default() };
    for community in options.communities.iter().filter_map(|text| text.parse().ok()) {
        match community {
            Community::Standard(asn, value) => attributes.communities.insert((asn, value)),
            Community::Large(asn, first, second) => attributes.large_communities.insert((asn, first, second)),
        };
    }
    attributes
}

/// `password` is ignored unless the config asks for one.
pub fn peer(config: &BgpPeerConfig, password: Option<&Password>) -> BgpPeer {
    BgpPeer {
        address: match config.address {
            config::PeerAddress::Fixed(address) => PeerAddress::Fixed(address),
            config::PeerAddress::Gateway { family } => {
                PeerAddress::Gateway(family.map(|family| match family {
                    GatewayFamily::IPv4 => Family::V4,
                    GatewayFamily::IPv6 => Family::V6,
                }))
            }
        },
        asn: config.asn,
        local_asn: config.local_asn,
        password: password.filter(|_| config.has_password).cloned(),
        hold_time: config.hold_time,
        restart_time: config.restart_time,
        ebgp_multihop: config.ebgp_multihop,
        bfd: config.bfd.map(|bfd| BfdTimers { interval: bfd.interval, multiplier: bfd.multiplier }),
    }
}
