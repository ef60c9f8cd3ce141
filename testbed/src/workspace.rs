use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// The root of the checkout that this crate was built from.
pub fn checkout() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))
}

/// One of the workspace's programs, such as `ulb-agent`, in the profile of the running program.
///
/// Cargo builds only a test's own package's programs for it. `make test` builds all of them first.
pub fn program(name: &str) -> Result<PathBuf> {
    let running = std::env::current_exe()?;
    // A test runs from `deps`, one folder below the programs.
    (running.ancestors().skip(1).take(2).map(|folder| folder.join(name)).find(|path| path.is_file()))
        .with_context(|| format!("{name} is not built: run `cargo build --workspace --bins`"))
}
