//! What ulb's processes and maps take, in bytes.

use std::collections::BTreeMap;
use std::fs;
use std::os::fd::{AsFd, AsRawFd};

use anyhow::{Context, Result};
use aya::maps::{MapData, MapInfo};
use aya::programs::ProgramInfo;
use ulb_testbed::Host;

pub const MEGABYTE: f64 = 1e6;

/// A process's resident memory, its code included and the BPF maps that it has mapped left out.
pub fn resident(pid: u32) -> Result<u64> {
    Ok(resident_in(&fs::read_to_string(format!("/proc/{pid}/smaps"))?))
}

/// The [`resident`] memory of the largest process, in megabytes.
pub fn largest(processes: &[u32]) -> Result<f64> {
    processes.iter().try_fold(0.0, |most: f64, &pid| Ok(most.max(resident(pid)? as f64 / MEGABYTE)))
}

/// The most that a process has had resident, mapped files included.
pub fn peak(pid: u32) -> Result<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    let kib = line.and_then(|line| line.split_whitespace().next()?.parse::<u64>().ok());
    Ok(kib.context("the kernel tells no peak")? * 1024)
}

fn resident_in(smaps: &str) -> u64 {
    let (mut total, mut in_map) = (0, false);
    for line in smaps.lines() {
        let mut words = line.split_whitespace();
        match words.next() {
            Some("Rss:") if !in_map => total += words.next().and_then(|kib| kib.parse().ok()).unwrap_or(0),
            Some(range) if !range.ends_with(':') => in_map = line.ends_with("bpf-map"),
            _ => {}
        }
    }
    total * 1024
}

/// The kernel's own account of each of ulb's maps on a host, by name: those that are pinned, and those that only its
/// programs hold.
pub fn maps(host: &Host) -> Result<BTreeMap<String, u64>> {
    let pins =
        |folder| fs::read_dir(host.path(&format!("/sys/fs/bpf/ulb/v{}/{folder}", ulb_layout::VERSION)));
    let mut names = BTreeMap::new();
    for pin in pins("programs")? {
        let ids = ProgramInfo::from_pin(pin?.path())?.map_ids()?.into_iter().flatten();
        names.extend(ids.map(|id| (id, id.to_string())));
    }
    for pin in pins("maps")? {
        let pin = pin?;
        names.insert(MapInfo::from_pin(pin.path())?.id(), pin.file_name().display().to_string());
    }
    let size = |(id, name)| {
        let map = MapData::from_id(id)?;
        let facts = fs::read_to_string(format!("/proc/self/fdinfo/{}", map.fd().as_fd().as_raw_fd()))?;
        let bytes = facts.lines().find_map(|line| line.strip_prefix("memlock:")?.trim().parse().ok());
        Ok((name, bytes.context("the kernel tells no map's size")?))
    };
    names.into_iter().map(size).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_mapped_table_is_not_the_agents_own_memory() {
        let smaps = "1000-2000 r-xp 0 00:01 7 /ulb-agent\nSize: 8 kB\nRss: 4 kB\n\
                     3000-9000 rw-s 0 00:0f 9 anon_inode:bpf-map\nRss: 900 kB\n\
                     a000-b000 rw-p 0 00:00 0\nRss: 2 kB\nVmFlags: rd wr\n";
        assert_eq!(super::resident_in(smaps), 6 * 1024);
    }
}
