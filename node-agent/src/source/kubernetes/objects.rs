//! Reads the operator's ConfigMaps and Secret. One that can't be read is reported and passed over.

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::ResourceExt;
use serde::Deserialize;
use tracing::warn;
use ulb_core::desired::{HandOffKeys, Password};
use ulb_crds::config::{self, BalancerConfig};

use super::bgp_peers::Passwords;
use super::change::ConfigObject;

pub fn config(map: &ConfigMap) -> Option<ConfigObject> {
    let complain =
        |error: &_| warn!("ignoring ConfigMap {}; its last good content stays: {error:#}", map.name_any());
    read_config(map).inspect_err(complain).ok().flatten()
}

pub fn keys(secret: &Secret) -> Option<HandOffKeys> {
    let complain =
        |error: &_| warn!("ignoring Secret {}; the last good keys stay: {error:#}", secret.name_any());
    read_keys(secret).inspect_err(complain).ok()
}

pub fn passwords(secret: &Secret) -> Option<Passwords> {
    Some(
        secret.data.iter().flatten().map(|(peer, bytes)| (peer.clone(), Password(bytes.0.clone()))).collect(),
    )
}

/// `None` for a kind of config that a later release has added.
fn read_config(map: &ConfigMap) -> Result<Option<ConfigObject>> {
    let name = map.name_any();
    Ok(match map.labels().get(config::KIND_LABEL).map(String::as_str) {
        Some(config::KIND_CLUSTER) if name == config::CLUSTER_NAME => {
            Some(ConfigObject::Cluster(serde_json::from_str(json(map)?)?))
        }
        Some(config::KIND_BALANCER) => {
            let balancer: BalancerConfig = serde_json::from_str(json(map)?)?;
            // The operator would not mend a copy under another name.
            ensure!(name == config::config_map_name(&balancer.uid), "it holds another balancer's config");
            Some(ConfigObject::Balancer(Box::new(balancer)))
        }
        _ => None,
    })
}

fn json(map: &ConfigMap) -> Result<&str> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    let json = map.data.as_ref().and_then(|data| data.get(config::DATA_KEY));
    let json = json.with_context(|| format!("it has no {}", config::DATA_KEY))?;
    let Versioned { version } = serde_json::from_str(json)?;
    ensure!(
        version == config::VERSION,
        "it is in format {version}, and this agent reads {}: upgrade the agent",
        config::VERSION
    );
    Ok(json)
}

fn read_keys(secret: &Secret) -> Result<HandOffKeys> {
    let key = |name: &str| {
        let bytes = secret.data.as_ref().and_then(|data| data.get(name));
        let key = bytes.map(|bytes| <[u8; 16]>::try_from(bytes.0.as_slice()));
        key.transpose().with_context(|| format!("its key {name:?} is not 16 bytes long"))
    };
    Ok(HandOffKeys {
        current: key(config::KEY_CURRENT)?
            .with_context(|| format!("it has no key {:?}", config::KEY_CURRENT))?,
        other: key(config::KEY_OTHER)?,
    })
}
