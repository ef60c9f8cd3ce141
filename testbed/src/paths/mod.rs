//! Checks of what happens to each kind of packet. They run on any path through a balancer.
//!
//! The balancer has [`PORTS`] on two VIPs, and one backend. A veth does not verify checksums, so the checks
//! do that on the captured bytes. The links into the client and the backend must have checksum offload off.

mod conntrack;
mod datagrams;
mod flow;
mod fragments;
mod hand_offs;
mod headers;
mod icmp;
mod in_cluster;
mod mtu;
mod netns;
mod next_hops;
mod no_affinity;
mod packet;
mod proxy_protocol;

use std::net::IpAddr;

use anyhow::{Result, ensure};

use self::flow::Flow;
pub use self::fragments::check_large_datagrams;
pub use self::in_cluster::{ClusterPaths, balance_pods};
pub use self::netns::Netns;
pub use self::no_affinity::NoAffinityFlows;
pub use self::packet::{Fragment, Packet};
use crate::{Host, wait_for};

/// The balancer's ports, each with the backend's.
pub const PORTS: [(u16, u16); 3] = [(5683, 7000), (5684, 7000), (5685, 7001)];

#[derive(Clone, Copy)]
pub struct Endpoint<'a> {
    pub netns: Netns<'a>,
    pub address: IpAddr,
}

/// The path from a client to a backend and back, in one address family.
pub struct Path<'a> {
    pub client: Endpoint<'a>,
    pub vips: [IpAddr; 2],
    pub ingress_node: &'a Host,
    /// Forwards to the backend, and does the reverse NAT of its replies.
    pub backend_node: &'a Host,
    pub backend: Endpoint<'a>,
    /// Where the ingress node's default route leads.
    pub gateway: &'a Host,
    /// The MTU of the client's and the backend's interface.
    pub mtu: usize,
    /// Whether those interfaces have checksum offload, without which they can't send GSO packets.
    pub offload: bool,
    /// Whether the balancer has `proxyProtocol: V2`.
    pub proxy_protocol: bool,
    /// Whether it has `snat`.
    pub snat: bool,
}

/// A named check. It starts with a new client that has made one round trip.
#[derive(Clone, Copy)]
pub struct Check {
    name: &'static str,
    run: fn(&mut Flow) -> Result<()>,
    /// The check needs a link of the backend's own to its node, which a hostNetwork pod lacks.
    needs_link: bool,
}

macro_rules! checks {
    ($($check:path),+ $(; behind a link: $($linked:path),+)? $(,)?) => {
        &[
            $(Check { name: stringify!($check), run: $check, needs_link: false },)+
            $($(Check { name: stringify!($linked), run: $linked, needs_link: true },)+)?
        ]
    };
}

/// Checks that send from sockets, so that checksum offload matters.
pub const FROM_SOCKETS: &[Check] = checks![
    datagrams::every_size_arrives_whole,
    datagrams::special_checksums_stay_right,
    datagrams::gso_packets_arrive_as_datagrams,
    datagrams::dscp_and_ecn_are_kept,
    datagrams::answers_come_from_the_vip_and_port_last_used,
    headers::a_sockets_options_are_forwarded,
    fragments::a_kernels_fragments_arrive_whole,
    icmp::a_closed_port_is_reported_both_ways,
    mtu::too_big_about_a_reply_reaches_the_backend;
    behind a link:
    mtu::a_low_route_mtu_causes_fragments_or_too_big,
    icmp::the_last_hop_gets_time_exceeded,
];

/// Checks that write their own Ethernet frames.
pub const FROM_RAW_FRAMES: &[Check] = checks![
    headers::malformed_packets_make_no_association,
    datagrams::padding_is_not_payload,
    datagrams::absent_and_wrong_checksums_stay_so,
    headers::options_and_extension_headers_are_forwarded,
    fragments::fragments_arrive_in_any_order,
    fragments::interleaved_fragments_arrive,
    icmp::unreachable_about_a_reply_reaches_the_backend;
    behind a link:
    datagrams::a_priority_tag_names_no_vlan,
];

/// Checks that change neighbours. The new MAC address comes first: while the agent has a neighbour as
/// unresolved, no packet shows which address it will write next.
pub const NEXT_HOPS: &[Check] =
    checks![next_hops::traffic_follows_a_new_mac_address, next_hops::an_unresolved_neighbour_loses_no_packet];

/// Checks that need the ingress node to announce the first VIP.
pub const ANNOUNCED: &[Check] = checks![
    icmp::a_ping_is_answered,
    icmp::fragments_of_an_echo_reply_are_not_answered,
    next_hops::unclaimed_packets_do_not_loop
];

/// Checks that exhaust a limit which all of a node's clients share.
pub const FLOODS: &[Check] =
    checks![icmp::time_exceeded_is_rate_limited, fragments::orphan_fragments_do_not_crowd_out_a_datagram];

/// Checks for a backend whose MTU, [`Path::mtu`], is below the client's 1500.
pub const LOW_BACKEND_MTU: &[Check] = checks![mtu::a_low_backend_mtu_causes_fragments_or_too_big];

/// A quick selection. It sends no fragments out of order: those stay in a node's reassembly memory for up to a
/// minute, and a shared cluster has little of that left.
pub const QUICK: &[Check] = checks![
    datagrams::every_size_arrives_whole,
    datagrams::gso_packets_arrive_as_datagrams,
    fragments::a_kernels_fragments_arrive_whole,
    icmp::a_closed_port_is_reported_both_ways,
];

/// Checks for a pod that gets its packets by redirect.
pub const UNTRACKED: &[Check] = checks![conntrack::a_flow_makes_no_entry];

/// Checks for nodes with a router between them, whose MTU is from 1,280 to 1,400.
pub const LOW_PATH_MTU: &[Check] = checks![hand_offs::a_low_path_mtu_between_nodes_causes_no_silent_loss];

/// Checks for a path with [`Path::proxy_protocol`], from sockets and from raw frames.
pub const WITH_PROXY_HEADER: &[Check] = checks![
    datagrams::special_checksums_stay_right,
    datagrams::absent_and_wrong_checksums_stay_so,
    datagrams::gso_packets_arrive_as_datagrams,
    datagrams::padding_is_not_payload,
    headers::options_and_extension_headers_are_forwarded,
    fragments::fragments_arrive_in_any_order,
    mtu::too_big_about_a_reply_reaches_the_backend,
    proxy_protocol::what_the_header_pushes_past_the_mtu_causes_fragments_or_too_big,
    proxy_protocol::a_closed_ports_error_quotes_no_header,
];

/// Those of [`FROM_RAW_FRAMES`] that suit a path with [`Path::snat`], whose clients have sent before each check.
pub const FROM_KNOWN_CLIENTS_RAW_FRAMES: &[Check] = FROM_RAW_FRAMES.split_at(1).1;

impl Path<'_> {
    /// Runs all the checks, even after one has failed, and returns the failures.
    pub fn failures(&self, groups: &[&[Check]]) -> Result<Vec<String>> {
        for end in [self.client, self.backend] {
            end.netns.set_checksum_offload(self.offload)?;
            end.netns.sh("sysctl -qw net.ipv4.icmp_ratelimit=0 net.ipv6.icmp.ratelimit=0")?;
        }
        let mut flow = Flow::open(self)?;
        wait_for("the path to work", || flow.switch_to_new_client().and_then(|()| flow.probe()))?;
        let mut failures = Vec::new();
        let has_link = !self.backend.netns.is_unhooked();
        for Check { name, run, .. } in
            groups.iter().copied().flatten().filter(|it| has_link || !it.needs_link)
        {
            if let Err(error) =
                flow.switch_to_new_client().and_then(|()| flow.round_trip()).and_then(|()| run(&mut flow))
            {
                flow::shorten_timeout();
                let (vip, backend, offload) = (self.vips[0], self.backend.address, self.offload);
                failures.push(format!("{name} ({vip} to {backend}, offload {offload}): {error:#}"));
            }
        }
        Ok(failures)
    }
}

pub fn ensure_no_failures(failures: &[String]) -> Result<()> {
    ensure!(failures.is_empty(), "{} checks failed:\n{}", failures.len(), failures.join("\n"));
    Ok(())
}
