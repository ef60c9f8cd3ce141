//! The inner loop of the agent's walks over arrays, which are large and mostly empty. It is here because
//! this small crate is optimised in debug builds too.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

/// The entries, each of `width` words, that are not all zeroes, with their indexes.
pub fn used_entries(words: &[AtomicU64], width: usize) -> impl Iterator<Item = (usize, &[AtomicU64])> {
    let mut next = 0;
    core::iter::from_fn(move || {
        let index = next + first_nonzero(&words[next * width..])? / width;
        next = index + 1;
        Some((index, &words[index * width..][..width]))
    })
}

#[inline(never)]
fn first_nonzero(words: &[AtomicU64]) -> Option<usize> {
    words.iter().position(|word| word.load(Relaxed) != 0)
}
