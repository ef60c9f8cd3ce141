use std::ops::Deref;

use anyhow::Result;

use super::Node;
use super::addresses::{Addresses, SERVICES, VIPS, route};
use crate::{Host, Interface};

/// A client or a server on the nodes' segment, outside the cluster.
#[derive(Clone)]
pub struct Outside {
    pub host: Host,
    pub addresses: Addresses,
    /// The switch's end of its cable.
    pub port: Interface,
}

impl Outside {
    /// Sends what is meant for any VIP or ClusterIP to `node`.
    pub fn route_through(&self, node: &Node) -> Result<()> {
        route(&self.host, VIPS, node.addresses)?;
        route(&self.host, SERVICES, node.addresses)
    }

    /// Sends what is meant for `client` to `node`, as an outside server must.
    pub fn answer_through(&self, node: &Node, client: &Outside) -> Result<()> {
        route(&self.host, client.addresses, node.addresses)
    }
}

impl Deref for Outside {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}
