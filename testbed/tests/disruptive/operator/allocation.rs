//! No address is given twice, and none changes, whatever happens to the operator.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::thread;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use ulb_testbed::cluster::manifests::load_balancer;
use ulb_testbed::cluster::{Layout, Tenant, ULB_NAMESPACE, addresses_of, alone, condition};
use ulb_testbed::{checkout, wait_for};

use super::release::assert_removed;
use super::rival::Rival;
use super::{leader, metrics, total, wait_until_rolled_out};

const SERVICES: usize = 200;
const MAKERS: usize = 4;
const STATUS_WRITES: &str = r#"ulb_operator_writes_total{resource="services"}"#;

fn served(tenant: &Tenant) -> Result<usize> {
    let services = tenant.cluster.list(&tenant.path_of("service/"))?;
    Ok(services.iter().filter(|service| !addresses_of(service).is_empty()).count())
}

/// Makes the Services, calls `midway` among them, and then checks every status that they have ever had.
fn make_at_once(tenant: &Tenant, midway: impl Fn() -> Result<()> + Sync) -> Result<()> {
    let (cluster, path) = (&tenant.cluster, tenant.path_of("service/"));
    let pool = json!({"ranges": [format!("198.18.0.1-198.18.0.{SERVICES}")], "announce": {"mode": "None"}});
    tenant.apply(&[tenant.pool(&[], pool)])?;
    let recording = cluster.record(&path)?;
    let fields =
        json!({"ipFamilyPolicy": "SingleStack", "allocateLoadBalancerNodePorts": false, "selector": null});
    // Later names sort earlier, so two operators with different views would not agree by chance.
    let make = |number| {
        if number == SERVICES / 2 {
            midway()?;
        }
        cluster.send("POST", &path, &load_balancer(&format!("s{}", 999 - number), fields.clone()))
    };
    thread::scope(|scope| {
        let make_share = |first| scope.spawn(move || (first..SERVICES).step_by(MAKERS).try_for_each(make));
        let makers = Vec::from_iter((0..MAKERS).map(make_share));
        makers.into_iter().try_for_each(|maker| maker.join().expect("a maker panicked"))
    })?;
    wait_for("every Service to have an address", || {
        let count = served(tenant)?;
        ensure!(count == SERVICES, "{count} have");
        Ok(())
    })?;

    let mut first_given = BTreeMap::<String, Vec<IpAddr>>::new();
    for service in recording.states()? {
        let (name, addresses) = (service["metadata"]["name"].to_string(), addresses_of(&service));
        if !addresses.is_empty() || first_given.contains_key(&name) {
            assert_eq!(
                *first_given.entry(name.clone()).or_insert_with(|| addresses.clone()),
                addresses,
                "{name}"
            );
        }
    }
    assert_eq!(BTreeSet::from_iter(first_given.values()).len(), SERVICES, "{first_given:?}");
    Ok(())
}

#[test]
fn services_made_at_once_get_lasting_addresses_while_the_operator_is_killed() -> Result<()> {
    alone(&Layout::THREE_NODES, |tenant| {
        let (cluster, operator) = (&tenant.cluster, leader(&tenant.cluster)?);
        let before = total(&metrics(cluster, &operator)?, STATUS_WRITES);
        make_at_once(tenant, || {
            wait_for("the first statuses", || {
                ensure!(total(&metrics(cluster, &operator)?, STATUS_WRITES) > before, "there is none");
                Ok(())
            })?;
            cluster.node_of(&operator)?.kill(&operator)
        })?;
        wait_until_rolled_out(cluster)
    })
}

#[test]
fn services_made_at_once_get_lasting_addresses_while_two_operators_lead() -> Result<()> {
    alone(&Layout::THREE_NODES, |tenant| {
        let (cluster, operator) = (&tenant.cluster, leader(&tenant.cluster)?);
        let before = total(&metrics(cluster, &operator)?, STATUS_WRITES);
        let rival = Rival::start(cluster)?;
        make_at_once(tenant, || Ok(()))?;
        let writes =
            [total(&metrics(cluster, &operator)?, STATUS_WRITES) - before, rival.metric(STATUS_WRITES)?];
        assert!(!writes.contains(&0), "only one operator wrote: {writes:?}");
        rival.stop()
    })
}

#[test]
#[ignore = "slow: make test-slow"]
fn holders_keep_their_addresses_through_an_uninstall_and_the_loss_of_their_pool() -> Result<()> {
    alone(&Layout::THREE_NODES, |tenant| {
        let (cluster, pods) = (&tenant.cluster, tenant.serve_echo(1, json!({}))?);
        let more = tenant.more_vips();
        let mut balancer = tenant.balancer(json!({"addressesFrom": {"pool": {}}}));
        balancer["spec"]["addresses"].take();
        tenant.apply(&[tenant.pool(&more, json!({})), balancer])?;
        tenant.wait_for_addresses("echo", &more)?;

        cluster.helm(&format!("uninstall ulb --namespace {ULB_NAMESPACE}"))?;
        assert_removed(cluster)?;
        tenant.delete(&format!("addresspool/{}", tenant.namespace))?;
        let holders = [("service/echo", tenant.vips), ("echo", more)];
        for (name, _) in holders {
            assert_eq!(*condition(&tenant.object(name)?, "Ready"), Value::Null, "{name}");
        }
        cluster.install_chart(&checkout().join("charts/ulb"), &[])?;
        for (name, addresses) in holders {
            tenant.wait_until_serving(name, &pods)?;
            assert_eq!(addresses_of(&tenant.object(name)?), addresses, "{name}");
        }
        tenant.check_spread_over(&pods)
    })
}
