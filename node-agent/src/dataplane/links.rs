//! Attaching programs by pinned links, which outlive the agent and are updated in place.
//!
//! A kernel without TCX has no links for TC. There a `clsact` filter does the same, and an empty folder
//! stands in for its pin.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::{fs, io};

use anyhow::{Context, Result};
use aya_obj::generated::bpf_attach_type::BPF_XDP;
use ulb_core::programmed::ForeignTc;

use super::hook::Hook;
use super::load::{Program, Programs};
use super::sys;
use crate::netlink::TcFilter;

const FILTER_PREFIX: &str = "filter-";

/// A hook, and the index of the interface that it is on.
pub type AttachPoint = (Hook, u32);

/// Where a hook is in its interface's chain. ulb's other hooks don't count.
pub enum Standing {
    Detached,
    First,
    Behind(ForeignTc),
}

pub struct Links {
    folder: PathBuf,
    open: BTreeMap<AttachPoint, OwnedFd>,
    filters: BTreeSet<AttachPoint>,
}

impl Links {
    /// Takes over the links that an earlier agent pinned.
    pub fn open(folder: PathBuf) -> Result<Self> {
        let (mut open, mut filters) = (BTreeMap::new(), BTreeSet::new());
        for entry in fs::read_dir(&folder)? {
            let path = entry?.path();
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            filters.extend(name.strip_prefix(FILTER_PREFIX).and_then(parse_pin));
            if let Some(point) = parse_pin(&name) {
                open.insert(
                    point,
                    sys::open_pin(&path).with_context(|| format!("opening {}", path.display()))?,
                );
            }
        }
        Ok(Self { folder, open, filters })
    }

    /// Whether a hook has shown that the kernel has no TCX.
    pub fn uses_filters(&self) -> bool {
        !self.filters.is_empty()
    }

    pub fn places(&self) -> impl Iterator<Item = AttachPoint> {
        self.open.keys().chain(&self.filters).copied()
    }

    pub fn standing(&self, point: AttachPoint) -> Standing {
        let ahead = if self.filters.contains(&point) {
            filter(point).find().ok().flatten().map(|found| found.ahead)
        } else {
            self.attached_program(point).map(|ours| self.ahead_in_tcx(point, ours))
        };
        ahead.map_or(Standing::Detached, |ahead| ahead.map_or(Standing::First, Standing::Behind))
    }

    fn ahead_in_tcx(&self, (hook, ifindex): AttachPoint, ours: u32) -> Option<ForeignTc> {
        let side = Some(hook.attach_type_and_flags().0).filter(|side| *side != BPF_XDP)?;
        let is_ulbs =
            |id| Hook::ALL.into_iter().any(|hook| self.attached_program((hook, ifindex)) == Some(id));
        let chain = sys::tcx_programs(ifindex, side).ok()?;
        let id = chain.into_iter().take_while(|id| *id != ours).find(|id| !is_ulbs(*id))?;
        // The program's name can't be read without CAP_SYS_ADMIN.
        Some(ForeignTc { name: format!("the TCX program with id {id}"), can_be_passed: true })
    }

    /// TCX takes a program only once in a chain, and a detachment blocks for milliseconds. So `stand_in`
    /// takes the old place, and the hook is missing only between two quick calls.
    pub fn move_first(
        &mut self,
        point: AttachPoint,
        program: &Program,
        stand_in: &Program,
    ) -> io::Result<()> {
        let Some(old) = self.open.get(&point) else {
            return filter(point).move_first(program.as_fd(), stand_in.as_fd());
        };
        let (attach_type, flags) = point.0.attach_type_and_flags();
        sys::link_update(old.as_fd(), stand_in.as_fd())?;
        let link = sys::link_create(program.as_fd(), point.1, attach_type, flags)
            .inspect_err(|_| drop(sys::link_update(old.as_fd(), program.as_fd())))?;
        self.remove(point)?;
        sys::pin(link.as_fd(), &self.pin(point))?;
        self.open.insert(point, link);
        Ok(())
    }

    /// `None` if there is no link, someone detached it, or its interface is gone.
    fn attached_program(&self, point: AttachPoint) -> Option<u32> {
        if self.filters.contains(&point) {
            return Some(filter(point).find().ok()??.program);
        }
        let link = sys::link_info(self.open.get(&point)?.as_fd()).ok()?;
        (link.ifindex == Some(point.1)).then_some(link.program_id)
    }

    /// Attaches or updates the program, and never replaces another owner's. Returns whether the link is new.
    pub fn ensure(&mut self, point: AttachPoint, program: &Program) -> io::Result<bool> {
        if self.filters.contains(&point) {
            return self.ensure_filter(point, program);
        }
        let pin = self.pin(point);
        if let Some(attached) = self.attached_program(point) {
            let link = self.open[&point].as_fd();
            if attached != program.id {
                sys::link_update(link, program.as_fd())?;
            }
            if !pin.exists() {
                fs::create_dir_all(&self.folder)?;
                sys::pin(link, &pin)?;
            }
            return Ok(false);
        }
        self.remove(point)?;
        let (attach_type, flags) = point.0.attach_type_and_flags();
        let link = match sys::link_create(program.as_fd(), point.1, attach_type, flags) {
            Err(error) if attach_type != BPF_XDP && error.raw_os_error() == Some(libc::EINVAL) => {
                return self.ensure_filter(point, program);
            }
            link => link?,
        };
        sys::pin(link.as_fd(), &pin)?;
        self.open.insert(point, link);
        Ok(true)
    }

    /// Gives each hook that is attached its program among `programs`. `mtu` gives an interface's MTU.
    pub(super) fn update_all(&mut self, programs: &Programs, mtu: impl Fn(u32) -> u32) -> io::Result<()> {
        let mut result = Ok(());
        for point @ (hook, ifindex) in Vec::from_iter(self.places()) {
            // An interface can go at any moment.
            if self.attached_program(point).is_some()
                && let Err(error) = self.ensure(point, hook.program(programs, mtu(ifindex)))
                && self.attached_program(point).is_some()
            {
                result = Err(error);
            }
        }
        result
    }

    fn ensure_filter(&mut self, point: AttachPoint, program: &Program) -> io::Result<bool> {
        // The marker comes first, so that a cleanup finds the filter even if the agent dies right after this.
        fs::create_dir_all(self.filter_marker(point))?;
        self.filters.insert(point);
        let attached = self.attached_program(point);
        if attached != Some(program.id) {
            filter(point).set(program.as_fd())?;
        }
        Ok(attached.is_none())
    }

    pub fn remove(&mut self, point: AttachPoint) -> io::Result<()> {
        if self.filters.contains(&point) {
            filter(point).remove()?;
            sys::found(fs::remove_dir(self.filter_marker(point)))?;
            self.filters.remove(&point);
        }
        // Closing the last reference would detach it too, but only some time later.
        if let Some(link) = self.open.get(&point) {
            sys::link_detach(link.as_fd())?;
        }
        sys::found(fs::remove_file(self.pin(point)))?;
        self.open.remove(&point);
        Ok(())
    }

    fn pin(&self, (hook, ifindex): AttachPoint) -> PathBuf {
        self.folder.join(format!("{}-{ifindex}", hook.name()))
    }

    fn filter_marker(&self, (hook, ifindex): AttachPoint) -> PathBuf {
        self.folder.join(format!("{FILTER_PREFIX}{}-{ifindex}", hook.name()))
    }
}

fn filter((hook, ifindex): AttachPoint) -> TcFilter<'static> {
    TcFilter { ifindex, egress: hook.is_egress(), name: hook.name() }
}

fn parse_pin(name: &str) -> Option<AttachPoint> {
    let (name, ifindex) = name.rsplit_once('-')?;
    Some((Hook::ALL.into_iter().find(|hook| hook.name() == name)?, ifindex.parse().ok()?))
}
