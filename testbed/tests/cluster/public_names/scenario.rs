//! Balancers and programs that together make ulb show its names.
//!
//! Each name must come from a state that lasts, because the operator need not write one that passes.

use std::fs;
use std::net::SocketAddr;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use ulb_testbed::cluster::{Outside, PORT, Tenant, ULB_NAMESPACE, manifests};
use ulb_testbed::{EchoServer, Process, program, wait_for};

pub const MAIN: &str = "main";
pub const BY_ADDRESS: &str = "by-address";
pub const PER_PACKET: &str = "per-packet";
pub const PROBED: &str = "probed";
pub const OWN_PORTS: &str = "own-ports";
pub const LEARNING: &str = "learning";

fn balancer(tenant: &Tenant, name: &str, fields: Value) -> Value {
    manifests::balancer(name, &tenant.more_vips()[..1], fields)
}

/// Applies a balancer or a pod for each reason that a shared cluster can provoke.
pub fn apply_faulty_balancers(tenant: &Tenant) -> Result<()> {
    let pod = |name, annotations: Value| {
        let mut pod = manifests::pod(name, "node1");
        pod["metadata"]["annotations"] = annotations;
        pod
    };
    let mut only_v4 = manifests::service("only-v4");
    only_v4["spec"]["ipFamilyPolicy"] = "SingleStack".into();
    let mut empty = manifests::service("empty");
    empty["spec"]["selector"] = json!({"app": "none"});
    tenant.apply(&[
        manifests::service("echo"),
        only_v4,
        empty,
        pod("one", json!({"ulb.dev/server-id": "300", "ulb.dev/weight": "heavy"})),
        pod("two", json!({"ulb.dev/server-id": "300"})),
    ])?;
    let pods = tenant.wait_for_pods(2)?;

    let vips = tenant.more_vips();
    let on_port = |name, port: u16, mut fields: Value| {
        fields["ports"] = json!([{"port": port, "backendPort": "echo"}]);
        manifests::balancer(name, &vips, fields)
    };
    let of_service = |name| json!({"backends": {"service": {"name": name}}});
    let ids = json!({"connectionId": {"dtls": {"length": 4, "serverIdLength": 1}}});
    let no_nodes = json!({"ingressNodeSelector": {"matchLabels": {"no-node": "has-this"}}});
    let mut unaddressed =
        on_port("no-addresses", 1, json!({"addressesFrom": {"service": {"name": "absent"}}}));
    unaddressed["spec"].as_object_mut().context("no spec")?.remove("addresses");
    let node = tenant.cluster.nodes[0].addresses;
    tenant.apply(&[
        unaddressed,
        on_port("ids", 1, ids),
        // Of two balancers that are made in the same second, the one whose name sorts first keeps the port.
        on_port("latecomer", 1, json!({})),
        on_port("held", 7, json!({"affinity": {"holdFor": "1m"}})),
        on_port("no-service", 2, of_service("absent")),
        on_port("no-backends", 3, of_service("empty")),
        on_port("one-family", 4, of_service("only-v4")),
        on_port("no-ingress", 5, no_nodes),
        manifests::balancer("no-port", &vips, json!({"ports": [{"port": 6, "backendPort": "absent"}]})),
        manifests::balancer("reserved-address", &pods[0].addresses[..1], json!({})),
        manifests::balancer("reserved-port", &node, json!({"ports": [{"port": 68, "backendPort": "echo"}]})),
    ])
}

/// Returns the outside servers, which must be kept, and a client that has an association with [`MAIN`].
pub fn apply_working_balancers(tenant: &Tenant) -> Result<((EchoServer, [Outside; 2]), SocketAddr)> {
    let hosts = [tenant.cluster.outside_host("alive")?, tenant.cluster.outside_host("silent")?];
    let echo = EchoServer::start(&hosts[0], "alive", PORT)?;
    let [alive, silent] = hosts.each_ref().map(|host| json!({"address": host.addresses[0]}));
    let probed = |servers: Value| {
        let check = json!({"protocol": "Custom", "send": "1", "interval": "500ms", "failureThreshold": 2});
        json!({"backends": {"static": servers}, "healthCheck": check})
    };
    let main = json!({
        "backends": {"static": [{"address": hosts[0].addresses[0], "serverId": 7}]},
        "connectionId": {"dtls": {"length": 4, "serverIdLength": 1}},
        "limits": {"perNode": {"associations": 100}},
    });
    let by_address = json!({
        "affinity": {"by": "Address"},
        "sourceRanges": ["192.0.2.0/24"],
        "ingressNodeSelector": {"matchLabels": {"kubernetes.io/hostname": "node1"}},
    });
    let mut per_packet = probed(json!([silent]));
    per_packet["affinity"] = json!({"by": "None"});
    let learning = tenant.more_vips()[0];
    let snat = json!({"addresses": [format!("{}/32", tenant.more_vips()[0])]});
    let own_ports = json!({
        "ports": [{"port": 7000, "endPort": 7009, "portsPerBackend": 5}],
        "backends": {"static": [{"address": hosts[0].addresses[0], "serverId": 0}]},
    });
    tenant.apply(&[
        balancer(tenant, OWN_PORTS, own_ports),
        balancer(tenant, "snat", json!({"backends": {"static": [alive]}, "snat": snat})),
        manifests::balancer(
            LEARNING,
            &[learning],
            json!({"backends": {"static": [alive]}, "connectionId": {"wireGuard": {}}}),
        ),
        tenant.pool(&tenant.vips, json!({})),
        manifests::balancer(MAIN, &tenant.vips[..1], main),
        balancer(tenant, BY_ADDRESS, by_address),
        balancer(tenant, PER_PACKET, per_packet),
        balancer(tenant, PROBED, probed(json!([alive, silent]))),
        balancer(tenant, "healthy", probed(json!([alive]))),
    ])?;
    tenant.wait_until_ready(MAIN)?;
    tenant.wait_until_ready(OWN_PORTS)?;

    // Only the association is wanted, so nothing waits for an answer.
    let socket = tenant.client.udp_socket((tenant.client.addresses[0], 0).into())?;
    wait_for("an association", || {
        socket.send_to(b"1", (tenant.vips[0], PORT))?;
        let mut kubectl = tenant.cluster.command(program("kubectl-ulb")?);
        let listed =
            tenant.cluster.control.run(kubectl.args(["associations", MAIN, "-n", &tenant.namespace]))?;
        ensure!(!listed.is_empty(), "there is none");
        Ok(())
    })?;
    tenant.wait_until_ready(LEARNING)?;
    wait_for("a learned id", || {
        socket.send_to(&[4; 32], (learning, PORT))?;
        for node in tenant.cluster.nodes.iter().map(|node| node.name()) {
            let rows = tenant.ask_agents(&format!("associations {LEARNING} --node {node}"))?;
            ensure!(rows.iter().any(|row| row["learnedIds"].is_array()), "{node} has none");
        }
        Ok(())
    })?;
    Ok(((echo, hosts), socket.local_addr()?))
}

/// Starts a second operator that may hold a Lease in the tenant's namespace and nothing else. All its watches
/// fail, so it has the series for watch errors. Returns it with its HTTP address on the control host.
pub fn start_operator_without_rights(tenant: &Tenant) -> Result<(Process, SocketAddr)> {
    let (cluster, namespace) = (&tenant.cluster, &tenant.namespace);
    tenant.kubectl("create role leader --verb=get,create,patch --resource=leases")?;
    tenant
        .kubectl(&format!("create rolebinding leader --role=leader --serviceaccount={namespace}:default"))?;
    let mut kubeconfig: Value = serde_json::from_str(&tenant.kubectl("config view --output=json")?)?;
    kubeconfig["users"][0]["user"] = json!({"token": tenant.kubectl("create token default")?.trim()});
    let chart = cluster.get(&format!("/api/v1/namespaces/{ULB_NAMESPACE}/configmaps/ulb-operator"))?;

    let file = |name| cluster.lab().dir().join(format!("{namespace}-{name}"));
    fs::write(file("kubeconfig"), kubeconfig.to_string())?;
    fs::write(file("settings"), chart["data"]["settings.yaml"].as_str().context("no settings")?)?;
    let address = SocketAddr::from(([127, 0, 0, 1], 18080));
    let mut operator = Command::new(program("ulb-operator")?);
    operator.env_clear().env("KUBECONFIG", file("kubeconfig"));
    operator.args(["run", "--namespace", namespace, "--pod-name", "without-rights", "--settings"]);
    operator.arg(file("settings")).arg(format!("--http-port={}", address.port()));
    Ok((cluster.control.spawn(&mut operator)?, address))
}

/// Returns the metrics of a standalone agent in each XDP mode.
pub fn scrape_in_each_xdp_mode(tenant: &Tenant) -> Result<Vec<String>> {
    let scrape = |mode: &str| {
        let host = tenant.cluster.outside_host(&format!("xdp-{mode}"))?;
        let (vip, server) = (host.addresses[0], tenant.client.addresses[0]);
        let flags =
            format!("standalone eth0 -vs {vip} -rs {server} -p {PORT} --http-port 9478 --xdp-mode {mode}");
        let agent = host.spawn(Command::new(program("ulb-agent")?).args(flags.split(' ')))?;
        let ready = wait_for("the standalone agent", || {
            let (status, body) = host.http_get((vip, 9478).into(), "/readyz")?;
            ensure!(status == 200, "{body}");
            Ok(())
        });
        ready.with_context(|| agent.log())?;
        host.metrics_page()
    };
    ["native", "generic", "off"].into_iter().map(scrape).collect()
}
