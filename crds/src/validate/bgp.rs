//! The checks of a `BgpPeer`, and of `announce`.

use std::collections::HashSet;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::{Findings, Invalid, is_dns_label};
use crate::config::PASSWORD_SECRET;
use crate::{Announce, AnnounceMode, BgpPeerSpec, Community, limits, refusal};

/// Like [`validate`](super::validate), for a `BgpPeer`.
pub fn validate_bgp_peer(spec: &BgpPeerSpec) -> Result<(), Vec<Invalid>> {
    let mut found = Findings::default();
    if spec.address.is_some() == spec.gateway.is_some() {
        found.add("", refusal::ONE_PEER_ADDRESS);
    }
    if let Some(address) = spec.address {
        found.address(".address", address, &mut HashSet::new());
    }
    found.asn(".asn", spec.asn);
    found.asn(".localAsn", spec.local_asn);
    if let Some(selector) = &spec.node_selector {
        found.selector(".nodeSelector", selector);
    }
    if let Some(secret) = &spec.password_secret {
        found.object_name(".passwordSecret.name", &secret.name);
        if secret.name == PASSWORD_SECRET {
            found.add(".passwordSecret.name", refusal::OWN_SECRET);
        }
    }
    found.seconds(".holdTime", spec.hold_time, limits::HOLD_TIME);
    found.seconds(".restartTime", spec.restart_time, limits::RESTART_TIME);
    if let Some(hops) = spec.ebgp_multihop {
        found.within(".ebgpMultihop", hops, 1..=u8::MAX);
    }
    if let Some(bfd) = spec.bfd {
        found.duration(".bfd.interval", Some(bfd.interval), limits::BFD_INTERVAL);
        found.within(".bfd.multiplier", bfd.multiplier, 1..=u8::MAX);
    }
    found.into_result()
}

impl Findings {
    pub(super) fn announce(&mut self, announce: &Announce) {
        if announce.force && announce.routing().is_some() {
            self.add(".announce.force", refusal::FORCED_ROUTES);
        }
        let Some(options) = &announce.bgp else { return };
        if announce.mode != AnnounceMode::Bgp {
            self.add(".announce.bgp", refusal::NOT_BGP);
        }
        if let Some(peers) = &options.peers {
            self.length(".announce.bgp.peers", peers.len(), limits::BGP_PEERS);
            for (i, name) in peers.iter().enumerate() {
                self.object_name(&format!(".announce.bgp.peers[{i}]"), name);
            }
        }
        self.at_most(".announce.bgp.communities", options.communities.len(), limits::COMMUNITIES);
        for (i, text) in options.communities.iter().enumerate() {
            if let Err(problem) = text.parse::<Community>() {
                self.add(format!(".announce.bgp.communities[{i}]"), problem);
            }
        }
    }

    fn asn(&mut self, field: &str, asn: u32) {
        self.within(field, asn, limits::ASN);
        if limits::RESERVED_ASNS.contains(&asn) {
            self.add(field, refusal::RESERVED_ASN);
        }
    }

    fn seconds(&mut self, field: &str, given: kube::core::Duration, range: RangeInclusive<Duration>) {
        self.duration(field, Some(given), range);
        if Duration::from(given).subsec_millis() != 0 {
            self.add(field, refusal::PART_OF_A_SECOND);
        }
    }

    fn object_name(&mut self, field: &str, name: &str) {
        let most = limits::OBJECT_NAME_LENGTH;
        if name.len() > most || !name.split('.').all(is_dns_label) {
            let form = "lower-case letters, digits, and inner hyphens and dots";
            self.add(field, format!("{name:?} must be 1 to {most} {form}"));
        }
    }
}
