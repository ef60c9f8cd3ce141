//! `specs.json` and `peers.json` list changes to a base spec. The cluster tests put the same ones to an API server.

#![forbid(unsafe_code)]

use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use ulb_crds::{Invalid, limits, validate, validate_bgp_peer};

const BALANCERS: &str = include_str!("specs.json");
const PEERS: &str = include_str!("peers.json");

type Validate<T> = fn(&T) -> Result<(), Vec<Invalid>>;

fn cases(file: &str, kind: &str) -> Value {
    serde_json::from_str::<Value>(file).unwrap()[kind].take()
}

fn check<T: DeserializeOwned>(file: &str, validate: Validate<T>, change: &Value) -> Result<(), String> {
    let mut spec = cases(file, "base");
    let fields = spec.as_object_mut().unwrap();
    fields.extend(change.as_object().unwrap().clone());
    fields.retain(|_, value| !value.is_null());
    let spec = serde_path_to_error::deserialize(spec).map_err(|error| error.to_string())?;
    validate(&spec).map_err(|found| found.iter().map(|invalid| format!("{invalid}\n")).collect())
}

fn check_cases<T: DeserializeOwned>(file: &str, validate: Validate<T>) {
    for change in cases(file, "accepted").as_array().unwrap() {
        assert_eq!(check(file, validate, change), Ok(()), "{change}");
    }
    for (change, words) in serde_json::from_value::<Vec<(Value, String)>>(cases(file, "refused")).unwrap() {
        let error = check(file, validate, &change).expect_err(&change.to_string());
        assert!(error.contains(&words), "{change}: {words:?} is not in {error}");
    }
}

#[test]
fn good_balancers_are_accepted_and_bad_ones_refused_with_their_cause() {
    check_cases(BALANCERS, validate);
}

#[test]
fn good_peers_are_accepted_and_bad_ones_refused_with_their_cause() {
    check_cases(PEERS, validate_bgp_peer);
}

#[test]
fn each_list_may_reach_its_limit_and_not_pass_it() {
    let list = |length: usize, item: fn(usize) -> Value| Vec::from_iter((1..=length).map(item));
    for extra in [0, 1] {
        let servers = list(limits::STATIC_BACKENDS + extra, |n| json!({"address": format!("fd00::{n}")}));
        for change in [
            json!({"addresses": list(limits::ADDRESSES + extra, |n| json!(format!("10.0.0.{n}")))}),
            json!({"ports": list(limits::PORTS + extra, |n| json!({"port": n}))}),
            json!({"sourceRanges": list(limits::SOURCE_RANGES + extra, |n| json!(format!("fd00:{n}::/32")))}),
            json!({"serverInitiated": {"to": list(limits::TARGET_RANGES + extra, |n| json!(format!("fd00:{n}::/32")))}}),
            json!({"backends": {"static": servers}}),
            json!({"backends": {"services": list(limits::SERVICES + extra, |n| json!({"name": format!("s{n}")}))}}),
            json!({"announce": {"mode": "Bgp", "bgp": {"peers": list(limits::BGP_PEERS + extra, |n| json!(format!("p{n}")))}}}),
            json!({"announce": {"mode": "Bgp", "bgp": {"communities": list(limits::COMMUNITIES + extra, |n| json!(format!("1:{n}")))}}}),
        ] {
            assert_eq!(
                check(BALANCERS, validate, &change).map_err(|error| error.contains("at most")),
                [Ok(()), Err(true)][extra]
            );
        }
    }
}
