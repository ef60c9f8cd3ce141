use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use serde_json::json;
use ulb_crds::UdpBalancerStatus;
use ulb_verbs::check::{Answer, Outcome, SMALL, Sighting};

use super::judge::{Sightings, judge};
use super::plan::{self, Family, Fleet, Path, Pods, ReadyPod, Role};
use crate::cli::Announce;

fn address(network: u8, index: usize) -> IpAddr {
    [10, network, (index >> 8) as u8, index as u8].into()
}

fn node(index: usize, ready: &str) -> k8s_openapi::api::core::v1::Node {
    let status = json!({
        "conditions": [{"type": "Ready", "status": ready}],
        "addresses": [{"type": "InternalIP", "address": address(0, index)}],
    });
    serde_json::from_value(json!({"metadata": {"name": format!("n{index}")}, "status": status})).unwrap()
}

fn fleet(count: usize, chosen: &[String]) -> Fleet {
    let nodes: Vec<_> = (0..count).map(|index| node(index, "True")).collect();
    Fleet::new(&nodes, |_| true, chosen, &mut Vec::new()).unwrap()
}

fn started(fleet: &Fleet) -> Pods {
    let pod = |role, index| ReadyPod { name: format!("{role:?}{index}"), addresses: vec![address(1, index)] };
    fleet.pods().map(|(role, index, node)| ((role, node.to_owned()), Ok(pod(role, index)))).collect()
}

fn paths(fleet: &Fleet, pods: &Pods) -> Vec<Path> {
    let status = |node: &plan::Member| UdpBalancerStatus {
        addresses: vec![node.addresses[0].to_string()],
        ..Default::default()
    };
    let statuses: Vec<_> = fleet.targets.iter().map(status).collect();
    plan::paths(fleet, pods, fleet.balancers().iter().zip(&statuses), &[Family::IPv4], 53)
}

fn sender(path: &Path) -> &str {
    &path.sender.as_ref().unwrap().0.name
}

#[test]
fn few_nodes_get_every_pair_and_many_get_two_paths_each() {
    for (count, expected) in [(1, 1), (2, 4), (4, 16), (5, 10), (500, 1000)] {
        let fleet = fleet(count, &[]);
        let paths = paths(&fleet, &started(&fleet));
        assert_eq!(paths.len(), expected);
        let remote = || paths.iter().filter(|path| count == 1 || path.ingress != path.pod_node);
        assert_eq!(BTreeSet::from_iter(remote().map(|path| &path.ingress)).len(), count);
        assert_eq!(BTreeSet::from_iter(remote().map(|path| &path.pod_node)).len(), count);
        assert!(count < 2 || paths.iter().all(|path| sender(path) != path.ingress));
        assert!(count < 3 || paths.iter().all(|path| sender(path) != path.pod_node));
    }
}

#[test]
fn a_chosen_node_is_sent_to_from_another() {
    let fleet = fleet(5, &["n0".into()]);
    let [path] = &paths(&fleet, &started(&fleet))[..] else { panic!("not one path") };
    assert_eq!([&path.ingress, &path.pod_node, sender(path)], ["n0", "n0", "n1"]);
}

#[test]
fn a_routed_vip_is_taken_by_the_senders_node_which_is_a_chosen_one() {
    let fleet = fleet(5, &["n1".into(), "n3".into()]).with_vip(Some(Announce::Bgp));
    let paths = paths(&fleet, &started(&fleet));
    let nodes = Vec::from_iter(paths.iter().map(|path| [sender(path), &path.ingress, &path.pod_node]));
    assert_eq!(nodes, [["n3", "n3", "n1"], ["n1", "n1", "n3"]]);
}

#[test]
fn a_node_without_an_agent_or_not_ready_is_skipped_unless_it_was_asked_for() {
    let (nodes, mut skipped) = ([node(0, "True"), node(1, "Unknown"), node(2, "True")], Vec::new());
    let fleet = Fleet::new(&nodes, |node| node != "n2", &[], &mut skipped).unwrap();
    assert_eq!((fleet.targets.len(), fleet.senders.len()), (1, 1));
    let skipped: Vec<_> = skipped.iter().map(|it| [&it.node, &it.reason]).collect();
    assert_eq!(skipped, [["n1", "the node is not Ready"], ["n2", "no agent is there"]]);
    for asked in ["n1", "n2", "n3"] {
        assert!(Fleet::new(&nodes, |node| node != "n2", &[asked.into()], &mut Vec::new()).is_err());
    }
}

#[test]
fn a_node_that_starts_no_pod_fails_only_the_paths_to_its_own() {
    let fleet = fleet(3, &[]);
    let mut pods = started(&fleet);
    pods.extend([Role::Echo, Role::Sender].map(|role| ((role, "n1".into()), Err("OutOfpods".into()))));
    for path in paths(&fleet, &pods) {
        let expected = (path.pod_node == "n1").then_some("The echo pod on n1 did not start: OutOfpods.");
        assert_eq!(path.obstacle.as_deref(), expected);
    }
}

#[test]
fn each_fault_shows_in_its_own_column() {
    let fleet = fleet(3, &[]);
    let path = paths(&fleet, &started(&fleet)).remove(1);
    let (vip, stranger) = (path.probe.to, SocketAddr::new(address(9, 9), 7));
    let answer = |from, client: IpAddr, pod: &str| {
        let sighting =
            Sighting { path: path.probe.path, pod: pod.into(), client: (client, 9).into(), size: SMALL };
        Some(Answer { from, sighting })
    };
    let good = answer(vip, address(1, 2), "Echo1");
    let (yes, no) = (Some(true), Some(false));
    for (small, full, columns, words) in [
        (&good, &good, [yes; 4], None),
        (&answer(vip, address(0, 2), "Echo1"), &good, [yes; 4], None),
        (&answer(vip, address(0, 0), "Echo1"), &good, [yes, yes, no, yes], Some("as 10.0.0.0")),
        (&good, &answer(stranger, address(1, 2), "Echo1"), [yes, no, yes, yes], Some("from 10.9.0.9:7")),
        (&good, &None, [yes, yes, yes, no], Some("was lost")),
        (&answer(vip, address(1, 2), "Echo0"), &good, [yes; 4], Some("another pod")),
        (&None, &None, [no, None, None, None], Some("can't be read")),
    ] {
        let outcome = Outcome { small: small.clone(), full: full.clone(), ..Outcome::default() };
        let it = judge(&path, Some(&outcome), &Sightings::default());
        assert_eq!([it.answered, it.from_vip, it.client_kept, it.full_size], columns, "{it:?}");
        assert_eq!(
            it.cause.as_ref().map(|cause| cause.contains(words.unwrap_or("?"))),
            words.map(|_| true),
            "{it:?}"
        );
    }
}
