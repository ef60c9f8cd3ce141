//! Level load with three homes.

use anyhow::Result;
use serde_json::json;
use ulb_testbed::cluster::{Edge, manifests};
use ulb_testbed::router::Daemon;

use super::{ALL, behind, serve, without_bfd};
use crate::level::level_by_new_clients_and_by_moves;

#[test]
#[ignore = "slow: make test-slow"]
fn three_homes_level_new_pods_by_new_clients_and_by_moves() -> Result<()> {
    behind(&[Daemon::Frr], |tenant, edge| {
        tenant.apply(&[Edge::peer(without_bfd()), manifests::deployment(3), manifests::service("echo")])?;
        let pods = tenant.wait_for_pods(3)?;
        let fields = json!({"algorithm": "LeastAssociations", "announce": {"mode": "Bgp"}});
        serve(tenant, edge, fields, &pods, &ALL)?;
        level_by_new_clients_and_by_moves(tenant, &pods, "Bgp")
    })
}
