//! A balancer that can't work says why, and harms no other.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;
use ulb_testbed::cluster::{Tenant, manifests, shared};
use ulb_testbed::{Traffic, wait_for};

#[test]
fn each_fault_gets_a_condition_and_an_event_that_name_it_and_others_carry_on() -> Result<()> {
    shared(|tenant| {
        tenant.balance_echo(1, json!({}))?;
        let traffic = Traffic::start(tenant.clients(2)?, Duration::from_millis(50));

        let mut only_v4 = manifests::service("only-v4");
        only_v4["spec"]["ipFamilyPolicy"] = "SingleStack".into();
        let of_service = |name| json!({"backends": {"service": {"name": name}}});
        let wrong_port = json!({"ports": [{"port": 53, "backendPort": "dns"}]});
        tenant.apply(&[
            only_v4,
            manifests::balancer("lost", &tenant.more_vips(), of_service("absent")),
            manifests::balancer("portless", &tenant.more_vips(), wrong_port),
            manifests::balancer("latecomer", &tenant.vips, of_service("absent")),
            manifests::balancer("half", &tenant.more_vips(), of_service("only-v4")),
        ])?;
        expect_fault(tenant, "lost", "BackendsAvailable", "ServiceNotFound", "absent")?;
        expect_fault(tenant, "portless", "BackendsAvailable", "PortNotFound", "dns")?;
        expect_fault(tenant, "latecomer", "Accepted", "Conflict", &tenant.vips[0].to_string())?;
        expect_fault(tenant, "half", "BackendsAvailable", "NoBackendsForFamily", "IPv6")?;

        tenant.apply(&[manifests::service("absent")])?;
        tenant.wait_until_ready("lost")?;
        tenant.wait_until_ready("echo")?;
        traffic.wait_for_answers(2)?;
        for history in traffic.stop()?.1 {
            assert_eq!(history.lost(), 0, "{history:?}");
        }
        Ok(())
    })
}

fn expect_fault(tenant: &Tenant, balancer: &str, kind: &str, reason: &str, cause: &str) -> Result<()> {
    let names_cause = |message: &serde_json::Value| message.as_str().is_some_and(|text| text.contains(cause));
    let condition = tenant.wait_for_condition(balancer, kind, reason)?;
    ensure!(condition["status"] == "False" && names_cause(&condition["message"]), "{balancer}: {condition}");

    let selector = format!("involvedObject.name={balancer},reason={reason},type=Warning");
    let path = format!("/api/v1/namespaces/{}/events?fieldSelector={selector}", tenant.namespace);
    wait_for(&format!("an Event about {cause} on {balancer}"), || {
        let events = tenant.cluster.list(&path)?;
        ensure!(events.iter().any(|event| names_cause(&event["message"])), "there are {events:?}");
        Ok(())
    })
}
