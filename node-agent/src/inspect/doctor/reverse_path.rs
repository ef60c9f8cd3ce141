//! Whether strict `rp_filter` lets clients' packets in.

use ipnet::IpNet;
use ulb_core::network::Network;

/// Whether the routes to IPv4 clients appear to lead out of this interface. Any host has routes
/// to its own containers and the like, so those count only once the filter has dropped something.
pub fn is_return_path(ifindex: u32, network: &Network, inside: &[IpNet], drops: u64) -> bool {
    // The kernel takes a packet from any hop of a multipath route.
    let leads_here = |prefix| network.paths(prefix).iter().any(|path| path.ifindex == ifindex);
    let mut routes = (network.routes.iter())
        .filter(|(prefix, _)| prefix.addr().is_ipv4() && !inside.iter().any(|range| range.contains(*prefix)))
        .filter_map(|(prefix, route)| route.map(|_| (prefix, leads_here(*prefix))));
    routes.clone().any(|(prefix, is_here)| prefix.prefix_len() == 0 && is_here)
        && (drops == 0 || routes.all(|(_, is_here)| is_here))
}

/// How many packets `rp_filter` has dropped, from the text of `/proc/net/netstat`.
pub fn drops(netstat: &str) -> Option<u64> {
    let mut lines = netstat.lines().filter(|line| line.starts_with("TcpExt:")).map(str::split_whitespace);
    let (_, count) = lines.next()?.zip(lines.next()?).find(|(name, _)| *name == "IPReversePathFilter")?;
    count.parse().ok()
}

#[cfg(test)]
mod tests {
    use ulb_core::network::Route;

    use super::*;

    #[test]
    fn a_route_that_leads_elsewhere_counts_once_the_filter_drops_unless_it_is_the_clusters() {
        let route = |(prefix, ifindex): (&str, _)| {
            (prefix.parse().unwrap(), Some(Route { ifindex, gateway: None, mtu: None }))
        };
        let routes = [("0.0.0.0/0", 2), ("100.64.0.0/10", 3), ("fd00::/8", 3)].map(route).into();
        let network = Network { routes, ..Network::default() };
        assert!(is_return_path(2, &network, &[], 0));
        assert!(!is_return_path(2, &network, &[], 1));
        assert!(is_return_path(2, &network, &["100.0.0.0/8".parse().unwrap()], 1));
        assert!(!is_return_path(3, &network, &[], 0));
    }

    #[test]
    fn each_hop_of_a_multipath_default_route_is_a_way_back() {
        let default: IpNet = "0.0.0.0/0".parse().unwrap();
        let hops = [2, 3].map(|ifindex| Route { ifindex, gateway: None, mtu: None });
        let (routes, multipath) = ([(default, Some(hops[0]))].into(), [(default, hops.into())].into());
        let network = Network { routes, multipath, ..Network::default() };
        assert_eq!([2, 3, 4].map(|ifindex| is_return_path(ifindex, &network, &[], 0)), [true, true, false]);
    }

    #[test]
    fn the_kernels_counter_is_found() {
        assert_eq!(
            drops("TcpExt: TW IPReversePathFilter PAWS\nTcpExt: 1 23 4\nIpExt: A\nIpExt: 5\n"),
            Some(23)
        );
        assert!(drops(&std::fs::read_to_string("/proc/net/netstat").unwrap()).is_some());
    }
}
