//! Feeds bytes to the parser that `ULB_FUZZ` names. `make fuzz` links this with libFuzzer. Built as
//! usual, it tries the files that it is given.

#![allow(unexpected_cfgs, reason = "scripts/fuzz-rustc.sh sets `fuzzing`")]
#![cfg_attr(fuzzing, no_main)]

mod bfd;
mod bgp;
mod targets;

use std::sync::LazyLock;

static TARGET: LazyLock<fn(&[u8])> = LazyLock::new(|| match std::env::var("ULB_FUZZ").as_deref() {
    Ok("bfd") => bfd::packets,
    Ok("bgp") => bgp::messages,
    Ok("ini") => targets::ini,
    Ok("manifests") => targets::manifests,
    Ok("import") => targets::import,
    Ok("replication") => targets::replication,
    Ok("snapshot") => targets::snapshot,
    _ => panic!("set ULB_FUZZ to bfd, bgp, ini, manifests, import, replication or snapshot"),
});

/// A panic can't leave this function, so it aborts, and libFuzzer saves the input.
///
/// # Safety
/// `data` points at `length` bytes.
#[unsafe(export_name = "LLVMFuzzerTestOneInput")]
pub unsafe extern "C" fn try_input(data: *const u8, length: usize) -> i32 {
    // SAFETY: the caller's promise.
    TARGET(unsafe { std::slice::from_raw_parts(data, length) });
    0
}

#[cfg(not(fuzzing))]
fn main() -> std::io::Result<()> {
    std::env::args_os().skip(1).try_for_each(|path| std::fs::read(path).map(|input| TARGET(&input)))
}
