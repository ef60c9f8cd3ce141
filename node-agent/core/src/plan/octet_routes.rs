//! A first level in front of the trie of routes, which spares most IPv4 replies the walk through it.

use std::collections::{BTreeMap, BTreeSet};

use ulb_layout::{Hop, Prefix};

/// By an IPv4 address's first octet: the hop, wherever one route serves that whole /8.
pub(super) fn octet_routes(routes: &BTreeMap<Prefix, Hop>) -> BTreeMap<u8, Hop> {
    let (mut hops, mut divided) = (BTreeMap::new(), BTreeSet::new());
    // Prefixes sort by their length, so a longer one overwrites a shorter.
    for (prefix, hop) in routes.iter().filter(|(prefix, _)| prefix.scope == Prefix::route_scope(true)) {
        let first = prefix.address.first_v4_octet();
        match prefix.bits - Prefix::new(prefix.scope, prefix.address, true, 0).bits {
            length @ 0..8 => hops.extend((first..=first | u8::MAX >> length).map(|octet| (octet, *hop))),
            8 => _ = hops.insert(first, *hop),
            _ => _ = divided.insert(first),
        }
    }
    hops.retain(|octet, hop| hop.has_route() && !divided.contains(octet));
    hops
}

#[cfg(test)]
mod tests {
    use ipnet::IpNet;

    use super::*;
    use crate::plan::host::prefix;

    #[test]
    fn an_octet_has_its_longest_route_unless_a_longer_one_divides_it() {
        let ranges =
            ["0.0.0.0/0", "128.0.0.0/1", "192.0.0.0/7", "193.0.0.0/8", "10.1.0.0/16", "7.0.0.0/8", "::/0"];
        let route = |(range, ifindex): (&str, u32)| {
            let range: IpNet = range.parse().unwrap();
            let key = prefix(Prefix::route_scope(range.addr().is_ipv4()), range);
            (key, Hop::unresolved(ifindex, 1500, [0; 6]))
        };
        let hops = octet_routes(&ranges.into_iter().zip([1, 2, 3, 4, 5, 0, 6]).map(route).collect());
        let ifindex = |octet| hops.get(&octet).map(Hop::ifindex);
        assert_eq!([0, 127, 128, 192, 193, 194, 255].map(ifindex), [1, 1, 2, 3, 4, 2, 2].map(Some));
        assert_eq!((ifindex(7), ifindex(10), hops.len()), (None, None, 254));
    }
}
