//! What can be asked. An unknown field is refused: an older agent that ignored a newer filter
//! would forget too much.

use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use clap::{ArgGroup, Args, Subcommand, value_parser};
use serde::{Deserialize, Serialize};

use crate::archive::Upload;
use crate::{Filter, Hex, Sender};

#[derive(Clone, Debug, PartialEq, Subcommand, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
pub enum Verb {
    /// Show a balancer's conditions, nodes and backends. Without a name, list a cluster's balancers.
    #[serde(rename = "status")]
    Status(Status),
    /// List which client is on which backend, and how long it has been idle.
    #[serde(rename = "associations")]
    Associations(Associations),
    /// Say where a client's packet goes and why, or why it is dropped.
    #[serde(rename = "explain")]
    Explain(Explain),
    /// Show forwarding decisions as they are made, rate-limited.
    #[serde(rename = "trace")]
    Trace(Trace),
    /// Drop associations, so that their clients get a new pick.
    #[serde(rename = "forget")]
    Forget(Forget),
    /// Move clients, the longest idle first, until each backend has its share. A move ends the client's session.
    #[serde(rename = "rebalance")]
    Rebalance(Rebalance),
    /// Print associations as a file for `import`.
    #[serde(rename = "export")]
    Export(Associations),
    /// Add the associations in a file that `export` wrote, or in a snapshot. A client that has a backend keeps it.
    #[serde(rename = "import")]
    Import(Import),
    /// Check what ulb needs of a host, and name the remedy for each fault.
    #[serde(rename = "doctor")]
    Doctor,
    /// Show each node's BGP sessions, and the routes that it announces.
    #[serde(rename = "bgp")]
    Bgp,
}

impl Verb {
    pub fn balancer(&self) -> Option<&str> {
        match self {
            Self::Status(Status { name })
            | Self::Associations(Associations { name, .. })
            | Self::Explain(Explain { name, .. })
            | Self::Trace(Trace { name, .. })
            | Self::Export(Associations { name, .. })
            | Self::Import(Import { name, .. })
            | Self::Rebalance(Rebalance { name, .. })
            | Self::Forget(Forget { name, .. }) => name.as_deref(),
            Self::Doctor | Self::Bgp => None,
        }
    }

    pub fn balancer_mut(&mut self) -> Option<&mut String> {
        match self {
            Self::Status(Status { name })
            | Self::Associations(Associations { name, .. })
            | Self::Export(Associations { name, .. }) => name,
            Self::Explain(explain) => &mut explain.name,
            Self::Trace(trace) => &mut trace.name,
            Self::Import(import) => &mut import.name,
            Self::Rebalance(rebalance) => &mut rebalance.name,
            Self::Forget(forget) => &mut forget.name,
            Self::Doctor | Self::Bgp => return None,
        }
        .as_mut()
    }

    /// What follows the request on its way to each agent.
    pub fn upload(&self, namespace: Option<&str>) -> anyhow::Result<Option<Upload>> {
        let Self::Import(import) = self else { return Ok(None) };
        Upload::of(&import.filename, namespace, import.name.as_deref()).map(Some)
    }

    pub fn is_about_a_balancer(&self) -> bool {
        !matches!(self, Self::Doctor | Self::Bgp)
    }
}

const NAME: &str = "The balancer: a UdpBalancer's name, service/NAME, udproute/NAME or gateway/NAME. \
                    On a single host that has only one, it may be left out";

#[derive(Clone, Debug, PartialEq, Args, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Status {
    #[arg(help = NAME)]
    pub name: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Args, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Associations {
    #[arg(help = NAME)]
    pub name: Option<String>,
    #[command(flatten)]
    pub filter: Filter,
}

#[derive(Clone, Debug, PartialEq, Args, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Explain {
    #[arg(help = NAME)]
    pub name: Option<String>,
    /// Where the packet comes from. Without a port: the address's associations, and what a new port gets.
    #[arg(long, value_name = "IP[:PORT]")]
    #[cfg_attr(test, schemars(with = "String"))]
    pub client: Sender,
    /// Where it is sent. [default: the VIP and port that the client last used, or else the first]
    #[arg(long, value_name = "VIP:PORT", value_parser = endpoint)]
    pub to: Option<SocketAddr>,
    /// Its UDP payload, or the start of it, for a balancer that reads connection ids.
    #[arg(long, value_name = "HEX")]
    pub payload: Option<Hex>,
    /// Its connection id alone.
    #[arg(long, value_name = "HEX", conflicts_with = "payload")]
    pub connection_id: Option<Hex>,
}

#[derive(Clone, Debug, PartialEq, Args, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Trace {
    #[arg(help = NAME)]
    pub name: Option<String>,
    #[command(flatten)]
    pub filter: Filter,
    /// Show only dropped packets.
    #[arg(long)]
    pub drops: bool,
    /// Stop after this many packets.
    #[arg(short, long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    pub count: Option<u64>,
    /// Stop after this long.
    #[arg(long, value_name = "SECONDS", value_parser = value_parser!(u32).range(1..))]
    pub duration: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Args, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
#[command(group = ArgGroup::new("which").required(true).multiple(true).args(["client", "backend"]))]
pub struct Forget {
    #[arg(help = NAME)]
    pub name: Option<String>,
    #[command(flatten)]
    pub filter: Filter,
}

#[derive(Clone, Debug, PartialEq, Args, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Import {
    #[arg(help = NAME)]
    pub name: Option<String>,
    /// The file, or - for standard input.
    #[arg(short, long, value_name = "FILE", default_value = "-")]
    #[serde(skip)]
    pub filename: PathBuf,
}

#[derive(Clone, Debug, PartialEq, Args, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Rebalance {
    #[arg(help = NAME)]
    pub name: Option<String>,
    /// Count the moves, and make none.
    #[arg(long)]
    pub dry_run: bool,
    /// How fast to move them. [default: the balancer's affinity.rebalance, or else 100]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(Self::RATES))]
    pub clients_per_second: Option<u32>,
}

impl Rebalance {
    pub const USUAL_RATE: u32 = 100;
    pub const RATES: RangeInclusive<i64> = 1..=10_000;
}

pub(crate) fn endpoint(text: &str) -> Result<SocketAddr, &'static str> {
    let endpoint: SocketAddr =
        text.parse().map_err(|_| "give an address and a port, as in 192.0.2.7:5683 or [2001:db8::7]:5683")?;
    // A dual-stack server logs its IPv4 clients as mapped addresses.
    Ok(SocketAddr::new(endpoint.ip().to_canonical(), endpoint.port()))
}
