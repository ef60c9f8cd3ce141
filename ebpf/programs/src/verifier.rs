//! Helpers that make the compiler's output acceptable to the kernel's verifier.

/// What a global function returns when it has no result. The verifier wants a number from each.
#[repr(u32)]
pub enum Done {
    Done,
}

/// Returns `value`, and hides from the compiler what it is. That stops an optimisation whose result the
/// verifier can't follow.
#[inline(always)]
pub fn opaque(value: u32) -> u32 {
    opaque_u64(value.into()) as u32
}

#[inline(always)]
pub fn opaque_u64(mut value: u64) -> u64 {
    // SAFETY: it changes nothing. Empty assembly would yield BTF line information that the kernel rejects.
    unsafe { core::arch::asm!("{0} = {0}", inout(reg) value, options(nostack, nomem, pure)) };
    value
}

/// Tests a global function's argument for null. The verifier checks such a function apart from its
/// callers, so it demands the test, which the compiler would remove from a reference.
#[inline(always)]
pub fn non_null<T>(argument: &mut T) -> Option<&mut T> {
    let mut pointer = core::ptr::from_mut(argument);
    // SAFETY: it changes nothing, so the pointer is still the reference.
    unsafe {
        core::arch::asm!("{0} = {0}", inout(reg) pointer, options(nostack));
        pointer.as_mut()
    }
}

/// `length`, if it is from 1 to `N`, in a form whose bounds the verifier can follow.
#[inline(always)]
pub fn bounded<const N: usize>(length: u32) -> Option<usize> {
    let last = opaque_u64(u64::from(length).wrapping_sub(1)) as usize;
    (last < N).then(|| last + 1)
}

/// An address in 32-bit words, for a kernel struct that holds it at an odd word. The compiler would
/// join the stores, but the BPF stack takes only aligned access.
#[inline(always)]
pub fn to_words([high, low]: [u64; 2]) -> [u32; 4] {
    [opaque(high as u32), opaque((high >> 32) as u32), opaque(low as u32), opaque((low >> 32) as u32)]
}

/// The reverse of [`to_words`].
#[inline(always)]
pub fn from_words(words: &[u32; 4]) -> [u64; 2] {
    let pair = |at: usize| u64::from(opaque(words[at])) | u64::from(opaque(words[at + 1])) << 32;
    [pair(0), pair(2)]
}

/// -1 if `number` is negative, else 0. It has no branch, so it does not double the paths to verify.
#[inline(always)]
pub fn sign(mut number: i64) -> i64 {
    // SAFETY: arithmetic on a register. In Rust, the compiler would turn it back into a branch.
    unsafe { core::arch::asm!("{0} s>>= 63", inout(reg) number, options(nostack, nomem, pure)) };
    number
}

/// With no branch, so that the verifier has one path to check and not two for each call.
#[inline(always)]
pub fn minimum(a: i64, b: i64) -> i64 {
    a + ((b - a) & sign(b - a))
}
