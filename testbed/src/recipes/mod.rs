//! Real clients and servers for the recipes in `docs/recipes.md`, and what each recipe must achieve.
//! `scripts/setup.sh protocols` installs their programs.

pub mod coap;
pub mod dns;
pub mod dtls;
mod environment;
pub mod health;
pub mod learned;
pub mod quic;
pub mod range;
pub mod rtp;
pub mod turn;
pub mod weights;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

pub use self::environment::{Control, Environment, Server};
use crate::cluster::Tenant;
use crate::host::search_path;
use crate::{checkout, program, wait_for};

/// Holds the servers that the examples run.
const IMAGE: &str = concat!("localhost/ulb-servers:", env!("CARGO_PKG_VERSION"));
/// How often a session changes its address. By luck it would keep its server once in 65,536 runs.
const MOVES: usize = 16;

/// The objects in one of `deploy/examples/`.
pub fn example(file: &str) -> Result<Vec<Value>> {
    let text = std::fs::read_to_string(checkout().join("deploy/examples").join(file))?;
    serde_saphyr::from_multiple(&text).with_context(|| format!("read the example {file}"))
}

/// The balancer of this name in an example.
pub fn balancer(file: &str, name: &str) -> Result<Value> {
    let is_it = |object: &Value| object["kind"] == "UdpBalancer" && object["metadata"]["name"] == name;
    example(file)?.into_iter().find(is_it).with_context(|| format!("{file} has no balancer {name}"))
}

/// Applies an example as it is, once the nodes have its servers. Returns its objects.
pub fn deploy(tenant: &Tenant, file: &str) -> Result<Vec<Value>> {
    load_servers(tenant)?;
    let objects = example(file)?;
    tenant.apply(&objects).map(|()| objects)
}

/// Gives the nodes the image that the examples run, unless they have it.
fn load_servers(tenant: &Tenant) -> Result<()> {
    static LABS_WITH_IMAGE: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
    let mut labs = LABS_WITH_IMAGE.lock().unwrap_or_else(PoisonError::into_inner);
    if labs.insert(tenant.cluster.lab().dir().into()) {
        let programs =
            [dtls::program()?, program("ulb-quic")?, installed("dnsmasq")?, installed(coap::SERVER)?];
        tenant.cluster.load_files(IMAGE, &[&programs[..], &learned::wireguard::programs()?].concat())?;
    }
    Ok(())
}

/// Waits until every node knows the server id of each backend. Agents learn a pod's address from its
/// EndpointSlice, but its id from the operator, which can take longer. Until then its connection ids name
/// no backend, and a client that moves gets a new pick.
pub fn wait_for_server_ids(control: &dyn Control, balancer: &str) -> Result<()> {
    wait_for("every node to know the server ids", || {
        for status in control.status_by_node(balancer)? {
            let backends = status["backends"].as_array().context("there are no backends")?;
            ensure!(backends.iter().all(|backend| backend["serverId"].is_u64()), "{status}");
        }
        Ok(())
    })
}

/// Waits until this many blocks of each family's ports have an owner, on every node.
pub fn wait_for_port_owners(tenant: &Tenant, balancer: &str, count: usize) -> Result<()> {
    let own = format!("namespace={:?},balancer={balancer:?}", tenant.namespace);
    wait_for(&format!("{count} blocks of ports to have an owner"), || {
        for node in &tenant.cluster.nodes {
            let owned = node.metric("ulb_port_blocks", &[&own, r#"state="owned""#])?;
            ensure!(owned == 2.0 * count as f64, "on {}, {owned} of both families have", node.name());
        }
        Ok(())
    })
}

/// Makes new clients until a round of them has reached exactly these servers. The wait forgives a lost
/// request, so one more round follows, in which each must be answered.
pub fn wait_until_reached(names: &[&str], mut new_client: impl FnMut() -> Result<String>) -> Result<()> {
    let wanted: BTreeSet<_> = names.iter().map(|name| name.to_string()).collect();
    let mut round = || (0..4 * names.len()).map(|_| new_client()).collect::<Result<BTreeSet<_>>>();
    wait_for(&format!("new clients to reach {names:?}"), || {
        let reached = round()?;
        ensure!(reached == wanted, "they reach {reached:?}");
        Ok(())
    })?;
    let reached = round()?;
    ensure!(reached.is_subset(&wanted), "they went on to reach {reached:?}");
    Ok(())
}

fn installed(name: &str) -> Result<PathBuf> {
    let path =
        std::env::split_paths(&search_path()).map(|folder| folder.join(name)).find(|path| path.is_file());
    path.with_context(|| format!("{name} is missing: run `scripts/setup.sh protocols`"))
}
