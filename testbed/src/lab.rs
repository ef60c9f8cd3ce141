use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, ensure};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::tether::Tether;
use crate::{Host, Switch};

/// Makes hosts, and holds a scratch folder that all of them see.
#[derive(Clone)]
pub struct Lab(Arc<Folder>);

struct Folder {
    path: PathBuf,
    _remover: Tether,
}

impl Lab {
    pub fn new() -> Result<Self> {
        ensure!(nix::unistd::geteuid().is_root(), "the lab makes network namespaces: run this as root");
        // Each client is a socket, and tests have thousands.
        let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;

        let path = tempfile::Builder::new().prefix("ulb-lab-").tempdir()?.keep();
        // After a Ctrl-C, the hosts' programs may write there for a moment more.
        let remove =
            r#"for _ in $(seq 300); do rm -rf "$1" 2>/dev/null; sleep 0.1; [ -e "$1" ] || break; done"#;
        let remover = Tether::finally(remove, &path)?;
        Ok(Self(Arc::new(Folder { path, _remover: remover })))
    }

    /// The scratch folder. It goes away with the lab's last host.
    pub fn dir(&self) -> &Path {
        &self.0.path
    }

    /// A host with only a loopback interface, and with IP forwarding off.
    pub fn host(&self, name: &str) -> Result<Host> {
        Host::start(self, name)
    }

    /// An Ethernet segment.
    pub fn switch(&self, name: &str) -> Result<Switch> {
        Switch::start(self.host(name)?)
    }
}
