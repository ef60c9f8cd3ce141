//! Reads the facts. It runs no other program, and needs only `CAP_NET_ADMIN`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::str::FromStr;

use anyhow::Result;
use ipnet::IpNet;
use tokio::runtime::Handle;
use ulb_core::announce::routes::{NoRoute, RouteStatus};
use ulb_core::desired::{Backend, Balancer, Desired, Place, ReplyPath};
use ulb_core::hooks::{self, Needs};
use ulb_core::network::Network;
use ulb_core::plan::Family;
use ulb_core::programmed::Programmed;

use super::facts::{AgentState, HostFacts, TableFacts, UplinkFacts};
use super::firewall;
use super::paths::{self, PathFacts, UplinkSettings};
use super::{redirect, reverse_path};
use crate::dataplane::{Hook, is_on_bpffs};
use crate::inspect::agent::Agent;
use crate::inspect::subject::full_name;
use crate::inspect::untranslated;
use crate::netlink::{Netlink, source_rules};

const STRICT: u8 = 1;
/// In ticks. It is long, so that the finding does not come and go with a quiet balancer's packets.
const MASQUERADE_HOLD: u32 = 600;

pub fn facts(agent: Option<&Agent>, pin_dir: &Path) -> Result<HostFacts> {
    // The agent's own view may not show an XDP program yet.
    let network = Handle::current().block_on(async { Netlink::connect()?.watch().await })?.borrow().clone();
    let programmed = agent.and_then(Agent::programmed);
    let desired = agent.map(Agent::desired).unwrap_or_default();
    let balancers = || desired.balancers.values();
    let mut families: BTreeSet<_> =
        balancers().flat_map(|it| &it.vips).map(|vip| Family::of(vip.address)).collect();
    if families.is_empty() {
        families.insert(Family::V4);
    }
    let this_node = desired.cluster.as_ref().map(|cluster| &cluster.this_node);
    let inside = desired.cluster.as_ref().map_or(&[][..], |cluster| &cluster.inside);
    let is_reached_from_here = |backend: &&Backend| match &backend.place {
        Place::Node(node) => Some(node) == this_node,
        Place::Outside => true,
    };
    let mtus = balancers()
        .flat_map(|balancer| balancer.backends.iter())
        .filter(is_reached_from_here)
        .filter_map(|backend| {
            let hop = network
                .next_hop(backend.address)
                .filter(|_| !network.addresses.contains_key(&backend.address))?;
            Some((hop.mtu, backend.name.clone()))
        });
    let switches = families.iter().map(|family| match family {
        Family::V4 => "net.ipv4.ip_forward",
        Family::V6 => "net.ipv6.conf.all.forwarding",
    });
    let forwarding_off: Vec<_> = switches.filter(|name| sysctl(&name.replace('.', "/")) == Some(0)).collect();
    let attached = programmed.iter().flat_map(|programmed| &programmed.uplinks);
    let vips: Vec<_> = balancers().flat_map(|it| &it.vips).map(|vip| vip.address).collect();
    let mut of_balancers = paths::evaluate(&PathFacts {
        desired: &desired,
        network: &network,
        uplinks: attached.map(|uplink| (uplink.ifindex, settings(&uplink.name))).collect(),
        rules: source_rules(&vips, |ifindex| network.links.get(&ifindex).is_some_and(|link| link.up))?,
        forwarding_off: &forwarding_off,
    });
    if let Some((agent, node)) = agent.zip(this_node) {
        let snapshot = agent.inspector.snapshot.borrow().clone();
        of_balancers.extend(redirect::fallbacks(&snapshot, &agent.inspector, node)?);
    }
    let routes = agent.map(Agent::routes).unwrap_or_default();
    Ok(HostFacts {
        of_balancers,
        segments: paths::segments(&network, inside),
        kernel: sysctl("kernel/osrelease").unwrap_or_default(),
        kernel_build: sysctl("kernel/version").unwrap_or_default(),
        pin_dir: pin_dir.to_owned(),
        has_bpffs: is_on_bpffs(pin_dir)?,
        agent: agent.map_or(AgentState::Absent, state),
        uplinks: uplinks(programmed.as_deref(), &network, pin_dir, &families, inside),
        overtaken: programmed.as_ref().map(|programmed| programmed.overtaken.clone()),
        has_calico: has_calico(&network),
        delivers: programmed.is_some().then_some(desired.has_pods()),
        lowest_mtu: mtus.min(),
        forwarding_off,
        dropping_chains: firewall::dropping_chains(&families).map_err(|error| format!("{error:#}")),
        masquerades: agent.map_or(Ok(false), masquerades)?,
        conntrack: sysctl("net/netfilter/nf_conntrack_count").zip(sysctl("net/netfilter/nf_conntrack_max")),
        fullest_table: agent.map(fullest_table).transpose()?,
        id_skews: agent.map(|agent| agent.id_skews.borrow().clone()).unwrap_or_default(),
        dsr_balancer: balancers().find(|it| desired.has_pods() && uses_dsr(it)).map(|it| full_name(it)),
        peers: agent.map(|agent| agent.peers.borrow().clone()).unwrap_or_default(),
        bgp_sessions: routes.sessions.to_vec(),
        routes_out: routes.out.addresses.len(),
        unrouted: unrouted(&routes, &desired),
        untranslated: agent.map(|agent| untranslated::current(&agent.inspector)).transpose()?,
    })
}

fn masquerades(agent: &Agent) -> Result<bool> {
    let last = agent.inspector.counters().masqueraded_at()?;
    Ok(last != 0 && agent.inspector.tick().saturating_sub(last) <= MASQUERADE_HOLD)
}

fn settings(interface: &str) -> UplinkSettings {
    let [arp_ignore, arp_announce, rp_filter] = ["arp_ignore", "arp_announce", "rp_filter"].map(|name| {
        // The kernel goes by the greater of the two.
        let values = ["all", interface].map(|scope| sysctl(&format!("net/ipv4/conf/{scope}/{name}")));
        values.into_iter().flatten().max().unwrap_or(0)
    });
    UplinkSettings { arp_ignore, arp_announce, rp_filter }
}

fn uses_dsr(balancer: &Balancer) -> bool {
    balancer.reply_path == ReplyPath::Direct && balancer.backends.iter().any(|it| it.place != Place::Outside)
}

fn unrouted(routes: &RouteStatus, desired: &Desired) -> BTreeMap<NoRoute, BTreeSet<String>> {
    let mut by_cause = BTreeMap::<_, BTreeSet<_>>::new();
    for balancer in desired.balancers.values() {
        for (_, why) in routes.missing(balancer, desired.cluster.as_deref()) {
            by_cause.entry(why).or_default().insert(full_name(balancer));
        }
    }
    by_cause
}

fn fullest_table(agent: &Agent) -> Result<TableFacts> {
    let snapshot = agent.inspector.snapshot.borrow().clone();
    let capacity = agent.inspector.counters().capacity(Family::V4).into();
    let [mut v4, mut v6] = [TableFacts { held: 0, promised: 0, capacity }; 2];
    for placed in snapshot.placed.values() {
        for group in &placed.groups {
            let table = if group.family == Family::V4 { &mut v4 } else { &mut v6 };
            table.held += agent.inspector.counters().associations(group.id)?;
            table.promised += u64::from(placed.balancer.limits.associations.unwrap_or(0));
        }
    }
    Ok(TableFacts { held: v4.held.max(v6.held), promised: v4.promised.max(v6.promised), capacity })
}

fn state(agent: &Agent) -> AgentState {
    let Some(programmed) = agent.programmed() else { return AgentState::AwaitingConfig };
    let desired = agent.desired();
    let failures = programmed.balancers.iter().filter_map(|(uid, outcome)| {
        Some(format!("{}: {}", full_name(desired.balancers.get(uid)?), outcome.result.as_ref().err()?))
    });
    let problems = programmed.problem.iter().cloned().chain(failures).collect();
    AgentState::Running { problems, unresolved: programmed.unresolved }
}

/// The agent's uplinks. If it has none, these are the ones that it would choose.
fn uplinks(
    programmed: Option<&Programmed>,
    network: &Network,
    pin_dir: &Path,
    families: &BTreeSet<Family>,
    inside: &[IpNet],
) -> Vec<UplinkFacts> {
    let netstat = std::fs::read_to_string("/proc/net/netstat").unwrap_or_default();
    let drops = reverse_path::drops(&netstat).unwrap_or(0);
    let attached = programmed.map_or(&[][..], |programmed| &programmed.uplinks);
    let ifindexes = match attached {
        [] => hooks::uplinks(&[], &Needs::default(), None, network).ifindexes,
        _ => attached.iter().map(|uplink| uplink.ifindex).collect(),
    };
    let describe = |ifindex: u32| {
        let link = network.links.get(&ifindex)?;
        let is_pinned = |hook: &Hook| pin_dir.join(format!("links/{}-{ifindex}", hook.name())).exists();
        let is_ours = [Hook::XdpNative, Hook::XdpGeneric].iter().any(is_pinned);
        let rp_filter = |scope: &str| sysctl::<u8>(&format!("net/ipv4/conf/{scope}/rp_filter"));
        let uplink = attached.iter().find(|uplink| uplink.ifindex == ifindex);
        Some(UplinkFacts {
            name: link.name.clone(),
            driver: link.kind.clone().or_else(|| driver(&link.name)).unwrap_or_else(|| "unknown".into()),
            mtu: link.mtu,
            up: link.up,
            mode: uplink.map(|uplink| (uplink.mode, uplink.reason.clone())),
            foreign_program: link.xdp_program.filter(|_| !is_ours),
            // The kernel goes by the greater of the two.
            strict_rp_filter: families.contains(&Family::V4)
                && rp_filter("all").max(rp_filter(&link.name)) == Some(STRICT),
            is_return_path: reverse_path::is_return_path(ifindex, network, inside, drops),
        })
    };
    ifindexes.into_iter().filter_map(describe).collect()
}

/// By its pods' interfaces, its tunnels, or the maps that Felix pins.
fn has_calico(network: &Network) -> bool {
    network.links.values().any(|link| link.name.starts_with("cali") || link.name.ends_with(".calico"))
        || Path::new("/sys/fs/bpf/calico").exists()
}

fn driver(interface: &str) -> Option<String> {
    let module = std::fs::read_link(format!("/sys/class/net/{interface}/device/driver")).ok()?;
    Some(module.file_name()?.to_string_lossy().into_owned())
}

fn sysctl<T: FromStr>(path: &str) -> Option<T> {
    std::fs::read_to_string(Path::new("/proc/sys").join(path)).ok()?.trim().parse().ok()
}
