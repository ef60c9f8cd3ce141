//! A lab that outlasts the command that started it. A background process owns it, and keeps a
//! locked file that says how to reach it.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::sched::{CloneFlags, setns};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use ulb_testbed::cluster::{Cluster, Edge};
use ulb_testbed::router::Daemon;
use ulb_testbed::{Client, EchoServer, checkout, wait_for};

use crate::setup;

/// The owner's last line, once the lab is up.
const READY: &str = "The lab is up.";

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    #[command(flatten)]
    cluster: setup::Options,
    /// Put a BGP router between the client and the nodes, with its config from deploy/examples/routers/.
    #[arg(long, value_enum)]
    router: Option<Daemon>,
}

#[derive(Serialize, Deserialize)]
pub struct Running {
    owner: i32,
    dir: PathBuf,
    /// Each host's first process.
    hosts: BTreeMap<String, u32>,
}

/// It lies beside this program, so each checkout has a lab of its own. `ULB_LAB_STATE` names another.
fn state_file() -> Result<File> {
    let beside = std::env::current_exe()?.with_file_name("ulb-lab.json");
    let path = std::env::var_os("ULB_LAB_STATE").map_or(beside, PathBuf::from);
    let file = File::options().read(true).write(true).create(true).truncate(false).open(&path);
    file.with_context(|| format!("open {}", path.display()))
}

fn is_owned() -> Result<bool> {
    Ok(state_file()?.try_lock_shared().is_err())
}

pub fn up() -> Result<()> {
    if !is_owned()? {
        // The owner stays in our process group until the lab is up, so Ctrl-C reaches it.
        let (output, input) = std::io::pipe()?;
        let mut owner = Command::new(std::env::current_exe()?)
            .arg("hold")
            .args(std::env::args_os().skip(2))
            .stdin(Stdio::null())
            .stdout(input.try_clone()?)
            .stderr(input)
            .spawn()?;
        let mut lines = BufReader::new(output).lines().map_while(Result::ok);
        if !lines.any(|line| {
            println!("{line}");
            line == READY
        }) {
            bail!("the lab did not start ({})", owner.wait()?);
        }
    }
    let running = Running::find()?;
    let lab = std::env::args().next().unwrap_or_default();
    let hosts: Vec<_> = running.hosts.keys().map(String::as_str).collect();
    let first_steps = if hosts.contains(&"router1") {
        format!(
            "  {lab} kubectl apply -f deploy/examples/bgp.yaml
  {lab} kubectl wait --for=condition=Ready service/echo-routed
  {lab} kubectl get service echo-routed
As a client behind router1, which hashes flows over the nodes:
  {lab} exec router1 ip route
  {lab} ask EXTERNAL-IP:5683"
        )
    } else {
        format!(
            "  {lab} kubectl apply -f deploy/examples/balancer.yaml
  {lab} kubectl wait --for=condition=Ready udpbalancer/echo
As a client, whose route to 203.0.113.0/24 and 2001:db8::/64 leads through node1:
  {lab} ask 203.0.113.10:5683
  {lab} ask '[2001:db8::10]:5683'"
        )
    };
    println!(
        "
With kubectl:
{first_steps}
Any command, on any of {}:
  {lab} exec client ip route
  {lab} exec control helm list --all-namespaces
server1 and server2 echo on port 5683, and reach the client through node1.
Logs are in {}. `make lab-down` removes it all.",
        hosts.join(", "),
        running.dir.display(),
    );
    Ok(())
}

pub fn hold(options: &Options) -> Result<()> {
    let state = state_file()?;
    state.try_lock().context("a lab is already up")?;
    state.set_len(0)?;

    let cluster = setup::start(&options.cluster)?;
    let edge = options.router.map(|daemon| start_router(&cluster, daemon)).transpose()?;
    let client = match &edge {
        Some(edge) => edge.client_host("client")?,
        None => setup::client_on_segment(&cluster)?,
    };
    let servers = [cluster.outside_host("server1")?, cluster.outside_host("server2")?];
    // Before there are threads, which would take the signal themselves.
    let endings = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
    endings.thread_block()?;
    let mut echoes = Vec::new();
    for server in &servers {
        server.answer_through(&cluster.nodes[0], &client)?;
        echoes.push(EchoServer::start(server, server.name(), 5683)?);
    }

    let routers = edge.iter().flat_map(|edge| &edge.hosts);
    let outside = servers.iter().chain([&client]).chain(routers).map(|outside| &outside.host);
    let hosts = outside.chain(cluster.nodes.iter().map(|node| &node.host)).chain([&cluster.control]);
    let running = Running {
        owner: nix::unistd::setsid()?.as_raw(),
        dir: cluster.lab().dir().to_owned(),
        hosts: hosts.map(|host| (host.name().to_owned(), host.pid())).collect(),
    };
    serde_json::to_writer(&state, &running)?;
    println!("{READY}");
    endings.wait()?;
    Ok(())
}

fn start_router(cluster: &Cluster, daemon: Daemon) -> Result<Edge> {
    setup::step("Starting the router");
    let edge = Edge::attach(cluster, &[daemon])?;
    // For the examples that announce by Layer2.
    edge.hosts[0].find_vips_on_link()?;
    Ok(edge)
}

pub fn down() -> Result<()> {
    if !is_owned()? {
        println!("No lab is up.");
        return Ok(());
    }
    kill(Pid::from_raw(Running::find()?.owner), Signal::SIGTERM)?;
    wait_for("the lab to go", || {
        ensure!(!is_owned()?, "its owner still runs");
        Ok(())
    })?;
    println!("The lab is gone.");
    Ok(())
}

impl Running {
    pub fn find() -> Result<Self> {
        ensure!(is_owned()?, "no lab is up: run `make lab-up`");
        serde_json::from_reader(state_file()?).context("the lab is still starting")
    }

    /// Becomes `command`, on a host.
    pub fn exec(&self, host: &str, command: &[OsString]) -> Result<()> {
        let mut path = checkout().join(".tools/bin:").into_os_string();
        path.push(std::env::var_os("PATH").unwrap_or_default());
        let error = Command::new("nsenter")
            .args([
                "--net",
                "--mount",
                "--uts",
                "--ipc",
                "--pid",
                "--target",
                &self.pid_of(host)?.to_string(),
            ])
            .args(["env", "--chdir"])
            .arg(std::env::current_dir()?)
            .args(command)
            .env("PATH", path)
            .env("KUBECONFIG", self.dir.join("admin.kubeconfig"))
            .env("KUBECACHEDIR", self.dir.join("cache"))
            .exec();
        Err(error).context("run nsenter")
    }

    pub fn ask(&self, server: SocketAddr) -> Result<()> {
        setns(File::open(format!("/proc/{}/ns/net", self.pid_of("client")?))?, CloneFlags::CLONE_NEWNET)?;
        let client = Client::connect_here(server)?;
        let answer =
            client.try_ask(Duration::from_secs(3))?.with_context(|| format!("no answer from {server}"))?;
        println!(
            "{} answered from {server}, and saw {} as {}",
            answer.server,
            client.address(),
            answer.seen_as
        );
        Ok(())
    }

    fn pid_of(&self, host: &str) -> Result<u32> {
        self.hosts
            .get(host)
            .copied()
            .with_context(|| format!("no host {host}; there are {:?}", self.hosts.keys()))
    }
}
