mod bgp;
mod cluster;
mod failover;
mod growth;
mod ids;
mod ladder;
mod limit;
mod new_clients;
mod own_ports;
mod pair;
mod peers;
mod program;
mod queues;
mod services;
mod snapshots;
mod snat;
mod tables;

use std::fmt;

use anyhow::Result;
use clap::ValueEnum;

use crate::cpu::Core;
use crate::options::Options;
use crate::report::Findings;
use crate::stage::Stage;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Part {
    /// sbulb's benchmark: hping3 at rising rates.
    Ladder,
    /// Packets a second and CPU a packet, beside nftables and nginx.
    Limit,
    /// The XDP program's own time a packet, beside a minimal balancer's.
    Program,
    /// Packets a second on two cores, beside one.
    Queues,
    /// New clients a second with replication, beside nftables.
    NewClients,
    /// CPU a packet with SNAT in each direction, beside plain forwarding and masquerade.
    Snat,
    /// CPU a packet with a learned id, beside a known client's without.
    Ids,
    /// CPU, round trips and endpoint changes, beside kube-proxy.
    Cluster,
    /// 100, 1,000 and 4,096 balancers, and a Service of 5,000 endpoints.
    Growth,
    /// A new Service's first answer, the size of a pool, and 5,000 Services that are not ulb's.
    Services,
    /// The gap when the VIP moves, and the lag and catch-up of copies.
    Failover,
    /// Behind a router: gaps, 1,000 routes, and one to four ingress nodes.
    Bgp,
    /// The gap when the VIP moves between two standalone hosts.
    Pair,
    /// What a million clients write to disk, and how soon they are restored.
    Snapshots,
    /// A node's maps with no balancer and with one, and tables that grow under load.
    Tables,
}

impl Part {
    pub fn run(self, bench: &Bench) -> Result<Findings> {
        let (options, core) = (bench.options, bench.core);
        // Each part has a cluster of its own, since an earlier part's balancers and clients would count in its figures.
        let stage = || Stage::set(options);
        match self {
            Self::Ladder => ladder::run(options),
            Self::Limit => limit::run(options, core),
            Self::Program => program::run(options, core),
            Self::Queues => queues::run(options),
            Self::NewClients => new_clients::run(options, core),
            Self::Snat => snat::run(options, core),
            Self::Ids => ids::run(options, core),
            Self::Cluster => cluster::run(options, core, &stage()?),
            Self::Growth => growth::run(options, &stage()?),
            Self::Services => services::run(options, &stage()?),
            Self::Failover => failover::run(options),
            Self::Bgp => bgp::run(options, core),
            Self::Pair => pair::run(options),
            Self::Snapshots => snapshots::run(options),
            Self::Tables => tables::run(options),
        }
    }
}

impl fmt::Display for Part {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

/// What the parts share.
pub struct Bench<'a> {
    options: &'a Options,
    core: Core,
}

impl<'a> Bench<'a> {
    pub fn new(options: &'a Options) -> Result<Self> {
        options.program("ulb-agent")?;
        Ok(Self { options, core: Core::last()? })
    }
}
