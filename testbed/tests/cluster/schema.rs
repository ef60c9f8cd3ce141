//! What the API server itself does with a balancer.

use anyhow::{Result, bail};
use serde_json::{Value, json};
use ulb_testbed::cluster::{Tenant, shared};

/// The same cases that `ulb_crds::validate` is tested with.
fn cases(kind: &str) -> Result<Value> {
    Ok(serde_json::from_str::<Value>(include_str!("../../../crds/tests/specs.json"))?[kind].take())
}

/// Offers the base spec, so changed, and returns what would be stored. Nothing is.
fn offer(tenant: &Tenant, change: &Value) -> Result<Value> {
    let mut spec = cases("base")?;
    for (field, value) in change.as_object().into_iter().flatten() {
        spec[field] = value.clone();
    }
    let mut object = tenant.balancer(json!({}));
    object["spec"] = spec;
    let path = format!("/apis/ulb.dev/v1alpha1/namespaces/{}/udpbalancers", tenant.namespace);
    tenant.cluster.exchange("POST", &format!("{path}?dryRun=All&fieldValidation=Strict"), &object)
}

#[test]
fn good_specs_are_accepted_and_get_their_defaults() -> Result<()> {
    shared(|tenant| {
        for change in serde_json::from_value::<Vec<Value>>(cases("accepted")?)? {
            offer(tenant, &change)?;
        }
        let spec = &offer(tenant, &json!({}))?["spec"];
        assert_eq!([&spec["algorithm"], &spec["affinity"]["by"]], ["Maglev", "AddressAndPort"]);
        Ok(())
    })
}

#[test]
fn bad_specs_are_refused_with_their_cause() -> Result<()> {
    shared(|tenant| {
        for (change, words) in serde_json::from_value::<Vec<(Value, String)>>(cases("refused")?)? {
            let Err(error) = offer(tenant, &change) else { bail!("{change} was accepted") };
            assert!(error.to_string().contains(&words), "{change}: {words:?} is not in {error}");
        }
        Ok(())
    })
}

#[test]
fn the_largest_spec_fits_the_rules_budget_and_a_larger_one_is_refused() -> Result<()> {
    let list = |length: usize, item: fn(usize) -> Value| Vec::from_iter((1..=length).map(item));
    let spec = |extra: usize| {
        json!({
            "addresses": list(16 + extra, |n| json!(format!("2001:db8::{n}"))),
            "ports": list(64 + extra, |n| json!({"port": n, "name": format!("p{n}"), "backendPort": n})),
            "sourceRanges": list(1024 + extra, |n| json!(format!("fd00:{n}::/32"))),
            "backends": {"static": list(1024 + extra, |n| json!({"address": format!("fd00::{n}")}))},
        })
    };
    shared(|tenant| {
        offer(tenant, &spec(0))?;
        let Err(error) = offer(tenant, &spec(1)) else { bail!("it was accepted") };
        assert_eq!(error.to_string().matches("Too many").count(), 4, "{error}");
        Ok(())
    })
}

#[test]
fn kubectl_explains_the_fields_and_lists_what_matters() -> Result<()> {
    shared(|tenant| {
        let backends = json!({"static": [{"address": "192.0.2.1"}]});
        tenant.apply(&[tenant.balancer(json!({"addresses": [tenant.vips[0]], "backends": backends}))])?;
        tenant.wait_until_ready("echo")?;
        let table = tenant.kubectl("get ulb")?.split_whitespace().collect::<Vec<_>>().join(" ");
        let expected = format!(
            "NAME ADDRESSES PORTS BACKENDS NODES READY REASON AGE echo {} 5683 1/1 2/2 True Ready",
            tenant.vips[0]
        );
        assert!(table.starts_with(&expected), "{table}");
        let help = tenant.kubectl("explain ulb.spec.ports.backendPort")?;
        assert!(help.contains("by name or number"), "{help}");
        Ok(())
    })
}
