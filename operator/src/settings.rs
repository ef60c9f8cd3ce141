//! What the chart tells the operator.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::PodSpec;
use serde::Deserialize;

const VERSION: u32 = 1;

/// The agents' DaemonSet and ServiceAccount.
pub const AGENT: &str = "ulb-agent";
/// The operator's Deployment, and its leader's Lease.
pub const OPERATOR: &str = "ulb-operator";
pub const NAME_LABEL: &str = "app.kubernetes.io/name";
pub const COMPONENT_LABEL: &str = "app.kubernetes.io/component";
/// On the hand-off key's Secret. An administrator sets it, and the operator removes it when done.
pub const ROTATION_ANNOTATION: &str = "ulb.dev/rotation";

#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Settings {
    version: u32,
    /// The grants by namespace. With none at all, a `UdpBalancer` may use anything.
    #[serde(default)]
    pub grants: BTreeMap<String, Grant>,
    /// Whether ulb serves the Services of type LoadBalancer that have no class.
    #[serde(default)]
    pub claim_unclassed: bool,
    pub reserved_ranges: Vec<IpNet>,
    pub reserved_node_ports: Vec<PortRange>,
    pub agent_daemon_set: DaemonSet,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Grant {
    pub addresses: Vec<IpNet>,
    pub static_backends: Vec<IpNet>,
    pub server_initiated: Vec<IpNet>,
    pub redirect_delivery: bool,
}

impl Grant {
    pub fn has_address(&self, address: IpAddr) -> bool {
        self.addresses.iter().any(|range| range.contains(&address))
    }
}

#[derive(Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct PortRange(pub RangeInclusive<u16>);

impl TryFrom<String> for PortRange {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let (first, last) = text.split_once('-').unwrap_or((&text, &text));
        match (first.parse(), last.parse()) {
            (Ok(first), Ok(last)) if first <= last => Ok(Self(first..=last)),
            _ => Err(format!("{text:?} is no port or range of ports, such as 4789 or 30000-32767")),
        }
    }
}

impl Settings {
    pub fn read(path: &Path) -> Result<Self> {
        let read = || Self::parse(&std::fs::read_to_string(path)?);
        read().with_context(|| format!("can't read the settings in {}", path.display()))
    }

    fn parse(yaml: &str) -> Result<Self> {
        let settings: Self = serde_saphyr::from_str(yaml)?;
        ensure!(
            settings.version == VERSION,
            "they have version {}, and this operator reads {VERSION}: use the image of the chart's release",
            settings.version
        );
        ensure!(settings.agent_pod().is_some(), "agentDaemonSet has no pod template");
        Ok(settings)
    }

    pub fn agent_pod(&self) -> Option<&PodSpec> {
        self.agent_daemon_set.spec.as_ref()?.template.spec.as_ref()
    }

    /// Returns `None` for no limits: while the chart has no grants at all, only tenants are bound.
    pub fn grant(&self, namespace: &str, is_tenant: bool) -> Option<&Grant> {
        static NOTHING: Grant = Grant {
            addresses: Vec::new(),
            static_backends: Vec::new(),
            server_initiated: Vec::new(),
            redirect_delivery: false,
        };
        (is_tenant || !self.grants.is_empty()).then(|| self.grants.get(namespace).unwrap_or(&NOTHING))
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    fn shipped_yaml() -> String {
        let manifests: Vec<serde_json::Value> =
            serde_saphyr::from_multiple(include_str!("../../deploy/install.yaml")).unwrap();
        manifests.iter().find_map(|object| object["data"]["settings.yaml"].as_str()).unwrap().to_owned()
    }

    /// What the chart renders by default.
    pub fn shipped() -> Settings {
        Settings::parse(&shipped_yaml()).unwrap()
    }

    #[test]
    fn settings_of_another_version_are_refused() {
        let error = Settings::parse(&shipped_yaml().replacen("version: 1", "version: 2", 1)).unwrap_err();
        assert!(error.to_string().contains("version 2"), "{error}");
    }

    #[test]
    fn a_port_range_is_one_port_or_two_in_order() {
        let parse = |text: &str| PortRange::try_from(text.to_owned()).ok().map(|range| range.0);
        assert_eq!(parse("4789"), Some(4789..=4789));
        assert_eq!(parse("10-20"), Some(10..=20));
        for bad in ["20-10", "65536", "", "1-", "dns"] {
            assert_eq!(parse(bad), None, "{bad}");
        }
    }
}
