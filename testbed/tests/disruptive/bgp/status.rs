//! What the resources and `kubectl ulb` say about sessions, from a user's first mistakes to a working peer.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use ulb_testbed::cluster::{BGP_PEERS, Edge, Tenant, ULB_NAMESPACE, condition, manifests};
use ulb_testbed::router::Daemon;
use ulb_testbed::{checkout, program, wait_for};

use super::{ALL, announced_by, behind, start_pods, with_bfd};

const PASSWORD: &str = "correct-horse-battery";
/// The start of its Base64, and of its bytes as a list.
const ENCODED_PASSWORD: [&str; 2] = ["Y29ycmVjdC1ob3JzZS1i", "99,111,114,114"];

#[test]
fn each_mistake_is_named_with_its_remedy_and_then_each_session_is_listed_without_its_password() -> Result<()>
{
    behind(&[Daemon::Frr], |tenant, edge| {
        start_pods(tenant)?;
        tenant.apply(&[tenant.balancer(announced_by("Bgp"))])?;
        tenant.wait_for_condition("echo", "Ready", "NoPeers")?;

        tenant.apply(&[Edge::peer(json!({"localAsn": 65000}))])?;
        wait_until_all_say(tenant, &["Bad Peer AS", "Correct `localAsn`"])?;

        edge.routers[0].command(&format!("configure\nrouter bgp\nneighbor nodes password {PASSWORD}"))?;
        let mut signed = with_bfd();
        signed["passwordSecret"] = json!({"name": tenant.namespace});
        tenant.apply(&[Edge::peer(signed)])?;
        wait_for_peer(tenant, |peer| condition(peer, "Accepted")["reason"] == "NoPassword")?;
        set_password(tenant, &format!("{PASSWORD}-staple"))?;
        wait_until_all_say(tenant, &["does not answer", "the same password"])?;

        set_password(tenant, PASSWORD)?;
        check_sessions(tenant, edge)?;
        check_dashboards_series(tenant)?;
        check_password_is_hidden(tenant)?;
        check_bfd_port_is_reserved(tenant)?;
        tenant.cluster.ensure_roles_sufficed()
    })
}

fn set_password(tenant: &Tenant, password: &str) -> Result<()> {
    let (metadata, data) = (json!({"name": tenant.namespace}), json!({"password": password}));
    let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": data});
    tenant.cluster.apply_object(ULB_NAMESPACE, &secret)
}

fn wait_for_peer(tenant: &Tenant, holds: impl Fn(&Value) -> bool) -> Result<Value> {
    wait_for("the peer's status", || {
        let peer = tenant.cluster.get(&format!("{BGP_PEERS}/routers"))?;
        ensure!(holds(&peer), "it is {:#}", peer["status"]);
        Ok(peer)
    })
}

/// What `kubectl ulb` prints, whatever its exit code.
fn ulb(tenant: &Tenant, arguments: &str) -> Result<String> {
    let mut plugin = tenant.cluster.command(program("kubectl-ulb")?);
    plugin.args(arguments.split(' ')).args(["--namespace", &tenant.namespace]);
    Ok(String::from_utf8(tenant.cluster.control.output(&mut plugin)?.stdout)?)
}

/// Waits until the peer, the balancer and the verbs all give these words as the reason why no route is out.
fn wait_until_all_say(tenant: &Tenant, words: &[&str]) -> Result<()> {
    let says = |text: &str| words.iter().all(|word| text.contains(word));
    let is_down = |object: &Value| {
        let ready = condition(object, "Ready");
        ready["reason"] == "SessionDown" && ready["message"].as_str().is_some_and(says)
    };
    wait_for_peer(tenant, is_down)?;
    wait_for("the balancer's status", || {
        let balancer = tenant.object("echo")?;
        ensure!(is_down(&balancer), "it is {:#}", balancer["status"]);
        Ok(())
    })?;
    for verb in ["bgp", "doctor", "status echo"] {
        let printed = ulb(tenant, verb)?;
        ensure!(says(&printed), "{verb} says:\n{printed}");
    }
    Ok(())
}

fn check_sessions(tenant: &Tenant, edge: &Edge) -> Result<()> {
    edge.wait_for_nodes(&tenant.vips, &ALL)?;
    let is_whole = |session: &Value| {
        session["state"] == "Established"
            && session["bfd"] == "Up"
            && session["address"] == json!(edge.hosts[0].addresses[0])
    };
    let peer = wait_for_peer(tenant, |peer| {
        let sessions = peer["status"]["sessions"].as_array().into_iter().flatten();
        let whole = sessions.filter(|it| is_whole(it) && it["firstRoutes"] == json!(tenant.vips));
        whole.filter(|it| it["since"].is_string()).count() == ALL.len()
    })?;
    assert_eq!(condition(&peer, "Ready")["status"], "True");
    assert_eq!(peer["status"]["sessionCounts"], json!({"established": 3, "total": 3}));
    tenant.wait_until_ready("echo")?;
    wait_for("the balancer to count its nodes", || {
        let status = tenant.object("echo")?["status"].take();
        ensure!(status["routingNodes"] == ALL.len(), "it has {status:#}");
        Ok(())
    })?;

    let answer = tenant.ask_agents("bgp")?.remove(0);
    for node in ALL {
        let session = &answer["nodes"][node]["sessions"][0];
        ensure!(is_whole(session) && session["routes"] == json!(tenant.vips), "{answer:#}");
        let node = &tenant.cluster.nodes[node];
        for (name, value) in [("bgp_session_up", 1.0), ("bfd_session_up", 1.0), ("bgp_announced_routes", 2.0)]
        {
            assert_eq!(node.metric(&format!("ulb_{name}"), &["peer=\"routers\""])?, value, "{name}");
        }
    }
    Ok(())
}

fn check_dashboards_series(tenant: &Tenant) -> Result<()> {
    let dashboard = std::fs::read_to_string(checkout().join("charts/ulb/files/dashboard.json"))?;
    let words = dashboard.split(|it: char| it != '_' && !it.is_alphanumeric());
    let names = Vec::from_iter(words.filter(|it| it.starts_with("ulb_bgp_") || it.starts_with("ulb_bfd_")));
    ensure!(!names.is_empty(), "the dashboard shows nothing of BGP");
    for name in names {
        ensure!(tenant.cluster.nodes[0].metric(name, &["peer=\"routers\""])? > 0.0, "no series is {name}");
    }
    Ok(())
}

fn check_password_is_hidden(tenant: &Tenant) -> Result<()> {
    let kinds = "bgppeers,udpbalancers,configmaps,events,leases,pods";
    let mut shown = tenant.cluster.kubectl(&format!("get {kinds} --all-namespaces --output json"))?;
    shown += &tenant.cluster.kubectl(&format!(
        "--namespace {ULB_NAMESPACE} logs --selector app.kubernetes.io/name=ulb --tail -1"
    ))?;
    ensure!(shown.contains("Bad Peer AS"), "the agents' logs are missing");
    for verb in ["bgp -o json", "doctor -o json", "status echo -o json"] {
        shown += &ulb(tenant, verb)?;
    }
    let shown = String::from_iter(shown.split_whitespace());
    for form in [PASSWORD].iter().chain(&ENCODED_PASSWORD) {
        ensure!(!shown.contains(form), "{form} is shown");
    }
    Ok(())
}

fn check_bfd_port_is_reserved(tenant: &Tenant) -> Result<()> {
    let own_address = &tenant.cluster.nodes[0].addresses[..1];
    tenant.apply(&[manifests::balancer("bfd", own_address, json!({"ports": [{"port": 3784}]}))])?;
    let refusal = tenant.wait_for_condition("bfd", "Accepted", "ReservedPort")?;
    ensure!(refusal["message"].as_str().is_some_and(|it| it.contains("BFD")), "{refusal}");
    Ok(())
}
