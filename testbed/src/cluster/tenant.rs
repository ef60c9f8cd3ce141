//! One test's part of a cluster.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::{
    Addresses, Cluster, ExpectedHomes, Network, Outside, Pod, addresses_of, condition, manifests, vips,
};
use crate::{Client, Clients, Host, wait_for};

/// The port of the echo pods, of their Service and of the balancer.
pub const PORT: u16 = 5683;

/// A namespace, a VIP of each family and a client host that no other test uses.
pub struct Tenant {
    pub namespace: String,
    pub vips: Addresses,
    /// Reaches the VIPs and the ClusterIPs through node1, until it is told otherwise.
    pub client: Outside,
    pub cluster: Arc<Cluster>,
    discards_cluster: bool,
}

impl Tenant {
    pub(super) fn create(cluster: Arc<Cluster>) -> Result<Self> {
        let number = next_number();
        let namespace = format!("test-{number}");
        cluster.apply_object("", &manifests::namespace(&namespace))?;
        wait_for("the namespace to take pods", || {
            cluster.get(&format!("/api/v1/namespaces/{namespace}/serviceaccounts/default"))
        })?;
        let client = cluster.outside_host(&format!("client{number}"))?;
        if cluster.layout.network == Network::Segment {
            client.route_through(&cluster.nodes[0])?;
        }
        Ok(Self { namespace, vips: vips(number), client, cluster, discards_cluster: false })
    }

    /// Runs a test, shows the cluster's state if it fails or panics, and starts to empty the namespace.
    pub(super) fn run(&mut self, test: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| test(self)));
        if !matches!(outcome, Ok(Ok(()))) {
            for arguments in ["get pods --output wide", "describe udpbalancers,services"] {
                eprintln!("{}", self.kubectl(arguments).unwrap_or_else(|error| format!("{error:#}")));
            }
            eprintln!("{}", self.cluster.ulb_logs());
        }
        let outcome = outcome.map(|result| result.with_context(|| self.losses()));
        let deleted =
            self.cluster.send("DELETE", &format!("/api/v1/namespaces/{}", self.namespace), &Value::Null);
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        if self.discards_cluster { Ok(()) } else { deleted }
    }

    /// What the agents have counted of packets that they lost, for this namespace or for none.
    fn losses(&self) -> String {
        let own = [&self.namespace, ""].map(|namespace| format!("namespace={namespace:?}"));
        let mut losses = Vec::new();
        for node in &self.cluster.nodes {
            let page = node.metrics_page().unwrap_or_default();
            let lost = page.lines().filter(|line| {
                ["ulb_dropped_packets_total", "ulb_untranslated"].iter().any(|name| line.starts_with(name))
                    && own.iter().any(|label| line.contains(label))
                    && !line.ends_with(" 0")
            });
            losses.extend(lost.map(|line| format!("{}: {line}", node.name())));
        }
        format!("the test failed, and ulb counts these losses: [{}]", losses.join(", "))
    }

    /// Returns the cluster, if another test can use it.
    pub(super) fn release_cluster(self) -> Result<Option<Arc<Cluster>>> {
        if self.discards_cluster {
            return Ok(None);
        }
        // The namespace's controller would wait five seconds before it deleted the balancers.
        self.cluster.send("DELETE", &self.path_of(""), &Value::Null)?;
        self.remove_services_and_pools()?;
        wait_for("the test's balancers to go", || {
            let left = self.cluster.list(&self.path_of(""))?;
            ensure!(left.is_empty(), "there are {left:?}");
            Ok(())
        })?;
        self.cluster.wait_for_ready_nodes()?;
        self.cluster
            .wait_for_agents()
            .context("the test left ulb broken: repair it, or call `discard_cluster`")?;
        Ok(Some(self.cluster))
    }

    /// Says that no later test may use this cluster. It costs the start of another.
    pub fn discard_cluster(&mut self) {
        self.discards_cluster = true;
    }

    /// The cluster, for cutting a node's power in a test that runs [`alone`](super::alone).
    pub fn cluster_mut(&mut self) -> Result<&mut Cluster> {
        Arc::get_mut(&mut self.cluster).context("the cluster is shared")
    }

    /// Another VIP of each family, which no other test uses.
    pub fn more_vips(&self) -> Addresses {
        vips(next_number())
    }

    /// The VIPs, with [`PORT`].
    pub fn frontends(&self) -> [SocketAddr; 2] {
        self.vips.map(|vip| SocketAddr::new(vip, PORT))
    }

    /// New clients of the [`frontends`](Self::frontends): `each` of IPv4, then as many of IPv6.
    pub fn clients(&self, each: usize) -> Result<Clients> {
        self.clients_on(&self.client, each)
    }

    pub fn clients_on(&self, host: &Host, each: usize) -> Result<Clients> {
        let [v4, v6] = self.frontends().map(|frontend| Clients::connect(host, frontend, each));
        Ok(v4?.into_iter().chain(v6?).collect())
    }

    /// Runs kubectl in the namespace, with arguments split at white space.
    pub fn kubectl(&self, arguments: &str) -> Result<String> {
        self.cluster.kubectl(&format!("--namespace {} {arguments}", self.namespace))
    }

    /// Runs `kubectl-ulb` in the namespace, and returns the objects that it prints.
    pub fn ask_agents(&self, arguments: &str) -> Result<Vec<Value>> {
        let mut plugin = self.cluster.command(crate::program("kubectl-ulb")?);
        plugin.args(arguments.split_whitespace()).args(["-n", &self.namespace, "-o", "json"]);
        let printed = self.cluster.control.run(&mut plugin)?;
        Ok(serde_json::Deserializer::from_str(&printed).into_iter().collect::<Result<_, _>>()?)
    }

    pub fn apply(&self, objects: &[Value]) -> Result<()> {
        objects.iter().try_for_each(|object| self.cluster.apply_object(&self.namespace, object))
    }

    /// The balancer `echo`, from the VIPs to the Service `echo`. `fields` replace those of its spec.
    pub fn balancer(&self, fields: Value) -> Value {
        manifests::balancer("echo", &self.vips, fields)
    }

    /// Makes a Deployment, a Service and a [`balancer`](Self::balancer), all named `echo`, and
    /// returns the pods once no packet for them may be lost.
    pub fn balance_echo(&self, replicas: usize, fields: Value) -> Result<Vec<Pod>> {
        self.apply(&[manifests::deployment(replicas), manifests::service("echo"), self.balancer(fields)])?;
        let pods = self.wait_for_pods(replicas)?;
        self.wait_until_serving("echo", &pods)?;
        Ok(pods)
    }

    /// Waits until the balancer is `Ready`, has these pods as its backends on every node, and has its homes.
    pub fn wait_until_serving(&self, balancer: &str, pods: &[Pod]) -> Result<()> {
        self.wait_for_homes(balancer)?;
        self.cluster.wait_for_backends(&self.namespace, balancer, pods)
    }

    /// Waits until the balancer is `Ready`, and the nodes agree on its homes.
    pub fn wait_for_homes(&self, balancer: &str) -> Result<()> {
        self.wait_until_ready(balancer)?;
        let object = self.object(balancer)?;
        let expected = match object["spec"]["announce"]["mode"].as_str() {
            Some("None" | "Bgp" | "Route") => ExpectedHomes::AllNodes,
            _ => ExpectedHomes::Announcer,
        };
        let vips = addresses_of(&object);
        match (self.cluster.layout.release, expected) {
            (None, _) => self.cluster.wait_for_homes(&vips, expected),
            // A release's pinned maps need not have this checkout's layout.
            (Some(_), ExpectedHomes::Announcer) => {
                self.cluster.wait_until_explained_home_announces(&self.namespace, balancer)
            }
            (Some(release), _) => bail!("{release} does not list a balancer's homes"),
        }
    }

    /// Waits until there are exactly `count` echo pods, all ready.
    pub fn wait_for_pods(&self, count: usize) -> Result<Vec<Pod>> {
        self.cluster.wait_for_pods(&self.namespace, "app=echo", count)
    }

    pub fn wait_until_ready(&self, balancer: &str) -> Result<()> {
        self.wait_for_condition(balancer, "Ready", "True").map(drop)
    }

    /// Waits until a condition of the balancer's current generation has this status or this reason.
    pub fn wait_for_condition(&self, balancer: &str, kind: &str, wanted: &str) -> Result<Value> {
        wait_for(&format!("{kind} of {balancer} to be {wanted}"), || {
            let object = self.object(balancer)?;
            let found = condition(&object, kind);
            // A Service has no generation.
            let generation = &object["metadata"]["generation"];
            let current = generation.is_null() || found["observedGeneration"] == *generation;
            ensure!(current && (found["status"] == wanted || found["reason"] == wanted), "it is {found}");
            Ok(found.clone())
        })
    }

    /// Probes until new clients of both families are spread over exactly these pods, through every node.
    /// It is for backends that stay in the balancer but take no new clients, as in a drain.
    pub fn wait_until_picked(&self, pods: &[Pod]) -> Result<()> {
        let wanted: BTreeSet<_> = pods.iter().map(|pod| pod.name.clone()).collect();
        // Its own host, so that no later client gets a probe's port and with it an association.
        let prober = self.cluster.outside_host("prober")?;
        for node in &self.cluster.nodes {
            prober.route_through(node)?;
            for frontend in self.frontends() {
                let server_of = |client: &Client| {
                    Ok(client.try_ask(Duration::from_secs(1))?.context("a client got no answer")?.server)
                };
                wait_for(&format!("{frontend} on {} to pick {wanted:?}", node.name()), || {
                    let probes = Clients::connect(&prober, frontend, 12 * pods.len())?;
                    let picked = probes.iter().map(server_of).collect::<Result<BTreeSet<_>>>()?;
                    ensure!(picked == wanted, "it picks {picked:?}");
                    Ok(())
                })?;
            }
        }
        Ok(())
    }

    /// Sends once from new clients of both families, through every node. They must reach exactly these pods.
    pub fn check_spread_over(&self, pods: &[Pod]) -> Result<()> {
        let wanted: BTreeSet<_> = pods.iter().map(|pod| pod.name.clone()).collect();
        let host = self.cluster.outside_host("checker")?;
        for node in &self.cluster.nodes {
            host.route_through(node)?;
            for frontend in self.frontends() {
                // By chance, a hash misses one of the pods less than once in a million runs.
                let reached =
                    BTreeSet::from_iter(Clients::connect(&host, frontend, 16 * pods.len())?.servers()?);
                ensure!(reached == wanted, "{frontend} on {} leads to {reached:?}", node.name());
            }
        }
        Ok(())
    }

    /// The object behind a balancer's name, as in [`path_of`](Self::path_of).
    pub fn object(&self, balancer: &str) -> Result<Value> {
        self.cluster.get(&self.path_of(balancer))
    }

    pub fn delete(&self, balancer: &str) -> Result<()> {
        self.cluster.send("DELETE", &self.path_of(balancer), &Value::Null)
    }

    /// The API's path of the UdpBalancer `NAME`, or of another kind's, such as `service/NAME`. With an empty name it
    /// is that of their list.
    pub fn path_of(&self, balancer: &str) -> String {
        let namespace = &self.namespace;
        let path = match balancer.split_once('/') {
            Some(("service", name)) => format!("/api/v1/namespaces/{namespace}/services/{name}"),
            Some(("gatewayclass", name)) => format!("{}/gatewayclasses/{name}", super::gateway_api::API),
            Some((kind @ ("gateway" | "referencegrant" | "udproute"), name)) => {
                format!("{}/namespaces/{namespace}/{kind}s/{name}", super::gateway_api::API)
            }
            Some(("addresspool", name)) => format!("{}/{name}", super::POOLS),
            _ => format!("/apis/ulb.dev/v1alpha1/namespaces/{namespace}/udpbalancers/{balancer}"),
        };
        path.trim_end_matches('/').to_owned()
    }
}

/// The numbers below 32 are left to the examples.
fn next_number() -> u8 {
    static NEXT: AtomicU8 = AtomicU8::new(32);
    let number = NEXT.fetch_add(1, Ordering::Relaxed);
    assert!((32..255).contains(&number), "this test program has used up the lab's VIPs");
    number
}
