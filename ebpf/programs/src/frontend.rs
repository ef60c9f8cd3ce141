//! From an address and port to the frontend, or to the backend, that has them.

use ulb_layout::{
    Address, Backend, Endpoint, Features, Frontend, FrontendId, Location, Port, PortOwner, PortPrefix, Sender,
};

use crate::maps::{self, Entry, HostRef};
use crate::verifier::non_null;

/// A hash lookup would cost as much as all the rest of the fast path, so a cached answer is tried first.
#[inline(always)]
pub fn lookup(host: HostRef, vip: Address, port: Port) -> Option<Entry<Frontend>> {
    let hinted = maps::frontend(host.hint(vip, port))
        .filter(|hinted| (hinted.port == port || hinted.covers(port)) && hinted.address == vip);
    hinted.or_else(|| match ulb_find_frontend(&mut Endpoint::new(vip, port)) {
        0 => None,
        id => maps::frontend(id),
    })
}

/// Looks in the indexes, and caches the answer as a hint. Returns 0 if there is no such frontend.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ulb_find_frontend(vip: &mut Endpoint) -> FrontendId {
    let (Some(vip), Some(host)) = (non_null(vip), HostRef::get()) else { return 0 };
    let serves = |id| maps::frontend(id).is_some_and(|it| it.address == vip.address && it.covers(vip.port()));
    // A large range must not crowd out all other hints. So its ports share one hint for each block of 256,
    // and take hints of their own only where those are free.
    let block = Port(vip.port().0 & 0xff00_u16.to_be());
    let has_ranges = host.has(Features::PORT_RANGES);
    if has_ranges && serves(host.hint(vip.address, block)) {
        let id = host.hint(vip.address, block);
        if maps::frontend(host.hint(vip.address, vip.port())).is_none() {
            host.set_hint(vip.address, vip.port(), id);
        }
        return id;
    }
    let (id, hinted) = match maps::get(&maps::FRONTEND_INDEX, vip) {
        Some(id) => (*id, vip.port()),
        None if has_ranges => (in_range(PortOwner::FRONTEND, vip).map_or(0, |it| it.frontend), block),
        None => return 0,
    };
    if !serves(id) {
        return 0;
    }
    host.set_hint(vip.address, hinted, id);
    id
}

/// The local or outside backend that has this address and port.
#[inline(always)]
pub fn sender(host: HostRef, source: &Endpoint) -> Option<Sender> {
    let sender = match maps::get(&maps::SENDERS, source) {
        None if host.has(Features::PORT_RANGES) => in_range(PortOwner::BACKEND, source),
        found => found,
    };
    sender.copied().filter(|sender| sender.backend != 0)
}

/// An absent backend counts too: its reply records still apply, so a bypass must be able to overrule them.
#[inline(always)]
pub fn local_backend(host: HostRef, end: &Endpoint) -> Option<Entry<Backend>> {
    maps::backend(sender(host, end)?.backend).filter(|it| matches!(it.reply_location(), Location::Local(_)))
}

#[inline(always)]
fn in_range(owner: PortOwner, end: &Endpoint) -> Option<&'static Sender> {
    maps::longest_match(&maps::PORT_RANGES, &PortPrefix::new(owner, end.address, end.port(), u16::BITS))
}
