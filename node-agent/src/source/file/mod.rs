//! The config of a single host, from manifests or from sbulb's flags and ini file.

mod accepted;
mod bgp;
mod document;
mod ini;
mod manifests;
mod mistake;
mod reload;
mod sbulb;
mod spec;
#[cfg(test)]
mod tests;
pub mod text;
mod yaml;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use tokio::task::spawn_blocking;
use tracing::{error, info};
use ulb_core::desired::Config;

use crate::channel::Publisher;
use mistake::Mistake;
pub use sbulb::VirtualServer;

pub enum Format {
    Manifests,
    /// sbulb's list of this virtual server's real servers.
    Ini(VirtualServer),
}

/// A config file, and the content that was first read from it.
pub struct ConfigFile {
    path: PathBuf,
    format: Format,
    content: Vec<u8>,
}

impl ConfigFile {
    pub fn open(path: &Path, format: Format) -> Result<(Self, Config)> {
        let content = reload::read(path).with_context(|| format!("can't read {}", path.display()))?;
        let file = Self { path: path.to_owned(), format, content };
        let config = file.parse(&file.content)?;
        Ok((file, config))
    }

    /// Publishes each later good content of the file.
    pub async fn follow(mut self, config: &Publisher<Config>) -> ! {
        let mut versions = reload::Versions::after(&self.path, std::mem::take(&mut self.content));
        let file = Arc::new(self);
        let path = file.path.display();
        loop {
            let content = versions.next().await.map_err(|why| anyhow!("can't read {path}: {why}"));
            // A large file takes seconds, for which health checks and probes must not wait.
            let reader = Arc::clone(&file);
            let parsed = spawn_blocking(move || reader.parse(&content?)).await;
            crate::heap::trim();
            match parsed.unwrap_or_else(|panic| Err(panic.into())) {
                Ok(mut next) => {
                    keep_unchanged(&mut next, config.borrow().as_deref());
                    info!("reloaded {path}: {}", summary(&next));
                    config.send_replace(Some(Arc::new(next)));
                }
                Err(error) => error!("not reloading; the last good config keeps running: {error}"),
            }
        }
    }

    fn parse(&self, content: &[u8]) -> Result<Config> {
        let text = text::decode(content);
        let parsed = match &self.format {
            Format::Manifests => manifests::parse(&text),
            Format::Ini(server) => ini::parse(&text, server).map_err(|mistake| vec![mistake]),
        };
        parsed.map_err(|mistakes| {
            let describe =
                |Mistake { line, problem }| format!("{}: line {line}: {problem}", self.path.display());
            anyhow!(mistakes.into_iter().map(describe).collect::<Vec<_>>().join("\n"))
        })
    }
}

fn keep_unchanged(next: &mut Config, last: Option<&Config>) {
    for balancer in next.balancers.values_mut() {
        if let Some(same) =
            last.and_then(|last| last.balancers.get(&balancer.uid)).filter(|last| *last == balancer)
        {
            *balancer = Arc::clone(same);
        }
    }
}

/// Such as `1 balancer, 3 backends`.
pub fn summary(config: &Config) -> String {
    let count = |n, noun| format!("{n} {noun}{}", if n == 1 { "" } else { "s" });
    let backends = config.balancers.values().map(|balancer| balancer.backends.len()).sum();
    format!("{}, {}", count(config.balancers.len(), "balancer"), count(backends, "backend"))
}
