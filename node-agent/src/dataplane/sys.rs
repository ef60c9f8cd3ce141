//! The `bpf` system call, for what aya lacks: updating and detaching pinned links, running a program on a
//! frame, and map entries whose types are not `aya::Pod`. Every public function here is safe for any input.

#![expect(unsafe_code, reason = "the bpf system call")]

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Result, anyhow, bail};
use aya::maps::{MapData, MapInfo, MapType};
use aya_obj::generated::{bpf_attach_type, bpf_attr, bpf_cmd, bpf_link_info, bpf_link_type, bpf_map_type};

/// The kernel requires zeroes in the fields that a command does not use.
fn attributes() -> bpf_attr {
    // SAFETY: `bpf_attr` holds only integers.
    unsafe { std::mem::zeroed() }
}

/// # Safety
/// Each address in `attributes` must be valid for what `command` reads or writes there.
unsafe fn bpf(command: bpf_cmd, attributes: &mut bpf_attr) -> io::Result<i32> {
    // SAFETY: the kernel stays within `attributes`, and the caller vouches for the addresses in it.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, command as u32, &raw mut *attributes, size_of::<bpf_attr>()) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }
}

fn raw(fd: BorrowedFd) -> u32 {
    fd.as_raw_fd() as u32
}

pub fn pin(object: BorrowedFd, path: &Path) -> io::Result<()> {
    let (path, mut attr) = (CString::new(path.as_os_str().as_bytes())?, attributes());
    attr.__bindgen_anon_4.pathname = path.as_ptr() as u64;
    attr.__bindgen_anon_4.bpf_fd = raw(object);
    // SAFETY: the only address is that of `path`, which ends with a NUL and outlives the call.
    unsafe { bpf(bpf_cmd::BPF_OBJ_PIN, &mut attr) }.map(drop)
}

pub fn open_pin(path: &Path) -> io::Result<OwnedFd> {
    let (path, mut attr) = (CString::new(path.as_os_str().as_bytes())?, attributes());
    attr.__bindgen_anon_4.pathname = path.as_ptr() as u64;
    // SAFETY: `path` ends with a NUL and outlives the call, which returns a descriptor that nothing else
    // owns.
    unsafe { bpf(bpf_cmd::BPF_OBJ_GET, &mut attr).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

/// A hash map that takes memory for an entry only while it has it.
pub fn create_hash_map<K, V>(name: &str, length: u32) -> io::Result<OwnedFd> {
    let mut attr =
        map_attributes(bpf_map_type::BPF_MAP_TYPE_HASH, name, [size_of::<K>(), size_of::<V>()], length);
    attr.__bindgen_anon_1.map_flags = aya_obj::generated::BPF_F_NO_PREALLOC;
    create_map(attr)
}

pub fn create_lru_map<K, V>(name: &str, length: u32) -> io::Result<OwnedFd> {
    create_map(map_attributes(
        bpf_map_type::BPF_MAP_TYPE_LRU_HASH,
        name,
        [size_of::<K>(), size_of::<V>()],
        length,
    ))
}

/// An array that can be mapped into memory, which aligns it to cache lines too.
pub fn create_array<V>(name: &str, length: u32) -> io::Result<OwnedFd> {
    create_array_with::<V>(name, length, aya_obj::generated::BPF_F_MMAPABLE)
}

/// The same, but it fits [`create_array_of_maps`] whatever its length. A lookup then takes a call.
pub fn create_inner_array<V>(name: &str, length: u32) -> io::Result<OwnedFd> {
    create_array_with::<V>(
        name,
        length,
        aya_obj::generated::BPF_F_MMAPABLE | aya_obj::generated::BPF_F_INNER_MAP,
    )
}

fn create_array_with<V>(name: &str, length: u32, flags: u32) -> io::Result<OwnedFd> {
    let mut attr =
        map_attributes(bpf_map_type::BPF_MAP_TYPE_ARRAY, name, [size_of::<u32>(), size_of::<V>()], length);
    attr.__bindgen_anon_1.map_flags = flags;
    create_map(attr)
}

/// An array with room for so many maps like `model`.
pub fn create_array_of_maps(name: &str, model: BorrowedFd, length: u32) -> io::Result<OwnedFd> {
    let mut attr =
        map_attributes(bpf_map_type::BPF_MAP_TYPE_ARRAY_OF_MAPS, name, [size_of::<u32>(); 2], length);
    attr.__bindgen_anon_1.inner_map_fd = raw(model);
    create_map(attr)
}

fn map_attributes(kind: bpf_map_type, name: &str, [key, value]: [usize; 2], length: u32) -> bpf_attr {
    let (mut attr, mut map_name) = (attributes(), [0; 16]);
    // The last byte must stay 0.
    map_name[..15].iter_mut().zip(name.bytes()).for_each(|(to, byte)| *to = byte as _);
    attr.__bindgen_anon_1.map_name = map_name;
    (attr.__bindgen_anon_1.map_type, attr.__bindgen_anon_1.max_entries) = (kind as u32, length);
    (attr.__bindgen_anon_1.key_size, attr.__bindgen_anon_1.value_size) = (key as u32, value as u32);
    attr
}

fn create_map(mut attr: bpf_attr) -> io::Result<OwnedFd> {
    // SAFETY: `map_attributes` sets no address, and the call returns a descriptor that nothing else owns.
    unsafe { bpf(bpf_cmd::BPF_MAP_CREATE, &mut attr).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

/// Runs a TC program once on `frame`, which it may change but not resize. Returns the program's result.
pub fn run(program: BorrowedFd, frame: &mut [u8]) -> io::Result<u32> {
    // The kernel would take an output size of 0 to mean that there is no limit.
    let length = u32::try_from(frame.len()).ok().filter(|length| *length > 0);
    let length = length.ok_or(io::ErrorKind::InvalidInput)?;
    let (address, mut attr) = (frame.as_mut_ptr() as u64, attributes());
    attr.test.prog_fd = raw(program);
    (attr.test.data_in, attr.test.data_size_in) = (address, length);
    (attr.test.data_out, attr.test.data_size_out) = (address, length);
    // SAFETY: the kernel reads and then writes at most `length` bytes of `frame`. It fills in `test.retval`.
    unsafe { bpf(bpf_cmd::BPF_PROG_TEST_RUN, &mut attr).map(|_| attr.test.retval) }
}

pub fn link_create(
    program: BorrowedFd,
    ifindex: u32,
    kind: bpf_attach_type,
    flags: u32,
) -> io::Result<OwnedFd> {
    let mut attr = attributes();
    attr.link_create.__bindgen_anon_1.prog_fd = raw(program);
    attr.link_create.__bindgen_anon_2.target_ifindex = ifindex;
    (attr.link_create.attach_type, attr.link_create.flags) = (kind as u32, flags);
    // SAFETY: no address is set, and the call returns a descriptor that nothing else owns.
    unsafe { bpf(bpf_cmd::BPF_LINK_CREATE, &mut attr).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

pub fn link_update(link: BorrowedFd, program: BorrowedFd) -> io::Result<()> {
    let mut attr = attributes();
    attr.link_update.link_fd = raw(link);
    attr.link_update.__bindgen_anon_1.new_prog_fd = raw(program);
    // SAFETY: the command takes no address.
    unsafe { bpf(bpf_cmd::BPF_LINK_UPDATE, &mut attr) }.map(drop)
}

pub fn link_detach(link: BorrowedFd) -> io::Result<()> {
    let mut attr = attributes();
    attr.link_detach.link_fd = raw(link);
    // SAFETY: the command takes no address.
    unsafe { bpf(bpf_cmd::BPF_LINK_DETACH, &mut attr) }.map(drop)
}

/// The ids of the TCX programs on one side of an interface, in the order in which they run.
pub fn tcx_programs(ifindex: u32, side: bpf_attach_type) -> io::Result<Vec<u32>> {
    // The kernel's BPF_MPROG_MAX.
    let (mut ids, mut attr) = (vec![0; 64], attributes());
    (attr.query.__bindgen_anon_1.target_ifindex, attr.query.attach_type) = (ifindex, side as u32);
    (attr.query.prog_ids, attr.query.__bindgen_anon_2.count) = (ids.as_mut_ptr() as u64, ids.len() as u32);
    // SAFETY: the kernel writes at most `count` ids, and then sets `count`, which is an integer.
    let count =
        unsafe { bpf(bpf_cmd::BPF_PROG_QUERY, &mut attr).map(|_| attr.query.__bindgen_anon_2.count) }?;
    ids.truncate(count as usize);
    Ok(ids)
}

pub struct LinkInfo {
    pub program_id: u32,
    /// `None` if the link is detached, or is neither XDP nor TCX.
    pub ifindex: Option<u32>,
}

pub fn link_info(link: BorrowedFd) -> io::Result<LinkInfo> {
    const XDP: u32 = bpf_link_type::BPF_LINK_TYPE_XDP as u32;
    const TCX: u32 = bpf_link_type::BPF_LINK_TYPE_TCX as u32;
    // SAFETY: `bpf_link_info` holds only integers.
    let (mut info, mut attr) = (unsafe { std::mem::zeroed::<bpf_link_info>() }, attributes());
    attr.info.bpf_fd = raw(link);
    (attr.info.info, attr.info.info_len) = ((&raw mut info) as u64, size_of_val(&info) as u32);
    // SAFETY: `info` has the length given. It is all zeroes, so the kernel finds no further address in it.
    unsafe { bpf(bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, &mut attr) }?;
    // SAFETY: the whole union is initialized, and both members are integers.
    let ifindex = unsafe {
        match info.type_ {
            XDP => info.__bindgen_anon_1.xdp.ifindex,
            TCX => info.__bindgen_anon_1.tcx.ifindex,
            _ => 0,
        }
    };
    Ok(LinkInfo { program_id: info.prog_id, ifindex: Some(ifindex).filter(|ifindex| *ifindex != 0) })
}

/// A pinned map whose keys and values are bytes. The kernel takes no lengths with them, so each call checks
/// its buffers against the map's own sizes.
pub struct RawMap {
    map: MapData,
    info: MapInfo,
    /// How many values a key has: one, or one for each CPU.
    copies: usize,
}

impl RawMap {
    pub fn open(path: &Path) -> Result<Self> {
        let map = MapData::from_pin(path)?;
        let info = map.info()?;
        let copies = match info.map_type()? {
            MapType::Array
            | MapType::ArrayOfMaps
            | MapType::DevMapHash
            | MapType::Hash
            | MapType::LruHash
            | MapType::LpmTrie => 1,
            // The kernel pads each CPU's value to a multiple of 8 bytes.
            MapType::PerCpuArray if info.value_size().is_multiple_of(8) => {
                aya::util::nr_cpus().map_err(|(path, error)| anyhow!("reading {path}: {error}"))?
            }
            kind => bail!("ulb has no {kind:?} map with values of {} bytes", info.value_size()),
        };
        Ok(Self { map, info, copies })
    }

    pub fn info(&self) -> &MapInfo {
        &self.info
    }

    pub fn copies(&self) -> usize {
        self.copies
    }

    pub fn lookup(&self, key: &[u8], values: &mut [u8]) -> io::Result<()> {
        let mut attr = self.attributes(Some(key));
        assert_eq!(values.len(), self.values_size());
        attr.__bindgen_anon_2.__bindgen_anon_1.value = values.as_mut_ptr() as u64;
        // SAFETY: the kernel reads one key and writes `values_size` bytes, and both lengths are checked.
        unsafe { bpf(bpf_cmd::BPF_MAP_LOOKUP_ELEM, &mut attr) }.map(drop)
    }

    pub fn update(&self, key: &[u8], values: &[u8], flags: u32) -> io::Result<()> {
        let mut attr = self.attributes(Some(key));
        attr.__bindgen_anon_2.flags = flags.into();
        assert_eq!(values.len(), self.values_size());
        attr.__bindgen_anon_2.__bindgen_anon_1.value = values.as_ptr() as u64;
        // SAFETY: the kernel reads one key and `values_size` bytes, and both lengths are checked.
        unsafe { bpf(bpf_cmd::BPF_MAP_UPDATE_ELEM, &mut attr) }.map(drop)
    }

    pub fn delete(&self, key: &[u8]) -> io::Result<()> {
        // SAFETY: the kernel reads one key, whose length is checked.
        unsafe { bpf(bpf_cmd::BPF_MAP_DELETE_ELEM, &mut self.attributes(Some(key))) }.map(drop)
    }

    /// Writes the key that follows `key` into `next`. With no `key`, it writes the first.
    pub fn next_key(&self, key: Option<&[u8]>, next: &mut [u8]) -> io::Result<()> {
        let mut attr = self.attributes(key);
        assert_eq!(next.len(), self.info.key_size() as usize);
        attr.__bindgen_anon_2.__bindgen_anon_1.next_key = next.as_mut_ptr() as u64;
        // SAFETY: the kernel reads at most one key and writes one, and both lengths are checked.
        unsafe { bpf(bpf_cmd::BPF_MAP_GET_NEXT_KEY, &mut attr) }.map(drop)
    }

    pub fn values_size(&self) -> usize {
        self.info.value_size() as usize * self.copies
    }

    fn attributes(&self, key: Option<&[u8]>) -> bpf_attr {
        assert!(key.is_none_or(|key| key.len() == self.info.key_size() as usize));
        let mut attr = attributes();
        attr.__bindgen_anon_2.map_fd = raw(self.as_fd());
        attr.__bindgen_anon_2.key = key.map_or(0, |key| key.as_ptr() as u64);
        attr
    }
}

impl AsFd for RawMap {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.map.fd().as_fd()
    }
}

/// Turns the kernel's "not found" into `None`.
pub fn found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
