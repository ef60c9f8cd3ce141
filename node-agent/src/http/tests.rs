use std::net::Ipv4Addr;
use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use ulb_core::desired::HandOffKeys;
use ulb_core::programmed::BalancerResult;

use super::*;
use crate::source::file::VirtualServer;

const BALANCER: &str = "/balancers/default/sbulb/healthz";

fn desired(ingress: bool) -> Desired {
    let server = VirtualServer::new("10.0.0.1".parse().unwrap(), &[5683]).unwrap();
    let mut balancers = server.with_real_servers(&["10.0.0.2".parse().unwrap()]).unwrap().balancers;
    balancers.values_mut().for_each(|balancer| Arc::make_mut(balancer).vips[0].ingress = ingress);
    Desired { balancers, ..Desired::default() }
}

/// On the node `a` of three, while it forwards.
fn in_cluster(selected: &[&str], leaving: &[&str]) -> Desired {
    let names = |names: &[&str]| names.iter().map(ToString::to_string).collect();
    let mut desired = desired(true);
    desired.balancers.values_mut().for_each(|it| Arc::make_mut(it).ingress_nodes = Some(names(selected)));
    let cluster = Cluster {
        this_node: "a".into(),
        nodes: ["a", "b", "c"].map(|name| (name.into(), Vec::new())).into(),
        keys: HandOffKeys { current: [0; 16], other: None },
        inside: Vec::new(),
        leaving: names(leaving),
        without_agent: Default::default(),
        has_pods: true,
    };
    Desired { cluster: Some(cluster.into()), ..desired }
}

/// The node `a` is leaving, and the others stay, but have none of the balancer's addresses.
fn sole_owner() -> Desired {
    let mut desired = in_cluster(&["a", "b", "c"], &["a"]);
    desired.balancers.values_mut().for_each(|it| Arc::make_mut(it).vip_owners = ["a".into()].into());
    desired
}

fn programmed(result: Result<&str, &str>) -> Programmed {
    let result = BalancerResult { vni: 0, result: result.map(str::to_owned).map_err(str::to_owned) };
    Programmed { balancers: [("default/sbulb".to_owned(), result)].into(), ..Programmed::default() }
}

/// The status and the body, on one line.
async fn ask(state: Option<(Desired, Programmed)>, path: &str) -> String {
    let (desired, programmed) = state.unzip();
    let health = AgentHealth {
        awaited: watch::channel(if desired.is_some() { vec![] } else { vec!["a list"] }).1,
        is_catching_up: crate::channel::constant(false),
        desired: watch::channel(desired.map(Arc::new)).1,
        programmed: watch::channel(programmed.map(Arc::new)).1,
    };
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
    let mut stream = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
    tokio::spawn(serve(listener, health, Router::new()));
    stream.write_all(format!("GET {path} HTTP/1.1\r\nHost: node\r\n\r\n").as_bytes()).await.unwrap();
    let mut answer = String::new();
    let closing = tokio::time::timeout(ulb_http::REQUEST_TIMEOUT, stream.read_to_string(&mut answer));
    closing.await.expect("the server keeps no connection open").unwrap();
    let (head, body) = answer.split_once("\r\n\r\n").unwrap();
    format!("{} {}", head.split(' ').nth(1).unwrap(), body.trim().replace('\n', "; "))
}

#[tokio::test]
async fn a_starting_agent_is_alive_and_lists_what_it_awaits() {
    assert_eq!(ask(None, "/healthz").await, "200 ok");
    for path in ["/readyz", BALANCER] {
        let awaited = "503 waiting for a list; waiting for the first programming of the data plane";
        assert_eq!(ask(None, path).await, awaited);
    }
}

#[tokio::test]
async fn a_problem_of_the_node_makes_it_unready_but_one_of_a_balancer_does_not() {
    let broken = Programmed { problem: Some("no uplink".to_owned()), ..programmed(Ok("r1")) };
    assert_eq!(ask(Some((desired(true), broken)), "/readyz").await, "503 no uplink");
    assert_eq!(ask(Some((desired(true), programmed(Err("full")))), "/readyz").await, "200 ok");
}

#[tokio::test]
async fn a_balancer_is_healthy_only_where_it_is_programmed_and_takes_clients() {
    for (desired, programmed, expected) in [
        (desired(true), programmed(Ok("r1")), "200 ok"),
        (desired(false), programmed(Ok("r1")), "503 not an ingress node of this balancer"),
        (in_cluster(&["b"], &[]), programmed(Ok("r1")), "503 not an ingress node of this balancer"),
        (
            in_cluster(&["a", "b"], &["a"]),
            programmed(Ok("r1")),
            "503 this node is cordoned, not Ready, or about to be removed",
        ),
        (in_cluster(&["a", "b"], &["a", "b"]), programmed(Ok("r1")), "200 ok"),
        (sole_owner(), programmed(Ok("r1")), "200 ok"),
        (desired(true), programmed(Err("full")), "503 full"),
        (desired(true), Programmed::default(), "503 not programmed yet"),
        (
            desired(true),
            Programmed { problem: Some("no uplink".into()), ..programmed(Ok("r1")) },
            "503 no uplink",
        ),
        (Desired::default(), programmed(Ok("r1")), "404 this node has no such balancer"),
    ] {
        assert_eq!(ask(Some((desired, programmed)), BALANCER).await, expected);
    }
}

#[tokio::test]
async fn a_services_balancer_is_asked_for_by_kind_and_name() {
    let mut desired = desired(true);
    desired.balancers.values_mut().for_each(|it| Arc::make_mut(it).name = "service/dns".into());
    let ask = |path| ask(Some((desired.clone(), programmed(Ok("1")))), path);
    assert_eq!(ask("/balancers/default/service/dns/healthz").await, "200 ok");
    assert_eq!(ask("/balancers/default/dns/healthz").await, "404 this node has no such balancer");
    assert_eq!(ask("/balancers/default/service/dns").await, "404 ");
}
