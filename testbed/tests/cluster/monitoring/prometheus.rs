//! A Prometheus on the control plane's host, which finds ulb's pods through the API.

use std::io::{Seek, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use ulb_testbed::cluster::Cluster;
use ulb_testbed::{Host, Process, checkout, wait_for};

const PORT: u16 = 9090;

pub struct Prometheus {
    host: Host,
    _process: Process,
}

impl Prometheus {
    pub fn start(cluster: &Cluster) -> Result<Self> {
        let mut command = Command::new("prometheus");
        command.arg("--config.file").arg(checkout().join("testbed/tests/cluster/monitoring/prometheus.yaml"));
        command.arg("--storage.tsdb.path").arg(cluster.lab().dir().join("prometheus"));
        command.arg(format!("--web.listen-address=127.0.0.1:{PORT}"));
        let process = cluster.control.spawn(&mut command).context("run `scripts/setup.sh monitoring`")?;
        Ok(Self { host: cluster.control.clone(), _process: process })
    }

    pub fn query(&self, query: &str) -> Result<Vec<f64>> {
        let value = |sample: &Value| Ok(sample["value"][1].as_str().context("no value")?.parse()?);
        self.samples(query)?.iter().map(value).collect()
    }

    pub fn wait_for(&self, query: &str, expected: u32) -> Result<()> {
        wait_for(&format!("{query} to be {expected}"), || {
            let values = self.query(query)?;
            ensure!(values == [f64::from(expected)], "it is {values:?}");
            Ok(())
        })
    }

    /// Each target's page must pass promtool, name no client, and have no metric that the manual lacks.
    pub fn check_targets(&self, clients: &[SocketAddr]) -> Result<()> {
        let manual = std::fs::read_to_string(checkout().join("docs/metrics.md"))?;
        for target in self.samples("up")? {
            let address = target["metric"]["instance"].as_str().context("no instance")?.parse()?;
            let (_, page) = self.host.http_get(address, "/metrics")?;
            ensure!(clients.iter().all(|client| !page.contains(&client.ip().to_string())), "{page}");
            for name in page.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()) {
                ensure!(manual.contains(&format!("`{name}`")), "docs/metrics.md lacks {name}");
            }
            let mut input = tempfile::tempfile()?;
            input.write_all(page.as_bytes())?;
            input.rewind()?;
            self.host.run(Command::new("promtool").args(["check", "metrics"]).stdin(input))?;
        }
        Ok(())
    }

    fn samples(&self, query: &str) -> Result<Vec<Value>> {
        let escaped: String = query.bytes().map(|byte| format!("%{byte:02x}")).collect();
        let path = format!("/api/v1/query?query={escaped}");
        let (status, body) = self.host.http_get((Ipv4Addr::LOCALHOST, PORT).into(), &path)?;
        ensure!(status == 200, "{status}: {body}");
        Ok(serde_json::from_value(serde_json::from_str::<Value>(&body)?["data"]["result"].take())?)
    }
}
