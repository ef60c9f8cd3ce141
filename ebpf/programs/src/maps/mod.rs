//! The maps, and safe ways to read them. The agent sets the sizes given as 1 here. A pinned map's name is
//! part of the format.

pub mod counters;
mod host;
pub mod learned_ids;
pub mod snat;
pub mod spill;

use aya_ebpf::Global;
use aya_ebpf::bindings::{BPF_F_MMAPABLE, BPF_F_NO_PREALLOC};
use aya_ebpf::macros::map;
use aya_ebpf::maps::lpm_trie::Key as TrieKey;
use aya_ebpf::maps::{Array, HashMap, LpmTrie, LruHashMap, RingBuf};
use bytemuck::Pod;
use ulb_layout::table::Bucket;
use ulb_layout::{
    Address, Arrivals, Backend, BackendGroup, BackendId, Endpoint, Frontend, FrontendId, GroupId, HomeSet,
    Hop, NodeRoute, OwnFlow, Page, PageKey, PortPrefix, Prefix, RECENT_SLOTS, RecentSlot, Sender,
    UntranslatedReply, Vip,
};

pub use self::host::{HostRef, IcmpClock};
use crate::atomic::Word;

#[map]
pub static ASSOCIATIONS_V4: Array<Bucket<1>> = Array::pinned(1, BPF_F_MMAPABLE);
#[map]
pub static ASSOCIATIONS_V6: Array<Bucket<3>> = Array::pinned(1, BPF_F_MMAPABLE);
#[map]
pub static REPLY_RECORDS: Array<Bucket<3>> = Array::pinned(1, BPF_F_MMAPABLE);
// Each table's `Geometry`. It belongs to the program and not to a map, so that a new program can
// bring a new table.
#[unsafe(no_mangle)]
pub static ASSOCIATIONS_V4_GEOMETRY: [Global<u32>; 2] = [Global::new(0), Global::new(0)];
#[unsafe(no_mangle)]
pub static ASSOCIATIONS_V6_GEOMETRY: [Global<u32>; 2] = [Global::new(0), Global::new(0)];
#[unsafe(no_mangle)]
pub static REPLY_RECORDS_GEOMETRY: [Global<u32>; 2] = [Global::new(0), Global::new(0)];

#[map]
pub static OWN_FLOWS: LruHashMap<OwnFlow, u32> = LruHashMap::pinned(1, 0);
#[map]
pub static RECENT_SENDERS: Array<RecentSlot> = Array::pinned(RECENT_SLOTS, BPF_F_MMAPABLE);
#[map]
pub static UNTRANSLATED: HashMap<BackendId, UntranslatedReply> = HashMap::pinned(1, BPF_F_NO_PREALLOC);
/// By group: how many replies have left untranslated.
#[map]
pub static UNTRANSLATED_COUNTS: Array<u64> = Array::pinned(1, 0);

// Being mappable also aligns an array's entries to cache lines.
#[map]
pub static FRONTENDS: Array<Frontend> = Array::pinned(1, BPF_F_MMAPABLE);
#[map]
pub static BACKENDS: Array<Backend> = Array::pinned(1, BPF_F_MMAPABLE);
#[map(name = "POOLS")]
pub static GROUPS: Array<BackendGroup> = Array::pinned(1, BPF_F_MMAPABLE);
/// By group: how many clients have been placed by turn or by load.
#[map]
pub static TURNS: Array<u64> = Array::pinned(1, 0);
/// By group: the clock of its limit on new clients.
#[map]
pub static ADMISSIONS: Array<u64> = Array::pinned(1, 0);
#[map]
pub static ARRIVALS: Array<Arrivals> = Array::pinned(1, 0);
#[map]
pub static PICKS: HashMap<PageKey, Page> = HashMap::pinned(1, BPF_F_NO_PREALLOC);
#[map]
pub static FRONTEND_INDEX: HashMap<Endpoint, FrontendId> = HashMap::pinned(1, BPF_F_NO_PREALLOC);
#[map]
pub static SENDERS: HashMap<Endpoint, Sender> = HashMap::pinned(1, BPF_F_NO_PREALLOC);
/// From what a hand-off names to the backend's id.
#[map(name = "TARGETS")]
pub static HAND_OFF_BACKENDS: HashMap<u64, BackendId> = HashMap::pinned(1, BPF_F_NO_PREALLOC);
#[map]
pub static NODES: HashMap<Address, NodeRoute> = HashMap::pinned(1, BPF_F_NO_PREALLOC);
#[map]
pub static HOMES: HashMap<GroupId, HomeSet> = HashMap::pinned(1, BPF_F_NO_PREALLOC);
#[map]
static VIPS: HashMap<Address, Vip> = HashMap::pinned(1, BPF_F_NO_PREALLOC);
#[map]
pub static SERVER_IDS: HashMap<u64, BackendId> = HashMap::pinned(1, BPF_F_NO_PREALLOC);
#[map]
pub static PORT_RANGES: Trie<Sender, { size_of::<PortPrefix>() - 4 }> = Trie::pinned(1, 0);
/// Source ranges, `serverInitiated` ranges and the cluster's own ranges, each in a scope of its own.
#[map]
pub static RANGES: Trie<u8> = Trie::pinned(1, 0);
/// The host's routes, for when forwarding is off and the kernel won't tell them.
#[map]
pub static ROUTES: Trie<Hop> = Trie::pinned(1, 0);
/// By an IPv4 address's first octet: its hop, if one route serves that whole /8.
#[map]
pub static OCTET_ROUTES: Array<Hop> = Array::pinned(256, 0);

/// Only the agent uses it.
#[map]
static SWEPT: Array<ulb_layout::Swept> = Array::pinned(1, BPF_F_MMAPABLE);
#[map]
pub static TRACE: RingBuf = RingBuf::pinned(1 << 17, 0);
#[map]
pub static CHANGES: RingBuf = RingBuf::pinned(1, 0);

/// Its key is a length, and then `N` bytes.
pub type Trie<V, const N: usize = { size_of::<Prefix>() - 4 }> = LpmTrie<[u8; N], V>;

/// `prefix` is a [`Prefix`] or a [`PortPrefix`].
#[inline(always)]
pub fn longest_match<K: Pod, V, const N: usize>(trie: &'static Trie<V, N>, prefix: &K) -> Option<&'static V> {
    const { assert!(size_of::<K>() == 4 + N && align_of::<K>() >= 4) };
    // SAFETY: it is a length and then the data, as the trie's key is.
    trie.get(unsafe { &*(&raw const *prefix).cast::<TrieKey<_>>() })
}

/// The key is copied to the stack: before Linux 6.2, none may lie in a global function's argument.
#[inline(always)]
pub fn get<K: Copy, V: Pod>(map: &'static HashMap<K, V>, &key: &K) -> Option<&'static V> {
    // SAFETY: nothing writes into an entry that is read here. An entry is replaced whole, and the old
    // one stays readable until this program ends. The kernel may reuse it for another entry of the same map
    // meanwhile, and any bytes are a valid `V`.
    unsafe { map.get(key) }
}

/// An entry of an array, with its id.
pub struct Entry<T: 'static> {
    pub id: u16,
    entry: &'static T,
}

impl<T> Entry<T> {
    #[inline(always)]
    pub fn at(array: &'static Array<T>, id: u16) -> Option<Self> {
        Some(Self { id, entry: array.get(id.into())? })
    }

    #[inline(always)]
    pub fn get(self) -> &'static T {
        self.entry
    }
}

impl<T> Clone for Entry<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Entry<T> {}

impl<T> core::ops::Deref for Entry<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        self.entry
    }
}

#[inline(always)]
pub fn frontend(id: FrontendId) -> Option<Entry<Frontend>> {
    Entry::at(&FRONTENDS, id).filter(|frontend| frontend.group != 0)
}

/// The backend with this id, unless it is gone or serves another group.
#[inline(always)]
pub fn backend_of(group: GroupId, id: BackendId) -> Option<Entry<Backend>> {
    Entry::at(&BACKENDS, id).filter(|backend| backend.group == group)
}

/// The entry with this id, which may be a free one.
#[inline(always)]
pub fn backend(id: BackendId) -> Option<Entry<Backend>> {
    Entry::at(&BACKENDS, id)
}

/// An entry of a group's lookup table or roster, at the place that [`PageKey`] gives.
#[inline(always)]
pub fn page_entry((page, place): (PageKey, usize)) -> Option<BackendId> {
    get(&PICKS, &page)?.get(place).copied()
}

#[inline(always)]
pub fn word(array: &'static Array<u64>, id: GroupId) -> Option<Word> {
    // SAFETY: an aligned word that is a map's value.
    Some(unsafe { Word::new(array.get_ptr_mut(id.into())?) })
}

/// An entry of the array that `outer` holds, which is really an array of one map.
#[inline(always)]
pub fn inner_value<V>(outer: &'static Array<u32>, index: u32) -> Option<*mut V> {
    value_in_nth(outer, 0, index)
}

/// The same for an array of several maps.
#[inline(always)]
fn value_in_nth<V>(outer: &'static Array<u32>, nth: u32, index: u32) -> Option<*mut V> {
    // SAFETY: the verifier checks that it is a map, and the size of its key.
    let value = unsafe {
        aya_ebpf::helpers::bpf_map_lookup_elem(outer.get_ptr_mut(nth)?.cast(), (&raw const index).cast())
    };
    (!value.is_null()).then_some(value.cast())
}

/// A VIP's entry. It is copied, because [`set_yielded_at`] writes to it.
#[inline(always)]
pub fn vip(&address: &Address) -> Option<Vip> {
    // SAFETY: a map's value, in which any bytes are valid.
    VIPS.get_ptr(address).map(|vip| unsafe { vip.read() })
}

#[inline(always)]
pub fn set_yielded_at(&address: &Address, tick: u32) {
    if let Some(vip) = VIPS.get_ptr_mut(address) {
        // SAFETY: a map's value, to which no reference is ever made.
        unsafe { (*vip).yielded_at = tick };
    }
}

/// Whether the address is a pod's, a Service's or a node's.
#[inline(always)]
pub fn is_in_cluster(address: Address) -> bool {
    longest_match(&RANGES, &Prefix::host(Prefix::CLUSTER_SCOPE, address)).is_some()
        || get(&NODES, &address).is_some()
}
