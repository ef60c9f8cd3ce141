//! What the next pass must recompute, because something that it depends on has changed.

use std::collections::BTreeSet;

use ulb_crds::endpoints::ServiceKey;
use ulb_crds::report::NodeReport;

use super::kind::BalancerId;

#[derive(Debug, Default, PartialEq)]
pub struct Stale {
    /// The agents' DaemonSet and the hand-off keys.
    pub install: bool,
    /// Which nodes run an agent, and which need cleaning.
    pub agent_nodes: bool,
    pub balancers: StaleBalancers,
}

/// Endpoints and reports change often, so they mark only the balancers that they bear on.
#[derive(Debug, Default, PartialEq)]
pub struct StaleBalancers {
    /// The stages from translate to config must run again.
    pub plan: bool,
    /// The agents' ConfigMaps, or their copies of the passwords, may differ from the plan.
    pub config_maps: bool,
    /// A pool's status may differ from the plan.
    pub pool_statuses: bool,
    /// A `BgpPeer`'s status may be out of date.
    pub peer_statuses: bool,
    /// The status of the balancers that are announced by BGP.
    pub sessions: bool,
    /// The status of a GatewayClass may be out of date.
    pub class_statuses: bool,
    /// A write has failed. It comes with `plan`.
    pub is_retry: bool,
    /// A wait under `holdFor` may have ended.
    pub holds: bool,
    /// The pods and status of every balancer.
    pub every_status: bool,
    /// The pods and status of the balancers that use these Services.
    pub services: BTreeSet<ServiceKey>,
    /// The pods and status of the balancers with these VNIs.
    pub vnis: BTreeSet<u32>,
    /// Only the status of these balancers.
    pub statuses: BTreeSet<BalancerId>,
}

impl Stale {
    pub fn mark_everything(&mut self) {
        self.agent_nodes = true;
        self.balancers.class_statuses = true;
        self.mark_agent_nodes_changed();
    }

    /// Marks all that depends on which nodes run an agent.
    pub fn mark_agent_nodes_changed(&mut self) {
        self.install = true;
        self.balancers.plan = true;
        self.balancers.every_status = true;
    }

    pub fn is_empty(&self) -> bool {
        self.balancers.services.is_empty() && self.is_only_endpoints()
    }

    pub fn is_only_endpoints(&self) -> bool {
        let Self { install, agent_nodes, balancers } = self;
        let StaleBalancers {
            plan,
            config_maps,
            pool_statuses,
            peer_statuses,
            sessions,
            class_statuses,
            is_retry: _,
            holds,
            every_status,
            services: _,
            vnis,
            statuses,
        } = balancers;
        !(*install
            || *agent_nodes
            || *plan
            || *config_maps
            || *pool_statuses
            || *peer_statuses
            || *sessions
            || *class_statuses
            || *holds
            || *every_status)
            && statuses.is_empty()
            && vnis.is_empty()
    }

    /// Marks what depends on the difference between two reports of one node.
    pub(super) fn mark_report_changed(&mut self, old: Option<&NodeReport>, new: Option<&NodeReport>) {
        self.install |= old.map(|old| &old.keys) != new.map(|new| &new.keys);
        let balancers = &mut self.balancers;
        balancers.plan |= probe_failures(old) != probe_failures(new);
        balancers.plan |= old.map(|old| &old.features) != new.map(|new| &new.features);
        balancers.peer_statuses |= old.map(|old| &old.bgp_sessions) != new.map(|new| &new.bgp_sessions);
        balancers.sessions |= !session_states(old).eq(session_states(new));
        match (old, new) {
            (Some(old), Some(new)) if troubles(old) == troubles(new) => {
                balancers.vnis.extend(programming_differences(old, new));
                balancers.vnis.extend(old.announcing.symmetric_difference(&new.announcing));
                balancers.vnis.extend(old.routed.symmetric_difference(&new.routed));
                balancers.vnis.extend(old.sole_named.keys().chain(new.sole_named.keys()));
                balancers.vnis.extend(old.conflicts.keys().chain(new.conflicts.keys()));
                balancers.vnis.extend(old.port_unreachable.keys().chain(new.port_unreachable.keys()));
                balancers.vnis.extend(old.untranslated.keys().chain(new.untranslated.keys()));
            }
            _ => balancers.every_status = true,
        }
    }
}

/// The parts of a report that may show in any balancer's status.
fn troubles(report: &NodeReport) -> impl PartialEq {
    (&report.problem, &report.obstacles, &report.balancer_obstacles, &report.segments)
}

/// The parts of a report's sessions that may show in a balancer's status. Their routes change far more often.
fn session_states(report: Option<&NodeReport>) -> impl Iterator<Item = (&String, bool, &Option<String>)> {
    report
        .into_iter()
        .flat_map(|report| &report.bgp_sessions)
        .map(|it| (&it.peer, it.established, &it.problem))
}

/// What a report says of failed health checks, if anything.
fn probe_failures(report: Option<&NodeReport>) -> Option<impl PartialEq> {
    let failures = report.map(|report| [&report.failing_pods, &report.failing_servers]);
    failures.filter(|failures| failures.iter().any(|failing| !failing.is_empty()))
}

/// The VNIs whose programmed revision, or whose failure, differs between two reports.
fn programming_differences<'a>(a: &'a NodeReport, b: &'a NodeReport) -> impl Iterator<Item = u32> + 'a {
    let vnis = [a, b].into_iter().flat_map(|report| report.programmed.keys().chain(report.failed.keys()));
    vnis.filter(|vni| {
        a.programmed.get(vni) != b.programmed.get(vni) || a.failed.get(vni) != b.failed.get(vni)
    })
    .copied()
}
