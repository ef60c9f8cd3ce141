//! The condition types, and the reasons of conditions and Events, that the operator writes.

use anyhow::Result;
use serde_json::Value;
use ulb_public_names::{Names, listed};
use ulb_testbed::cluster::Tenant;

pub fn names(tenant: &Tenant) -> Result<Names> {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let mut names = Names::new();
    for balancer in tenant.cluster.list(&tenant.path_of(""))? {
        for condition in balancer["status"]["conditions"].as_array().into_iter().flatten() {
            names.insert(format!("condition {}", text(&condition["type"])));
            names.insert(format!("reason {}", text(&condition["reason"])));
        }
    }
    let events = format!(
        "/api/v1/namespaces/{}/events?fieldSelector=involvedObject.kind=UdpBalancer",
        tenant.namespace
    );
    names.extend(
        tenant.cluster.list(&events)?.iter().map(|event| format!("reason {}", text(&event["reason"]))),
    );
    Ok(&names - &listed("rare-reasons")?)
}
