//! The maps of SNAT. The large ones exist only while a balancer uses them, so each lies behind a pointer.

use core::marker::PhantomData;

use aya_ebpf::bindings::{BPF_ANY, BPF_NOEXIST};
use aya_ebpf::cty::c_void;
use aya_ebpf::helpers::{bpf_map_delete_elem, bpf_map_lookup_elem, bpf_map_update_elem};
use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use bytemuck::Pod;
use ulb_layout::GroupId;
use ulb_layout::snat::cache::{CacheLine, LINES};
use ulb_layout::snat::{Holder, Mapping, MappingKey, PoolKey, PortKey, SnatPool};

use super::{Trie, inner_value, longest_match};
use crate::atomic::Word;

// Each is really an array of one map, which the agent pins before it loads the programs. aya can't pin such an array.
#[map]
static SNAT_MAPPINGS_AT: Array<u32> = Array::pinned(1, 0);
#[map]
static SNAT_HOLDERS_AT: Array<u32> = Array::pinned(1, 0);
#[map]
static SNAT_CACHE_AT: Array<u32> = Array::pinned(1, 0);
#[map]
static SNAT_POOLS: Trie<SnatPool, { size_of::<PoolKey>() - 4 }> = Trie::pinned(1, 0);

#[inline(always)]
pub fn pool(group: GroupId) -> Option<&'static SnatPool> {
    longest_match(&SNAT_POOLS, &PoolKey::new(group))
}

#[inline(always)]
pub fn mappings() -> Option<InnerMap<MappingKey, Mapping>> {
    InnerMap::at(&SNAT_MAPPINGS_AT)
}

#[inline(always)]
pub fn holders() -> Option<InnerMap<PortKey, Holder>> {
    InnerMap::at(&SNAT_HOLDERS_AT)
}

#[inline(always)]
pub fn cache_line(index: u32) -> Option<*mut CacheLine> {
    inner_value(&SNAT_CACHE_AT, index)
}

#[inline(always)]
pub fn epoch(number: usize) -> Option<Word> {
    let line = cache_line(LINES + (number / CacheLine::WORDS) as u32)?;
    // SAFETY: a line is aligned words in a map's value.
    Some(unsafe { Word::new(line.cast::<u64>().add(number % CacheLine::WORDS)) })
}

/// A hash map. Its keys and values must lie on the stack.
pub struct InnerMap<K, V>(*mut c_void, PhantomData<(K, V)>);

impl<K: Pod, V: Pod> InnerMap<K, V> {
    /// The map that `outer` holds, which is really an array of one map with these types.
    #[inline(always)]
    pub fn at(outer: &'static Array<u32>) -> Option<Self> {
        Some(Self(outer.get_ptr_mut(0)?.cast(), PhantomData))
    }

    #[inline(always)]
    pub fn get(&self, key: &K) -> Option<&'static V> {
        // SAFETY: the verifier checks the sizes. The entry stays readable as in [`super::get`].
        unsafe { bpf_map_lookup_elem(self.0, (&raw const *key).cast()).cast::<V>().as_ref() }
    }

    /// Fails if the key is there already, or the map is full.
    #[inline(always)]
    pub fn add(&self, key: &K, value: &V) -> bool {
        self.update(key, value, BPF_NOEXIST)
    }

    #[inline(always)]
    pub fn put(&self, key: &K, value: &V) {
        self.update(key, value, BPF_ANY);
    }

    #[inline(always)]
    fn update(&self, key: &K, value: &V, flags: u32) -> bool {
        let (key, value) = ((&raw const *key).cast(), (&raw const *value).cast());
        // SAFETY: the verifier checks the sizes.
        unsafe { bpf_map_update_elem(self.0, key, value, flags.into()) == 0 }
    }

    #[inline(always)]
    pub fn remove(&self, key: &K) {
        // SAFETY: the verifier checks the size.
        unsafe { bpf_map_delete_elem(self.0, (&raw const *key).cast()) };
    }
}
