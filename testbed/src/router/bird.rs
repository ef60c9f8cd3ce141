//! BIRD 2.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::net::IpAddr;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::{BfdState, Driver, Place, Route, RouterConfig, Session, wait_until_ready};
use crate::Process;

pub struct Bird;

impl Driver for Bird {
    fn render(&self, config: &RouterConfig) -> Result<String> {
        let mut text = format!(
            "router id {};
             log stderr all;
             debug protocols {{ states, events }};
             protocol device {{}}
             protocol direct {{ ipv4; ipv6; }}\n",
            RouterConfig::ROUTER_ID
        );
        for family in ["ipv4", "ipv6"] {
            let channel = format!("{family} {{ export where source = RTS_BGP; }}");
            writeln!(text, "protocol kernel {{ learn; merge paths; {channel}; }}")?;
        }
        if config.neighbors.iter().any(|neighbor| neighbor.bfd) {
            let timers = "{ interval 100 ms; multiplier 3; }";
            writeln!(text, "protocol bfd {{ interface \"*\" {timers}; multihop {timers}; }}")?;
        }
        for (index, neighbor) in config.neighbors.iter().enumerate() {
            let local = neighbor.local_address.map(|address| address.to_string()).unwrap_or_default();
            let range = format!("range {}", neighbor.addresses);
            let remote = neighbor.address().map_or(range, |address| address.to_string());
            let settings = [
                Some(format!("local {local} as {}", config.asn)),
                Some(format!("neighbor {remote} as {}", neighbor.asn)),
                neighbor.address().is_none().then(|| format!("dynamic name \"range{index}_\"")),
                Some("passive; error wait time 1, 1".into()),
                Some(format!("hold time {}", neighbor.hold_seconds)),
                Some(neighbor.multihop.map_or("direct".into(), |hops| format!("multihop {hops}"))),
                neighbor.password.as_ref().map(|password| format!("password \"{password}\"")),
                neighbor.bfd.then(|| "bfd on".into()),
                (!neighbor.graceful_restart).then(|| "graceful restart off".into()),
            ];
            writeln!(text, "protocol bgp neighbor{index} {{")?;
            for setting in settings.iter().flatten() {
                writeln!(text, "{setting};")?;
            }
            for &family in neighbor.families.names() {
                let extended = if neighbor.extended_next_hop && family == "ipv4" { "on" } else { "off" };
                writeln!(text, "{family} {{ import all; export none; extended next hop {extended}; }};")?;
            }
            writeln!(text, "}}")?;
        }
        Ok(text)
    }

    fn launch(&self, place: &Place) -> Result<Vec<Process>> {
        let mut command = Command::new("bird");
        command.arg("-f").arg("-c").arg(place.config()).arg("-s").arg(place.socket());
        let mut process = place.spawn(&mut command)?;
        wait_until_ready(&mut process, &place.config(), || self.command(place, "show status"))?;
        Ok(vec![process])
    }

    fn sessions(&self, place: &Place) -> Result<Vec<Session>> {
        Ok(protocols(place)?.into_iter().map(|protocol| protocol.session).collect())
    }

    fn routes(&self, place: &Place) -> Result<Vec<Route>> {
        let table = self.command(place, "show route all where source = RTS_BGP")?;
        let protocols = protocols(place)?;
        let (mut routes, mut prefix) = (Vec::new(), "");
        // A path's attributes are indented by a tab. Only a prefix's first path names the prefix.
        for path in blocks(&table, '\t').iter().filter(|path| path.contains("BGP.next_hop")) {
            if !path.starts_with(' ') {
                prefix = path.split(' ').next().unwrap_or_default();
            }
            routes.push(route(prefix, path, &protocols).with_context(|| format!("read BIRD's {path}"))?);
        }
        Ok(routes)
    }

    fn bfd(&self, place: &Place, peer: IpAddr) -> Result<Option<BfdState>> {
        let sessions = self.command(place, "show bfd sessions")?;
        let state = field(&sessions, &format!("{peer} ")).and_then(|row| row.split_whitespace().nth(1));
        state.map(BfdState::parse).transpose()
    }

    fn request_refresh(&self, place: &Place, peer: IpAddr) -> Result<()> {
        let protocol = protocols(place)?.into_iter().find(|protocol| protocol.session.peer == peer);
        let name = protocol.with_context(|| format!("BIRD has no neighbour {peer}"))?.name;
        let answer = self.command(place, &format!("reload in {name}"))?;
        ensure!(answer.contains("reloading"), "{answer}");
        Ok(())
    }

    fn command(&self, place: &Place, line: &str) -> Result<String> {
        place.host.run(Command::new("birdc").arg("-s").arg(place.socket()).arg(line))
    }
}

/// BIRD's name for a BGP neighbour.
struct Protocol {
    name: String,
    session: Session,
    restarting: bool,
}

fn protocols(place: &Place) -> Result<Vec<Protocol>> {
    let protocol = |block: &String| {
        let imports = block.lines().filter_map(|line| field(line, "Import updates:"));
        Some(Protocol {
            name: block.split(' ').next()?.to_owned(),
            session: Session {
                peer: field(block, "Neighbor address:")?.split('%').next()?.parse().ok()?,
                established: field(block, "BGP state:")? == "Established",
                connection: None,
                updates: imports.filter_map(|row| row.split(' ').next()?.parse::<u64>().ok()).sum(),
            },
            restarting: block.contains("Neighbor graceful restart active"),
        })
    };
    Ok(blocks(&Bird.command(place, "show protocols all")?, ' ').iter().filter_map(protocol).collect())
}

fn route(prefix: &str, path: &str, protocols: &[Protocol]) -> Option<Route> {
    let name = path.split_once('[')?.1.split(' ').next()?;
    let protocol = protocols.iter().find(|protocol| protocol.name == name)?;
    let as_path = field(path, "BGP.as_path:")?.split_whitespace();
    Some(Route {
        prefix: prefix.parse().ok()?,
        peer: protocol.session.peer,
        next_hop: field(path, "BGP.next_hop:")?.split(' ').next()?.parse().ok()?,
        stale: protocol.restarting,
        as_path: as_path.map(|asn| asn.parse().ok()).collect::<Option<_>>()?,
        communities: tuples(field(path, "BGP.community:")),
        large_communities: tuples(field(path, "BGP.large_community:")),
        local_preference: field(path, "BGP.local_pref:").and_then(|value| value.parse().ok()),
    })
}

/// Groups each line with the indented lines that follow it. A long attribute's further lines have two tabs.
fn blocks(text: &str, indent: char) -> Vec<String> {
    let mut blocks: Vec<String> = Vec::new();
    for line in text.replace("\n\t\t", " ").lines() {
        match blocks.last_mut() {
            Some(block) if line.starts_with(indent) => *block += &format!("\n{line}"),
            _ => blocks.push(line.to_owned()),
        }
    }
    blocks
}

/// The rest of the line that starts with `label`.
fn field<'a>(block: &'a str, label: &str) -> Option<&'a str> {
    block.lines().find_map(|line| line.trim_start().strip_prefix(label)).map(str::trim)
}

/// Reads `(1, 2) (3, 4)` as `1:2` and `3:4`.
fn tuples(list: Option<&str>) -> BTreeSet<String> {
    let list = list.unwrap_or_default().replace([' ', '('], "").replace(',', ":");
    list.split_terminator(')').map(String::from).collect()
}
