//! XDP's cache of SNAT's two hash maps. See [`ulb_layout::snat::cache`].

use ulb_layout::snat::cache::{CacheLine, CachedPort, Stamp, line_of_holder, line_of_mapping};
use ulb_layout::snat::{Holder, Mapping, MappingKey, PortKey};
use ulb_layout::table::Key;
use ulb_layout::{Address, Backend, Endpoint, FrontendId};

use super::{address_of, holder, lookup};
use crate::atomic::Word;
use crate::maps::snat;

/// The line for the client's mapping, which the CPU starts to fetch.
#[inline(always)]
pub fn line_of<const F: usize>(client: &Key<F>) -> Option<Line<F>> {
    let line = Line(snat::cache_line(line_of_mapping(&client.widen()))?);
    line.stamp().load();
    Some(line)
}

/// As [`lookup`], but `None` also if the line lacks the mapping.
#[inline(always)]
pub fn mapped<const F: usize>(line: Line<F>, client: &Key<F>, backend: &Backend) -> Option<Endpoint> {
    let port = line.get(client).map(CachedPort).filter(|port| port.server() == backend.address)?;
    Some(Endpoint::new(*address_of(backend.group, port.address())?, port.port()))
}

/// As [`lookup`], and the line has the mapping afterwards.
#[inline(never)]
pub fn fetch_mapping<const F: usize>(
    line: Line<F>,
    client: &Key<F>,
    server: &Address,
) -> Option<&'static Mapping> {
    line.fill(
        || lookup(&MappingKey { client: client.widen(), server: *server }),
        |mapping| [*client, CachedPort::new(*server, mapping.frontend, mapping.port).0],
    )
}

/// The association's key of the client that has this port. `address` stands for the port's SNAT address.
#[inline(always)]
pub fn client<const F: usize>(port: &PortKey, address: FrontendId) -> Option<Key<F>> {
    let line = Line::<F>(snat::cache_line(line_of_holder(port))?);
    match line.get(&CachedPort::new(port.server, address, port.mapped.port()).0) {
        // A copy, so that a hit need not put the key on the stack.
        None => fetch_holder(line, &{ *port }, address).map(|holder| holder.client.narrow()),
        found => found,
    }
}

#[inline(never)]
fn fetch_holder<const F: usize>(
    line: Line<F>,
    port: &PortKey,
    address: FrontendId,
) -> Option<&'static Holder> {
    line.fill(
        || holder(port),
        |holder| [CachedPort::new(port.server, address, port.mapped.port()).0, holder.client.narrow()],
    )
}

/// A line, as one with keys of `W` words.
#[derive(Clone, Copy)]
pub struct Line<const W: usize>(*mut CacheLine);

impl<const W: usize> Line<W> {
    #[inline(always)]
    fn word(self, index: usize) -> Word {
        // SAFETY: a line is aligned words in a map's value, and the stamp is one of them.
        unsafe { Word::new(self.0.cast::<u64>().add(index.min(CacheLine::STAMP))) }
    }

    #[inline(always)]
    fn stamp(self) -> Word {
        self.word(CacheLine::STAMP)
    }

    #[inline(always)]
    fn key_at(self, word: usize) -> Key<W> {
        Key(core::array::from_fn(|index| self.word(word + index).load()))
    }

    /// The key's latest answer, unless the line is written meanwhile.
    #[inline(always)]
    fn get(self, key: &Key<W>) -> Option<Key<W>> {
        let stamp = self.stamp().load();
        // The addresses order the loads: the stamp, the entry, and the stamp again.
        let line = Self(self.word(0).after(stamp).as_ptr().cast());
        for word in (0..CacheLine::ENTRY_WORDS / (2 * W)).map(|entry| entry * 2 * W) {
            let found = line.key_at(word);
            if (0..W).all(|index| found.0[index] == key.0[index]) {
                let answer = line.key_at(word + W);
                let read = (0..W).fold(0, |all, index| all | found.0[index] | answer.0[index]);
                let is_whole = self.stamp().load_after(read) == stamp && Stamp(stamp).has_keys_of(W);
                return is_whole.then_some(answer);
            }
        }
        None
    }

    /// Returns what `look_up` finds, and makes that the latest entry unless another CPU has the lock.
    #[inline(always)]
    fn fill<T: Copy>(
        self,
        look_up: impl FnOnce() -> Option<T>,
        entry: impl FnOnce(T) -> [Key<W>; 2],
    ) -> Option<T> {
        let old = Stamp(self.stamp().load());
        if old.is_locked() || !self.stamp().compare_and_swap(old.0, old.locked().0) {
            return look_up();
        }
        let Some(found) = look_up() else {
            self.stamp().store_release(old.0);
            return None;
        };
        for word in (2 * W..CacheLine::ENTRY_WORDS).rev() {
            self.word(word).store(if old.has_keys_of(W) { self.word(word - 2 * W).load() } else { 0 });
        }
        let [key, answer] = entry(found);
        for index in 0..W {
            self.word(index).store(key.0[index]);
            self.word(W + index).store(answer.0[index]);
        }
        self.stamp().store_release(old.with_keys_of(W).0);
        Some(found)
    }
}
