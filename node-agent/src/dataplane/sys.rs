//! The `bpf` system call, for what aya lacks or hides: links by pin, and maps of any `Pod`.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use bytemuck::Pod;

#[derive(Clone, Copy)]
pub enum Command {
    MapLookup = 1,
    MapUpdate = 2,
    MapDelete = 3,
    MapNextKey = 4,
    Pin = 6,
    OpenPin = 7,
    TestRun = 10,
    Info = 15,
    LinkCreate = 28,
    LinkUpdate = 29,
    LinkDetach = 34,
}

/// `attributes` are the leading words of the command's `bpf_attr`.
///
/// # Safety
/// Each pointer among them is valid for what the command does with it.
pub unsafe fn bpf(command: Command, attributes: &mut [u64]) -> io::Result<i32> {
    // SAFETY: the kernel stays within the length given, and the caller vouches for the pointers.
    let result = unsafe {
        libc::syscall(libc::SYS_bpf, command as i32, attributes.as_mut_ptr(), size_of_val(attributes))
    };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }
}

/// Two 32-bit fields that share a word of `bpf_attr`.
fn pair(first: u32, second: u32) -> u64 {
    u64::from(first) | u64::from(second) << 32
}

pub fn number(fd: BorrowedFd) -> u32 {
    fd.as_raw_fd() as u32
}

/// # Safety
/// As for [`bpf`], and the command returns a new descriptor.
unsafe fn open(command: Command, attributes: &mut [u64]) -> io::Result<OwnedFd> {
    // SAFETY: the caller's promise, and nothing else owns a new descriptor.
    unsafe { bpf(command, attributes).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

pub fn pin(object: BorrowedFd, path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the path outlives the call.
    unsafe { bpf(Command::Pin, &mut [path.as_ptr() as u64, number(object).into()]) }.map(drop)
}

pub fn open_pin(path: &Path) -> io::Result<OwnedFd> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the path outlives the call.
    unsafe { open(Command::OpenPin, &mut [path.as_ptr() as u64]) }
}

/// The start of the object's `bpf_*_info`, which must end before any field that is a pointer.
pub fn info<T: Pod>(object: BorrowedFd) -> io::Result<T> {
    let mut info = T::zeroed();
    let mut attributes = [pair(number(object), size_of::<T>() as u32), (&raw mut info) as u64];
    // SAFETY: `info` has the length given, and any pointer in it is null.
    unsafe { bpf(Command::Info, &mut attributes) }?;
    Ok(info)
}

/// Runs a TC program once on `frame`, which it may change but not resize. Returns what it returned.
pub fn run(program: BorrowedFd, frame: &mut [u8]) -> io::Result<u32> {
    let (length, bytes) = (frame.len() as u32, frame.as_mut_ptr() as u64);
    // The last word is there for the kernel to write how long it took.
    let mut attributes = [pair(number(program), 0), pair(length, length), bytes, bytes, 0];
    // SAFETY: the kernel reads `frame` before it writes it, and both within its length.
    unsafe { bpf(Command::TestRun, &mut attributes) }?;
    Ok((attributes[0] >> 32) as u32)
}

pub fn link_create(program: BorrowedFd, ifindex: u32, attach_type: u32, flags: u32) -> io::Result<OwnedFd> {
    // SAFETY: there is no pointer.
    unsafe { open(Command::LinkCreate, &mut [pair(number(program), ifindex), pair(attach_type, flags)]) }
}

pub fn link_update(link: BorrowedFd, program: BorrowedFd) -> io::Result<()> {
    // SAFETY: there is no pointer.
    unsafe { bpf(Command::LinkUpdate, &mut [pair(number(link), number(program))]) }.map(drop)
}

pub fn link_detach(link: BorrowedFd) -> io::Result<()> {
    // SAFETY: there is no pointer.
    unsafe { bpf(Command::LinkDetach, &mut [number(link).into()]) }.map(drop)
}

/// `None` where the kernel says that there is no such thing.
pub fn found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
