//! `backends.services`: new clients are split between Services by weight.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use ulb_testbed::cluster::{Fleet, Tenant, manifests, shared};
use ulb_testbed::{Clients, wait_for};

/// A Service, and its pods `NAME-0` and so on. Its port has the Service's own name.
fn track(tenant: &Tenant, name: &str, pods: usize) -> Vec<Value> {
    let mut service = manifests::service(name);
    service["spec"]["selector"]["track"] = json!(name);
    service["spec"]["ports"][0]["name"] = json!(name);
    let pods = (0..pods).zip(tenant.cluster.nodes.iter().cycle()).map(|(number, node)| {
        let mut pod = manifests::pod(&format!("{name}-{number}"), node.name());
        pod["metadata"]["labels"]["track"] = json!(name);
        pod
    });
    pods.chain([service]).collect()
}

fn set_weights(tenant: &Tenant, algorithm: &str, [stable, canary]: [u32; 2]) -> Result<()> {
    let services = json!([{"name": "stable", "weight": stable}, {"name": "canary", "weight": canary}]);
    tenant.apply(&[tenant.balancer(json!({"algorithm": algorithm, "backends": {"services": services}}))])?;
    tenant.wait_until_ready("echo")
}

/// New clients of each VIP, and how many of them each pod gets: first the canary's, then the stable one.
fn new_clients(tenant: &Tenant, count: usize) -> Result<Vec<(Clients, Vec<usize>)>> {
    let ask = |frontend| {
        let clients = Clients::connect(&tenant.client, frontend, count)?;
        let servers = clients.servers()?;
        let pods = (0..9).map(|number| format!("canary-{number}")).chain(["stable-0".to_owned()]);
        Ok((clients, pods.map(|pod| servers.iter().filter(|server| **server == pod).count()).collect()))
    };
    tenant.frontends().into_iter().map(ask).collect()
}

#[test]
fn services_of_one_and_nine_pods_split_new_clients_by_weight_and_a_change_moves_nobody() -> Result<()> {
    shared(|tenant| {
        tenant.apply(&[track(tenant, "stable", 1), track(tenant, "canary", 9)].concat())?;
        tenant.apply(&[manifests::service("echo"), tenant.balancer(json!({"algorithm": "RoundRobin"}))])?;
        let pods = tenant.wait_for_pods(10)?;
        tenant.wait_until_serving("echo", &pods)?;
        let mut fleet = Fleet::start(tenant, 10)?;

        // They stay open, so that no later client gets the port, and with it the association, of an earlier one.
        let mut earlier = Vec::new();
        for (weights, of_each_canary, of_stable) in [([90, 10], 1, 81), ([0, 10], 10, 0), ([90, 0], 0, 90)] {
            set_weights(tenant, "RoundRobin", weights)?;
            let weighted = 9 * of_each_canary.min(1) + of_stable.min(1);
            wait_for_backend_metrics(tenant, 10, weighted)?;
            for (clients, counts) in new_clients(tenant, 90)? {
                assert_eq!((&counts[..9], counts[9]), (&[of_each_canary; 9][..], of_stable), "{weights:?}");
                earlier.push(clients);
            }
            fleet = fleet.check_undisturbed(&format!("the weights {weights:?}"))?;
        }

        set_weights(tenant, "Maglev", [90, 10])?;
        for (_, counts) in new_clients(tenant, 500)? {
            // This is over five standard deviations to each side of 450.
            assert!((410..=485).contains(&counts[9]), "{counts:?}");
        }
        fleet.check_undisturbed("the change to Maglev")?;
        check_what_the_plugin_says(tenant)
    })
}

fn wait_for_backend_metrics(tenant: &Tenant, ready: usize, weighted: usize) -> Result<()> {
    let own = format!("namespace={:?}", tenant.namespace);
    wait_for(&format!("{ready} ready pods, of which {weighted} have a weight"), || {
        for (node, family) in tenant.cluster.nodes.iter().flat_map(|node| [(node, "ipv4"), (node, "ipv6")]) {
            let found = [
                node.metric("ulb_backends", &[&own, family, r#"state="ready""#])? as usize,
                node.metric("ulb_backends_weighted", &[&own, family])? as usize,
            ];
            ensure!(found == [ready, weighted], "{} has {found:?} in {family}", node.name());
        }
        Ok(())
    })
}

fn check_what_the_plugin_says(tenant: &Tenant) -> Result<()> {
    let status = &tenant.ask_agents("status echo")?[0];
    let weights = json!([{"name": "stable", "weight": 90}, {"name": "canary", "weight": 10}]);
    assert_eq!(status["settings"]["services"], weights);
    let backends = status["backends"].as_array().into_iter().flatten();
    let stable = backends.filter(|backend| backend["services"] == json!(["stable"]));
    let percents: Vec<_> =
        stable.map(|it| it["share"].as_f64().map(|share| (100.0 * share).round())).collect();
    assert_eq!(percents, [Some(90.0); 2], "{status}");
    let explained = tenant.ask_agents("explain echo --client 192.0.2.200:9")?[0].to_string();
    let sentences = ["Service stable has the weight 90 of 100", "Service canary has the weight 10 of 100"];
    assert!(sentences.iter().any(|words| explained.contains(words)), "{explained}");
    Ok(())
}
