//! A Prometheus on the control plane's host, which scrapes ulb's pods.

use std::io::{Seek, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use ulb_testbed::cluster::{AGENTS, Cluster, OPERATORS, Pod, ULB_NAMESPACE};
use ulb_testbed::{Host, Process, checkout, wait_for};

const PORT: u16 = 9090;

pub struct Prometheus {
    host: Host,
    _process: Process,
}

impl Prometheus {
    pub fn start(cluster: &Cluster) -> Result<Self> {
        let jobs = [job(cluster, "ulb-agent", AGENTS, 9478)?, job(cluster, "ulb-operator", OPERATORS, 8080)?];
        let config = cluster.lab().dir().join("prometheus.yaml");
        std::fs::write(
            &config,
            json!({"global": {"scrape_interval": "1s"}, "scrape_configs": jobs}).to_string(),
        )?;
        let mut command = Command::new("prometheus");
        command.arg("--config.file").arg(config);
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

/// With the labels that the chart's ServiceMonitors give. Debian's Prometheus can't discover pods.
fn job(cluster: &Cluster, name: &str, selector: &str, port: u16) -> Result<Value> {
    let target = |pod: &Pod| {
        let labels = json!({"namespace": ULB_NAMESPACE, "node": pod.node});
        json!({"targets": [SocketAddr::new(pod.addresses[0], port)], "labels": labels})
    };
    let targets: Vec<_> = cluster.pods(ULB_NAMESPACE, selector)?.iter().map(target).collect();
    Ok(json!({"job_name": name, "honor_labels": true, "static_configs": targets}))
}
