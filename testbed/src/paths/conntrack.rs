//! What a flow leaves in the conntrack table of its backend's node.

use anyhow::{Result, ensure};

use super::flow::{Flow, payload};

pub fn a_flow_makes_no_entry(flow: &mut Flow) -> Result<()> {
    flow.in_both_directions(|from, to| from.deliver(to, payload(3 * flow.path.mtu)).map(drop))?;
    let (client, port) = (flow.client.address.ip(), flow.client.address.port());
    let entries = flow.path.backend_node.sh(&format!(
        "conntrack --dump --proto udp --orig-src {client} --sport {port}
         conntrack --dump --proto udp --orig-dst {client} --dport {port}"
    ))?;
    ensure!(entries.is_empty(), "conntrack has {entries}");
    Ok(())
}
