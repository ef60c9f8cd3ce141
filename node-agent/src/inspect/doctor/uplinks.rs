//! The interfaces that clients' packets arrive on.

use ulb_core::programmed::{Overtaken, XdpMode};
use ulb_core::xdp;
use ulb_verbs::answers::{Check, Finding};

use super::facts::{HostFacts, UplinkFacts};

/// Above this, a frame and XDP's headroom don't fit a page of 4 KiB, which many drivers insist on.
const ONE_PAGE_MTU: u32 = 3498;

pub fn all(facts: &HostFacts) -> Vec<Finding> {
    if facts.uplinks.is_empty() {
        let remedy = "name the interface that clients' packets arrive on, when you start the agent";
        return vec![Check::Driver.warning("no Ethernet interface has a default route", remedy)];
    }
    let checks =
        |uplink| [driver(uplink), foreign_xdp(uplink, facts), mtu(uplink, facts), rp_filter(uplink, facts)];
    facts.uplinks.iter().flat_map(checks).collect()
}

fn driver(uplink: &UplinkFacts) -> Finding {
    let (check, UplinkFacts { name, driver, .. }) = (Check::Driver, uplink);
    if !uplink.up {
        return check
            .fault(format!("{name} is down"), format!("check its cable, and `ip link set {name} up`"));
    }
    let Some((mode, reason)) = &uplink.mode else { return check.ok(format!("{name} is a {driver} device")) };
    let message = format!("{name} ({driver}) has XDP {mode}");
    match (mode, reason.as_deref().unwrap_or("no reason is known")) {
        (XdpMode::Native, _) if reason.is_none() => check.ok(message),
        (XdpMode::Native, reason) => {
            check.warning(format!("{message}, but {reason}"), "for speed, use a card or driver that can")
        }
        (_, xdp::WAITING) => check.ok(format!("{message} for up to 150 s: {}", xdp::WAITING)),
        (_, reason) if reason == xdp::REMOVED || reason.starts_with(xdp::STRIPS_TAGS) => {
            check.warning(format!("{message}, which is slower: {reason}"), "for speed, do as that says")
        }
        (XdpMode::Generic, _) if driver == "veth" => check.ok(message + ", which suits a veth"),
        (_, reason) => check.warning(
            format!("{message}, which is slower: {reason}"),
            match driver.as_str() {
                "ena" | "gve" | "virtio_net" => format!(
                    "leave half of the queues to XDP (`ethtool -L {name}`), and restart the agent with --xdp-mode auto"
                ),
                _ => "for speed, use --xdp-mode auto on an interface whose driver has XDP".into(),
            },
        ),
    }
}

fn foreign_xdp(uplink: &UplinkFacts, facts: &HostFacts) -> Finding {
    let (check, name) = (Check::ForeignXdp, &uplink.name);
    let has_ours = matches!(uplink.mode, Some((XdpMode::Native | XdpMode::Generic, _)));
    match uplink.foreign_program {
        None if has_ours && facts.has_calico => check.warning(
            format!(
                "Calico runs here. Unless told not to, it keeps trying to take ulb's XDP program off {name}, \
                 and failing slows it down"
            ),
            "set `xdpEnabled: false` in the FelixConfiguration (ulb can't see whether it is), \
             or use --xdp-mode off",
        ),
        None => check.ok(format!("no other XDP program is on {name}")),
        Some(id) => check.warning(
            format!(
                "another owner's XDP program, id {id}, is on {name}: ulb gets only what it passes, in TC"
            ),
            format!("`bpftool prog show id {id}` names it; turn it off in its owner, and restart the agent"),
        ),
    }
}

/// A warning, not a fault, because the other program may well pass every packet on.
pub fn foreign_tc(facts: &HostFacts) -> Vec<Finding> {
    let (check, Some(overtaken)) = (Check::ForeignTc, &facts.overtaken) else { return Vec::new() };
    if overtaken.is_empty() {
        return vec![check.ok("no other TC program runs ahead of ulb's")];
    }
    let finding = |hook: &Overtaken| {
        let remedy = if hook.by.can_be_passed {
            "`bpftool prog show id ID` names it: have its owner attach it last, and restart the agent"
        } else {
            "have its owner give it a later priority, or upgrade to Linux 6.6"
        };
        check.warning(
            hook.to_string(),
            format!("{remedy}; it is harmless if it returns TC_ACT_UNSPEC for UDP"),
        )
    };
    overtaken.iter().map(finding).collect()
}

fn mtu(uplink: &UplinkFacts, facts: &HostFacts) -> Finding {
    let (check, UplinkFacts { name, mtu, .. }) = (Check::Mtu, uplink);
    let is_native = matches!(uplink.mode, Some((XdpMode::Native, _)));
    match &facts.lowest_mtu {
        Some((lowest_mtu, backend)) if lowest_mtu < mtu => check.warning(
            format!("{name} has MTU {mtu}, but the way to {backend} has {lowest_mtu}: a longer packet is fragmented, or its sender is told"),
            format!("raise the backends' MTU, or keep clients' IP packets within {lowest_mtu} bytes"),
        ),
        _ if *mtu > ONE_PAGE_MTU && !is_native && uplink.driver != "veth" => check.warning(
            format!("{name} has MTU {mtu}, at which many drivers refuse native XDP"),
            format!("if no traffic needs more: `ip link set {name} mtu {ONE_PAGE_MTU}`"),
        ),
        _ => check.ok(format!("{name} has MTU {mtu}")),
    }
}

fn rp_filter(uplink: &UplinkFacts, facts: &HostFacts) -> Finding {
    let (check, name) = (Check::RpFilter, &uplink.name);
    if !uplink.strict_rp_filter {
        check.ok(format!("not strict on {name}, or no client has IPv4"))
    } else if facts.delivers == Some(false) {
        check.ok(format!("strict on {name}, which packets for outside servers bypass"))
    } else if facts.uplinks.iter().all(|it| it.is_return_path || !it.up) {
        check.ok(format!("strict on {name}, which is also the way back to clients"))
    } else {
        check.warning(
            format!(
                "strict on {name}: a packet for a pod is dropped if the route to its client leads elsewhere"
            ),
            format!("`sysctl -w net/ipv4/conf/{name}/rp_filter=2`"),
        )
    }
}
