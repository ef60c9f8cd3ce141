use serde_json::{Value, json};

use super::*;
use crate::answers::{Association, BackendStatus, HostStatus};
use crate::{Associations, Filter, Status};

fn status(state: &str, problem: Option<&str>) -> Record {
    let backend = BackendStatus {
        health: None,
        name: "echo-1".into(),
        address: [10, 0, 0, 1].into(),
        node: None,
        state: state.into(),
        weight: 1,
        services: Vec::new(),
        server_id: None,
        share: 1.0,
        associations: 2,
        packets_to: 5,
        packets_from: 3,
    };
    let uplink = json!({"name": "eth0", "xdpMode": "generic", "reason": "too few queues"});
    let uplinks = vec![serde_json::from_value(uplink).unwrap()];
    let host = HostStatus { problem: problem.map(Into::into), uplinks, ..HostStatus::default() };
    Record::Status(Box::new(NodeStatus { host, backends: vec![backend], ..NodeStatus::default() }))
}

fn printed_status(format: Format) -> String {
    let mut out = Vec::new();
    let mut printer = Printer::new(Verb::Status(Status { name: None }), format, ["a", "b"], &mut out);
    printer.add("b", status("draining", Some("no \x1b[2Jroom"))).unwrap();
    printer.add("a", status("ready", None)).unwrap();
    printer.finish().unwrap();
    String::from_utf8(out).unwrap()
}

#[test]
fn a_status_sums_the_nodes_packets_counts_copies_once_and_shows_where_they_disagree() {
    let merged: Value = serde_json::from_str(&printed_status(Format::Json)).unwrap();
    let backend = json!({"name": "echo-1", "address": "10.0.0.1", "state": "ready/draining", "share": 1.0,
        "weight": 1, "associations": 2, "packetsTo": 10, "packetsFrom": 6});
    assert_eq!(merged["backends"], json!([backend]));
    assert_eq!([&merged["nodes"][0]["node"], &merged["nodes"][1]["node"]], ["a", "b"]);
    assert_eq!(serde_saphyr::from_str::<Value>(&printed_status(Format::Yaml)).unwrap(), merged);
}

#[test]
fn a_status_says_once_why_nodes_lack_native_xdp() {
    assert!(printed_status(Format::Text).contains("\na, b: eth0 has XDP generic: too few queues\n"));
}

#[test]
fn a_status_names_services_only_for_a_balancer_that_is_split() {
    assert!(!printed_status(Format::Text).contains("SERVICE"));
    let Record::Status(mut split) = status("ready", None) else { panic!() };
    let settings =
        json!({"affinity": "None", "services": [{"name": "blue", "weight": 9}], "droppedWeight": 1});
    split.settings = serde_json::from_value(settings).unwrap();
    (split.balancer, split.addresses) = ("shop/echo".into(), vec![[203, 0, 113, 1].into()]);
    split.backends[0].services = vec!["blue".into()];
    let mut out = Vec::new();
    let mut printer = Printer::new(Verb::Status(Status { name: None }), Format::Text, ["a"], &mut out);
    printer.add("a", Record::Status(split)).unwrap();
    printer.finish().unwrap();
    let printed = String::from_utf8(out).unwrap();
    for words in ["\nWeights:    blue 9, 1 dropped\n", "  SERVICE\n", "  blue\n"] {
        assert!(printed.contains(words), "{printed}");
    }
}

#[test]
fn a_message_cannot_steer_the_terminal() {
    assert!(printed_status(Format::Text).contains("b: no  [2Jroom\n"));
}

#[test]
fn a_row_is_written_before_the_answer_ends() {
    let verb = Verb::Associations(Associations { name: None, filter: Filter::default() });
    let mut printer = Printer::new(verb, Format::Text, ["node1"], Vec::new());
    let client = "10.0.0.1:53".parse().unwrap();
    let row = Association {
        client,
        backend: "echo-1".into(),
        vip: None,
        idle_seconds: 3725,
        established: true,
        snat: None,
        learned_ids: Vec::new(),
    };
    printer.add("node1", Record::Association(row)).unwrap();
    printer.flush().unwrap();
    let printed = String::from_utf8_lossy(printer.out.get_ref());
    let cells: Vec<_> = printed.lines().nth(1).unwrap().split_whitespace().collect();
    assert_eq!(cells, ["node1", "10.0.0.1:53", "-", "1h2m", "yes", "echo-1"]);
}

#[test]
fn an_export_has_each_client_once_and_needs_a_node_that_has_them_all() {
    let verb = Verb::Export(Associations { name: None, filter: Filter::default() });
    let client = "10.0.0.1:53".parse().unwrap();
    let entry = archive::Entry {
        client,
        backend: "a".into(),
        vip: None,
        idle_seconds: 0,
        established: true,
        snat: None,
        learned_ids: Vec::new(),
    };
    let mut out = Vec::new();
    assert!(Printer::new(verb.clone(), Format::Text, ["a"], &mut out).finish().is_err());

    let mut printer = Printer::new(verb, Format::Text, ["a", "b"], &mut out);
    for node in ["a", "b"] {
        printer.add(node, Record::HasAll).unwrap();
        printer.add(node, Record::Entry(entry.clone())).unwrap();
    }
    printer.finish().unwrap();
    assert_eq!(archive::read(&out[..]).collect::<Result<Vec<_>>>().unwrap(), [entry]);
}

#[test]
fn bgp_shortens_long_lists_and_gives_a_shared_problem_once_as_plain_text() {
    let routes: Vec<_> = (1..=6).map(|last| format!("192.0.2.{last}")).collect();
    let session = |peer, state, problem, routes| {
        json!({"peer": peer, "address": "10.0.0.1", "state": state, "sinceUnixMillis": 0, "ageSeconds": 61,
            "timesEstablished": 1, "problem": problem, "routes": routes})
    };
    let sessions =
        [session("a", "Established", None, &routes[..]), session("b", "Down", Some("it says \x1b[2J"), &[])];
    let answer = json!({"sessions": sessions, "kernelTable": 119, "kernelRoutes": routes[..1]});
    let mut out = Vec::new();
    let mut printer = Printer::new(Verb::Bgp, Format::Text, ["n1", "n2"], &mut out);
    for node in ["n2", "n1"] {
        printer.add(node, Record::Routes(serde_json::from_value(answer.clone()).unwrap())).unwrap();
    }
    printer.finish().unwrap();
    let expected = "\
NODE  PEER  ADDRESS   STATE        FOR   BFD  ROUTES
n1    a     10.0.0.1  Established  1m1s  -    6: 192.0.2.1, 192.0.2.2, 192.0.2.3, 192.0.2.4, ...
n1    b     10.0.0.1  Down         1m1s  -    0
n2    a     10.0.0.1  Established  1m1s  -    6: 192.0.2.1, 192.0.2.2, 192.0.2.3, 192.0.2.4, ...
n2    b     10.0.0.1  Down         1m1s  -    0

n1, n2: b at 10.0.0.1: it says  [2J

NODE  TABLE  KERNEL ROUTES
n1    119    1: 192.0.2.1
n2    119    1: 192.0.2.1
";
    assert_eq!(String::from_utf8(out).unwrap(), expected);
}

/// The keys of what each verb prints with `-o json`.
pub(crate) fn public_names() -> impl Iterator<Item = String> {
    use crate::public_names::keys;
    let outputs = [
        keys::<super::ClusterStatus>("status"),
        keys::<super::BalancerList>("status"),
        keys::<super::FromNode<crate::answers::Association>>("associations"),
        keys::<super::reports::ExplainReport>("explain"),
        keys::<super::FromNode<crate::answers::Event>>("trace"),
        keys::<super::reports::ForgetReport>("forget"),
        keys::<super::FromNode<crate::answers::Rebalanced>>("rebalance"),
        keys::<super::reports::ImportReport>("import"),
        keys::<super::reports::DoctorReport>("doctor"),
        keys::<super::bgp::BgpReport>("bgp"),
        keys::<crate::check::Report>("check"),
    ];
    outputs.into_iter().flatten()
}
