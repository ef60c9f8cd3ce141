//! `doctor`: facts are gathered from the kernel, and then evaluated.

mod balancers;
mod bgp;
mod facts;
mod firewall;
mod gather;
mod host;
mod pair;
mod paths;
mod redirect;
mod reverse_path;
mod routing;
#[cfg(test)]
mod tests;
mod uplinks;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use ipnet::IpNet;
use ulb_verbs::answers::Finding;

use self::facts::HostFacts;
pub use self::paths::BalancerFinding;
use super::agent::Agent;

/// Runs every check. It blocks, and must run on a thread that has entered the Tokio runtime.
pub fn examine(agent: Option<&Agent>, pin_dir: &Path) -> Result<Vec<Finding>> {
    Ok(evaluate(&gather::facts(agent, pin_dir)?))
}

/// What a node's report is made from.
pub struct Examination {
    pub of_host: Vec<Finding>,
    pub of_balancers: Vec<BalancerFinding>,
    /// See [`paths::segments`].
    pub segments: BTreeMap<IpNet, bool>,
}

/// As [`examine`], but keeps apart the findings that concern only some balancers.
pub fn examine_for_report(agent: &Agent) -> Result<Examination> {
    let mut facts = gather::facts(Some(agent), &agent.pin_dir)?;
    let of_balancers = std::mem::take(&mut facts.of_balancers);
    Ok(Examination { of_host: evaluate(&facts), of_balancers, segments: facts.segments })
}

fn evaluate(facts: &HostFacts) -> Vec<Finding> {
    let mut findings = vec![host::kernel(facts), host::bpffs(facts)];
    findings.extend(host::agent(facts));
    findings.extend(uplinks::all(facts));
    findings.extend(uplinks::foreign_tc(facts));
    findings
        .extend([routing::forwarding, routing::forward_policy, routing::conntrack].map(|check| check(facts)));
    findings.extend([balancers::table(facts), balancers::source_check(facts)].into_iter().flatten());
    findings.extend(balancers::masquerade(facts));
    findings.extend(balancers::reply_sources(facts));
    findings.extend(facts.id_skews.iter().map(balancers::id_skew));
    findings.extend(facts.peers.iter().map(pair::peer));
    findings.extend(bgp::all(facts));
    findings.extend(facts.of_balancers.iter().map(|found| found.finding.clone()));
    findings
}
