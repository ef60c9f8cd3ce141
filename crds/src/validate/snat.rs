//! The checks of `snat`, and of what it can't be combined with.

use std::net::IpAddr;

use super::{Findings, is_unicast};
use crate::{AffinityBy, Snat, UdpBalancerSpec, limits, refusal};

impl Findings {
    pub(super) fn snat(&mut self, spec: &UdpBalancerSpec, snat: &Snat) {
        let (field, ranges) = (".snat.addresses", &snat.addresses);
        self.ranges(field, ranges, limits::SNAT_RANGES, refusal::NO_SNAT_ADDRESSES);
        if ranges.iter().any(|range| range.max_prefix_len() - range.prefix_len() > limits::SNAT_HOST_BITS) {
            self.add(field, refusal::WIDE_SNAT_RANGE);
        }
        let addresses = snat.each_address();
        if !addresses.iter().copied().all(is_unicast) {
            self.add(field, refusal::SNAT_NOT_UNICAST);
        }
        if spec.connection_id.is_some()
            || spec.server_initiated.is_some()
            || spec.affinity.by != AffinityBy::AddressAndPort
        {
            self.add(".snat", refusal::SNAT_OPTIONS);
        }
        let Some((vips, servers)) = spec.addresses.as_ref().zip(spec.backends.statics.as_ref()) else {
            return self.add(".snat", refusal::SNAT_SOURCES);
        };
        if [IpAddr::is_ipv4, IpAddr::is_ipv6].iter().any(|is| vips.iter().any(is) != addresses.iter().any(is))
        {
            self.add(field, refusal::SNAT_FAMILIES);
        }
        if vips.iter().any(|vip| addresses.contains(vip)) {
            self.add(field, refusal::SNAT_ON_VIP);
        }
        if let Some(server) = servers.iter().find(|server| addresses.contains(&server.address)) {
            self.add(field, format!("{} is a server's address: give snat others", server.address));
        }
    }
}
