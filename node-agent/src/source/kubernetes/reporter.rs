//! Tells the operator what this node has programmed, in an annotation on a Lease.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use backon::BackoffBuilder;
use futures::{FutureExt, StreamExt};
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use kube::api::{ObjectMeta, Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::warn;
use ulb_core::announce::Announcing;
use ulb_core::announce::bgp::SessionStatus;
use ulb_core::announce::routes::RoutesOut;
use ulb_core::health::ProbeFindings;
use ulb_core::programmed::Programmed;
use ulb_crds::config::Feature;
use ulb_crds::report::{self, NodeReport, UplinkReport};

use super::announcing;
use super::settings::NodeSettings;
use super::watches::{BACKOFF, named, updates};
use crate::channel::Latest;
use crate::inspect::Obstacles;
use crate::presence::Vouched;

/// The pause after a write, in which further changes gather.
const PACE: Duration = Duration::from_millis(100);
const WRITE_TIMEOUT: Duration = Duration::from_secs(15);
/// What all failures' messages may take of the 256 KiB that an object's annotations may have.
const MESSAGES_BUDGET: usize = 64 * 1024;
/// Likewise for each list of backends, such as the failing pods.
const FINDINGS_BUDGET: usize = 24 * 1024;

/// What goes into the report.
pub struct ReportInputs {
    pub programmed: Latest<Programmed>,
    pub obstacles: watch::Receiver<Obstacles>,
    pub announced: watch::Receiver<Announcing>,
    pub routes_out: watch::Receiver<Arc<RoutesOut>>,
    pub bgp_sessions: watch::Receiver<Arc<Vec<SessionStatus>>>,
    pub findings: watch::Receiver<ProbeFindings>,
    /// The pods that answer "port unreachable", by VNI.
    pub closed_ports: watch::Receiver<BTreeMap<u32, BTreeSet<IpAddr>>>,
    /// The pods whose replies leave from no VIP, by VNI.
    pub untranslated: watch::Receiver<BTreeMap<u32, BTreeSet<IpAddr>>>,
    /// The backends that all connection ids name, by VNI.
    pub sole_named: watch::Receiver<BTreeMap<u32, BTreeSet<IpAddr>>>,
    pub vouched: watch::Receiver<Vouched>,
    /// The nodes that answer no other, if this node can tell.
    pub silent_nodes: watch::Receiver<Option<BTreeSet<String>>>,
}

impl ReportInputs {
    /// `None` until the node has been programmed.
    fn report(&mut self, node: &str) -> Option<NodeReport> {
        let programmed = self.programmed.borrow_and_update().clone();
        let ProbeFindings { failing_pods, failing_servers } = self.findings.borrow_and_update().clone();
        let (announcing, conflicts) =
            announcing::report(&self.announced.borrow_and_update(), &programmed.clone().unwrap_or_default());
        let obstacles = self.obstacles.borrow_and_update().clone();
        let report = NodeReport {
            obstacles: obstacles.of_pods,
            balancer_obstacles: obstacles.of_balancers,
            segments: obstacles.segments,
            announcing,
            conflicts,
            routed: self.routes_out.borrow_and_update().balancers.values().copied().collect(),
            bgp_sessions: self.bgp_sessions.borrow_and_update().iter().map(announcing::session).collect(),
            failing_pods: fitted(failing_pods),
            failing_servers: fitted(failing_servers),
            port_unreachable: fitted(self.closed_ports.borrow_and_update().clone()),
            untranslated: fitted(self.untranslated.borrow_and_update().clone()),
            sole_named: fitted(self.sole_named.borrow_and_update().clone()),
            vouched_pods: self.vouched.borrow_and_update().keys().cloned().collect(),
            silent_nodes: self.silent_nodes.borrow_and_update().clone(),
            ..programmed.as_deref().map(|programmed| node_report(node, programmed)).unwrap_or_default()
        };
        programmed.map(|_| report)
    }

    /// Returns false once no input can change any more.
    async fn changed(&mut self) -> bool {
        tokio::select! {
            Ok(()) = self.programmed.changed() => true,
            Ok(()) = self.announced.changed() => true,
            Ok(()) = self.routes_out.changed() => true,
            Ok(()) = self.bgp_sessions.changed() => true,
            Ok(()) = self.findings.changed() => true,
            Ok(()) = self.obstacles.changed() => true,
            Ok(()) = self.closed_ports.changed() => true,
            Ok(()) = self.untranslated.changed() => true,
            Ok(()) = self.sole_named.changed() => true,
            Ok(()) = self.vouched.changed() => true,
            Ok(()) = self.silent_nodes.changed() => true,
            else => false,
        }
    }
}

/// Writes whenever the Lease differs from the inputs, whichever of the two has changed.
pub async fn report(client: &Client, settings: &NodeSettings, mut inputs: ReportInputs) {
    let leases = Api::<Lease>::namespaced(client.clone(), &settings.namespace);
    let name = report::lease_name(&settings.node);
    let mut sightings = pin!(updates(leases.clone(), named(&name), stored_report));
    let mut stored = None;
    let mut pauses = BACKOFF.build();
    loop {
        while let Some(Some(update)) = sightings.next().now_or_never() {
            stored = update.into_only();
        }
        let Some(wanted) = inputs.report(&settings.node).filter(|wanted| stored.as_ref() != Some(wanted))
        else {
            tokio::select! {
                Some(update) = sightings.next() => stored = update.into_only(),
                true = inputs.changed() => {}
                else => return,
            }
            continue;
        };
        match write(&leases, &name, &wanted).await {
            Ok(()) => {
                (stored, pauses) = (Some(wanted), BACKOFF.build());
                sleep(PACE).await;
            }
            Err(error) => {
                warn!("can't write the report to Lease {name}, and will try again: {error}");
                // It may have been written all the same.
                stored = None;
                sleep(pauses.next().unwrap_or(PACE)).await;
            }
        }
    }
}

/// Leaves out the balancers with the most failing backends, if the report has no room for all.
fn fitted(failing: BTreeMap<u32, BTreeSet<IpAddr>>) -> BTreeMap<u32, BTreeSet<IpAddr>> {
    let mut entries = Vec::from_iter(failing);
    entries.sort_by_key(|(_, addresses)| addresses.len());
    let (all, mut size) = (entries.len(), 0);
    entries.retain(|entry| {
        size += serde_json::to_string(entry).map_or(0, |json| json.len() + 1);
        size <= FINDINGS_BUDGET
    });
    if entries.len() < all {
        warn!("too many backends fail to report them all: {} balancers are left out", all - entries.len());
    }
    entries.into_iter().collect()
}

fn stored_report(lease: &Lease) -> Option<NodeReport> {
    lease.labels().get(report::LABEL).filter(|value| *value == "true")?;
    serde_json::from_str(lease.annotations().get(report::ANNOTATION)?).ok()
}

async fn write(leases: &Api<Lease>, name: &str, node_report: &NodeReport) -> anyhow::Result<()> {
    let lease = Lease {
        metadata: ObjectMeta {
            name: Some(name.to_owned()),
            labels: Some([(report::LABEL.to_owned(), "true".to_owned())].into()),
            annotations: Some([(report::ANNOTATION.to_owned(), serde_json::to_string(node_report)?)].into()),
            ..ObjectMeta::default()
        },
        spec: Some(LeaseSpec { holder_identity: Some(node_report.node.clone()), ..LeaseSpec::default() }),
    };
    let params = PatchParams::apply("ulb-agent").force();
    timeout(WRITE_TIMEOUT, leases.patch(name, &params, &Patch::Apply(lease))).await??;
    Ok(())
}

fn node_report(node: &str, programmed: &Programmed) -> NodeReport {
    let outcomes = programmed.balancers.values();
    let room = MESSAGES_BUDGET / outcomes.clone().filter(|outcome| outcome.result.is_err()).count().max(1);
    let (mut revisions, mut failed) = (BTreeMap::new(), BTreeMap::new());
    for outcome in outcomes {
        match &outcome.result {
            Ok(revision) => revisions.insert(outcome.vni, revision.clone()),
            Err(why) => failed.insert(outcome.vni, why[..why.floor_char_boundary(room)].to_owned()),
        };
    }
    let uplinks = programmed.uplinks.iter().map(|uplink| UplinkReport {
        name: uplink.name.clone(),
        xdp_mode: uplink.mode.to_string(),
        reason: uplink.reason.clone(),
    });
    NodeReport {
        version: report::VERSION,
        node: node.to_owned(),
        uplinks: uplinks.collect(),
        features: Feature::ALL.iter().map(|feature| feature.name().to_owned()).collect(),
        problem: programmed.problem.clone(),
        keys: programmed.keys.map(|keys| report::keys_digest(keys.current, keys.other)),
        programmed: revisions,
        failed,
        ..NodeReport::default()
    }
}

#[cfg(test)]
mod tests {
    use ulb_core::programmed::BalancerResult;

    use super::*;

    #[test]
    fn findings_that_do_not_fit_are_left_out_from_the_largest() {
        let failing = |count| (0..count).map(|n: u32| IpAddr::from(n.to_be_bytes())).collect();
        let fitted = fitted([(1, failing(5000)), (2, failing(0)), (3, failing(1024))].into());
        assert_eq!(fitted, [(2, failing(0)), (3, failing(1024))].into());
    }

    #[test]
    fn the_report_fits_an_annotation_however_many_balancers_fail() {
        let most = u32::try_from(ulb_crds::limits::BALANCERS).unwrap();
        for failures in [0, 1, 100, most] {
            let outcome = |n| BalancerResult {
                vni: 0xff_ffff - n,
                result: if n < failures { Err("é".repeat(500)) } else { Ok("0123456789abcdef".to_owned()) },
            };
            let balancers = (0..most).map(|n| (n.to_string(), outcome(n))).collect();
            let report = node_report("node-1", &Programmed { balancers, ..Programmed::default() });
            assert_eq!(report.failed.len(), failures as usize);
            assert_eq!(report.programmed.len(), (most - failures) as usize);
            assert!(serde_json::to_string(&report).unwrap().len() < 250 * 1024);
        }
    }
}
