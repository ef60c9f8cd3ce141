//! What the verbs say about ports.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use serde_json::json;
use ulb_testbed::cluster::{PORT, manifests, shared};
use ulb_testbed::{Client, wait_for};

use super::{ulb, with_trace};

#[test]
fn trace_status_and_explain_tell_of_a_wrong_target_port_until_it_is_mended() -> Result<()> {
    shared(|tenant| {
        let pods = tenant.balance_echo(1, json!({"algorithm": "RoundRobin"}))?;
        let client = Client::connect(&tenant.client, tenant.frontends()[0])?;
        let question = format!("explain echo --client {}", client.address());
        let lead_to = |port: u16| {
            let mut service = manifests::service("echo");
            service["spec"]["ports"][0]["targetPort"] = json!(port);
            tenant.apply(&[service])?;
            wait_for("both nodes to have the port", || {
                let explained = ulb(tenant, &question)?;
                let target = format!("at {}", SocketAddr::new(pods[0].addresses[0], port));
                ensure!(explained.matches(&target).count() == 2, "{explained}");
                Ok(())
            })
        };
        let says_closed = || {
            let [status, explained] = [ulb(tenant, "status echo")?, ulb(tenant, &question)?];
            anyhow::Ok(
                [status, explained]
                    .map(|text| text.contains("port 7999 is closed") && text.contains("targetPort")),
            )
        };
        client.ask()?;
        lead_to(7999)?;
        assert_eq!(says_closed()?, [false; 2]);

        with_trace(tenant, &format!("echo --drops --count 1 --node {}", pods[0].node), |trace| {
            trace.wait_for_log("tracing on")?;
            client.socket().send(b"anyone?")?;
            trace.wait_for_log("port_closed")?;
            assert!(trace.wait()?.success() && trace.log().contains(":7999"), "{}", trace.log());
            Ok(())
        })?;
        assert_eq!(says_closed()?, [true; 2]);
        let status = ulb(tenant, "status echo -o json")?;
        ensure!(status.contains(r#""BackendPortsOpen""#) && status.contains(r#""PortClosed""#), "{status}");

        lead_to(PORT)?;
        assert_eq!(says_closed()?, [false; 2]);
        client.ask().map(drop)
    })
}
