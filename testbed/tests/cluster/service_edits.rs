//! Edits that take a balancer's pods off its list for a while, although they never stop.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use ulb_testbed::cluster::{Fleet, PORT, Pod, Tenant, manifests, shared};
use ulb_testbed::wait_for;

fn balancer(tenant: &Tenant, mut fields: Value) -> Value {
    fields["algorithm"] = json!("RoundRobin");
    tenant.balancer(fields)
}

/// Gives the Service UDP ports with these names. The first is the balancer's. Waits until the config and the
/// slices both have the change.
fn name_ports(tenant: &Tenant, names: &[&str]) -> Result<()> {
    let port =
        |(name, number)| json!({"name": name, "protocol": "UDP", "port": number, "targetPort": "echo"});
    let patch = json!({"spec": {"ports": Vec::from_iter(names.iter().zip(PORT..).map(port))}});
    tenant.kubectl(&format!("patch service echo --type=merge --patch={patch}"))?;
    wait_for("the slices and the config to have the name", || {
        let (cluster, namespace) = (&tenant.cluster, &tenant.namespace);
        for slice in
            cluster.list(&format!("/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices"))?
        {
            let mut ports = slice["ports"].as_array().into_iter().flatten();
            ensure!(ports.any(|port| port["name"] == names[0]), "there is {slice}");
        }
        let configs = cluster.list("/api/v1/namespaces/ulb-system/configmaps")?;
        let mut configs = configs
            .iter()
            .filter_map(|map| serde_json::from_str::<Value>(map["data"]["config.json"].as_str()?).ok());
        ensure!(configs.any(|it| it["namespace"] == **namespace && it["ports"][0]["target"]["slicePort"] == names[0]));
        Ok(())
    })?;
    tenant.wait_until_ready("echo")
}

#[test]
fn renaming_the_services_port_or_adding_one_loses_nothing_and_moves_nobody() -> Result<()> {
    shared(|tenant| {
        tenant.balance_echo(4, json!({"algorithm": "RoundRobin"}))?;
        let mut fleet = Fleet::start(tenant, 12)?;
        for names in [&["renamed"][..], &[""], &["first", "second"], &["echo"]] {
            name_ports(tenant, names)?;
            fleet = fleet.check_undisturbed(&format!("naming the ports {names:?}"))?;
        }
        Ok(())
    })
}

fn wait_until_remembered(tenant: &Tenant, pods: &[Pod]) -> Result<()> {
    wait_for("the nodes to stop sending to the pods", || {
        for node in &tenant.cluster.nodes {
            let absent = node.backends_in_state(&tenant.namespace, "absent")?;
            ensure!(absent == 2 * pods.len(), "{} has {absent} absent", node.name());
        }
        Ok(())
    })
}

#[test]
fn a_mistake_that_leaves_no_backend_moves_nobody_once_it_is_mended() -> Result<()> {
    shared(|tenant| {
        let pods = tenant.balance_echo(4, json!({"algorithm": "RoundRobin"}))?;
        let mut fleet = Fleet::start(tenant, 12)?;
        let mut misselecting = manifests::service("echo");
        misselecting["spec"]["selector"]["app"] = json!("ecko");
        let mistakes: [(&str, &dyn Fn() -> Result<()>); 4] = [
            ("a mistyped Service", &|| {
                tenant.apply(&[balancer(tenant, json!({"backends": {"service": {"name": "ecko"}}}))])
            }),
            ("a mistyped port", &|| {
                tenant.apply(&[balancer(tenant, json!({"ports": [{"port": PORT, "backendPort": "ecko"}]}))])
            }),
            ("a mistyped selector", &|| tenant.apply(std::slice::from_ref(&misselecting))),
            ("a deleted Service", &|| tenant.kubectl("delete service echo").map(drop)),
        ];
        for (mistake, make) in mistakes {
            make()?;
            wait_until_remembered(tenant, &pods)?;
            tenant.apply(&[manifests::service("echo"), balancer(tenant, json!({}))])?;
            tenant.wait_until_serving("echo", &pods)?;
            fleet = fleet.check_unmoved(mistake)?;
        }

        // These clients are silent, since an answer that is on its way as the addresses go has no VIP to leave from.
        let clients = tenant.clients(12)?;
        let servers = clients.servers_in_random_order()?;
        drop(fleet);
        tenant.apply(&[balancer(
            tenant,
            json!({"addresses": null, "addressesFrom": {"service": {"name": "ecko"}}}),
        )])?;
        tenant.wait_for_condition("echo", "Ready", "NoAddresses")?;
        tenant.wait_for_condition("echo", "Programmed", "True")?;
        tenant.apply(&[balancer(tenant, json!({}))])?;
        tenant.wait_until_serving("echo", &pods)?;
        assert_eq!(clients.servers_in_random_order()?, servers, "after a time without addresses");
        Ok(())
    })
}
