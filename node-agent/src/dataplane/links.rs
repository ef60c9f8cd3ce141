//! Attaching programs by pinned links, which outlive the agent and are updated in place.
//!
//! A kernel without TCX has no links for TC. There a `clsact` filter does the same, and an empty folder
//! stands in for its pin.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::{fs, io};

use anyhow::{Context, Result};

use super::load::{Program, Programs};
use super::sys;
use crate::netlink::Filter;

const ATTACH_XDP: u32 = 37;
const ATTACH_TCX_INGRESS: u32 = 46;
const ATTACH_TCX_EGRESS: u32 = 47;
const XDP_GENERIC: u32 = 1 << 1;
const XDP_NATIVE: u32 = 1 << 2;
/// With no program named, before all of them.
const TCX_FIRST: u32 = 1 << 3;
const FILTER_PREFIX: &str = "filter-";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hook {
    XdpNative,
    XdpGeneric,
    UplinkIn,
    UplinkOut,
    Reply,
    ToPod,
    HandOff,
}

impl Hook {
    const ALL: [Self; 7] = [
        Self::XdpNative,
        Self::XdpGeneric,
        Self::UplinkIn,
        Self::UplinkOut,
        Self::Reply,
        Self::ToPod,
        Self::HandOff,
    ];

    /// Its pin is this, a dash, and the interface's index.
    pub fn name(self) -> &'static str {
        match self {
            Self::XdpNative => "xdp-native",
            Self::XdpGeneric => "xdp-generic",
            Self::UplinkIn => "uplink-in",
            Self::UplinkOut => "uplink-out",
            Self::Reply => "reply",
            Self::ToPod => "to-pod",
            Self::HandOff => "hand-off",
        }
    }

    /// For an interface with this MTU.
    pub fn program(self, programs: &Programs, mtu: u32) -> &Program {
        match self {
            Self::XdpNative if mtu > 1500 => &programs.xdp_jumbo,
            Self::ToPod => &programs.to_pod,
            Self::XdpNative | Self::XdpGeneric => &programs.xdp,
            Self::UplinkIn => &programs.uplink_in,
            Self::UplinkOut => &programs.uplink_out,
            Self::Reply => &programs.reply,
            Self::HandOff => &programs.hand_off,
        }
    }

    fn attach_type_and_flags(self) -> (u32, u32) {
        match self {
            Self::XdpNative => (ATTACH_XDP, XDP_NATIVE),
            Self::XdpGeneric => (ATTACH_XDP, XDP_GENERIC),
            Self::UplinkOut | Self::ToPod => (ATTACH_TCX_EGRESS, TCX_FIRST),
            Self::UplinkIn | Self::Reply | Self::HandOff => (ATTACH_TCX_INGRESS, TCX_FIRST),
        }
    }
}

/// A hook, and the index of the interface that it is on.
pub type Place = (Hook, u32);

pub struct Links {
    folder: PathBuf,
    open: BTreeMap<Place, OwnedFd>,
    filters: BTreeSet<Place>,
}

impl Links {
    /// Takes over the links that an earlier agent pinned.
    pub fn open(folder: PathBuf) -> Result<Self> {
        let (mut open, mut filters) = (BTreeMap::new(), BTreeSet::new());
        for entry in fs::read_dir(&folder)? {
            let path = entry?.path();
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            filters.extend(name.strip_prefix(FILTER_PREFIX).and_then(parse_pin));
            if let Some(place) = parse_pin(&name) {
                open.insert(
                    place,
                    sys::open_pin(&path).with_context(|| format!("opening {}", path.display()))?,
                );
            }
        }
        Ok(Self { folder, open, filters })
    }

    pub fn places(&self) -> impl Iterator<Item = Place> {
        self.open.keys().chain(&self.filters).copied()
    }

    pub fn is_attached(&self, place: Place) -> bool {
        self.attached_program(place).is_some()
    }

    /// `None` if there is no link, someone detached it, or its interface is gone.
    fn attached_program(&self, place: Place) -> Option<u32> {
        if self.filters.contains(&place) {
            return filter(place).program().ok()?;
        }
        let [_kind, _id, program, _, ifindex]: [u32; 5] = sys::info(self.open.get(&place)?.as_fd()).ok()?;
        (ifindex == place.1).then_some(program)
    }

    /// Never replaces another owner's program. Returns whether the link is new.
    pub fn ensure(&mut self, place: Place, program: &Program) -> io::Result<bool> {
        if self.filters.contains(&place) {
            return self.ensure_filter(place, program);
        }
        let pin = self.pin(place);
        if let Some(attached) = self.attached_program(place) {
            let link = self.open[&place].as_fd();
            if attached != program.id {
                sys::link_update(link, program.as_fd())?;
            }
            if !pin.exists() {
                fs::create_dir_all(&self.folder)?;
                sys::pin(link, &pin)?;
            }
            return Ok(false);
        }
        self.remove(place)?;
        let (attach_type, flags) = place.0.attach_type_and_flags();
        let link = match sys::link_create(program.as_fd(), place.1, attach_type, flags) {
            Err(error) if attach_type != ATTACH_XDP && error.raw_os_error() == Some(libc::EINVAL) => {
                return self.ensure_filter(place, program);
            }
            link => link?,
        };
        sys::pin(link.as_fd(), &pin)?;
        self.open.insert(place, link);
        Ok(true)
    }

    fn ensure_filter(&mut self, place: Place, program: &Program) -> io::Result<bool> {
        // Noted first, so that a cleanup finds it whenever the agent dies.
        fs::create_dir_all(self.note(place))?;
        self.filters.insert(place);
        let attached = self.attached_program(place);
        if attached != Some(program.id) {
            filter(place).set(program.as_fd())?;
        }
        Ok(attached.is_none())
    }

    pub fn remove(&mut self, place: Place) -> io::Result<()> {
        if self.filters.contains(&place) {
            filter(place).remove()?;
            sys::found(fs::remove_dir(self.note(place)))?;
            self.filters.remove(&place);
        }
        // Closing the last reference would detach it too, but only some time later.
        if let Some(link) = self.open.get(&place) {
            sys::link_detach(link.as_fd())?;
        }
        sys::found(fs::remove_file(self.pin(place)))?;
        self.open.remove(&place);
        Ok(())
    }

    fn pin(&self, (hook, ifindex): Place) -> PathBuf {
        self.folder.join(format!("{}-{ifindex}", hook.name()))
    }

    fn note(&self, (hook, ifindex): Place) -> PathBuf {
        self.folder.join(format!("{FILTER_PREFIX}{}-{ifindex}", hook.name()))
    }
}

fn filter((hook, ifindex): Place) -> Filter<'static> {
    Filter { ifindex, egress: hook.attach_type_and_flags().0 == ATTACH_TCX_EGRESS, name: hook.name() }
}

fn parse_pin(name: &str) -> Option<Place> {
    let (name, ifindex) = name.rsplit_once('-')?;
    Some((Hook::ALL.into_iter().find(|hook| hook.name() == name)?, ifindex.parse().ok()?))
}
