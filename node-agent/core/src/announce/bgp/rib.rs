//! The routes that one connection has sent (its Adj-RIB-Out), and the UPDATEs that make them the wanted ones.
//!
//! Changes are not queued. However many there were while the router did not read, it gets one difference.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use super::path::{NextHop, Path};
use super::targets::name;
use super::wire::{self, Open, Sender};
use crate::announce::routes::PeerRoutes;
use crate::desired::PathAttributes;
use crate::family::Family;

pub(super) struct RibOut {
    sender: Sender,
    extended_next_hop: bool,
    /// For the families that the router takes.
    tables: BTreeMap<Family, Table>,
    has_ended: bool,
    /// Why some wanted routes are not sent.
    pub problem: Option<String>,
}

#[derive(Default)]
struct Table {
    routes: PeerRoutes,
    /// That of all `routes`. `None` makes all of them go out again.
    next_hop: Option<NextHop>,
}

impl RibOut {
    pub fn new(sender: Sender, router: &Open) -> Self {
        let tables = router.families.iter().map(|family| (*family, Table::default())).collect();
        Self { sender, extended_next_hop: router.extended_next_hop, tables, has_ended: false, problem: None }
    }

    pub fn addresses(&self) -> BTreeSet<IpAddr> {
        self.tables.values().flat_map(|table| table.routes.keys()).copied().collect()
    }

    pub fn refresh(&mut self, family: Family) {
        self.tables.entry(family).and_modify(|table| table.next_hop = None);
    }

    /// End-of-RIB makes the router drop what it has kept of an earlier session, so it waits for `is_complete`.
    pub fn update(&mut self, wanted: &PeerRoutes, is_complete: bool, path: &Path, output: &mut Vec<u8>) {
        let problems = Family::BOTH.map(|family| self.update_family(family, wanted, path, output));
        self.problem = problems.into_iter().flatten().reduce(|first, second| format!("{first}; {second}"));
        if is_complete && !std::mem::replace(&mut self.has_ended, true) {
            self.tables.keys().for_each(|family| wire::end_of_rib(*family, output));
        }
    }

    /// Returns the family's problem.
    fn update_family(
        &mut self,
        family: Family,
        wanted: &PeerRoutes,
        path: &Path,
        output: &mut Vec<u8>,
    ) -> Option<String> {
        let routes = || wanted.iter().filter(|(address, _)| Family::of(**address) == family);
        let Some(table) = self.tables.get_mut(&family) else {
            return routes().next().map(|_| not_taken(family));
        };
        let next_hop = path.next_hop(family, self.extended_next_hop);
        let is_all_new = std::mem::replace(&mut table.next_hop, next_hop) != next_hop;
        let mut changed = BTreeMap::<&PathAttributes, Vec<IpAddr>>::new();
        for (address, attributes) in routes() {
            if is_all_new || table.routes.get(address) != Some(attributes) {
                changed.entry(attributes).or_default().push(*address);
            }
        }
        let mut held_back = BTreeSet::new();
        for (attributes, addresses) in changed {
            if next_hop.is_some_and(|hop| self.sender.announce(family, hop, attributes, &addresses, output)) {
                table.routes.extend(addresses.iter().map(|address| (*address, wanted[address].clone())));
            } else {
                held_back.extend(addresses);
            }
        }
        let gone = table.routes.extract_if(.., |it, _| !wanted.contains_key(it) || held_back.contains(it));
        wire::withdraw(family, &gone.map(|(address, _)| address).collect::<Vec<_>>(), output);
        let first = held_back.first()?;
        Some(if next_hop.is_some() { too_many_communities(*first) } else { no_next_hop(family) })
    }
}

fn not_taken(family: Family) -> String {
    let family = name(family);
    format!(
        "the router takes no {family} routes in this session: turn on {family} unicast for this neighbour"
    )
}

fn no_next_hop(family: Family) -> String {
    let remedy = match family {
        Family::V4 => "turn on extended next hops (RFC 8950) at the router",
        Family::V6 => "add a BgpPeer with an IPv6 address",
    };
    let family = name(family);
    format!("{family} routes have no next hop: give the session's interface an {family} address, or {remedy}")
}

fn too_many_communities(address: IpAddr) -> String {
    format!("the communities for {address} don't fit in a message: give the balancers that share it fewer")
}
