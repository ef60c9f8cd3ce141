//! Who has which address and port.

use std::collections::HashMap;
use std::net::IpAddr;

use ulb_crds::config::BalancerConfig;
use ulb_crds::{Frontends, limits};

use super::Fault;
use crate::world::Key;

#[derive(Default)]
pub struct Claims<'a> {
    balancers: usize,
    ports: Frontends<&'a Key>,
    /// The first balancer on each address that is no node's own.
    addresses: HashMap<IpAddr, &'a Key>,
}

impl<'a> Claims<'a> {
    /// Takes all that a config needs, or nothing.
    pub fn take(&mut self, key: &'a Key, config: &BalancerConfig) -> Result<(), Fault> {
        let frontends = || {
            let addresses = config.addresses.iter();
            addresses.flat_map(|&address| config.ports.iter().map(move |port| (address, port.range())))
        };
        let owned = || config.addresses.iter().filter(|address| !config.address_owners.contains_key(address));

        if let Some((socket, holder)) =
            frontends().find_map(|(address, ports)| self.ports.holder(address, ports))
        {
            let message = format!(
                "UDP {socket} is taken by the older balancer {holder}. Use another address or port, or delete \
                 that balancer."
            );
            return Err(Fault::new("Conflict", message));
        }
        let foreign =
            |address| self.addresses.get(address).filter(|holder| holder.namespace != key.namespace);
        if let Some((address, holder)) = owned().find_map(|address| Some((address, foreign(address)?))) {
            let message = format!(
                "{address} belongs to namespace {}, through the older balancer {holder}. Use another address, \
                 or put both balancers in one namespace.",
                holder.namespace
            );
            return Err(Fault::new("Conflict", message));
        }
        if self.balancers == limits::BALANCERS {
            let message = format!(
                "A cluster holds at most {} balancers. Delete one, or give one balancer several ports.",
                limits::BALANCERS
            );
            return Err(Fault::new("TooManyBalancers", message));
        }

        self.balancers += 1;
        frontends().for_each(|(address, ports)| self.ports.insert(address, ports, key));
        for &address in owned() {
            self.addresses.entry(address).or_insert(key);
        }
        Ok(())
    }
}
