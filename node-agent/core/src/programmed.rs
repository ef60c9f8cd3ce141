//! What the agent has achieved, for its source to report.

use std::collections::BTreeSet;
use std::fmt;
use std::net::IpAddr;

use crate::collections::SharedMap;
use crate::desired::HandOffKeys;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Programmed {
    pub uplinks: Vec<Uplink>,
    /// The TC hooks that another owner's program stays ahead of.
    pub overtaken: Vec<Overtaken>,
    /// Why the host as a whole does not forward, if so.
    pub problem: Option<String>,
    /// The hand-off keys that are in the maps. A rotation waits for every node to report them.
    pub keys: Option<HandOffKeys>,
    /// By UID.
    pub balancers: SharedMap<String, BalancerResult>,
    /// The addresses that this host does not announce until it has found them free, after their balancers' VNIs.
    pub held_back: BTreeSet<(u32, IpAddr)>,
    /// Backends whose next hop has no route or no MAC address yet. The kernel resolves those, slowly.
    pub unresolved: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BalancerResult {
    pub vni: u32,
    /// The revision that is in the maps, or why the wanted one is not.
    pub result: Result<String, String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Uplink {
    pub name: String,
    pub ifindex: u32,
    pub mode: XdpMode,
    /// Why the mode is not native, or what native XDP leaves to TC.
    pub reason: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum XdpMode {
    Native,
    Generic,
    /// TC does all the work.
    Off,
}

impl fmt::Display for XdpMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Native => "native",
            Self::Generic => "generic",
            Self::Off => "off",
        })
    }
}

/// Another owner's TC program or filter.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ForeignTc {
    pub name: String,
    /// False for a filter that holds priority 1, and can't share it.
    pub can_be_passed: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Overtaken {
    pub interface: String,
    pub egress: bool,
    pub by: ForeignTc,
}

impl fmt::Display for Overtaken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { interface, egress, by: ForeignTc { name, can_be_passed } } = self;
        let side = if *egress { "egress" } else { "ingress" };
        let why = if *can_be_passed { "its owner keeps putting it first" } else { "no priority is earlier" };
        write!(f, "{name} runs ahead of ulb's on the {side} of {interface}, and {why}: ")?;
        f.write_str("ulb misses each packet for which it ends the chain")
    }
}
