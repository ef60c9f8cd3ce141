//! Refuses a balancer that needs an address or a port which an older balancer has claimed.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};

use ulb_crds::config::PortConfig;
use ulb_crds::{FaultReason, Frontends, limits};

use crate::decide::allocate::Addresses;
use crate::decide::fault::Fault;
use crate::decide::intent::Intent;
use crate::world::BalancerId;

/// What the balancers admitted so far have claimed.
#[derive(Default)]
pub struct Claims<'a> {
    balancers: usize,
    ports: Frontends<&'a Intent>,
    /// The ports of the balancers that take over a Service, each with that Service's UID. They may overlap the
    /// Service's own in `ports`.
    taken_over: Frontends<(&'a Intent, String)>,
    /// TCP and SCTP.
    other_ports: HashMap<(&'a str, SocketAddr), &'a BalancerId>,
    /// The first balancer on each address that is no node's own, and the namespace that the address belongs to.
    addresses: HashMap<IpAddr, (&'a BalancerId, String)>,
}

impl<'a> Claims<'a> {
    /// Claims every port on every address, or nothing.
    pub fn claim(
        &mut self,
        intent: &'a Intent,
        addresses: &Addresses,
        ports: &[PortConfig],
        other_ports: &'a [(String, u16)],
        snat: &Addresses,
    ) -> Result<(), Fault> {
        let udp = || {
            let vips = addresses
                .all
                .iter()
                .flat_map(|&address| ports.iter().map(move |port| (address, port.range())));
            vips.chain(snat.all.iter().map(|&address| (address, 1..=u16::MAX)))
        };
        let others = || {
            addresses.all.iter().flat_map(|&address| {
                other_ports
                    .iter()
                    .map(move |(protocol, port)| (protocol.as_str(), SocketAddr::new(address, *port)))
            })
        };

        let udp_clash = udp().find_map(|(address, ports)| {
            let mut plain = self.ports.holders(address, ports.clone());
            let mut takers = self.taken_over.holders(address, ports);
            let plain = plain.find(|(_, holder)| addresses.takes_over.as_ref() != Some(&holder.uid));
            let taker =
                takers.find(|(_, (_, service))| *service != intent.uid).map(|(at, (holder, _))| (at, holder));
            plain.or(taker).map(|(socket, holder)| (("UDP", socket), &holder.id))
        });
        let clash =
            udp_clash.or_else(|| others().find_map(|port| Some((port, *self.other_ports.get(&port)?))));
        if let Some(((protocol, socket), holder)) = clash {
            let message = format!(
                "{protocol} {socket} is taken by the older balancer {holder}. Use another address or port, or delete \
                 that balancer."
            );
            return Err(Fault::new(FaultReason::Conflict, message));
        }
        self.check_namespace(addresses)?;
        self.check_namespace(snat)?;
        self.check_count()?;

        self.balancers += 1;
        udp().for_each(|(address, ports)| match &addresses.takes_over {
            Some(service) => self.taken_over.insert(address, ports, (intent, service.clone())),
            None => self.ports.insert(address, ports, intent),
        });
        self.other_ports.extend(others().map(|port| (port, &intent.id)));
        for address in addresses.floating().chain(snat.floating()) {
            self.addresses.entry(address).or_insert_with(|| (&intent.id, addresses.namespace.clone()));
        }
        Ok(())
    }

    fn check_namespace(&self, addresses: &Addresses) -> Result<(), Fault> {
        let foreign =
            |address| self.addresses.get(&address).filter(|(_, owner)| *owner != addresses.namespace);
        let found = addresses.floating().find_map(|address| Some((address, foreign(address)?)));
        let Some((address, (holder, namespace))) = found else { return Ok(()) };
        let message = format!(
            "{address} belongs to namespace {namespace}, through the older balancer {holder}. Use another address, \
             or put both balancers in one namespace."
        );
        Err(Fault::new(FaultReason::Conflict, message))
    }

    fn check_count(&self) -> Result<(), Fault> {
        if self.balancers < limits::BALANCERS {
            return Ok(());
        }
        let message = format!(
            "A cluster holds at most {} balancers. Delete one, or give one balancer several ports.",
            limits::BALANCERS
        );
        Err(Fault::new(FaultReason::TooManyBalancers, message))
    }
}
