//! Keeps what all balancers together need of the host.

use super::changes::GroupChange;
use super::output::Placed;
use crate::collections::{Sign, Tally};
use crate::hooks::Needs;
use crate::network::Network;

/// The needs of each frontend and backend, for one state of the network. Most have the same as many others.
#[derive(Default)]
pub(super) struct NeedsTally(Tally<Needs>);

impl NeedsTally {
    pub fn note_group(&mut self, change: &GroupChange, network: &Network) {
        let frontends = change.frontends.iter().map(|(_, frontend)| Needs::of_frontend(frontend, network));
        let backends = change.backends.iter().map(|(_, backend)| Needs::of_backend(backend, network));
        frontends.chain(backends).for_each(|needs| self.0.count(change.sign, needs));
    }

    /// A balancer without ports has no frontend to show for its addresses.
    pub fn note_balancer(&mut self, sign: Sign, placed: &Placed, network: &Network) {
        if placed.is_only_announced() {
            let (mut needs, vips) = (Needs::default(), placed.balancer.vips.iter());
            vips.filter(|vip| vip.ingress).for_each(|vip| needs.add_vip(vip.address, network));
            self.0.count(sign, needs);
        }
    }

    pub fn total(&self, network: &Network) -> Needs {
        let mut total = Needs::default();
        self.0.iter().for_each(|(needs, times)| total.add(needs, times));
        total.replace_bridges_by_their_ports(network);
        total
    }
}
