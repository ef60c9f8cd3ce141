//! The public names that can be read without a cluster.

#![forbid(unsafe_code)]

mod config;
mod flags;

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use strum::VariantArray;
use ulb_crds::{FaultReason, condition, gateway};
use ulb_public_names::{Names, check, fields, listed};
use ulb_testbed::{checkout, program};

/// What one of the workspace's programs prints.
fn output(name: &str, arguments: &[&str]) -> Result<String> {
    let run = Command::new(program(name)?).args(arguments).env_clear().output()?;
    ensure!(run.status.success(), "{name} {arguments:?}: {}", String::from_utf8_lossy(&run.stderr));
    Ok(String::from_utf8(run.stdout)?)
}

#[test]
fn the_crds_have_their_public_names() -> Result<()> {
    check("crd", &(&(&names_of_crd("crd")? | &names_of_crd("pool-crd")?) | &names_of_crd("peer-crd")?))
}

fn names_of_crd(which: &str) -> Result<Names> {
    let crd: Value = serde_saphyr::from_str(&output("ulb-crdgen", &[which])?)?;
    let items = |list: &Value| list.as_array().cloned().unwrap_or_default();
    let resource = crd["metadata"]["name"].as_str().context("the CRD has no name")?;
    let mut names = Names::new();
    for (key, value) in crd["spec"]["names"].as_object().context("the CRD has no names")? {
        let values = value.as_array().cloned().unwrap_or_else(|| vec![value.clone()]);
        names.extend(values.iter().map(|value| format!("{resource} {key} {value}")));
    }
    for version in items(&crd["spec"]["versions"]) {
        let prefix = format!("{resource}/{} ", version["name"].as_str().context("a version has no name")?);
        names.extend(fields(&prefix, &version["schema"]["openAPIV3Schema"]));
        let columns = items(&version["additionalPrinterColumns"]);
        names.extend(columns.iter().map(|column| format!("{prefix}column {}", column["name"])));
    }
    Ok(names)
}

#[test]
fn the_chart_has_its_public_names() -> Result<()> {
    let read = |file: &str| fs::read_to_string(checkout().join("charts/ulb").join(file));
    let mut names = fields("schema ", &serde_json::from_str(&read("values.schema.json")?)?);
    let values: Value = serde_saphyr::from_str(&read("values.yaml")?)?;
    // Deeper keys in values.yaml are mostly Kubernetes' own. The schema has those that are ulb's.
    for (section, value) in values.as_object().context("values.yaml is no map")? {
        names.insert(format!("values .{section}"));
        let keys = value.as_object().into_iter().flat_map(|keys| keys.keys());
        names.extend(keys.map(|key| format!("values .{section}.{key}")));
    }
    check("chart", &names)
}

#[test]
fn the_alerts_have_their_public_names() -> Result<()> {
    let rules: Value =
        serde_saphyr::from_str(&fs::read_to_string(checkout().join("charts/ulb/files/alerts.yaml"))?)?;
    let groups = rules["groups"].as_array().context("alerts.yaml has no groups")?;
    let rules = groups.iter().flat_map(|group| group["rules"].as_array()).flatten();
    check("alerts", &rules.filter_map(|rule| rule["alert"].as_str()).map(str::to_owned).collect())
}

#[test]
fn the_gateway_api_has_its_public_names() -> Result<()> {
    let reasons = gateway::Reason::VARIANTS.iter().map(|reason| format!("reason {}", reason.name()));
    let features = gateway::FEATURES.map(|feature| format!("feature {feature}"));
    let conditions = [gateway::condition::CONFLICTED, gateway::condition::RESOLVED_REFS]
        .map(|it| format!("condition {it}"));
    let controller = format!("controller {}", gateway::CONTROLLER);
    check("gateway-api", &reasons.chain(features).chain(conditions).chain([controller]).collect())
}

/// The cluster test sees the other reasons written. These are the ones that a shared cluster can't make last.
#[test]
fn the_rare_reasons_have_their_public_names() -> Result<()> {
    let reasons = FaultReason::VARIANTS.iter().map(|reason| format!("reason {}", reason.name()));
    let conditions = condition::ALL.map(|it| format!("condition {it}"));
    let names: Names = reasons.chain(conditions).collect();
    check("rare-reasons", &(&names - &listed("reasons")?))
}
