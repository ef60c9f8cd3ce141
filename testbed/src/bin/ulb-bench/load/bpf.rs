//! The `bpf` system call. aya loads programs only from ELF files.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::libc;

use super::assembler::Code;

const MAP_CREATE: i32 = 0;
const MAP_LOOKUP_ELEM: i32 = 1;
const PROG_LOAD: i32 = 5;
const LINK_CREATE: i32 = 28;

/// A program's type, where it attaches, and with which flags.
pub struct Kind {
    program: u32,
    attach: u32,
    flags: u32,
}

pub const NATIVE_XDP: Kind = Kind { program: 6, attach: 37, flags: 1 << 2 };
pub const TCX_INGRESS: Kind = Kind { program: 3, attach: 46, flags: 0 };

/// A prefix of `union bpf_attr`, field by field. The kernel takes the rest to be zero.
#[derive(Default)]
struct Attributes(Vec<u8>);

impl Attributes {
    fn words(mut self, words: &[u32]) -> Self {
        self.0.extend(words.iter().flat_map(|word| word.to_ne_bytes()));
        self
    }

    fn pointer<T>(mut self, pointer: *const T) -> Self {
        self.0.extend((pointer.expose_provenance() as u64).to_ne_bytes());
        self
    }

    /// # Safety
    /// Each pointer must be good for what `command` does with it.
    unsafe fn call(mut self, command: i32) -> Result<i32> {
        // Some commands write their results into later fields.
        self.0.resize(128, 0);
        // SAFETY: the buffer has the length given, and the caller vouches for the pointers in it.
        let result = unsafe { libc::syscall(libc::SYS_bpf, command, self.0.as_mut_ptr(), self.0.len()) };
        Ok(Errno::result(result)?.try_into()?)
    }

    /// # Safety
    /// As for [`Self::call`], and `command` must return a descriptor.
    unsafe fn open(self, command: i32) -> Result<OwnedFd> {
        // SAFETY: the descriptor is new, so nothing else owns it.
        unsafe { Ok(OwnedFd::from_raw_fd(self.call(command)?)) }
    }
}

fn number(descriptor: &OwnedFd) -> u32 {
    descriptor.as_raw_fd().cast_unsigned()
}

/// An array map whose only value is `N` counters.
pub struct Counters<const N: usize>(OwnedFd);

impl<const N: usize> Counters<N> {
    pub fn new() -> Result<Self> {
        const ARRAY: u32 = 2;
        let attributes = Attributes::default().words(&[ARRAY, 4, size_of::<[u64; N]>().try_into()?, 1]);
        // SAFETY: there are no pointers.
        unsafe { attributes.open(MAP_CREATE) }.map(Self).context("make a BPF map")
    }

    pub fn map(&self) -> &OwnedFd {
        &self.0
    }

    pub fn read(&self) -> Result<[u64; N]> {
        let (key, mut counters) = (0_u32, [0; N]);
        let attributes = Attributes::default().words(&[number(&self.0), 0]);
        // SAFETY: the key and the value have the sizes that the map was made with.
        unsafe { attributes.pointer(&raw const key).pointer(&raw mut counters).call(MAP_LOOKUP_ELEM) }?;
        Ok(counters)
    }
}

pub fn load(kind: &Kind, code: &Code) -> Result<OwnedFd> {
    let attributes = (Attributes::default().words(&[kind.program, code.0.len().try_into()?]))
        .pointer(code.0.as_ptr())
        .pointer(c"Dual MIT/GPL".as_ptr())
        // No log, version, flags, name or device.
        .words(&[0; 11])
        .words(&[kind.attach]);
    // SAFETY: the kernel reads as many instructions as there are, and a string that ends in NUL.
    unsafe { attributes.open(PROG_LOAD) }.context("load a BPF program")
}

/// The program stays attached until the returned link is dropped.
pub fn attach(kind: &Kind, program: &OwnedFd, ifindex: u32) -> Result<OwnedFd> {
    let attributes = Attributes::default().words(&[number(program), ifindex, kind.attach, kind.flags]);
    // SAFETY: there are no pointers.
    unsafe { attributes.open(LINK_CREATE) }.context("attach a BPF program (this needs Linux 6.6)")
}
