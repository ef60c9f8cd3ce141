//! Drawing a live backend from a pool's sequence. Each way gives 0 if there is none.

use aya_ebpf::maps::Array;
use ulb_layout::table::Key;
use ulb_layout::{BackendId, PICKS_PER_PAGE, PageKey, Pool, PoolId};

use crate::atomic::Word;
use crate::{maps, observe, rate};

const SECOND: u64 = 1_000_000_000;

#[inline(always)]
pub fn for_client(id: PoolId, pool: &Pool, client: &Key<3>) -> BackendId {
    let (address, port) = client.client();
    let turn = match pool.round_robin {
        _ if pool.picks == 0 => None,
        0 => Some(pool.hashed_pick(address, port).into()),
        _ => word(&maps::TURNS, id).map(|turns| turns.add(1)),
    };
    turn.map_or(0, |turn| at(id, pool, turn))
}

/// Each CPU goes through the sequence by itself, so that no cache line is shared.
#[inline(always)]
pub fn for_packet(id: PoolId, pool: &Pool) -> BackendId {
    let turn = observe::count_pool(id, |counters| {
        counters.turn = counters.turn.wrapping_add(1);
        counters.turn.wrapping_sub(1)
    });
    at(id, pool, turn)
}

/// For a packet that XDP leaves to TC, which picks again. Else only those backends that XDP can
/// send to would get their share.
#[inline(always)]
pub fn give_back(id: PoolId) {
    observe::count_pool(id, |counters| counters.turn = counters.turn.wrapping_sub(1));
}

/// A second's worth of clients may come at once.
#[inline(always)]
pub fn admits_newcomer(id: PoolId, pool: &Pool) -> bool {
    pool.admission_interval == 0
        || word(&maps::ADMISSIONS, id)
            .is_some_and(|clock| rate::admits(clock, pool.admission_interval.into(), SECOND))
}

#[inline(always)]
fn at(id: PoolId, pool: &Pool, turn: u64) -> BackendId {
    let backend = || {
        let index = turn.checked_rem(pool.picks.into())? as usize;
        let page = maps::get(&maps::PICKS, &PageKey { pool: id, page: (index / PICKS_PER_PAGE) as u16 })?;
        maps::backend_of(id, page[index % PICKS_PER_PAGE])
    };
    backend().map_or(0, |backend| backend.id)
}

#[inline(always)]
fn word(array: &'static Array<u64>, id: PoolId) -> Option<Word> {
    // SAFETY: an aligned word that is a map's value.
    Some(unsafe { Word::new(array.get_ptr_mut(id.into())?) })
}
