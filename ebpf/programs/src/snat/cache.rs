//! XDP's cache of SNAT's two hash maps. See [`ulb_layout::snat::cache`].

use core::mem::offset_of;

use ulb_layout::snat::cache::{CacheLine, Stamp, line_of_holder, line_of_mapping};
use ulb_layout::snat::{Holder, Mapping, MappingKey, PortKey};
use ulb_layout::table::Key;
use ulb_layout::{Address, Endpoint};

use super::{address_of, lookup};
use crate::atomic::Word;
use crate::ip::V6;
use crate::maps::snat;

/// Places among a line's words.
const CLIENT: usize = offset_of!(CacheLine, key.client) / 8;
const SERVER: usize = offset_of!(CacheLine, key.server) / 8;
const ADDRESS: usize = offset_of!(CacheLine, address) / 8;

/// The line for the client's mapping. The CPU starts to fetch it, so ask for it before the association.
#[inline(always)]
pub fn line_of(client: &Key<3>) -> Option<Line> {
    let line = Line(snat::cache_line(line_of_mapping(client))?);
    line.word(CacheLine::STAMP).load();
    Some(line)
}

/// As [`lookup`].
#[inline(always)]
pub fn mapped<const F: usize>(line: Line, client: Key<3>, server: &Address) -> Option<Endpoint> {
    let (stamp, words) = line.begin_read();
    if let Some(address) = address_of(client.group(), stamp.frontend()) {
        let difference = words.difference::<F>(CLIENT, &client.client().0)
            | words.word(CLIENT + 2).load() ^ client.0[2]
            | words.difference::<F>(SERVER, server)
            | words.difference::<F>(ADDRESS, address);
        if line.end_read(stamp, difference) && difference == 0 {
            return Some(Endpoint::new(*address, stamp.port()));
        }
    }
    // A copy, so that a hit need not put the key on the stack.
    fetch_mapping(line, &{ client }, server).map(Mapping::mapped)
}

/// The association's key of the client that has this port.
#[inline(always)]
pub fn client(port: &PortKey) -> Option<Key<3>> {
    let line = Line(snat::cache_line(line_of_holder(port))?);
    let (stamp, words) = line.begin_read();
    let client @ [a, b, c] = [0, 1, 2].map(|index| words.word(CLIENT + index).load());
    // Only a key tells the family, so both halves of each address count.
    let difference =
        words.difference::<V6>(SERVER, &port.server) | words.difference::<V6>(ADDRESS, &port.mapped.address);
    if line.end_read(stamp, difference | a | b | c) && difference == 0 && stamp.port() == port.mapped.port() {
        return Some(Key(client));
    }
    fetch_holder(line, &{ *port }).map(|holder| holder.client)
}

#[inline(never)]
fn fetch_mapping(line: Line, client: &Key<3>, server: &Address) -> Option<&'static Mapping> {
    let key = &MappingKey { client: *client, server: *server };
    let Some(stamp) = line.lock() else { return lookup(key) };
    let mapping = lookup(key);
    line.unlock(mapping.map_or(stamp.emptied(), |mapping| {
        line.write(&key.client, &key.server, &mapping.address);
        stamp.filled(mapping.port, mapping.frontend)
    }));
    mapping
}

#[inline(never)]
fn fetch_holder(line: Line, port: &PortKey) -> Option<&'static Holder> {
    let Some(stamp) = line.lock() else { return super::holder(port) };
    let holder = super::holder(port);
    line.unlock(holder.map_or(stamp.emptied(), |holder| {
        line.write(&holder.client, &port.server, &port.mapped.address);
        stamp.filled(port.mapped.port(), 0)
    }));
    holder
}

#[derive(Clone, Copy)]
pub struct Line(*mut CacheLine);

impl Line {
    #[inline(always)]
    fn word(self, index: usize) -> Word {
        // SAFETY: a line is aligned words in a map's value, and the stamp is the last.
        unsafe { Word::new(self.0.cast::<u64>().add(index.min(CacheLine::STAMP))) }
    }

    /// The stamp, and the line to read. Its loads come after the stamp's.
    #[inline(always)]
    fn begin_read(self) -> (Stamp, Self) {
        let stamp = self.word(CacheLine::STAMP).load();
        (Stamp(stamp), Self(self.word(0).after(stamp).as_ptr().cast()))
    }

    /// Whether the line was full, and has not been written meanwhile. `read` must depend on every word that was read.
    #[inline(always)]
    fn end_read(self, stamp: Stamp, read: u64) -> bool {
        self.word(CacheLine::STAMP).load_after(read) == stamp.0 && stamp.is_filled()
    }

    /// 0 if the line has this address at that word. The first half of an IPv4 address is always 0.
    #[inline(always)]
    fn difference<const F: usize>(self, word: usize, Address([first, second]): &Address) -> u64 {
        self.word(word + 1).load() ^ second | if F == V6 { self.word(word).load() ^ first } else { 0 }
    }

    /// Fails if another CPU has the lock.
    #[inline(always)]
    fn lock(self) -> Option<Stamp> {
        let stamp = Stamp(self.word(CacheLine::STAMP).load());
        (!stamp.is_locked() && self.word(CacheLine::STAMP).compare_and_swap(stamp.0, stamp.locked().0))
            .then_some(stamp)
    }

    #[inline(always)]
    fn write(self, client: &Key<3>, server: &Address, address: &Address) {
        let ([a, b, c], [d, e], [f, g]) = (client.0, server.0, address.0);
        for (index, word) in [a, b, c, d, e, f, g].into_iter().enumerate() {
            self.word(index).store(word);
        }
    }

    #[inline(always)]
    fn unlock(self, stamp: Stamp) {
        self.word(CacheLine::STAMP).store_release(stamp.0);
    }
}
