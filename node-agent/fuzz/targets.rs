//! Each parser must not panic, must refuse in words that are safe to print, and must read back
//! what it accepted once that is written out again.

use std::fmt::Debug;
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use nix::sys::memfd::{MFdFlags, memfd_create};
use ulb_agent::source::file::{ConfigFile, Format, VirtualServer};
use ulb_core::desired::Config;
use ulb_core::election::Heartbeat;
use ulb_core::peer::codec::Wire;
use ulb_core::peer::{Hello, Outline};
use ulb_core::replication::{Request, Response};
use ulb_verbs::archive;
use ulb_verbs::snapshot::SnapshotFile;

fn assert_printable(error: &anyhow::Error) {
    let words = format!("{error:#}");
    assert!(!words.is_empty() && words.chars().all(|it| it == '\n' || !it.is_control()), "{words:?}");
}

fn read_config(input: &[u8], format: Format) -> Option<Config> {
    let file = std::fs::File::from(memfd_create("config", MFdFlags::empty()).expect("a file in memory"));
    file.write_all_at(input, 0).expect("room in memory");
    let read = ConfigFile::open(format!("/proc/self/fd/{}", file.as_raw_fd()).as_ref(), format);
    let refusal = |error: &anyhow::Error| {
        assert_printable(error);
        assert!(error.to_string().contains(": line "), "{error:?} names no line");
    };
    read.inspect_err(refusal).ok().map(|(_, desired)| desired)
}

pub fn ini(input: &[u8]) {
    for vip in ["10.0.0.1", "fd00::1"].map(|vip| vip.parse::<IpAddr>().expect("an address")) {
        let format = || Format::Ini(VirtualServer::new(vip, &[5683]).expect("a unicast address"));
        let Some(desired) = read_config(input, format()) else { continue };
        let servers = desired.balancers.values().flat_map(|balancer| balancer.backends.iter());
        let lines: String = servers.map(|server| format!("{}\n", server.address)).collect();
        assert_eq!(read_config(format!("[Real Servers]\n{lines}").as_bytes(), format()), Some(desired));
    }
}

pub fn manifests(input: &[u8]) {
    let Some(desired) = read_config(input, Format::Manifests) else { return };
    for balancer in desired.balancers.values() {
        assert!(!balancer.vips.is_empty() && !balancer.ports.is_empty(), "{balancer:?}");
        assert!(balancer.backends.iter().all(|it| it.ports.len() == balancer.ports.len()), "{balancer:?}");
    }
}

pub fn import(input: &[u8]) {
    let read = |input| archive::read(input).collect::<anyhow::Result<Vec<_>>>();
    let Ok(entries) = read(input).inspect_err(assert_printable) else { return };
    let mut written = Vec::new();
    archive::write_start(&mut written).expect("room in memory");
    entries.iter().try_for_each(|entry| archive::write_entry(&mut written, entry)).expect("room in memory");
    archive::write_end(&mut written).expect("room in memory");
    // Spelling out the defaults can take a line past the longest that is read.
    if entries.iter().all(|entry| entry.backend.len() < 100) {
        assert_eq!(read(&written).expect("it reads what it wrote"), entries);
    }
}

/// The input is the content of a save's first frame, after its kind. A wrong checksum would hide all the rest.
pub fn snapshot(input: &[u8]) {
    let frame = |kind: u8, content: &[u8]| {
        let frame = [&[kind][..], &(content.len() as u32).to_be_bytes(), content].concat();
        [&frame[..], &crc32fast::hash(&frame).to_be_bytes()].concat()
    };
    let Some((kind, content)) = input.split_first() else { return };
    let file = [b"ulb-snapshot 1\n", &frame(*kind, content)[..], &frame(3, &[0; 4]), input].concat();
    if let Ok(file) =
        SnapshotFile::parse(file).map_err(|error| assert!(!error.to_string().contains(char::is_control)))
    {
        let _ = file.entries(None, None).inspect_err(assert_printable).map(Iterator::count);
    }
}

pub fn replication(input: &[u8]) {
    fn read_back<Message: Wire + PartialEq + Debug>(input: &[u8]) {
        let Ok(message) = Message::decode(input) else { return };
        let mut written = Vec::new();
        message.put(&mut written);
        assert!(written.len() <= input.len(), "{message:?} grew");
        assert_eq!(Message::decode(&written), Ok(message));
    }
    read_back::<Hello>(input);
    read_back::<Heartbeat>(input);
    read_back::<Outline>(input);
    read_back::<Request>(input);
    read_back::<Response>(input);
}
