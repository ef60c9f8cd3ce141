//! Prints what `deploy/generate.sh` derives from the resources' types, and what stands in for the Gateway API in tests.

#![forbid(unsafe_code)]

mod reference;

use std::error::Error;

use kube::CustomResourceExt;
use serde_json::json;
use ulb_crds::{AddressPool, BgpPeer, UdpBalancer, gateway};

fn main() -> Result<(), Box<dyn Error>> {
    let [balancer, pool, peer] =
        [UdpBalancer::crd(), AddressPool::crd(), BgpPeer::crd()].map(|crd| json!(crd));
    match std::env::args().nth(1).as_deref() {
        Some("crd") => print!("{}", serde_saphyr::to_string(&balancer)?),
        Some("pool-crd") => print!("{}", serde_saphyr::to_string(&pool)?),
        Some("peer-crd") => print!("{}", serde_saphyr::to_string(&peer)?),
        Some("reference") => print!("{}", reference::page(&balancer, &pool, &peer)),
        Some("loose-gateway-api") => print!("{}", serde_json::to_string(&gateway::loose_definitions())?),
        _ => return Err("usage: ulb-crdgen crd|pool-crd|peer-crd|reference|loose-gateway-api".into()),
    }
    Ok(())
}
