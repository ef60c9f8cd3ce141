//! Keeping the compiler from optimisations that the verifier would refuse.

/// `value`, of which the compiler then knows nothing.
#[inline(always)]
pub fn opaque(value: u32) -> u32 {
    opaque_wide(value.into()) as u32
}

#[inline(always)]
pub fn opaque_wide(mut value: u64) -> u64 {
    // SAFETY: it changes nothing. With no instruction at all, the kernel would refuse the line numbers.
    unsafe { core::arch::asm!("{0} = {0}", inout(reg) value, options(nostack, nomem, pure)) };
    value
}

/// An argument of a global function. The verifier checks such a function once, apart from its
/// callers, and so takes any pointer to be possibly null.
#[inline(always)]
pub fn given<T>(argument: &mut T) -> Option<&mut T> {
    let mut pointer = core::ptr::from_mut(argument);
    // SAFETY: it changes nothing, so the pointer is still the reference.
    unsafe {
        core::arch::asm!("{0} = {0}", inout(reg) pointer, options(nostack));
        pointer.as_mut()
    }
}

/// For a kernel struct that holds an address at an odd word: the stack takes only aligned access.
#[inline(always)]
pub fn split([high, low]: [u64; 2]) -> [u32; 4] {
    [opaque(high as u32), opaque((high >> 32) as u32), opaque(low as u32), opaque((low >> 32) as u32)]
}

/// The reverse of [`split`].
#[inline(always)]
pub fn join(words: &[u32; 4]) -> [u64; 2] {
    let pair = |at: usize| u64::from(opaque(words[at])) | u64::from(opaque(words[at + 1])) << 32;
    [pair(0), pair(2)]
}
