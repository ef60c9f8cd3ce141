//! Which pods get their packets by the kernel's stack, although their balancer asks for `delivery: Redirect`.

use ulb_core::desired::{BackendState, Place};
use ulb_core::plan::redirect::veth_of;
use ulb_verbs::answers::Check;

use super::paths::BalancerFinding;
use crate::engine::Snapshot;
use crate::inspect::subject::full_name;

pub fn fallbacks(snapshot: &Snapshot, this_node: &str) -> Vec<BalancerFinding> {
    let here = Place::Node(this_node.to_owned());
    let balancers = snapshot.placed.values().map(|placed| &placed.balancer).filter(|it| it.redirects);
    let findings = balancers.filter_map(|balancer| {
        let mut ready = balancer.backends.iter().filter(|it| it.place == here && it.state == BackendState::Ready);
        let pod = ready.find(|pod| veth_of(pod.address, &snapshot.network).is_none())?;
        let finding = Check::Redirect.warning(
            format!(
                "pod {} of {} has no veth of its own that this node routes or bridges, so it gets its packets by the \
                 kernel's stack, where NetworkPolicy and conntrack apply",
                pod.name,
                full_name(balancer)
            ),
            "set delivery to Stack, or run the pod without hostNetwork on a pod network with veths",
        );
        Some(BalancerFinding { finding, vnis: [balancer.vni].into() })
    });
    findings.collect()
}
