//! The port that a client used last is copied too.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use serde_json::json;
use ulb_testbed::cluster::{Layout, PORT, alone};
use ulb_testbed::wait_for;

/// A catch-up in the same second can bring back an earlier port, so no other test may share the cluster.
#[test]
#[ignore = "slow: make test-slow"]
fn every_copy_has_the_last_of_the_ports_that_a_client_used_in_quick_succession() -> Result<()> {
    alone(&Layout::TWO_NODES, |tenant| {
        let ports = [PORT, 7001, 7002].map(|port| json!({"port": port, "backendPort": PORT}));
        tenant.balance_echo(1, json!({"algorithm": "RoundRobin", "ports": ports}))?;
        let clients = tenant.clients(1)?;
        for (client, vip) in clients.iter().zip(tenant.vips) {
            let copies = || tenant.ask_agents(&format!("associations echo --client {}", client.address()));
            // Until the copy is there, two nodes share the client's packets, and can't order those of one second.
            client.ask().and_then(|_| client.ask())?;
            wait_for("both nodes to have the association", || {
                let rows = copies()?;
                ensure!(rows.len() == 2 && rows.iter().all(|row| row["established"] == true), "{rows:?}");
                Ok(())
            })?;
            for port in [PORT, 7001, PORT, 7002] {
                client.socket().connect((vip, port))?;
                client.ask()?;
            }
            wait_for("both nodes to have the last port", || {
                let rows = copies()?;
                let last = SocketAddr::new(vip, 7002).to_string();
                ensure!(rows.len() == 2 && rows.iter().all(|row| row["vip"] == last), "{rows:?}");
                Ok(())
            })?;
        }
        Ok(())
    })
}
