//! Two hosts with `--peer`.

mod failover;
mod learned_ids;
mod mistakes;
mod routed;
mod snapshots;
mod snat;
mod three;

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use ulb_testbed::cluster::manifests;
use ulb_testbed::{Clients, Host, Interface, Process, Signal, Traffic, wait_for, wait_until};

use crate::site::{PORT, Site};

const BOTH: [usize; 2] = [0, 1];
const NUMBERS: [u8; 2] = [number(0), number(1)];
const VIP_NUMBER: u8 = 50;
const KEY: &str = "the-first-key-of-this-pair\n";

/// A host's on the LAN. The site's own balancer has 1, and runs no agent here.
const fn number(index: usize) -> u8 {
    2 + index as u8
}

struct Member {
    host: Host,
    /// Its port on the switch.
    port: Interface,
    agent: Option<Process>,
}

struct Pair<'a> {
    site: &'a Site,
    members: Vec<Member>,
    max_associations: u32,
}

impl<'a> Pair<'a> {
    fn new(site: &'a Site) -> Result<Self> {
        Self::of(site, BOTH.len())
    }

    /// The hosts have their files and keys, but no agents yet. The VIP is the servers' gateway.
    fn of(site: &'a Site, hosts: usize) -> Result<Self> {
        let members = (0..hosts).map(|index| boot(site, index)).collect::<Result<_>>()?;
        let pair = Self { site, members, max_associations: 4096 };
        for index in 0..hosts {
            pair.write(index, &[pair.balancer()])?;
            pair.write_key(index, KEY)?;
        }
        for server in &site.servers {
            server.host.sh(&format!("ip route replace default via {}", pair.vip().ip()))?;
        }
        Ok(pair)
    }

    fn started(site: &'a Site) -> Result<Self> {
        let mut pair = Self::new(site)?;
        pair.start(&BOTH)?;
        pair.wait_until_in_step()?;
        Ok(pair)
    }

    fn vip(&self) -> SocketAddr {
        (self.site.on_lan(VIP_NUMBER), PORT).into()
    }

    /// Round robin would not pick the same server again, so a lost association shows.
    fn balancer(&self) -> Value {
        let servers = Vec::from_iter(self.site.servers.iter().map(|it| json!({"address": it.address})));
        let fields =
            json!({"algorithm": "RoundRobin", "ports": [{"port": PORT}], "backends": {"static": servers}});
        manifests::balancer("echo", &[self.vip().ip()], fields)
    }

    fn write(&self, index: usize, documents: &[Value]) -> Result<()> {
        std::fs::write(self.site.file("next.json"), json!(documents).to_string())?;
        Ok(std::fs::rename(self.site.file("next.json"), self.site.file(&format!("{index}.json")))?)
    }

    fn write_key(&self, index: usize, key: &str) -> Result<()> {
        Ok(std::fs::write(self.site.file(&format!("{index}.key")), key)?)
    }

    /// The first host names all, and any other leaves itself out.
    fn flags(&self, index: usize) -> String {
        let named = (0..self.members.len()).filter(|other| index == 0 || *other != index);
        let peers = String::from_iter(named.map(|it| format!(" --peer {}", self.site.on_lan(number(it)))));
        let most = self.max_associations;
        format!(
            "eth0 -f {index}.json --http-port 9478 --max-associations {most} --state-dir {index} --not-serving-grace 0 --key-file {index}.key{peers}"
        )
    }

    /// All at once, since each waits for the other.
    fn start(&mut self, indexes: &[usize]) -> Result<()> {
        for &index in indexes {
            let agent = self.members[index].host.spawn(&mut self.site.command(&self.flags(index))?)?;
            self.members[index].agent = Some(agent);
        }
        indexes.iter().try_for_each(|index| self.agent(*index).wait_for_log("ready: "))
    }

    fn agent(&self, index: usize) -> &Process {
        self.members[index].agent.as_ref().expect("the agent runs")
    }

    fn stop(&mut self, index: usize, signal: Signal) -> Result<()> {
        self.members[index].agent.take().context("no agent runs")?.stop(signal).map(drop)
    }

    fn cut_power(&mut self, index: usize) -> Result<()> {
        self.members[index].port.set("down")?;
        self.stop(index, Signal::SIGKILL)
    }

    /// An empty host takes the place of one that has no power.
    fn restore_power(&mut self, index: usize) -> Result<()> {
        self.members[index] = boot(self.site, index)?;
        self.start(&[index])
    }

    /// Both hosts still reach the clients and the servers.
    fn set_partitioned(&self, is_cut: bool) -> Result<()> {
        let state = if is_cut { "on" } else { "off" };
        self.members.iter().try_for_each(|member| {
            let port = member.port.name();
            self.site.lan.host().sh(&format!("bridge link set dev {port} isolated {state}")).map(drop)
        })
    }

    fn metric(&self, index: usize, name: &str) -> Result<f64> {
        self.members[index].host.metric(name, &[])
    }

    /// Waits until one of these hosts announces, and the clients' and servers' packets go to it.
    fn wait_for_leader(&self, among: &[usize]) -> Result<usize> {
        wait_for("one host to have the VIP", || {
            let mut leaders =
                among.iter().filter(|index| self.metric(**index, "ulb_announcing").ok() == Some(1.0));
            let leader =
                *leaders.next().filter(|_| leaders.next().is_none()).context("none or both announce")?;
            let mac = self.members[leader].host.interface("eth0").mac()?;
            for host in self.site.servers.iter().map(|it| &it.host).chain([&self.site.outside]) {
                let cached = host.mac_of(self.vip().ip()).ok();
                ensure!(cached.as_ref().is_none_or(|it| *it == mac), "{} has {cached:?}", host.name());
            }
            Ok(leader)
        })
    }

    fn wait_until_in_step(&self) -> Result<()> {
        self.wait_until_these_are_in_step(&BOTH)
    }

    fn wait_until_these_are_in_step(&self, indexes: &[usize]) -> Result<()> {
        wait_until("the hosts to have all associations", || {
            let counts =
                Vec::from_iter(indexes.iter().map(|index| self.metric(*index, "ulb_associations").ok()));
            let followed =
                |index: &usize| self.members[*index].host.metric("ulb_peers", &["state=\"in_step\""]).ok();
            let others = Some((indexes.len() - 1) as f64);
            Ok(counts.iter().all(|count| *count == counts[0])
                && indexes.iter().all(|index| followed(index) == others))
        })
    }
}

fn boot(site: &Site, index: usize) -> Result<Member> {
    let host = site.outside.lab().host(&format!("host{index}"))?;
    let port = site.plug(&host, number(index))?;
    host.interface("eth0").set(&format!("address 02:00:00:00:00:0{}", number(index)))?;
    add_default_routes(&host)?;
    Ok(Member { host, port, agent: None })
}

fn add_default_routes(host: &Host) -> Result<()> {
    host.sh("ip route replace default via 10.0.0.100; ip route replace default via fd00::100").map(drop)
}

/// Clients that keep sending, and as many that stay silent.
struct Crowd {
    sending: Traffic,
    silent: Clients,
    /// Of the sending clients, and then of the silent ones.
    servers: Vec<String>,
}

impl Crowd {
    const INTERVAL: Duration = Duration::from_millis(20);

    fn start(site: &Site, vip: SocketAddr) -> Result<Self> {
        let connect = || (0..12).map(|_| site.client_of(vip)).collect::<Result<Clients>>();
        let (sending, silent) = (connect()?, connect()?);
        let servers = [sending.servers_in_random_order()?, silent.servers_in_random_order()?].concat();
        Ok(Self { sending: Traffic::start(sending, Self::INTERVAL), silent, servers })
    }

    /// Checks that no client has moved, and goes on. Also returns how many datagrams were lost.
    fn check_unmoved(self, after: &str) -> Result<(Self, u64)> {
        self.sending.wait_for_answers(3)?;
        let (sending, histories) = self.sending.stop()?;
        let seen =
            histories.iter().map(|it| it.servers.concat()).chain(self.silent.servers_in_random_order()?);
        assert_eq!(Vec::from_iter(seen), self.servers, "after {after}");
        let lost = histories.iter().map(|history| history.lost()).sum();
        Ok((Self { sending: Traffic::start(sending, Self::INTERVAL), ..self }, lost))
    }

    fn check_undisturbed(self, after: &str) -> Result<Self> {
        let (crowd, lost) = self.check_unmoved(after)?;
        ensure!(lost == 0, "after {after}, {lost} datagrams are lost");
        Ok(crowd)
    }
}
