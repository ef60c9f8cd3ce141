//! Loading the embedded programs.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use aya::programs::{SchedClassifier, Xdp};
use aya::{Ebpf, EbpfLoader};
use ulb_core::room::Room;
use ulb_layout::table::Geometry;

use super::sizes::Sizes;
use super::{client_rates, kernel, learned_ids, own_clients, snat, spills, without_btf};

static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/programs.o"));

/// In the order of [`super::sizes::TABLES`].
const GEOMETRIES: [&str; 3] =
    ["ASSOCIATIONS_V4_GEOMETRY", "ASSOCIATIONS_V6_GEOMETRY", "REPLY_RECORDS_GEOMETRY"];
/// No part of the pinned format, but an agent's programs share them, so that a reload loses no fragment.
const FRAGMENT_MAPS: [&str; 2] = ["DATAGRAMS", "EARLY_FRAGMENTS"];
/// Their folder, beside that of the other maps.
pub(super) const FRAGMENTS: &str = "fragments";

pub struct Program {
    fd: OwnedFd,
    pub id: u32,
}

impl AsFd for Program {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

pub struct Programs {
    pub xdp: Program,
    /// The same program, for a driver whose frames may not fit one page.
    pub xdp_jumbo: Program,
    pub uplink_in: Program,
    pub uplink_out: Program,
    pub reply: Program,
    pub to_pod: Program,
    pub hand_off: Program,
    /// Passes every packet on.
    pub stand_in: Program,
    pub(super) merge: Program,
    pub(super) merge_ids: Program,
}

/// An agent that starts on empty maps verifies its programs only when it knows which tables they need.
#[derive(Default)]
pub struct CurrentPrograms(pub(super) Option<Programs>);

impl CurrentPrograms {
    pub fn are_loaded(&self) -> bool {
        self.0.is_some()
    }
}

impl std::ops::Deref for CurrentPrograms {
    type Target = Programs;

    fn deref(&self) -> &Programs {
        self.0.as_ref().expect("the programs are loaded before the first plan")
    }
}

impl Programs {
    pub(super) fn by_name(&self) -> [(&'static str, &Program); 7] {
        [
            ("ulb_xdp", &self.xdp),
            ("ulb_xdp_jumbo", &self.xdp_jumbo),
            ("ulb_uplink_in", &self.uplink_in),
            ("ulb_uplink_out", &self.uplink_out),
            ("ulb_reply", &self.reply),
            ("ulb_to_pod", &self.to_pod),
            ("ulb_hand_off", &self.hand_off),
        ]
    }
}

/// Uses the maps that are pinned in `folder`, which must have these sizes, and pins the missing ones there. Those in
/// `elsewhere` have a pin of their own.
pub(super) fn make_maps(
    folder: &Path,
    sizes: &Sizes,
    room: &Room,
    elsewhere: &[(&str, PathBuf)],
) -> Result<Ebpf> {
    let geometries = room.tables.map(Geometry::for_capacity).map(|it| [it.main, it.overflow]);
    let is_sharded = u32::from(sizes.is_sharded());
    let mut loader = EbpfLoader::new();
    loader.btf(None).default_map_pin_directory(folder).override_global("IS_SHARDED", &is_sharded, true);
    for (name, length) in sizes.lengths(room).into_iter().chain(sizes.cache_lengths()) {
        loader.map_max_entries(name, length);
    }
    for (global, geometry) in GEOMETRIES.into_iter().zip(&geometries) {
        loader.override_global(global, geometry, true);
    }
    let fragments = folder.with_file_name(FRAGMENTS);
    std::fs::create_dir_all(&fragments)?;
    for (name, path) in FRAGMENT_MAPS.map(|name| (name, fragments.join(name))).iter().chain(elsewhere) {
        loader.map_pin_path(name, path.clone());
    }
    let adapted =
        (!kernel::has_btf()).then(|| without_btf::adapt(OBJECT, kernel::has_argument_tags())).transpose()?;
    let object = snat::pin_arrays(folder)
        .and_then(|()| client_rates::pin_array(folder))
        .and_then(|()| learned_ids::pin_arrays(folder))
        .and_then(|()| own_clients::pin_array(folder))
        .and_then(|()| spills::pin_arrays(folder))
        .and_then(|()| Ok(loader.load(adapted.as_deref().unwrap_or(OBJECT))?));
    object.context(
        "can't make the BPF maps: the agent needs root with CAP_BPF, CAP_NET_ADMIN and CAP_PERFMON, \
         and memory for --max-associations",
    )
}

pub(super) fn verify_all(mut object: Ebpf) -> Result<Programs> {
    Ok(Programs {
        xdp: verify(&mut object, "ulb_xdp")?,
        uplink_in: verify(&mut object, "ulb_uplink_in")?,
        uplink_out: verify(&mut object, "ulb_uplink_out")?,
        reply: verify(&mut object, "ulb_reply")?,
        xdp_jumbo: verify(&mut object, "ulb_xdp_jumbo")?,
        to_pod: verify(&mut object, "ulb_to_pod")?,
        stand_in: verify(&mut object, "ulb_stand_in")?,
        merge: verify(&mut object, "ulb_merge_batch")?,
        merge_ids: verify(&mut object, "ulb_merge_ids")?,
        hand_off: verify(&mut object, "ulb_hand_off")?,
    })
}

fn verify(object: &mut Ebpf, name: &str) -> Result<Program> {
    let program = object.program_mut(name).with_context(|| format!("this build lacks the program {name}"))?;
    let loaded = match <&mut Xdp>::try_from(&mut *program) {
        Ok(xdp) => xdp.load(),
        Err(_) => <&mut SchedClassifier>::try_from(&mut *program)?.load(),
    };
    loaded.map_err(|error| anyhow!(refusal(name, &error.to_string())))?;
    let fd = program.fd()?.as_fd().try_clone_to_owned()?;
    Ok(Program { fd, id: program.info()?.id() })
}

/// A verifier's log can run to megabytes. The reason comes last, followed only by statistics. It goes on the
/// last line here too, since that is the one that a balancer's condition quotes.
fn refusal(program: &str, log: &str) -> String {
    const STATISTICS: [&str; 4] = ["subprog ", "verification time ", "stack depth ", "processed "];
    let is_statistics = |line: &str| STATISTICS.iter().any(|start| line.starts_with(start));
    let mut lines: Vec<_> = log.lines().filter(|line| !line.is_empty() && !is_statistics(line)).collect();
    let reason = format!("the kernel refused the program {program}: {}", lines.pop().unwrap_or_default());
    lines.push(&reason);
    lines[lines.len().saturating_sub(40)..].join("\n")
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_refusal_ends_with_the_verifiers_reason() {
        let log = "7: (85) call unknown#188\ninvalid func unknown#188\nverification time 20 usec\n\
                   stack depth 8+0\nprocessed 8 insns (limit 1000000)\n";
        let expected =
            "7: (85) call unknown#188\nthe kernel refused the program ulb_xdp: invalid func unknown#188";
        assert_eq!(super::refusal("ulb_xdp", log), expected);
    }
}
