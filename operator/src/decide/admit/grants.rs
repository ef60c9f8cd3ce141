//! Keeps a balancer within what the chart and the pools grant to its namespace.

use std::fmt::Display;
use std::net::IpAddr;

use ipnet::IpNet;
use ulb_crds::config::{BackendsConfig, BalancerConfig};
use ulb_crds::{Delivery, FaultReason};

use crate::decide::allocate::Addresses;
use crate::decide::fault::{Fault, some_of};
use crate::settings::Settings;

pub fn check(
    settings: &Settings,
    is_tenant: bool,
    addresses: &Addresses,
    config: &BalancerConfig,
) -> Result<(), Fault> {
    if let Some(grant) = settings.grant(&addresses.namespace, is_tenant)
        && let Some(address) =
            addresses.all.iter().find(|it| !addresses.pooled.contains(it) && !grant.has_address(**it))
    {
        let mut fault = refusal(address, &addresses.namespace, &grant.addresses, "addresses");
        fault.message += " An AddressPool that is open to the namespace grants its addresses too.";
        return Err(fault);
    }
    let Some(grant) = settings.grant(&config.namespace, is_tenant) else { return Ok(()) };
    let is_granted = |address: &IpAddr| grant.static_backends.iter().any(|range| range.contains(address));
    if let BackendsConfig::Static(servers) = &config.backends
        && let Some(server) = servers.iter().find(|server| !is_granted(&server.address))
    {
        return Err(refusal(server.address, &config.namespace, &grant.static_backends, "staticBackends"));
    }
    if config.delivery == Delivery::Redirect && !grant.redirect_delivery {
        let message = format!(
            "delivery: Redirect skips ingress NetworkPolicy, and is not granted to namespace {0}. Remove it, or ask an \
             administrator to set the chart's grants.{0}.redirectDelivery to true.",
            config.namespace
        );
        return Err(Fault::new(FaultReason::NotGranted, message));
    }
    // A range may span several granted ones.
    let targets = IpNet::aggregate(&grant.server_initiated);
    match config.server_initiated.iter().find(|&wanted| !targets.iter().any(|range| range.contains(wanted))) {
        Some(wanted) => Err(refusal(wanted, &config.namespace, &grant.server_initiated, "serverInitiated")),
        None => Ok(()),
    }
}

pub fn check_snat(settings: &Settings, is_tenant: bool, snat: &Addresses) -> Result<(), Fault> {
    let Some(grant) = settings.grant(&snat.namespace, is_tenant) else { return Ok(()) };
    let foreign = snat.all.iter().find(|address| !grant.has_address(**address));
    foreign.map_or(Ok(()), |address| Err(refusal(address, &snat.namespace, &grant.addresses, "addresses")))
}

fn refusal(what: impl Display, namespace: &str, granted: &[IpNet], field: &str) -> Fault {
    let has = if granted.is_empty() { "none".into() } else { some_of(granted, ", ") };
    let message = format!(
        "{what} is not granted to namespace {namespace}, which has {has}. Ask an administrator to add it to the \
         chart's grants.{namespace}.{field}."
    );
    Fault::new(FaultReason::NotGranted, message)
}
