//! Upgrading from each release in `testbed/releases.txt`, one agent at a time.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use ulb_testbed::cluster::{
    Cluster, Layout, OPERATORS, Outside, PORT, Pod, Tenant, ULB_IMAGE, ULB_NAMESPACE, alone, manifests,
    releases,
};
use ulb_testbed::{Clients, wait_for, wait_until};

use super::{NODES, announced_echo, finish, keep_sending, round_robin, undisturbed, wait_until_client_uses};

/// The node whose agent is upgraded first.
const NEW: usize = 0;
/// A node whose agent is still the release's then.
const OLD: usize = 1;

#[test]
#[ignore = "slow: make test-slow"]
fn agents_of_a_release_and_of_this_checkout_work_together_and_no_client_moves() -> Result<()> {
    releases().try_for_each(|release| {
        alone(&Layout { release: Some(release), ..Layout::THREE_NODES }, upgrade)
            .with_context(|| format!("upgrade from {release}"))
    })
}

fn upgrade(tenant: &mut Tenant) -> Result<()> {
    tenant.discard_cluster();
    let (tenant, cluster) = (&*tenant, &*tenant.cluster);
    let pods = announced_echo(tenant, json!({}))?;
    // The first node announces, so that its agent is replaced while it has that role.
    cluster.make_announcer(&tenant.namespace, NEW)?;
    cluster.cordon(|_| false)?;
    tenant.wait_for_homes("echo")?;
    let unreplicated = unreplicated_clients(tenant, &pods)?;
    let mut cohorts = vec![Cohort::through_each_node(tenant)?];

    let traffic = keep_sending(tenant.clients(7)?)?;
    upgrade_all_but_the_agents(cluster)?;
    replace_agent(cluster, NEW)?;
    let (clients, _) = finish(traffic, "the first agent's upgrade", undisturbed)?.stop()?;
    unreplicated.check_unmoved(cluster, NEW).context("the clients that only the pinned maps had")?;
    // The release's agents would leave the header out.
    tenant.apply(&[manifests::balancer("newer", &tenant.more_vips(), json!({"proxyProtocol": "V2"}))])?;
    tenant.wait_for_condition("newer", "Accepted", "AgentsTooOld")?;

    for (home, successor) in [(NEW, OLD), (OLD, NEW)] {
        cluster.make_announcer(&tenant.namespace, home)?;
        tenant.wait_for_homes("echo")?;
        cohorts.push(Cohort::through_each_node(tenant)?);
        fail_over(tenant, &pods, &cohorts, [home, successor])
            .with_context(|| format!("a failover from node{} to node{}", home + 1, successor + 1))?;
        check_through_each_node(cluster, &cohorts)?;
    }
    for node in 0..NODES {
        ensure!((cluster.agent_on(node)?.image == ULB_IMAGE) == (node == NEW), "the rollout was not held");
        let failures = cluster.nodes[node].metric("ulb_peer_refusals_total", &[])?;
        ensure!(failures == 0.0, "node{} has turned {failures} connections down", node + 1);
    }

    wait_until_client_uses(tenant, cluster.wait_for_announcer(&tenant.namespace, |_| true)?)?;
    let traffic = keep_sending(clients)?;
    (0..NODES).filter(|node| *node != NEW).try_for_each(|node| replace_agent(cluster, node))?;
    finish(traffic, "the other agents' upgrade", undisturbed)?;
    tenant.wait_until_ready("newer")?;
    unreplicated.check_unmoved(cluster, NEW)?;
    check_through_each_node(cluster, &cohorts)
}

/// Clients that are silent between checks, and the pods that they got.
struct Cohort {
    host: Outside,
    clients: Clients,
    servers: Vec<String>,
}

impl Cohort {
    /// A third of the clients first send through each node, so the other nodes hand them off to the home,
    /// and the home hands them off to pods on the other nodes.
    fn through_each_node(tenant: &Tenant) -> Result<Self> {
        let host = tenant.cluster.outside_host("cohort")?;
        let (mut clients, mut servers) = (Vec::new(), Vec::new());
        for node in &tenant.cluster.nodes {
            host.route_through(node)?;
            let new = tenant.clients_on(&host, 2 * NODES)?;
            let picked = new.servers_in_random_order()?;
            ensure!(Clients::shares(&picked).len() == NODES, "through {}: {picked:?}", node.name());
            clients.extend(new);
            servers.extend(picked);
        }
        Ok(Self { host, clients: clients.into_iter().collect(), servers })
    }

    fn check_unmoved(&self, cluster: &Cluster, ingress: usize) -> Result<()> {
        self.host.route_through(&cluster.nodes[ingress])?;
        let servers = self.clients.servers_in_random_order()?;
        ensure!(
            servers == self.servers,
            "through node{}, {:?} became {servers:?}",
            ingress + 1,
            self.servers
        );
        Ok(())
    }
}

fn check_through_each_node(cluster: &Cluster, cohorts: &[Cohort]) -> Result<()> {
    (0..NODES).try_for_each(|node| cohorts.iter().try_for_each(|cohort| cohort.check_unmoved(cluster, node)))
}

/// Clients of a second balancer, whose only candidate is [`NEW`]. No peer could give their associations back.
fn unreplicated_clients(tenant: &Tenant, pods: &[Pod]) -> Result<Cohort> {
    let (cluster, vips) = (&tenant.cluster, tenant.more_vips());
    let node = &cluster.nodes[NEW];
    let selector = json!({"matchLabels": {"kubernetes.io/hostname": node.name()}});
    let fields = round_robin(json!({"ingressNodeSelector": selector, "announce": {"mode": "None"}}));
    tenant.apply(&[manifests::balancer("single", &vips, fields)])?;
    tenant.wait_until_ready("single")?;
    cluster.wait_for_backends(&tenant.namespace, "single", pods)?;

    let host = cluster.outside_host("single")?;
    host.route_through(node)?;
    let [v4, v6] = vips.map(|vip| Clients::connect(&host, (vip, PORT).into(), 5 * NODES));
    let clients: Clients = v4?.into_iter().chain(v6?).collect();
    Ok(Cohort { servers: clients.servers_in_random_order()?, host, clients })
}

/// Cuts the home's link. The successor must notice by the missing heartbeats, and serve from its own copies.
fn fail_over(tenant: &Tenant, pods: &[Pod], cohorts: &[Cohort], [home, successor]: [usize; 2]) -> Result<()> {
    let cluster = &tenant.cluster;
    cluster.cordon(|node| node != home && node != successor)?;
    let labels = [&format!("namespace={:?}", tenant.namespace), r#"balancer="echo""#];
    cluster.wait_for_copies(&labels)?;

    cluster.nodes[home].port.set("down")?;
    cluster.wait_for_announcer(&tenant.namespace, |node| node == successor)?;
    let unreachable =
        pods.iter().find(|pod| pod.node == cluster.nodes[home].name()).context("it has no pod")?;
    for Cohort { host, clients, servers } in cohorts {
        host.route_through(&cluster.nodes[successor])?;
        // They got their pods in a random order, so this order is another.
        for (client, server) in clients.iter().zip(servers).filter(|(_, server)| **server != unreachable.name)
        {
            ensure!(client.server()? == *server, "{} has left {server}", client.address());
        }
    }

    cluster.nodes[home].port.set("up")?;
    cluster.wait_until_in_step(NODES)?;
    cluster.cordon(|_| false)?;
    tenant.wait_for_homes("echo")?;
    for node in &cluster.nodes {
        for Cohort { host, .. } in cohorts {
            host.route_through(node)?;
            tenant.clients_on(host, NODES)?.wait_until_answered()?;
        }
    }
    Ok(())
}

/// Upgrades the chart and the operator, and holds the agents' rollout.
fn upgrade_all_but_the_agents(cluster: &Cluster) -> Result<()> {
    const CONTROLLER: &str = "system:serviceaccount:kube-system:daemon-set-controller";
    let object = |kind: &str, spec: Value| {
        json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind,
            "metadata": {"name": "hold-rollout"}, "spec": spec})
    };
    let deletions =
        json!({"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["DELETE"]});
    let policy = json!({
        "matchConstraints": {"resourceRules": [deletions]},
        "validations": [{"expression": format!("request.userInfo.username != '{CONTROLLER}'")}],
    });
    let binding = json!({"policyName": "hold-rollout", "validationActions": ["Deny"]});
    cluster.apply_object("", &object("ValidatingAdmissionPolicy", policy))?;
    cluster.apply_object("", &object("ValidatingAdmissionPolicyBinding", binding))?;
    let agent = cluster.agent_on(NEW)?.name;
    wait_until("the policy to be in force", || {
        let trial =
            format!("--namespace {ULB_NAMESPACE} delete pod {agent} --dry-run=server --as {CONTROLLER}");
        Ok(cluster
            .kubectl(&trial)
            .is_err_and(|error| error.to_string().contains("ValidatingAdmissionPolicy")))
    })?;

    cluster.install_ulb(&["image.tag="])?;
    wait_for("the new operator to update the agents' DaemonSet", || {
        let operators = cluster.pods(ULB_NAMESPACE, OPERATORS)?;
        ensure!(operators.iter().all(|pod| pod.image == ULB_IMAGE), "there are {operators:?}");
        let set = cluster.get(&format!("/apis/apps/v1/namespaces/{ULB_NAMESPACE}/daemonsets/ulb-agent"))?;
        let image = &set["spec"]["template"]["spec"]["containers"][0]["image"];
        let is_seen = set["status"]["observedGeneration"] == set["metadata"]["generation"];
        ensure!(image == ULB_IMAGE && is_seen, "it has {image}");
        Ok(())
    })
}

/// Deletes a node's agent as the rollout would, and waits until the new one has caught up.
fn replace_agent(cluster: &Cluster, node: usize) -> Result<()> {
    let old = cluster.agent_on(node)?;
    cluster.send("DELETE", &format!("/api/v1/namespaces/{ULB_NAMESPACE}/pods/{}", old.name), &Value::Null)?;
    wait_for("the new agent", || {
        let agent = cluster.agent_on(node)?;
        ensure!(agent.image == ULB_IMAGE && agent.ready, "there is {agent:?}");
        Ok(())
    })?;
    cluster.wait_until_in_step(NODES)
}
