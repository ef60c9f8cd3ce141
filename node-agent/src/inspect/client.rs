//! Asking the agent on this host.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use ulb_verbs::wire::{Record, Request};
use ulb_verbs::{Format, Printer, Verb};

use super::reply::write_record;
use super::{doctor, socket};

const BUFFER: usize = 1 << 16;

/// Prints the answer. Blocks.
pub fn ask(pin_dir: &Path, request: &Request, format: Format) -> Result<()> {
    let upload = request.verb.upload(request.namespace.as_deref())?;
    let send = |mut agent: UnixStream| drop(upload.map(|mut upload| io::copy(&mut upload, &mut agent)));
    let mut answer = BufReader::with_capacity(BUFFER, open(pin_dir, &request.encode(), send)?);
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_else(|_| "localhost".into());
    let mut printer = Printer::new(request.verb.clone(), format, [], io::stdout().lock());
    let mut line = String::new();
    while !printer.has_enough() {
        if answer.buffer().is_empty() {
            printer.flush()?;
        }
        line.clear();
        answer.read_line(&mut line).context("reading the agent's answer")?;
        let Some(record) = Record::decode(&line)? else { break };
        printer.add(host.trim(), record)?;
    }
    printer.finish()
}

/// Passes a request and the input on, and the answer back, all unread. Blocks.
pub fn relay(pin_dir: &Path, request: &str) -> Result<()> {
    let send = |mut agent: UnixStream| {
        // A closed input is the only sign that a container's runtime gives of a caller that has gone.
        if io::copy(&mut io::stdin(), &mut agent).is_ok() {
            std::process::exit(1);
        }
    };
    let mut answer = BufReader::with_capacity(BUFFER, open(pin_dir, request, send)?);
    match io::copy(&mut answer, &mut io::stdout().lock()) {
        // An agent that has answered hangs up, even on input that it has not read.
        Err(error) if error.kind() != ErrorKind::ConnectionReset => Err(error.into()),
        _ => Ok(()),
    }
}

/// `send` gets a thread for what follows the request.
fn open(
    pin_dir: &Path,
    request: &str,
    send: impl FnOnce(UnixStream) + Send + 'static,
) -> Result<Box<dyn Read>> {
    match UnixStream::connect_addr(&socket::address(pin_dir)?) {
        Ok(mut stream) => {
            socket::check_server(&stream)?;
            // An agent that denies us access hangs up at once, and its answer says why.
            let _ = stream.write_all(format!("{request}\n").as_bytes());
            let input = stream.try_clone()?;
            std::thread::spawn(|| send(input));
            Ok(Box::new(stream))
        }
        Err(error) if error.kind() != ErrorKind::ConnectionRefused => {
            Err(error).context("can't reach the agent")
        }
        Err(_) if Request::decode(request)?.verb == Verb::Doctor => examine_without_agent(pin_dir),
        Err(_) => bail!(
            "no agent is running with the pin folder {}: start one, or give its --pin-dir",
            pin_dir.display()
        ),
    }
}

fn examine_without_agent(pin_dir: &Path) -> Result<Box<dyn Read>> {
    ensure!(nix::unistd::geteuid().is_root(), "only root can read the firewall and the pins: use sudo");
    let mut answer = Vec::new();
    for record in doctor::examine(None, pin_dir)?.into_iter().map(Record::Finding).chain([Record::End]) {
        write_record(&mut answer, &record)?;
    }
    Ok(Box::new(io::Cursor::new(answer)))
}
