//! Mbed TLS with connection ids: see `dtls.c`.

use std::io::{PipeWriter, Write};
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use anyhow::{Context, Result, anyhow, ensure};

use super::learned::Talk;
use super::{Environment, MOVES};
use crate::{Answer, Host, Process, checkout, wait_until};

pub const PORT: u16 = 5684;

pub fn with_outside_servers(environment: &Environment) -> Result<()> {
    let _servers = environment.start(|host, id| serve(host, Some(id)))?;
    environment.control.apply(&environment.balancer("dtls.yaml", "dtls")?)?;
    check(&environment.client, &environment.sources, environment.frontend(PORT), &environment.names())
}

/// A session with each server survives while its client moves from source to source. No datagram is sent
/// twice, so every node must know the server ids already: see [`super::wait_for_server_ids`].
pub fn check(client: &Host, sources: &[IpAddr], vip: SocketAddr, servers: &[&str]) -> Result<()> {
    let moves: Vec<_> = sources.iter().copied().cycle().take(1 + MOVES).collect();
    let mut untried = servers.to_vec();
    // A hash picks each session's server, and misses one this often once in a billion runs.
    for _ in 0..20 * servers.len() {
        let server = session(client, &moves, vip)?;
        untried.retain(|name| *name != server);
        if untried.is_empty() {
            return Ok(());
        }
    }
    anyhow::bail!("no session reached {untried:?}")
}

/// Shakes hands from the first source, and speaks from each. Returns the server's name.
fn session(client: &Host, sources: &[IpAddr], vip: SocketAddr) -> Result<String> {
    let mut command = Command::new(program()?);
    command.args(["client", &vip.ip().to_string(), &vip.port().to_string()]);
    let printed = client.run(command.args(sources.iter().map(IpAddr::to_string)))?;
    let records = printed.lines().map(|line| Answer::parse(line.as_bytes())).collect::<Result<Vec<_>>>()?;
    let heard = records.iter().map(|record| (record.seen_as.ip().to_canonical(), record.text.as_str()));
    let expected = sources.iter().flat_map(|source| [(*source, "hello"), (*source, "unasked")]);
    ensure!(heard.eq(expected), "from {sources:?}, the client heard:\n{printed}");
    Ok(records[0].server.clone())
}

pub(super) fn serve(host: &Host, id: Option<u8>) -> Result<Process> {
    let mut command = Command::new(program()?);
    let server = host
        .spawn(command.args(["server", host.name(), &PORT.to_string()]).args(id.map(|id| id.to_string())))?;
    server.wait_for_log("listening")?;
    Ok(server)
}

/// A client that is silent between questions.
pub(super) struct Device {
    questions: PipeWriter,
    process: Process,
}

impl Device {
    pub fn connect(host: &Host, server: SocketAddr) -> Result<Self> {
        let ((input, questions), mut command) = (std::io::pipe()?, Command::new(program()?));
        command.args(["device", &server.ip().to_string(), &server.port().to_string()]).stdin(input);
        Ok(Self { questions, process: host.spawn_with_input(&mut command)? })
    }
}

impl Talk for Device {
    fn ask(&mut self) -> Result<Answer> {
        let before = self.process.log().len();
        self.questions.write_all(b"\n")?;
        wait_until("two records", || {
            ensure!(self.process.is_running(), "{}", self.process.log());
            Ok(self.process.log()[before..].ends_with(" unasked\n"))
        })?;
        Answer::parse(&self.process.log().as_bytes()[before..])
    }
}

pub(super) fn program() -> Result<PathBuf> {
    static PROGRAM: LazyLock<Result<PathBuf>> = LazyLock::new(compile);
    PROGRAM.as_ref().cloned().map_err(|error| anyhow!("{error:#}"))
}

fn compile() -> Result<PathBuf> {
    let library = checkout().join(".tools/mbedtls");
    ensure!(library.exists(), "Mbed TLS is missing: run `scripts/setup.sh protocols`");
    let program = crate::program("ulb-echo")?.with_file_name("ulb-dtls");
    // Another test program may be running the last build.
    let draft = program.with_extension(std::process::id().to_string());
    let mut cc = Command::new("cc");
    cc.args(["-Wall", "-Wextra", "-Werror", "-I"]).arg(library.join("include"));
    cc.arg(checkout().join("testbed/src/recipes/dtls.c")).arg("-o").arg(&draft);
    cc.args(["tls", "x509", "crypto"].map(|part| library.join(format!("lib/libmbed{part}.a"))));
    let output = cc.output().context("run cc")?;
    ensure!(output.status.success(), "compile dtls.c: {}", String::from_utf8_lossy(&output.stderr));
    std::fs::rename(draft, &program)?;
    Ok(program)
}
