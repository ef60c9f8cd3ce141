//! The JSON that the operator and the agents exchange, as serde reads it.

use std::net::IpAddr;

use anyhow::{Result, anyhow};
use ipnet::IpNet;
use serde_reflection::{
    ContainerFormat, Error, Format, Named, Registry, Tracer, TracerConfig, VariantFormat,
};
use ulb_crds::config::{BackendsConfig, BalancerConfig, ClusterConfig, PeerAddress, PortTarget, Routing};
use ulb_crds::report::NodeReport;
use ulb_crds::{AffinityBy, Algorithm, Delivery, GatewayFamily, ProbeProtocol, ProxyProtocol, ReplyPath};
use ulb_public_names::{Names, check};

/// These types are strings in JSON, but the tracer sees their binary form.
const STRINGS: [&str; 2] = ["IpAddr", "IpNet"];

#[test]
fn config_and_reports_have_their_public_names() -> Result<()> {
    let (documents, registry) = trace().map_err(|error| anyhow!("{error}: add any new enum to `trace`"))?;
    let mut walk = Walk { registry: &registry, names: Names::new() };
    for (prefix, format) in ["balancer ", "cluster ", "report "].into_iter().zip(&documents) {
        walk.value(prefix, format);
    }
    check("config", &walk.names)
}

fn trace() -> Result<([Format; 3], Registry), Error> {
    // One of the strings must parse as a time, and the others may be anything.
    let mut tracer = Tracer::new(TracerConfig::default().default_borrowed_str_value("1970-01-01T00:00:00Z"));
    // The tracer sees all of an enum's variants only if it is given the enum itself. `registry` fails
    // otherwise.
    tracer.trace_simple_type::<IpAddr>()?;
    tracer.trace_simple_type::<IpNet>()?;
    tracer.trace_simple_type::<AffinityBy>()?;
    tracer.trace_simple_type::<Algorithm>()?;
    tracer.trace_simple_type::<BackendsConfig>()?;
    tracer.trace_simple_type::<Delivery>()?;
    tracer.trace_simple_type::<GatewayFamily>()?;
    tracer.trace_simple_type::<PeerAddress>()?;
    tracer.trace_simple_type::<PortTarget>()?;
    tracer.trace_simple_type::<ProbeProtocol>()?;
    tracer.trace_simple_type::<ProxyProtocol>()?;
    tracer.trace_simple_type::<ReplyPath>()?;
    tracer.trace_simple_type::<Routing>()?;
    let documents = [
        tracer.trace_simple_type::<BalancerConfig>()?.0,
        tracer.trace_simple_type::<ClusterConfig>()?.0,
        tracer.trace_simple_type::<NodeReport>()?.0,
    ];
    Ok((documents, tracer.registry()?))
}

struct Walk<'a> {
    registry: &'a Registry,
    names: Names,
}

impl Walk<'_> {
    fn value(&mut self, path: &str, format: &Format) {
        match format {
            Format::TypeName(name) if !STRINGS.contains(&name.as_str()) => {
                self.container(path, &self.registry[name]);
            }
            Format::Option(inner) => self.value(path, inner),
            Format::Seq(item) | Format::TupleArray { content: item, .. } => {
                self.value(&format!("{path}[]"), item)
            }
            Format::Tuple(items) => self.items(path, items),
            Format::Map { key, value } => {
                self.value(&format!("{path} key"), key);
                self.value(&format!("{path}.*"), value);
            }
            _ => {}
        }
    }

    fn container(&mut self, path: &str, container: &ContainerFormat) {
        match container {
            ContainerFormat::UnitStruct => {}
            ContainerFormat::NewTypeStruct(inner) => self.value(path, inner),
            ContainerFormat::TupleStruct(items) => self.items(path, items),
            ContainerFormat::Struct(fields) => self.fields(path, fields),
            ContainerFormat::Enum(variants) => {
                variants.values().for_each(|variant| self.variant(path, variant))
            }
        }
    }

    fn variant(&mut self, path: &str, Named { name, value }: &Named<VariantFormat>) {
        let mut key = format!("{path}.{name}");
        match value {
            VariantFormat::Unit | VariantFormat::Variable(_) => key = format!("{path} = {name:?}"),
            VariantFormat::NewType(inner) => self.value(&key, inner),
            VariantFormat::Tuple(items) => self.items(&key, items),
            VariantFormat::Struct(fields) => self.fields(&key, fields),
        }
        self.names.insert(key);
    }

    fn fields(&mut self, path: &str, fields: &[Named<Format>]) {
        for Named { name, value } in fields {
            self.names.insert(format!("{path}.{name}"));
            self.value(&format!("{path}.{name}"), value);
        }
    }

    fn items(&mut self, path: &str, items: &[Format]) {
        items.iter().for_each(|item| self.value(&format!("{path}[]"), item));
    }
}
