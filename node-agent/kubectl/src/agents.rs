//! Asking the agents, by running `ulb-agent relay` in their pods.

use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use k8s_openapi::api::core::v1::{LocalObjectReference, Pod};
use kube::api::{AttachParams, ListParams};
use kube::{Api, Client, ResourceExt};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::{Semaphore, mpsc};
use tokio::time::timeout;
use ulb_crds::startup;
use ulb_verbs::Verb;
use ulb_verbs::archive::Upload;
use ulb_verbs::wire::{Record, Request};

use crate::absent::Diagnosis;
use crate::cli::Options;
use crate::cluster::concise;
use crate::silence::Watchdog;

const SELECTOR: &str = "app.kubernetes.io/name=ulb,app.kubernetes.io/component=agent";
pub const CONTAINER: &str = "agent";
const ROLE: &str = "this takes the Role ulb-inspect, in ulb's namespace";
/// For a node that answers pings: how long an exec may take to start, and an agent to give a report.
const TIMEOUT: Duration = Duration::from_secs(30);
const CONNECTING_AT_ONCE: usize = 32;
const BUFFER: usize = 1 << 16;

#[derive(Clone)]
pub struct AgentPod {
    pub node: String,
    pub image: String,
    pub pull_secrets: Vec<LocalObjectReference>,
    pod: String,
    why_not_running: Option<String>,
    pods: Api<Pod>,
    node_timeout: Duration,
}

/// The records, each with the index of the agent that sent it. An agent sends nothing after an error.
pub type Answers = mpsc::Receiver<(usize, Result<Record>)>;

pub struct Found {
    pub agents: Vec<AgentPod>,
    /// Why there is no agent at all, or why some nodes lack one.
    pub missing: Option<String>,
}

pub async fn find(client: &Client, options: &Options) -> Result<Found> {
    let namespace = &options.ulb_namespace;
    let pods = Api::<Pod>::namespaced(client.clone(), namespace);
    let listed = (pods.list(&ListParams::default().labels(SELECTOR)).await.map_err(concise))
        .with_context(|| format!("can't list the agents ({ROLE})"))?;
    let (mut agents, mut diagnosis) = (Vec::new(), Diagnosis::new(client, namespace));
    for pod in &listed {
        let Some(node) = startup::node_of(pod) else { continue };
        let spec = pod.spec.clone().unwrap_or_default();
        let container = spec.containers.into_iter().find(|container| container.name == CONTAINER);
        agents.push(AgentPod {
            node: node.to_owned(),
            image: container.and_then(|container| container.image).unwrap_or_default(),
            pull_secrets: spec.image_pull_secrets.unwrap_or_default(),
            pod: pod.name_any(),
            why_not_running: diagnosis.why_not_running(pod).await,
            pods: pods.clone(),
            node_timeout: Duration::from_secs(options.node_timeout.into()),
        });
    }
    // While a pod is replaced, a node may have two.
    agents.sort_by_key(|agent| (agent.node.clone(), agent.why_not_running.is_some()));
    agents.dedup_by(|a, b| a.node == b.node);
    let missing = diagnosis.missing_pods(agents.len()).await;
    if agents.is_empty() {
        let remedy = || {
            "see the operator's log and the chart's agent.nodeSelector and agent.affinity, or give \
             another --ulb-namespace"
                .into()
        };
        let why = if missing.is_some() { missing } else { diagnosis.missing_operator().await };
        let missing = format!("the namespace {namespace:?} has no agent: {}", why.unwrap_or_else(remedy));
        return Ok(Found { agents, missing: Some(missing) });
    }
    if let Some(node) = options.nodes.iter().find(|node| agents.iter().all(|agent| agent.node != **node)) {
        let why = missing.unwrap_or_else(|| format!("see `kubectl -n {namespace} get pods -o wide`"));
        bail!("no agent is on the node {node:?}: {why}");
    }
    agents.retain(|agent| options.nodes.is_empty() || options.nodes.contains(&agent.node));
    Ok(Found { agents, missing: missing.filter(|_| options.nodes.is_empty()) })
}

pub fn ask(agents: &[AgentPod], request: &Request, upload: Option<Upload>) -> Answers {
    // The channel is bounded, so that a slow reader slows the agents and rows don't pile up.
    let (sender, answers) = mpsc::channel(1024);
    let connections = Arc::new(Semaphore::new(CONNECTING_AT_ONCE));
    for (index, agent) in agents.iter().cloned().enumerate() {
        let (sender, connections, request) = (sender.clone(), Arc::clone(&connections), request.clone());
        let upload = upload.clone();
        tokio::spawn(async move {
            if let Err(error) = agent.relay(&request, upload, &connections, index, &sender).await {
                let _ = sender.send((index, Err(error))).await;
            }
        });
    }
    answers
}

impl AgentPod {
    async fn relay(
        &self,
        request: &Request,
        upload: Option<Upload>,
        connections: &Semaphore,
        index: usize,
        answers: &mpsc::Sender<(usize, Result<Record>)>,
    ) -> Result<()> {
        if let Some(why_not_running) = &self.why_not_running {
            bail!("the pod {} does not run: {why_not_running}", self.pod);
        }
        // The relay ends when its input closes, however this program ends.
        let pipes = AttachParams::default()
            .container(CONTAINER)
            .stdin(true)
            .max_stdin_buf_size(BUFFER)
            .max_stdout_buf_size(BUFFER);
        let permit = connections.acquire().await?;
        let mut watchdog = Watchdog::start(&self.pods, &self.pod, CONTAINER, self.node_timeout);
        let command = ["/ulb-agent".into(), "relay".into(), request.encode()];
        let mut process =
            (watchdog.guard(timeout(TIMEOUT, self.pods.exec(&self.pod, command, &pipes))).await?)
                .map_err(|_| anyhow!("its kubelet did not answer within {TIMEOUT:?}"))?
                .map_err(exec_error)?;
        drop(permit);
        if let Some(upload) = upload {
            // If the upload fails, the agent's answer says why.
            tokio::spawn(send(upload, process.stdin().context("no input")?));
        }

        let mut output = BufReader::with_capacity(BUFFER, process.stdout().context("no output")?);
        let mut errors = process.stderr().context("no error output")?;
        let stderr = tokio::spawn(async move {
            let mut text = String::new();
            errors.read_to_string(&mut text).await.map(|_| text)
        });
        let mut line = String::new();
        // The other verbs wait for packets, or take as long as the table or the file is large.
        let is_report = matches!(request.verb, Verb::Status(_) | Verb::Explain(_) | Verb::Doctor | Verb::Bgp);
        let patience = if is_report { TIMEOUT } else { Duration::MAX };
        let too_late = |_| anyhow!("the node is up, but its agent did not answer within {TIMEOUT:?}");
        while watchdog.guard(timeout(patience, output.read_line(&mut line))).await?.map_err(too_late)?? > 0 {
            watchdog.note_answer();
            let Some(record) = Record::decode(&line)? else { return Ok(()) };
            answers.send((index, Ok(record))).await.map_err(|_| anyhow!("nobody listens"))?;
            line.clear();
        }
        let status = process.take_status().context("no status")?.await.and_then(|status| status.message);
        match stderr.await??.trim().trim_start_matches("error: ") {
            "" => bail!("the answer was cut short: {}", status.as_deref().unwrap_or("the connection ended")),
            stderr => bail!("{stderr}"),
        }
    }
}

async fn send(mut upload: Upload, mut input: impl AsyncWrite + Unpin) -> std::io::Result<()> {
    let mut buffer = vec![0; BUFFER];
    while let length @ 1.. = upload.read(&mut buffer)? {
        input.write_all(&buffer[..length]).await?;
    }
    // Dropping the input would end the relay before its answer.
    std::future::pending().await
}

fn exec_error(error: kube::Error) -> anyhow::Error {
    use kube::client::UpgradeConnectionError::ProtocolSwitch;
    match &error {
        kube::Error::UpgradeConnection(ProtocolSwitch(code)) if *code == 403 => anyhow!("forbidden: {ROLE}"),
        kube::Error::Api(status) if status.code == 403 => anyhow!("forbidden: {ROLE}"),
        _ => concise(error).context("can't run a command in the agent's pod"),
    }
}
