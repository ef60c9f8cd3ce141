//! `BPF_PROG_TEST_RUN`: a program runs once on a frame, and nothing is sent.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

const BPF_PROG_TEST_RUN: i32 = 10;
/// For what a program adds to a frame.
const GROWTH: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Drop,
    /// On to the next hook, or to the stack.
    Pass,
    /// Out by the interface that it came in on.
    Transmit,
    Redirect,
}

/// The kernel's `bpf_attr` for this command, as far as it is used.
#[repr(C)]
#[derive(Default)]
struct Attributes {
    program: u32,
    result: u32,
    frame_length: u32,
    output_length: u32,
    frame: u64,
    output: u64,
    repeat: u32,
    duration: u32,
    context_length: u32,
    context_output_length: u32,
    context: u64,
    context_output: u64,
}

pub fn xdp(program: impl AsFd, ifindex: u32, frame: &[u8]) -> (Verdict, Vec<u8>) {
    // `xdp_md`: data, data_end, data_meta, ingress_ifindex.
    let (result, output) = run(program.as_fd(), &[0, frame.len() as u32, 0, ifindex], frame);
    let verdict = match result {
        1 => Verdict::Drop,
        2 => Verdict::Pass,
        3 => Verdict::Transmit,
        4 => Verdict::Redirect,
        other => panic!("the XDP program returned {other}"),
    };
    (verdict, output)
}

/// `arrived_on` is 0 for a packet that the host made.
pub fn tc(program: impl AsFd, [arrived_on, ifindex]: [u32; 2], frame: &[u8]) -> (Verdict, Vec<u8>) {
    // `__sk_buff`, up to ingress_ifindex and ifindex.
    let mut context = [0; 11];
    (context[9], context[10]) = (arrived_on, ifindex);
    let (result, output) = run(program.as_fd(), &context, frame);
    let verdict = match result {
        // Not TC_ACT_OK, which would hide the packet from other owners' hooks.
        -1 => Verdict::Pass,
        2 => Verdict::Drop,
        7 => Verdict::Redirect,
        other => panic!("the TC program returned {other}"),
    };
    (verdict, output)
}

fn run(program: BorrowedFd, context: &[u32], frame: &[u8]) -> (i32, Vec<u8>) {
    let mut output = vec![0; frame.len() + GROWTH];
    let mut attributes = Attributes {
        program: program.as_raw_fd() as u32,
        frame_length: frame.len() as u32,
        frame: frame.as_ptr() as u64,
        output_length: output.len() as u32,
        output: output.as_mut_ptr() as u64,
        context_length: size_of_val(context) as u32,
        context: context.as_ptr() as u64,
        ..Attributes::default()
    };
    // SAFETY: each pointer is valid for the length beside it, and only `output` is written.
    let status = unsafe {
        libc::syscall(libc::SYS_bpf, BPF_PROG_TEST_RUN, &raw mut attributes, size_of::<Attributes>())
    };
    assert!(status == 0, "BPF_PROG_TEST_RUN on {} bytes: {}", frame.len(), io::Error::last_os_error());
    output.truncate(attributes.output_length as usize);
    (attributes.result as i32, output)
}
