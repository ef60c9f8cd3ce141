//! FRR's zebra, bfdd and bgpd.

use std::fmt::Write;
use std::fs::Permissions;
use std::net::IpAddr;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use super::{BfdState, Driver, Place, Route, RouterConfig, Session, wait_until_ready};
use crate::Process;

/// The daemons write to fixed paths, so each gets mounts of its own. `$1` is the router's folder.
const LAUNCH: &str = r#"
    mount -t tmpfs tmpfs /run
    mkdir /run/frr
    mount --bind "$1" /run/frr
    mount -t tmpfs tmpfs /var/tmp
    exec "/usr/lib/frr/$2" "${@:3}" --config_file /dev/null --vty_port 0 --log stdout"#;

pub struct Frr;

impl Driver for Frr {
    fn render(&self, config: &RouterConfig) -> Result<String> {
        let mut text = format!(
            "bfd
              profile fast
               receive-interval 100
               transmit-interval 100
              exit
             exit
             ip nht resolve-via-default
             ipv6 nht resolve-via-default
             router bgp {}
              bgp router-id {}
              bgp log-neighbor-changes
              no bgp ebgp-requires-policy
              no bgp default ipv4-unicast\n",
            config.asn,
            RouterConfig::ROUTER_ID
        );
        for (index, neighbor) in config.neighbors.iter().enumerate() {
            let name = neighbor.address().map_or(format!("range{index}"), |address| address.to_string());
            let settings = [
                neighbor.address().is_none().then(|| "peer-group".into()),
                Some(format!("remote-as {}", neighbor.asn)),
                Some("passive".into()),
                Some(format!("timers {} {}", neighbor.hold_seconds / 3, neighbor.hold_seconds)),
                neighbor.password.as_ref().map(|password| format!("password {password}")),
                (neighbor.multihop.filter(|_| neighbor.asn != config.asn))
                    .map(|hops| format!("ebgp-multihop {hops}")),
                neighbor.local_address.map(|address| format!("update-source {address}")),
                neighbor.bfd.then(|| "bfd profile fast".into()),
                (!neighbor.graceful_restart).then(|| "graceful-restart-disable".into()),
                neighbor.extended_next_hop.then(|| "capability extended-nexthop".into()),
            ];
            for setting in settings.iter().flatten() {
                writeln!(text, "neighbor {name} {setting}")?;
            }
            if neighbor.address().is_none() {
                writeln!(text, "bgp listen range {} peer-group {name}", neighbor.addresses)?;
            }
            for family in neighbor.families.names() {
                writeln!(text, "address-family {family} unicast\nneighbor {name} activate\nexit")?;
            }
        }
        Ok(text)
    }

    fn launch(&self, place: &Place) -> Result<Vec<Process>> {
        // The daemons run as the user `frr`.
        std::fs::set_permissions(&place.folder, Permissions::from_mode(0o777))?;
        let mut processes = Vec::new();
        for daemon in ["zebra", "bfdd", "bgpd"] {
            let mut command = Command::new("unshare");
            command.args(["--mount", "bash", "-ec", LAUNCH, "frr"]).arg(&place.folder).arg(daemon);
            // Otherwise zebra changes an IPv6 route by deleting and adding it.
            command.args((daemon == "zebra").then_some("--v6-rr-semantics"));
            let mut process = place.spawn(&mut command)?;
            let answers = || place.host.run(vtysh(place).args(["-d", daemon, "-c", "show version"]));
            wait_until_ready(&mut process, &place.config(), answers)?;
            processes.push(process);
        }
        place.host.run(vtysh(place).arg("-f").arg(place.config()))?;
        Ok(processes)
    }

    fn sessions(&self, place: &Place) -> Result<Vec<Session>> {
        let neighbors = show(place, "bgp neighbors json")?;
        let session = |(peer, neighbor): (&String, &Value)| {
            Some(Session {
                peer: peer.parse().ok()?,
                established: neighbor["bgpState"] == "Established",
                connection: None,
                updates: neighbor["messageStats"]["updatesRecv"].as_u64()?,
            })
        };
        Ok(neighbors.as_object().into_iter().flatten().filter_map(session).collect())
    }

    fn routes(&self, place: &Place) -> Result<Vec<Route>> {
        let mut routes = Vec::new();
        for family in ["ipv4", "ipv6"] {
            let table = show(place, &format!("bgp {family} unicast json detail"))?;
            for (prefix, paths) in table["routes"].as_object().into_iter().flatten() {
                for path in items(paths).filter(|path| path["peer"].is_object()) {
                    routes.push(route(prefix, path).with_context(|| format!("read FRR's path {path}"))?);
                }
            }
        }
        Ok(routes)
    }

    fn bfd(&self, place: &Place, peer: IpAddr) -> Result<Option<BfdState>> {
        let sessions = show(place, "bfd peers json")?;
        let session = items(&sessions).find(|session| address(&session["peer"]) == Some(peer));
        session.and_then(|session| session["status"].as_str()).map(BfdState::parse).transpose()
    }

    fn request_refresh(&self, place: &Place, peer: IpAddr) -> Result<()> {
        let neighbors = show(place, &format!("bgp neighbors {peer} json"))?;
        let families = &neighbors[peer.to_string()]["addressFamilyInfo"];
        for family in ["ipv4", "ipv6"].iter().filter(|name| families[format!("{name}Unicast")].is_object()) {
            self.command(place, &format!("clear bgp {family} unicast {peer} soft in"))?;
        }
        Ok(())
    }

    fn command(&self, place: &Place, line: &str) -> Result<String> {
        place.host.run(vtysh(place).args(["-c", line]))
    }
}

fn vtysh(place: &Place) -> Command {
    let mut command = Command::new("vtysh");
    command.arg("--vty_socket").arg(&place.folder).env("VTYSH_HISTFILE", "/dev/null");
    command
}

fn show(place: &Place, what: &str) -> Result<Value> {
    let text = Frr.command(place, &format!("show {what}"))?;
    serde_json::from_str(&text).with_context(|| format!("`show {what}` gave {text}"))
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn address(text: &Value) -> Option<IpAddr> {
    text.as_str()?.parse().ok()
}

fn route(prefix: &str, path: &Value) -> Option<Route> {
    let words = |attribute: &str| path[attribute]["string"].as_str().unwrap_or_default().split_whitespace();
    // FRR prints the well-known communities by name.
    let numeric = |community| match community {
        "graceful-shutdown" => "65535:0",
        "no-export" => "65535:65281",
        "no-advertise" => "65535:65282",
        other => other,
    };
    Some(Route {
        prefix: prefix.parse().ok()?,
        peer: address(&path["peer"]["peerId"])?,
        next_hop: address(&path["nexthops"][0]["ip"])?,
        stale: path["stale"] == true,
        as_path: words("aspath").filter_map(|asn| asn.parse().ok()).collect(),
        communities: words("community").map(numeric).map(String::from).collect(),
        large_communities: words("largeCommunity").map(String::from).collect(),
        local_preference: path["locPrf"].as_u64().and_then(|value| value.try_into().ok()),
    })
}
