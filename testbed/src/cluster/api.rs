//! Reading from and writing to the API server.

use std::collections::BTreeSet;
use std::io::{Seek, Write};
use std::net::{IpAddr, Ipv4Addr};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::Cluster;
use crate::wait_for;

/// Where `kubectl proxy` listens, on the control plane's loopback.
pub const PROXY_PORT: u16 = 8001;

impl Cluster {
    /// A command with an administrator's access, to run on [`Cluster::control`].
    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let dir = self.lab().dir();
        let mut command = Command::new(program);
        command.env("KUBECONFIG", dir.join("admin.kubeconfig")).env("KUBECACHEDIR", dir.join("cache"));
        // On a busy machine, a live node may need longer than `kubectl ulb` gives it by default.
        command.env("ULB_NODE_TIMEOUT", "30").envs(super::LAZY_GO);
        command
    }

    /// Runs kubectl with arguments split at white space, and returns its output.
    pub fn kubectl(&self, arguments: &str) -> Result<String> {
        self.control.run(self.command("kubectl").args(arguments.split_whitespace()))
    }

    /// Runs helm with arguments split at white space, and returns its output.
    pub fn helm(&self, arguments: &str) -> Result<String> {
        self.control.run(self.command("helm").args(arguments.split_whitespace()))
    }

    /// Applies YAML or JSON manifests. Those that name no namespace go to `namespace`.
    pub fn apply(&self, namespace: &str, manifests: &str) -> Result<()> {
        let mut input = tempfile::tempfile()?;
        input.write_all(manifests.as_bytes())?;
        input.rewind()?;
        let mut apply = self.command("kubectl");
        apply.args(["apply", "--server-side", "--force-conflicts", "--namespace", namespace, "--filename=-"]);
        self.control.run(apply.stdin(input)).map(drop)
    }

    /// What [`Cluster::apply`] does with one object, for a tenth of the CPU time.
    pub fn apply_object(&self, namespace: &str, object: &Value) -> Result<()> {
        let [version, name] = [&object["apiVersion"], &object["metadata"]["name"]].map(Value::as_str);
        let (version, name) =
            version.zip(name).with_context(|| format!("{object} lacks a version or a name"))?;
        let group =
            if version.contains('/') { format!("/apis/{version}") } else { format!("/api/{version}") };
        let discovered = self.get(&group)?;
        // A subresource, which has the same kind, follows its resource.
        let resource = (discovered["resources"].as_array().into_iter().flatten())
            .find(|resource| resource["kind"] == object["kind"])
            .with_context(|| format!("{version} has no kind {}", object["kind"]))?;
        let namespace = object["metadata"]["namespace"].as_str().unwrap_or(namespace);
        let scope =
            if resource["namespaced"] == true { format!("/namespaces/{namespace}") } else { String::new() };
        let plural = resource["name"].as_str().unwrap_or_default();
        let options = "fieldManager=kubectl&force=true&fieldValidation=Strict";
        self.send("PATCH", &format!("{group}{scope}/{plural}/{name}?{options}"), object)
    }

    /// Reads a path of the API, such as `/api/v1/nodes`. It is far cheaper than kubectl: poll with it.
    pub fn get(&self, path: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.get_text(path)?)?)
    }

    /// Writes to a path of the API, as cheaply as [`Cluster::get`] reads. A null `body` is left out,
    /// and a `PATCH` is a server-side apply.
    pub fn send(&self, method: &str, path: &str, body: &Value) -> Result<()> {
        self.exchange(method, path, body).map(drop)
    }

    /// [`Cluster::send`], with the API server's answer.
    pub fn exchange(&self, method: &str, path: &str, body: &Value) -> Result<Value> {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let (status, answer) =
            self.control.http((Ipv4Addr::LOCALHOST, PROXY_PORT).into(), method, path, &body)?;
        let parsed: Value = serde_json::from_str(&answer).unwrap_or_default();
        let message = parsed["message"].as_str().unwrap_or(&answer);
        ensure!((200..300).contains(&status), "{method} {path}: {status} {message}");
        Ok(parsed)
    }

    /// The items of a list.
    pub fn list(&self, path: &str) -> Result<Vec<Value>> {
        Ok(serde_json::from_value(self.get(path)?["items"].take())?)
    }

    pub(super) fn get_text(&self, path: &str) -> Result<String> {
        let (status, body) = self.control.http_get((Ipv4Addr::LOCALHOST, PROXY_PORT).into(), path)?;
        ensure!(status == 200, "GET {path}: {status} {body}");
        Ok(body)
    }

    /// The pods that match a label selector, by name.
    pub fn pods(&self, namespace: &str, selector: &str) -> Result<Vec<Pod>> {
        let pods = self.list(&format!("/api/v1/namespaces/{namespace}/pods?labelSelector={selector}"))?;
        Ok(pods.iter().map(Pod::from_object).collect())
    }

    /// Waits until exactly `count` pods match, and all of them are ready.
    pub fn wait_for_pods(&self, namespace: &str, selector: &str, count: usize) -> Result<Vec<Pod>> {
        wait_for(&format!("{count} ready pods with {selector} in {namespace}"), || {
            let pods = self.pods(namespace, selector)?;
            ensure!(pods.len() == count && pods.iter().all(|pod| pod.ready), "there are {pods:#?}");
            Ok(pods)
        })
    }

    /// The node that runs a pod.
    pub fn node_of(&self, pod: &Pod) -> Result<&super::Node> {
        self.nodes
            .iter()
            .find(|node| node.name() == pod.node)
            .with_context(|| format!("{} has no node", pod.name))
    }
}

/// What tests need to know of a pod.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pod {
    pub name: String,
    pub uid: String,
    /// Empty until it is scheduled.
    pub node: String,
    pub addresses: Vec<IpAddr>,
    /// Ready, and not terminating.
    pub ready: bool,
    pub restarts: u64,
    /// The port that it takes on its node, if it runs on the node's own network.
    pub host_network_port: Option<u64>,
    /// The image of its first container.
    pub image: String,
    /// The ids of its containers, as containerd names them.
    pub containers: Vec<String>,
}

impl Pod {
    fn from_object(pod: &Value) -> Self {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let status = |field: &str| pod["status"][field].as_array().into_iter().flatten();
        Self {
            name: text(&pod["metadata"]["name"]),
            uid: text(&pod["metadata"]["uid"]),
            node: text(&pod["spec"]["nodeName"]),
            host_network_port: pod["spec"]["containers"][0]["ports"][0]["containerPort"]
                .as_u64()
                .filter(|_| pod["spec"]["hostNetwork"] == true),
            image: text(&pod["spec"]["containers"][0]["image"]),
            addresses: Vec::from_iter(BTreeSet::from_iter(
                status("podIPs").filter_map(|entry| entry["ip"].as_str()?.parse().ok()),
            )),
            ready: condition(pod, "Ready")["status"] == "True"
                && pod["metadata"]["deletionTimestamp"].is_null(),
            containers: status("containerStatuses")
                .filter_map(|container| container["containerID"].as_str()?.strip_prefix("containerd://"))
                .map(str::to_owned)
                .collect(),
            restarts: status("containerStatuses")
                .filter_map(|container| container["restartCount"].as_u64())
                .sum(),
        }
    }
}

/// An object's condition of this type, or null.
pub fn condition<'a>(object: &'a Value, kind: &str) -> &'a Value {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.find(|condition| condition["type"] == kind).unwrap_or(&Value::Null)
}
