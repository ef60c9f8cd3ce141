//! One manifest of a file, checked as a cluster would check it.

use kube::Resource;
use kube::api::ObjectMeta;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use ulb_core::desired::Balancer;
use ulb_crds::{BgpPeerSpec, Invalid, UdpBalancer, UdpBalancerSpec};

use super::accepted::FieldProblem;
use super::bgp::Secret;
use super::mistake::Mistake;
use super::spec::{self, DEFAULT_NAMESPACE};
use super::yaml::{Budget, Reader, Value, field};

pub enum Document {
    Balancer(Box<Balancer>),
    Peer(String, BgpPeerSpec),
    Secret(String, Box<Secret>),
}

/// Stricter than `UdpBalancer`, which would pass over a field of the spec that is indented too little.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Manifest<Spec> {
    #[serde(rename = "apiVersion")]
    _api_version: IgnoredAny,
    #[serde(rename = "kind")]
    _kind: IgnoredAny,
    metadata: ObjectMeta,
    spec: Spec,
    #[serde(default, rename = "status")]
    _status: IgnoredAny,
}

/// Fails if the manifest can't be read at all. The inner error lists what is wrong with its fields.
pub fn read(root: Value<'_>, budget: &Budget<'_>) -> Result<Result<Document, Vec<FieldProblem>>, Mistake> {
    Ok(match kind(root, budget)? {
        Kind::UdpBalancer => balancer(deserialize(root, budget)?),
        Kind::BgpPeer => peer(deserialize(root, budget)?),
        Kind::Secret => {
            // The reader's own words may quote the password.
            let unquoted = |mistake: Mistake| {
                Mistake::new(
                    mistake.line,
                    "a Secret needs a metadata.name, and text in quotes under stringData.password",
                )
            };
            let secret: Box<Secret> = deserialize(root, budget).map_err(unquoted)?;
            let name = secret.metadata.name.clone().unwrap_or_default();
            verdict([(!is_name(&name), "metadata.name", NAME_RULE)], Ok(()))
                .map(|()| Document::Secret(name, secret))
        }
    })
}

pub fn locate(root: Value<'_>, (path, problem): FieldProblem) -> Mistake {
    let colon = if path.is_empty() { "" } else { ": " };
    Mistake::new(root.nearest(&path).line, format!("{path}{colon}{problem}"))
}

#[derive(Clone, Copy, PartialEq, strum::EnumString)]
enum Kind {
    UdpBalancer,
    BgpPeer,
    Secret,
}

/// Another kind's fields would only give misleading errors.
fn kind(root: Value<'_>, budget: &Budget<'_>) -> Result<Kind, Mistake> {
    let fields = root.fields(budget)?.unwrap_or_default();
    let text = |name| field(&fields, name).and_then(Value::text);
    let refuse = |name: &str, expected: &str, found: Option<&str>| {
        let problem = match found {
            Some(found) => (name.to_owned(), format!("must be {expected}, not {found:?}")),
            None => (String::new(), format!("expected a manifest with `{name}: {expected}`")),
        };
        locate(root, problem)
    };
    let kind = text("kind").ok_or_else(|| refuse("kind", "UdpBalancer", None))?;
    let kind = kind.parse().map_err(|_| refuse("kind", "UdpBalancer, BgpPeer or Secret", Some(kind)))?;
    let version = if kind == Kind::Secret { "v1".into() } else { UdpBalancer::api_version(&()) };
    match text("apiVersion") {
        Some(found) if found == version => Ok(kind),
        found => Err(refuse("apiVersion", &version, found)),
    }
}

fn deserialize<T: DeserializeOwned>(root: Value<'_>, budget: &Budget<'_>) -> Result<T, Mistake> {
    serde_path_to_error::deserialize(Reader { value: root, budget }).map_err(|error| {
        let path = error.path().to_string().trim_start_matches('.').to_owned();
        let problem = error.inner().to_string();
        // The parsers of addresses and ranges don't say what they were given. An unknown field may be a password.
        let is_unknown = problem.starts_with("unknown field");
        let unquoted = root.nearest(&path).text().filter(|text| !is_unknown && !problem.contains(text));
        let problem = unquoted.map(|text| format!("{problem} in {text:?}")).unwrap_or(problem);
        let mistake = locate(root, (path, problem));
        Mistake { line: error.inner().line.unwrap_or(mistake.line), ..mistake }
    })
}

fn balancer(
    Manifest { metadata, spec, .. }: Manifest<UdpBalancerSpec>,
) -> Result<Document, Vec<FieldProblem>> {
    let name = metadata.name.as_deref().unwrap_or_default();
    let namespace =
        metadata.namespace.as_deref().filter(|given| !given.is_empty()).unwrap_or(DEFAULT_NAMESPACE);

    let checks = [
        (!is_name(name), "metadata.name", NAME_RULE),
        (!is_name(namespace), "metadata.namespace", NAME_RULE),
        (
            spec.addresses_from.is_some(),
            "spec.addressesFrom",
            "needs a cluster: list the VIPs under addresses",
        ),
        (
            spec.backends.service.is_some(),
            "spec.backends.service",
            "needs a cluster: list the servers under static",
        ),
        (
            spec.backends.services.is_some(),
            "spec.backends.services",
            "needs a cluster: list the servers under static",
        ),
        (spec.ingress_node_selector.is_some(), "spec.ingressNodeSelector", "needs a cluster: remove it"),
    ];
    verdict(checks, ulb_crds::validate(&spec))?;
    Ok(Document::Balancer(Box::new(spec::balancer(namespace, name, &spec))))
}

fn peer(Manifest { metadata, spec, .. }: Manifest<BgpPeerSpec>) -> Result<Document, Vec<FieldProblem>> {
    let name = metadata.name.unwrap_or_default();
    let checks = [
        (!is_name(&name), "metadata.name", NAME_RULE),
        (spec.node_selector.is_some(), "spec.nodeSelector", "needs a cluster: remove it"),
    ];
    verdict(checks, ulb_crds::validate_bgp_peer(&spec))?;
    Ok(Document::Peer(name, spec))
}

/// Each of `checks` is whether a field is wrong, its path, and what to say then.
fn verdict<const N: usize>(
    checks: [(bool, &str, &str); N],
    validation: Result<(), Vec<Invalid>>,
) -> Result<(), Vec<FieldProblem>> {
    let failed = checks.into_iter().filter(|check| check.0);
    let mut problems: Vec<_> =
        failed.map(|(_, field, problem)| (field.to_owned(), problem.to_owned())).collect();
    let invalid = validation.err().into_iter().flatten();
    problems.extend(invalid.map(|invalid| (invalid.field, invalid.problem)));
    if problems.is_empty() { Ok(()) } else { Err(problems) }
}

const NAME_RULE: &str = "must be a name of lower-case letters, digits, and inner hyphens or dots";

/// Kubernetes' rule for the names of objects.
fn is_name(name: &str) -> bool {
    let is_label = |label: &str| {
        !label.is_empty()
            && label.trim_matches('-') == label
            && label.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
    };
    name.len() <= 253 && name.split('.').all(is_label)
}
