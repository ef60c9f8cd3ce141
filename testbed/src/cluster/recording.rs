//! Every state that a list's items go through. The API server keeps their history for only a minute or so.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::Cluster;
use crate::{Process, wait_for};

pub struct Recording<'a> {
    cluster: &'a Cluster,
    path: String,
    since: u64,
    watch: Process,
}

fn version(object: &Value) -> Option<u64> {
    object["metadata"]["resourceVersion"].as_str()?.parse().ok()
}

impl Cluster {
    /// Records the list at this path from now on.
    pub fn record(&self, path: &str) -> Result<Recording<'_>> {
        let since = version(&self.get(path)?).context("the list has no resourceVersion")?;
        let request = format!("{path}?watch=true&resourceVersion={since}");
        let watch = self.control.spawn(self.command("kubectl").args(["get", "--raw", &request]))?;
        Ok(Recording { cluster: self, path: path.to_owned(), since, watch })
    }
}

impl Recording<'_> {
    /// All states up to the present one.
    pub fn states(&self) -> Result<Vec<Value>> {
        let latest = self.cluster.list(&self.path)?.iter().filter_map(version).max().unwrap_or(0);
        wait_for(&format!("the history of {}", self.path), || {
            let log = self.watch.log();
            // The last line may be half written.
            let changes = log.lines().map_while(|line| serde_json::from_str::<Value>(line).ok());
            let states = Vec::from_iter(changes.map(|mut change| change["object"].take()));
            let seen = states.last().and_then(version).unwrap_or(self.since);
            ensure!(seen >= latest, "it has reached version {seen} of {latest}: {:?}", log.lines().last());
            Ok(states)
        })
    }
}
