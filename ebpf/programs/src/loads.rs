//! Picking the backend with the least load, from the parts that `ulb_layout::loads` lays out.

use aya_ebpf::helpers::bpf_map_lookup_elem;
use aya_ebpf::macros::map;
use ulb_layout::loads::{LoadKey, Loads, MAX_PARTS, PLACES, STRIDE, point};
use ulb_layout::{BackendId, GROUP_SLOTS, GroupId};

use crate::atomic::Word;
use crate::maps::{self, Trie};
use crate::verifier::{minimum, opaque};

#[map]
static LOADS: Trie<Loads, { size_of::<LoadKey>() - 4 }> =
    Trie::pinned(GROUP_SLOTS as u32 * MAX_PARTS as u32, 0);

/// Returns 0 if the agent has written no loads for the group's present backends. CPUs that pick at the same moment
/// may pick the same backend, and each is counted.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn ulb_pick_least(group: GroupId) -> BackendId {
    part_in_turn(group).and_then(PartRef::take_least).unwrap_or(0)
}

#[inline(always)]
fn part_in_turn(group: GroupId) -> Option<PartRef> {
    let (scheduler, turns) = (maps::GROUPS.get(group.into())?.scheduler, maps::word(&maps::TURNS, group)?);
    let point = point(turns.load());
    for number in 0..MAX_PARTS {
        let part = PartRef::at(&LoadKey::new(group, scheduler, number))?;
        if point <= part.last_point() {
            turns.add(1);
            return Some(part);
        }
    }
    None
}

/// All CPUs write to a part, so no reference to it is made.
#[derive(Clone, Copy)]
struct PartRef(*mut Loads);

impl PartRef {
    #[inline(always)]
    fn at(key: &LoadKey) -> Option<Self> {
        // SAFETY: the verifier checks the key's size.
        let part =
            unsafe { bpf_map_lookup_elem((&raw const LOADS).cast_mut().cast(), (&raw const *key).cast()) };
        (!part.is_null()).then_some(Self(part.cast()))
    }

    #[inline(always)]
    fn last_point(self) -> u32 {
        // SAFETY: a map's value, in which any bytes are valid.
        unsafe { (*self.0).last_point }
    }

    #[inline(always)]
    fn word(self, place: usize) -> Word {
        // SAFETY: an aligned word of a map's value.
        unsafe { Word::new(&raw mut (*self.0).words[place % PLACES]) }
    }

    #[inline(always)]
    fn take_least(self) -> Option<BackendId> {
        // SAFETY: a map's value, in which any bytes are valid.
        let (used, mut least) = (unsafe { (*self.0).used }, Loads::UNUSED as i64);
        for stride in 0..PLACES / STRIDE {
            if stride * STRIDE >= opaque(used) as usize {
                break;
            }
            for offset in 0..STRIDE {
                least = minimum(least, self.word(stride * STRIDE + offset).load() as i64);
            }
        }
        let place = Loads::place_of(least as u64)?;
        // SAFETY: as above.
        let (step, backend) = unsafe { ((*self.0).steps[place], (*self.0).backends[place]) };
        self.word(place).add(Loads::word(step.into(), 0));
        Some(backend)
    }
}
