//! The balancer's `snat`.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::{IpAddrRange, IpNet, Ipv4AddrRange, Ipv6AddrRange};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{limits, schema};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Snat {
    /// The addresses that servers see, as CIDR ranges of up to 16 addresses, such as `10.0.0.200/30`. Each
    /// address has 64,512 ports for each server. They must be unused, and are announced as the VIPs are.
    #[schemars(with = "Vec<String>", transform = schema::snat_ranges)]
    pub addresses: Vec<IpNet>,
}

impl Snat {
    /// Every address of each range, the first and the last too.
    pub fn each_address(&self) -> BTreeSet<IpAddr> {
        let each = |range: &IpNet| -> IpAddrRange {
            match range {
                IpNet::V4(range) => Ipv4AddrRange::new(range.network(), range.broadcast()).into(),
                IpNet::V6(range) => Ipv6AddrRange::new(range.network(), range.broadcast()).into(),
            }
        };
        // The limits keep an invalid spec from taking long.
        let ranges = self.addresses.iter().take(limits::SNAT_RANGES);
        ranges.flat_map(|range| each(range).take(1 << limits::SNAT_HOST_BITS)).collect()
    }
}
