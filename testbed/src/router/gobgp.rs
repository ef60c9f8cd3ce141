//! GoBGP.

use std::net::IpAddr;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::{BfdState, Driver, Neighbor, Place, Route, RouterConfig, Session, wait_until_ready};
use crate::Process;

const ESTABLISHED: u8 = 6;

// Path attributes' type codes.
const AS_PATH: u8 = 2;
const NEXT_HOP: u8 = 3;
const LOCAL_PREF: u8 = 5;
const COMMUNITIES: u8 = 8;
const MP_REACH_NLRI: u8 = 14;
const LARGE_COMMUNITY: u8 = 32;

pub struct GoBgp;

impl Driver for GoBgp {
    fn render(&self, config: &RouterConfig) -> Result<String> {
        let (mut neighbors, mut groups, mut ranges) = (Vec::new(), Vec::new(), Vec::new());
        for (index, neighbor) in config.neighbors.iter().enumerate() {
            ensure!(!neighbor.bfd, "GoBGP has no BFD");
            let mut settings = settings(neighbor);
            if let Some(address) = neighbor.address() {
                settings["config"]["neighbor-address"] = json!(address);
                neighbors.push(settings);
            } else {
                let name = format!("range{index}");
                settings["config"]["peer-group-name"] = json!(name);
                groups.push(settings);
                ranges.push(json!({"config": {"prefix": neighbor.addresses, "peer-group": name}}));
            }
        }
        let global = json!({"config": {"as": config.asn, "router-id": RouterConfig::ROUTER_ID}});
        let file = json!({"global": global, "neighbors": neighbors, "peer-groups": groups, "dynamic-neighbors": ranges});
        Ok(file.to_string())
    }

    fn launch(&self, place: &Place) -> Result<Vec<Process>> {
        // A killed daemon leaves its socket behind.
        let _ = std::fs::remove_file(place.socket());
        let mut command = Command::new("gobgpd");
        command.args(["--pprof-disable", "--api-hosts", &target(place), "-t", "yaml", "-f"]);
        let mut process = place.spawn(command.arg(place.config()))?;
        wait_until_ready(&mut process, &place.config(), || {
            // Its client waits a second before it tries a socket again.
            ensure!(place.socket().exists(), "it has no socket");
            let global = self.command(place, "global")?;
            ensure!(global.contains("Listening Port"), "{global}");
            Ok(global)
        })?;
        Ok(vec![process])
    }

    fn sessions(&self, place: &Place) -> Result<Vec<Session>> {
        let session = |neighbor: &Value| {
            let state = &neighbor["state"];
            Some(Session {
                peer: state["neighbor_address"].as_str()?.parse().ok()?,
                established: state["session_state"] == ESTABLISHED,
                connection: None,
                updates: state["messages"]["received"]["update"].as_u64().unwrap_or(0),
            })
        };
        Ok(items(&show(place, "neighbor")?).filter_map(session).collect())
    }

    fn routes(&self, place: &Place) -> Result<Vec<Route>> {
        let mut routes = Vec::new();
        for family in ["ipv4", "ipv6"] {
            let table = show(place, &format!("global rib -a {family}"))?;
            for (prefix, paths) in table.as_object().into_iter().flatten() {
                for path in items(paths).filter(|path| path["neighbor-ip"].is_string()) {
                    routes.push(route(prefix, path).with_context(|| format!("read GoBGP's path {path}"))?);
                }
            }
        }
        Ok(routes)
    }

    fn bfd(&self, _: &Place, _: IpAddr) -> Result<Option<BfdState>> {
        Ok(None)
    }

    fn request_refresh(&self, _: &Place, _: IpAddr) -> Result<()> {
        bail!("GoBGP keeps all that it hears, and never sends ROUTE-REFRESH")
    }

    fn command(&self, place: &Place, line: &str) -> Result<String> {
        place.host.run(Command::new("gobgp").args(["--target", &target(place)]).args(line.split(' ')))
    }
}

fn settings(neighbor: &Neighbor) -> Value {
    let restart = json!({"config": {"enabled": neighbor.graceful_restart}});
    let family = |name| json!({"config": {"afi-safi-name": format!("{name}-unicast")}, "mp-graceful-restart": restart});
    let (hold, hops) = (neighbor.hold_seconds, neighbor.multihop);
    json!({
        "config": {"peer-as": neighbor.asn, "auth-password": neighbor.password.as_deref().unwrap_or_default()},
        "transport": {"config": {"passive-mode": true}},
        "timers": {"config": {"hold-time": hold, "keepalive-interval": hold / 3, "idle-hold-time-after-reset": 1}},
        "ebgp-multihop": {"config": {"enabled": hops.is_some(), "multihop-ttl": hops.unwrap_or(0)}},
        "graceful-restart": restart,
        "afi-safis": neighbor.families.names().iter().map(family).collect::<Vec<_>>(),
    })
}

fn target(place: &Place) -> String {
    format!("unix://{}", place.socket().display())
}

fn show(place: &Place, what: &str) -> Result<Value> {
    let text = GoBgp.command(place, &format!("--json {what}"))?;
    serde_json::from_str(&text).with_context(|| format!("`gobgp {what}` gave {text}"))
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn route(prefix: &str, path: &Value) -> Option<Route> {
    let attribute =
        |code: u8| items(&path["attrs"]).find(|found| found["type"] == code).unwrap_or(&Value::Null);
    let number = |value: &Value| u32::try_from(value.as_u64()?).ok();
    let next_hop = [NEXT_HOP, MP_REACH_NLRI].into_iter().find_map(|code| attribute(code)["nexthop"].as_str());
    let segments = items(&attribute(AS_PATH)["as_paths"]);
    Some(Route {
        prefix: prefix.parse().ok()?,
        peer: path["neighbor-ip"].as_str()?.parse().ok()?,
        next_hop: next_hop?.parse().ok()?,
        stale: path["stale"] == true,
        as_path: segments.flat_map(|segment| items(&segment["asns"])).filter_map(number).collect(),
        communities: (items(&attribute(COMMUNITIES)["communities"]).filter_map(number))
            .map(|community| format!("{}:{}", community >> 16, community & 0xffff))
            .collect(),
        large_communities: items(&attribute(LARGE_COMMUNITY)["value"])
            .map(|parts| format!("{}:{}:{}", parts["ASN"], parts["LocalData1"], parts["LocalData2"]))
            .collect(),
        local_preference: number(&attribute(LOCAL_PREF)["value"]),
    })
}
