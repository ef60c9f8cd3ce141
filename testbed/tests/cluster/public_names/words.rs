//! The words in the verbs' JSON: the values of those keys that are text, but have a fixed set of values.

use std::net::SocketAddr;

use anyhow::Result;
use serde_json::Value;
use ulb_layout::{Decision, DropReason};
use ulb_public_names::Names;
use ulb_testbed::cluster::Tenant;
use ulb_testbed::program;

use super::scenario::{BY_ADDRESS, LEARNING, MAIN, OWN_PORTS, PER_PACKET, PROBED};

const KEYS: [&str; 7] = ["affinity", "decidedBy", "decision", "health", "role", "state", "xdpMode"];
/// The verbs spell these keys' values as these metrics' labels do.
const LABELS: [(&str, &str); 2] =
    [("state", "ulb_backends label state"), ("xdpMode", "ulb_xdp_mode_info label mode")];

/// `client` has an association with the main balancer.
pub fn names(tenant: &Tenant, client: SocketAddr) -> Result<Names> {
    let stranger = SocketAddr::new(client.ip(), 9);
    let statuses = [MAIN, BY_ADDRESS, PER_PACKET, PROBED].map(|balancer| format!("status {balancer}"));
    let explanations = [
        format!("explain {MAIN} --client {client}"),
        format!("explain {MAIN} --client {stranger}"),
        format!("explain {MAIN} --client {stranger} --connection-id 07000000"),
        format!("explain {OWN_PORTS} --client {stranger}"),
        format!("explain {LEARNING} --client {stranger} --connection-id 04040404"),
        // This client is outside the balancer's source ranges.
        format!("explain {BY_ADDRESS} --client {client}"),
    ];
    let mut names = Names::new();
    for verb in statuses.iter().chain(&explanations) {
        let mut kubectl = tenant.cluster.command(program("kubectl-ulb")?);
        kubectl.args(verb.split(' ')).args(["--namespace", &tenant.namespace, "--output", "json"]);
        add_words(&mut names, &serde_json::from_str(&tenant.cluster.control.run(&mut kubectl)?)?);
    }
    // No one balancer meets every decision and drop reason, so these come from the programs' own enums.
    names.extend(Decision::ALL.iter().map(|decision| format!("decision = {}", decision.name())));
    names.extend(DropReason::ALL.iter().map(|reason| format!("reason = {}", reason.name())));
    Ok(names)
}

/// The words that the verbs share with metrics, which have a series even for a value that is not in use.
pub fn shared_with(metrics: &Names) -> Names {
    let word = |name: &String| {
        let (label, value) = name.split_once(" = ")?;
        LABELS.iter().find(|(_, known)| *known == label).map(|(key, _)| format!("{key} = {value}"))
    };
    metrics.iter().filter_map(word).collect()
}

fn add_words(names: &mut Names, value: &Value) {
    value.as_array().into_iter().flatten().for_each(|item| add_words(names, item));
    for (key, value) in value.as_object().into_iter().flatten() {
        match value.as_str() {
            // Where nodes disagree, their words are joined with slashes.
            Some(words) if KEYS.contains(&key.as_str()) => {
                names.extend(words.split('/').map(|word| format!("{key} = {word}")));
            }
            _ => add_words(names, value),
        }
    }
}
