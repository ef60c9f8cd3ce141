//! Sums in one's complement, over words as they lie in memory: byte order makes no difference.

/// `sum` must be under 2^47. The result is 0 only if `sum` is.
#[inline(always)]
pub fn fold(sum: u64) -> u16 {
    let sum = ((sum & 0xffff) + (sum >> 16)) as u32;
    (sum.wrapping_add(sum.rotate_left(16)) >> 16) as u16
}

/// Whether `sum` folds to either zero, by one multiplication: multiples of an odd number are those
/// that its inverse maps to the lowest values.
#[inline(always)]
pub fn is_zero(sum: u64) -> bool {
    const INVERSE: u64 = 0xfffe_fffe_fffe_ffff;
    const _: () = assert!(INVERSE.wrapping_mul(0xffff) == 1);
    sum.wrapping_mul(INVERSE) <= u64::MAX / 0xffff
}

/// What cancels `sum`, which must be under 2^36.
#[inline(always)]
pub fn minus(sum: u64) -> u64 {
    (0xffff << 21) - sum
}

#[inline(always)]
pub fn sum<const N: usize>(words: &[u64; N]) -> u64 {
    words.iter().map(|word| (word >> 32) + (word & 0xffff_ffff)).sum()
}
