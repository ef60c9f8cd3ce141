//! What the API server itself does with a balancer or a BGP peer.

use anyhow::{Result, bail};
use serde_json::{Value, json};
use ulb_testbed::cluster::{BGP_PEERS, Edge, Tenant, shared};

#[derive(Clone, Copy)]
enum Kind {
    Balancer,
    Peer,
}

impl Kind {
    /// The same cases that `ulb_crds` tests its own checks with.
    fn cases(self, list: &str) -> Result<Value> {
        let file = match self {
            Self::Balancer => include_str!("../../../crds/tests/specs.json"),
            Self::Peer => include_str!("../../../crds/tests/peers.json"),
        };
        Ok(serde_json::from_str::<Value>(file)?[list].take())
    }

    /// Offers the base spec, so changed, and returns what would be stored. Nothing is.
    fn offer(self, tenant: &Tenant, change: &Value) -> Result<Value> {
        let mut spec = self.cases("base")?;
        for (field, value) in change.as_object().into_iter().flatten() {
            spec[field] = value.clone();
        }
        let (mut object, path) = match self {
            Self::Balancer => (tenant.balancer(json!({})), tenant.path_of("")),
            Self::Peer => (Edge::peer(json!({})), BGP_PEERS.into()),
        };
        object["spec"] = spec;
        tenant.cluster.exchange("POST", &format!("{path}?dryRun=All&fieldValidation=Strict"), &object)
    }
}

#[test]
fn good_specs_are_accepted_and_get_their_defaults() -> Result<()> {
    shared(|tenant| {
        for kind in [Kind::Balancer, Kind::Peer] {
            for change in serde_json::from_value::<Vec<Value>>(kind.cases("accepted")?)? {
                kind.offer(tenant, &change)?;
            }
        }
        let spec = &Kind::Balancer.offer(tenant, &json!({}))?["spec"];
        assert_eq!([&spec["algorithm"], &spec["affinity"]["by"]], ["Maglev", "AddressAndPort"]);
        let spec = &Kind::Peer.offer(tenant, &json!({"bfd": {}}))?["spec"];
        assert_eq!(
            [&spec["holdTime"], &spec["restartTime"], &spec["bfd"]["interval"]],
            ["9s", "30s", "100ms"]
        );
        Ok(())
    })
}

#[test]
fn bad_specs_are_refused_with_their_cause() -> Result<()> {
    shared(|tenant| {
        for kind in [Kind::Balancer, Kind::Peer] {
            for (change, words) in serde_json::from_value::<Vec<(Value, String)>>(kind.cases("refused")?)? {
                let Err(error) = kind.offer(tenant, &change) else { bail!("{change} was accepted") };
                assert!(error.to_string().contains(&words), "{change}: {words:?} is not in {error}");
            }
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
        Kind::Balancer.offer(tenant, &spec(0))?;
        let Err(error) = Kind::Balancer.offer(tenant, &spec(1)) else { bail!("it was accepted") };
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
