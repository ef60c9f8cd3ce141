//! The balancers of a file that don't conflict with each other, and that a host has room for.

use std::collections::HashMap;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use ulb_core::desired::{Balancer, Config};
use ulb_crds::{Frontends, limits};

use super::spec;
use crate::engine::Sizes;

/// A field's path, and what is wrong with it.
pub type FieldProblem = (String, String);

#[derive(Default)]
pub struct Accepted {
    balancers: HashMap<String, Balancer>,
    frontends: Frontends<String>,
    /// How much the balancers take of each thing that [`needs`] lists.
    used: [usize; 4],
}

impl Accepted {
    pub fn check_room(&self, balancer: &Balancer) -> Result<(), FieldProblem> {
        let mut needs = needs(balancer).into_iter().zip(self.used);
        needs.find(|(need, used)| used + need.amount > need.limit).map_or(Ok(()), |(need, used)| {
            let Need { field, what, limit, amount } = need;
            let total = used + amount;
            let problem =
                format!("a host may have at most {limit} {what}, and this makes {total}: remove some");
            Err((field.to_owned(), problem))
        })
    }

    pub fn add(&mut self, balancer: Balancer) -> Result<(), FieldProblem> {
        // A balancer that is refused below takes its room too, which bounds `frontends`.
        self.used.iter_mut().zip(needs(&balancer)).for_each(|(used, need)| *used += need.amount);
        let uid = &balancer.uid;
        if self.balancers.contains_key(uid) {
            return Err((
                "metadata.name".to_owned(),
                format!("{uid} is defined twice: rename or remove one"),
            ));
        }
        for (i, ports) in balancer.ports.iter().enumerate() {
            for vip in balancer.client_vips() {
                let claimed = self.claim(vip.address, ports.first..=ports.last, uid);
                claimed.map_err(|problem| (format!("spec.ports[{i}]"), problem))?;
            }
        }
        for &address in &balancer.snat {
            self.claim(address, 1..=u16::MAX, uid).map_err(|problem| ("spec.snat".to_owned(), problem))?;
        }
        self.balancers.insert(uid.clone(), balancer);
        Ok(())
    }

    fn claim(&mut self, address: IpAddr, ports: RangeInclusive<u16>, uid: &str) -> Result<(), String> {
        if let Some((taken, holder)) = self.frontends.holder(address, ports.clone()) {
            return Err(format!("{taken} is taken by {holder}: use another address or port"));
        }
        self.frontends.insert(address, ports, uid.to_owned());
        Ok(())
    }

    pub fn into_config(self) -> Config {
        spec::config(self.balancers.into_values())
    }
}

struct Need {
    field: &'static str,
    what: &'static str,
    amount: usize,
    limit: usize,
}

fn needs(balancer: &Balancer) -> [Need; 4] {
    let Balancer { vips, ports, backends, .. } = balancer;
    let room = Sizes::single_host(1).config;
    let in_use = backends
        .iter()
        .filter(|backend| vips.iter().any(|vip| vip.address.is_ipv4() == backend.address.is_ipv4()));
    let need = |field, what, amount, limit| Need { field, what, amount, limit };
    // Ids start at 1.
    let ids = |entries: u32| entries as usize - 1;
    [
        need("", "balancers", 1, limits::BALANCERS),
        need(
            "spec.ports",
            "pairs of address and port",
            balancer.client_vips().count() * ports.len() + balancer.snat.len(),
            ids(room.frontends),
        ),
        need("spec.backends", "backends", backends.len(), ids(room.backends)),
        need("spec.backends", "ports of servers", in_use.count() * ports.len(), room.senders as usize),
    ]
}
