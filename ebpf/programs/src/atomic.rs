//! Words that several CPUs and the agent change at once. `core` has no atomics for this target.

use core::arch::asm;

#[derive(Clone, Copy)]
pub struct Word(*mut u64);

impl Word {
    /// # Safety
    /// `word` is aligned, and lies in a map's value.
    #[inline(always)]
    pub unsafe fn new(word: *mut u64) -> Self {
        Self(word)
    }

    #[inline(always)]
    pub fn load(self) -> u64 {
        // SAFETY: valid by `new`, and an aligned load does not tear.
        unsafe { self.0.read_volatile() }
    }

    /// Like `load`, but ordered after the load of `earlier`, because the address depends on that value.
    #[inline(always)]
    pub fn load_after(self, earlier: u64) -> u64 {
        self.after(earlier).load()
    }

    /// The same word, by an address that depends on `earlier`.
    #[inline(always)]
    pub fn after(self, earlier: u64) -> Self {
        let mut zero = earlier;
        // SAFETY: the offset is 0, and the word is valid by `new`.
        unsafe {
            asm!("{0} &= 0", inout(reg) zero, options(nostack, nomem));
            Self(self.0.byte_add(zero as usize))
        }
    }

    #[inline(always)]
    pub const fn as_ptr(self) -> *mut u64 {
        self.0
    }

    #[inline(always)]
    pub fn store(self, value: u64) {
        // SAFETY: valid by `new`.
        unsafe { self.0.write_volatile(value) }
    }

    /// Like `store`, but other CPUs see every earlier write first.
    #[inline(always)]
    pub fn store_release(self, value: u64) {
        // SAFETY: valid by `new`.
        unsafe {
            asm!("{0} = xchg_64({1} + 0, {0})", inout(reg) value => _, in(reg) self.0, options(nostack))
        }
    }

    /// Whether the word was `old`, and is now `new`.
    #[inline(always)]
    pub fn compare_and_swap(self, old: u64, new: u64) -> bool {
        let found: u64;
        // SAFETY: valid by `new`.
        unsafe {
            asm!(
                "r0 = cmpxchg_64({0} + 0, r0, {1})",
                in(reg) self.0, in(reg) new, inout("r0") old => found, options(nostack),
            );
        }
        found == old
    }

    /// Returns what the word was.
    #[inline(always)]
    pub fn add(self, mut amount: u64) -> u64 {
        // SAFETY: valid by `new`.
        unsafe {
            asm!("{0} = atomic_fetch_add((u64 *)({1} + 0), {0})", inout(reg) amount, in(reg) self.0, options(nostack));
        }
        amount
    }
}
