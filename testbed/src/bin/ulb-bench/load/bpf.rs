//! The `bpf` system call. aya loads programs only from ELF files.

use std::marker::PhantomData;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use anyhow::{Context, Result};
use aya_obj::generated::{
    XDP_FLAGS_DRV_MODE, bpf_attach_type, bpf_attr, bpf_cmd, bpf_map_type, bpf_prog_type,
};
use bytemuck::Pod;
use nix::errno::Errno;
use nix::libc;

use super::assembler::Code;

/// A program's type, where it attaches, and with which flags.
pub struct Kind {
    program: bpf_prog_type,
    attach: bpf_attach_type,
    flags: u32,
}

pub const NATIVE_XDP: Kind = Kind {
    program: bpf_prog_type::BPF_PROG_TYPE_XDP,
    attach: bpf_attach_type::BPF_XDP,
    flags: XDP_FLAGS_DRV_MODE,
};
pub const TCX_INGRESS: Kind = Kind {
    program: bpf_prog_type::BPF_PROG_TYPE_SCHED_CLS,
    attach: bpf_attach_type::BPF_TCX_INGRESS,
    flags: 0,
};

fn attributes() -> bpf_attr {
    // SAFETY: `bpf_attr` holds only integers.
    unsafe { std::mem::zeroed() }
}

/// # Safety
/// Each address in `attr` must be valid for what `command` does with it.
unsafe fn call(command: bpf_cmd, attr: &mut bpf_attr) -> Result<i32> {
    // SAFETY: the kernel stays within `attr`, and the caller vouches for the addresses in it.
    let result = unsafe {
        libc::syscall(libc::SYS_bpf, command as u32, std::ptr::from_mut(attr), size_of::<bpf_attr>())
    };
    Ok(Errno::result(result)?.try_into()?)
}

/// # Safety
/// As for [`call`], and `command` must return a descriptor.
unsafe fn open(command: bpf_cmd, mut attr: bpf_attr) -> Result<OwnedFd> {
    // SAFETY: the descriptor is new, so nothing else owns it.
    unsafe { Ok(OwnedFd::from_raw_fd(call(command, &mut attr)?)) }
}

fn number(descriptor: &OwnedFd) -> u32 {
    descriptor.as_raw_fd().cast_unsigned()
}

/// `sizes` are those of a key and a value.
pub fn create_map(kind: bpf_map_type, [key, value]: [usize; 2], entries: u32) -> Result<OwnedFd> {
    let mut attr = attributes();
    attr.__bindgen_anon_1.map_type = kind as u32;
    attr.__bindgen_anon_1.key_size = key.try_into()?;
    attr.__bindgen_anon_1.value_size = value.try_into()?;
    attr.__bindgen_anon_1.max_entries = entries;
    // SAFETY: there are no addresses.
    unsafe { open(bpf_cmd::BPF_MAP_CREATE, attr) }.context("make a BPF map")
}

/// A map with one entry.
pub struct Single<T>(OwnedFd, PhantomData<T>);

impl<T: Pod> Single<T> {
    pub fn array(value: T) -> Result<Self> {
        Self::new(bpf_map_type::BPF_MAP_TYPE_ARRAY, value)
    }

    fn new(kind: bpf_map_type, mut value: T) -> Result<Self> {
        let map = Self(create_map(kind, [size_of::<u32>(), size_of::<T>()], 1)?, PhantomData);
        map.access(bpf_cmd::BPF_MAP_UPDATE_ELEM, &mut value).map(|()| map)
    }

    pub fn map(&self) -> &OwnedFd {
        &self.0
    }

    pub fn read(&self) -> Result<T> {
        let mut value = T::zeroed();
        self.access(bpf_cmd::BPF_MAP_LOOKUP_ELEM, &mut value).map(|()| value)
    }

    fn access(&self, command: bpf_cmd, value: &mut T) -> Result<()> {
        let (key, mut attr) = (0_u32, attributes());
        attr.__bindgen_anon_2.map_fd = number(&self.0);
        attr.__bindgen_anon_2.key = &raw const key as u64;
        attr.__bindgen_anon_2.__bindgen_anon_1.value = std::ptr::from_mut(value) as u64;
        // SAFETY: the key and the value have the sizes that the map was made with.
        unsafe { call(command, &mut attr) }.map(drop)
    }
}

impl Single<u32> {
    /// The target of a tail call.
    pub fn program(program: &OwnedFd) -> Result<Self> {
        Self::new(bpf_map_type::BPF_MAP_TYPE_PROG_ARRAY, number(program))
    }
}

pub fn load(kind: &Kind, code: &Code) -> Result<OwnedFd> {
    let mut attr = attributes();
    attr.__bindgen_anon_3.prog_type = kind.program as u32;
    attr.__bindgen_anon_3.expected_attach_type = kind.attach as u32;
    attr.__bindgen_anon_3.insn_cnt = code.0.len().try_into()?;
    attr.__bindgen_anon_3.insns = code.0.as_ptr() as u64;
    attr.__bindgen_anon_3.license = c"Dual MIT/GPL".as_ptr() as u64;
    // SAFETY: the kernel reads as many instructions as there are, and a string that ends in NUL.
    unsafe { open(bpf_cmd::BPF_PROG_LOAD, attr) }.context("load a BPF program")
}

/// The program stays attached until the returned link is dropped.
pub fn attach(kind: &Kind, program: &OwnedFd, ifindex: u32) -> Result<OwnedFd> {
    let mut attr = attributes();
    attr.link_create.__bindgen_anon_1.prog_fd = number(program);
    attr.link_create.__bindgen_anon_2.target_ifindex = ifindex;
    (attr.link_create.attach_type, attr.link_create.flags) = (kind.attach as u32, kind.flags);
    // SAFETY: there are no addresses.
    unsafe { open(bpf_cmd::BPF_LINK_CREATE, attr) }.context("attach a BPF program (this needs Linux 6.6)")
}

pub fn program_by_id(id: u32) -> Result<OwnedFd> {
    let mut attr = attributes();
    attr.__bindgen_anon_6.__bindgen_anon_1.prog_id = id;
    // SAFETY: there are no addresses.
    unsafe { open(bpf_cmd::BPF_PROG_GET_FD_BY_ID, attr) }.context("open a BPF program")
}

pub struct TestRun {
    /// For each time, on average.
    pub nanoseconds: u32,
    pub last_verdict: u32,
}

/// Runs an XDP program on a frame that seems to have come by this interface of the thread's namespace.
pub fn test_run(program: &OwnedFd, frame: &[u8], ifindex: u32, times: u32) -> Result<TestRun> {
    let (length, mut attr) = (frame.len().try_into()?, attributes());
    // An `xdp_md`.
    let context: [u32; 6] = [0, length, 0, ifindex, 0, 0];
    attr.test.prog_fd = number(program);
    (attr.test.data_in, attr.test.data_size_in) = (frame.as_ptr() as u64, length);
    (attr.test.ctx_in, attr.test.ctx_size_in) = (context.as_ptr() as u64, size_of_val(&context).try_into()?);
    attr.test.repeat = times;
    // SAFETY: the kernel only reads the frame and the context, and answers in the same part of `attr`.
    unsafe {
        call(bpf_cmd::BPF_PROG_TEST_RUN, &mut attr).context("run a BPF program")?;
        Ok(TestRun { nanoseconds: attr.test.duration, last_verdict: attr.test.retval })
    }
}
