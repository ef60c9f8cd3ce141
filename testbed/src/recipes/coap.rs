//! libcoap's `coap-server` and `coap-client`.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::cluster::{Cluster, Pod};
use crate::{ANSWER_TIMEOUT, Host, Process, Signal, ports, wait_for};

pub const PORT: u16 = 5683;
pub(super) const SERVER: &str = "coap-server-notls";
const CLIENT: &str = "coap-client-notls";

pub fn serve(host: &Host) -> Result<Process> {
    let server = host.spawn(Command::new(SERVER).args(["-d", "1"]))?;
    set_name(host, (Ipv4Addr::LOCALHOST, PORT).into(), host.name())?;
    Ok(server)
}

pub fn name_pods(cluster: &Cluster, pods: &[Pod]) -> Result<()> {
    pods.iter().try_for_each(|pod| set_name(&cluster.control, (pod.addresses[0], PORT).into(), &pod.name))
}

/// Stores a name on a server that allows a dynamic resource.
fn set_name(from: &Host, server: SocketAddr, name: &str) -> Result<()> {
    wait_for(&format!("{server} to take the name {name}"), || {
        from.run(request(server, "name").args(["-B", "1", "-m", "put", "-e", name]))?;
        let stored = who_within(Duration::from_secs(5), from, server, None)?;
        ensure!(stored == name, "it has {stored:?}");
        Ok(())
    })
}

/// Asks a server for its name, as a new client. The request is non-confirmable, so it is sent once.
pub fn who(from: &Host, server: SocketAddr, source: Option<IpAddr>) -> Result<String> {
    who_within(ANSWER_TIMEOUT, from, server, source)
}

fn who_within(limit: Duration, from: &Host, server: SocketAddr, source: Option<IpAddr>) -> Result<String> {
    let mut command = request(server, "name");
    command.args(["-N", "-B", &limit.as_secs().to_string(), "-v", "0"]);
    let source = source.unwrap_or(ports::wildcard_for(server));
    command.args(["-a", &source.to_string(), "-p", &ports::next_ephemeral().to_string()]);
    Ok(from.run(&mut command)?.lines().next().context("no answer came")?.to_owned())
}

/// A client that observes the server's clock, which changes each second.
pub struct Observer(Process);

impl Observer {
    pub fn start(from: &Host, server: SocketAddr) -> Result<Self> {
        from.spawn(request(server, "time?ticks").args(["-s", "300", "-B", "300", "-w"])).map(Self)
    }

    pub fn signal(&mut self, signal: Signal) -> Result<()> {
        self.0.signal(signal)
    }

    fn notifications(&self) -> usize {
        self.0.log().lines().filter_map(|line| line.parse().ok()).collect::<BTreeSet<u64>>().len()
    }
}

/// An observer does not register again, and a server sends it no new notification until the last is
/// acknowledged. So this shows that packets flow both ways between each and its first server.
pub fn wait_for_notifications(observers: &[Observer], count: usize) -> Result<()> {
    let wanted = Vec::from_iter(observers.iter().map(|observer| observer.notifications() + count));
    wait_for(&format!("{count} more notifications to each observer"), || {
        for (observer, wanted) in observers.iter().zip(&wanted) {
            ensure!(observer.notifications() >= *wanted, "one has printed:\n{}", observer.0.log());
        }
        Ok(())
    })
}

fn request(server: SocketAddr, path: &str) -> Command {
    let mut command = Command::new(CLIENT);
    command.arg(format!("coap://{server}/{path}"));
    command
}
