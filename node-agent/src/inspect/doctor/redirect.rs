//! Which ready pods get no packets by redirect, although their balancer asks for `delivery: Redirect`.

use anyhow::Result;
use ulb_core::desired::{Backend, BackendState, Balancer, Place};
use ulb_core::network::VethClaim;
use ulb_layout::{BackendId, GroupId};
use ulb_verbs::answers::Check;

use super::paths::BalancerFinding;
use crate::engine::{Inspector, Snapshot};
use crate::inspect::subject::full_name;

const BY_THE_STACK: &str =
    "so it gets its packets by the kernel's stack, where NetworkPolicy and conntrack apply";

enum Path {
    Redirect,
    Stack,
    Dropped,
}

pub fn fallbacks(
    snapshot: &Snapshot,
    inspector: &Inspector,
    this_node: &str,
) -> Result<Vec<BalancerFinding>> {
    let (here, mut findings) = (Place::Node(this_node.to_owned()), Vec::new());
    for placed in snapshot.placed.values().filter(|it| it.balancer.redirects) {
        for (group, backend) in
            placed.groups.iter().flat_map(|group| group.backends.iter().map(|it| (group.id, it)))
        {
            let pod = &placed.balancer.backends[backend.index];
            if pod.place == here
                && pod.state == BackendState::Ready
                && let Some(path) = path_of(group, backend.id, pod, inspector)?
                && let Some(finding) =
                    finding(&placed.balancer, pod, &path, snapshot.network.claims.get(&pod.pod()))
            {
                findings.push(finding);
                break;
            }
        }
    }
    Ok(findings)
}

/// What the programs do. `None` if the entry has changed since the snapshot.
fn path_of(group: GroupId, id: BackendId, pod: &Backend, inspector: &Inspector) -> Result<Option<Path>> {
    let entry = inspector.backend(group, id)?.filter(|it| it.is_local() && it.address == pod.address.into());
    let bound = inspector.bound_veth(id)?;
    Ok(entry.map(|entry| match entry.redirect() {
        None => Path::Stack,
        Some((veth, _)) if bound == Some(veth.ifindex) => Path::Redirect,
        Some(_) => Path::Dropped,
    }))
}

fn finding(
    balancer: &Balancer,
    pod: &Backend,
    path: &Path,
    claim: Option<&VethClaim>,
) -> Option<BalancerFinding> {
    let (fault, remedy) = match (path, claim) {
        (Path::Redirect, _) => return None,
        (Path::Stack, Some(VethClaim::Replaced)) => {
            (format!("is behind a new veth, which may be another pod's, {BY_THE_STACK}"), "replace the pod")
        }
        (Path::Stack, _) => (
            format!("has no veth of its own that this node routes or bridges, {BY_THE_STACK}"),
            "set delivery to Stack, or run the pod without hostNetwork on a pod network with veths",
        ),
        (Path::Dropped, _) => (
            "has lost its veth, or the node has no room to redirect to it, so its packets are dropped"
                .to_owned(),
            "if this lasts, replace the pod, or set delivery to Stack on some balancers",
        ),
    };
    let finding =
        Check::Redirect.warning(format!("pod {} of {} {fault}", pod.name, full_name(balancer)), remedy);
    Some(BalancerFinding { finding, vnis: [balancer.vni].into() })
}
