//! Converts the configs' routing and peers, which both sources produce, into the core's.

use ulb_core::desired::{PathAttributes, Routing};
use ulb_crds::{BgpOptions, Community, config};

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
