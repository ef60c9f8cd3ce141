//! Builds the kernel programs, which `dataplane::load` embeds.

#![forbid(unsafe_code)]

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use object::build::elf::{Builder, SectionData};
use object::elf::SHT_STRTAB;

fn main() {
    let folder = |variable| PathBuf::from(env::var_os(variable).expect("cargo sets it"));
    let (ebpf, out) = (folder("CARGO_MANIFEST_DIR").join("../ebpf"), folder("OUT_DIR"));
    for input in
        ["cargo.sh", "decide/src", "layout/src", "programs/src", "programs/Cargo.toml", "programs/Cargo.lock"]
    {
        println!("cargo::rerun-if-changed={}", ebpf.join(input).display());
    }

    // One folder for all profiles, since the programs are always built the same way.
    let target = ebpf.join("programs/target");
    let status = Command::new(ebpf.join("cargo.sh"))
        .args(["build", "--quiet", "--target-dir"])
        .arg(&target)
        .status()
        .expect("ebpf/cargo.sh needs bash");
    assert!(status.success(), "the kernel programs did not build: the reason is above");
    let object = fs::read(target.join("bpfel-unknown-none/release/ulb-programs"))
        .expect("the build leaves its object there");
    let stripped = without_dwarf(&object).expect("the linker writes a valid ELF file");
    fs::write(out.join("programs.o"), stripped).expect("cargo has made the folder");
}

/// The linker needs DWARF to make BTF, and the kernel needs only the BTF. DWARF is four fifths of the object, and
/// the loader would read its relocations.
fn without_dwarf(object: &[u8]) -> object::build::Result<Vec<u8>> {
    let (mut elf, mut stripped) = (Builder::read(object)?, Vec::new());
    for section in &mut elf.sections {
        section.delete |= section.name.starts_with(b".debug_") || section.name.starts_with(b".rel.debug_");
    }
    // LLVM keeps the sections' names with the symbols', which this writer can't do.
    let names = elf.sections.add();
    (names.name, names.sh_type, names.data) = (".shstrtab".into(), SHT_STRTAB, SectionData::SectionString);
    elf.write(&mut stripped)?;
    Ok(stripped)
}
