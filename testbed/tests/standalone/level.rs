//! `LeastAssociations`, `rebalance` and `affinity.rebalance`.

use std::collections::BTreeMap;
use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use ulb_testbed::{Client, Clients, EchoServer, Process, Signal, wait_for, wait_until};

use crate::site::{PORT, Server, Site, agent, served_by};
use crate::verbs::{ask, explain, manifest, refusal};

in_variants!([v6_offload]: new_servers_get_the_new_clients_until_all_are_level_even_while_the_agent_is_stopped);
in_variants!([v4_native]: rebalance_moves_the_fewest_clients_and_the_longest_idle);
in_variants!([v6_generic]: a_balancer_that_asks_for_it_is_rebalanced_at_its_rate);

/// The site's three servers and up to three more, named `a` to `f`.
struct Farm<'a> {
    site: &'a Site,
    more: Vec<Server>,
    fields: Value,
}

impl<'a> Farm<'a> {
    fn start(site: &'a Site, servers: usize, weights: &[u16], fields: Value) -> Result<(Self, Process)> {
        let server = |(number, name)| {
            let host = site.outside.lab().host(name)?;
            site.plug(&host, number)?;
            host.sh("ip route add default via 10.0.0.1; ip route add default via fd00::1")?;
            Ok(Server { echo: EchoServer::start(&host, name, PORT)?, address: site.on_lan(number), host })
        };
        let more = (14..)
            .zip(["d", "e", "f"])
            .take(servers - site.servers.len())
            .map(server)
            .collect::<Result<_>>()?;
        let farm = Self { site, more, fields };
        farm.write(weights)?;
        Ok((farm, site.start("eth0 -f ulb.yaml -ma 4096 --http-port 9478")?))
    }

    fn write(&self, weights: &[u16]) -> Result<()> {
        let servers = self.site.servers.iter().chain(&self.more).zip(weights);
        let servers =
            Vec::from_iter(servers.map(|(it, weight)| json!({"address": it.address, "weight": weight})));
        let mut fields = self.fields.clone();
        fields["backends"] = json!({"static": servers});
        fs::write(self.site.file("next.yaml"), manifest(self.site, "farm", PORT, fields))?;
        Ok(fs::rename(self.site.file("next.yaml"), self.site.file("ulb.yaml"))?)
    }

    fn scale(&self, weights: &[u16]) -> Result<()> {
        self.write(weights)?;
        wait_until("the new servers", || Ok(self.associations()?.len() == weights.len()))
    }

    fn associations(&self) -> Result<Vec<u64>> {
        let status = ask(self.site, "status")?;
        let backends = status[0]["backends"].as_array().into_iter().flatten();
        Ok(backends.filter_map(|backend| backend["associations"].as_u64()).collect())
    }

    /// Waits until a new client would go, by load, to one of these servers.
    fn wait_until_least(&self, numbers: &[u8]) -> Result<()> {
        let stranger = self.site.client()?;
        wait_for("the loads", || {
            let why = explain(self.site, "farm", &stranger)?["why"].to_string();
            let is_named =
                |number: &u8| why.contains(&format!("{} has the fewest", self.site.on_lan(*number)));
            ensure!(numbers.iter().any(is_named), "{why}");
            Ok(())
        })
    }
}

fn counts(servers: &str) -> BTreeMap<char, usize> {
    servers.chars().map(|name| (name, servers.matches(name).count())).collect()
}

/// A count in the midst of a burst could miss some of it, and picks would then not be exact.
fn freeze(agent: &mut Process) -> Result<()> {
    agent.signal(Signal::SIGSTOP)?;
    let status = format!("/proc/{}/status", agent.pid());
    wait_until("the agent to stop", || Ok(fs::read_to_string(&status)?.contains("(stopped)")))
}

fn new_servers_get_the_new_clients_until_all_are_level_even_while_the_agent_is_stopped(
    site: &Site,
) -> Result<()> {
    let (farm, mut agent) = Farm::start(site, 6, &[1; 3], json!({"algorithm": "LeastAssociations"}))?;
    // The sockets stay open, so that no later client gets an earlier one's port.
    let mut all = Vec::new();
    let mut arrive = |count| {
        all.push(site.clients(count)?);
        anyhow::Ok(counts(&served_by(&all[all.len() - 1])?))
    };
    farm.wait_until_least(&[11, 12, 13])?;
    freeze(&mut agent)?;
    assert_eq!(arrive(120)?, [('a', 40), ('b', 40), ('c', 40)].into());
    agent.signal(Signal::SIGCONT)?;

    farm.scale(&[1, 1, 1, 1, 1, 2])?;
    farm.wait_until_least(&[14, 15, 16])?;
    assert_eq!(site.balancer.metric("ulb_association_skew", &[])?, 40.0 / (120.0 / 7.0));
    freeze(&mut agent)?;
    assert_eq!(arrive(40)?, [('d', 10), ('e', 10), ('f', 20)].into());
    assert_eq!(arrive(120)?, [('d', 30), ('e', 30), ('f', 60)].into());
    assert_eq!(arrive(14)?, [('a', 2), ('b', 2), ('c', 2), ('d', 2), ('e', 2), ('f', 4)].into());

    // One more makes its server the fullest, so only a new count can show it as the emptiest.
    let fullest = 11 + (arrive(1)?.into_keys().next().expect("it has a server") as u8 - b'a');
    agent.signal(Signal::SIGCONT)?;
    ask(site, &format!("forget --backend {}", site.on_lan(fullest)))?;
    farm.wait_until_least(&[fullest])?;

    Farm { fields: json!({}), ..farm }.write(&[1; 3])?;
    wait_until("the loads to be removed", || Ok(site.balancer.map_entries("LOADS")? == 0))
}

fn rebalance_moves_the_fewest_clients_and_the_longest_idle(site: &Site) -> Result<()> {
    let (farm, _agent) = Farm::start(site, 4, &[1], json!({}))?;
    let clients = site.clients(200)?;
    served_by(&clients)?;
    farm.scale(&[1; 4])?;
    wait_until("all to be idle", || {
        Ok(ask(site, "associations")?.iter().all(|row| row["idleSeconds"] != 0))
    })?;
    let active = &clients[70..120];
    served_by(active)?;

    let dry_run = &ask(site, "rebalance --dry-run")?[0];
    assert_eq!((&dry_run["planned"], &dry_run["moved"]), (&json!(150), &Value::Null));
    let printed = site.balancer.run(&mut agent("rebalance --dry-run")?)?;
    assert!(printed.ends_with("Would move 150 clients, at 100 a second, in about 2 s.\n"), "{printed}");
    assert_eq!(farm.associations()?, [200, 0, 0, 0]);

    let started = Instant::now();
    assert_eq!(ask(site, "rebalance")?[0]["moved"], 150);
    assert!(started.elapsed() >= Duration::from_millis(1500));
    check_silenced(site, &clients[0])?;
    assert_eq!(served_by(active)?, "a".repeat(50));
    assert_eq!(counts(&served_by(&clients)?), [('a', 50), ('b', 50), ('c', 50), ('d', 50)].into());
    assert_eq!(ask(site, "rebalance")?[0]["moved"], 0);
    assert_eq!(site.balancer.metric("ulb_associations_moved_total", &[])?, 150.0);
    check_early_ends_and_refusals(farm)
}

/// Each of four servers has 50 clients.
fn check_early_ends_and_refusals(farm: Farm) -> Result<()> {
    let site = farm.site;
    farm.write(&[1, 1, 0, 98])?;
    wait_until("the new weights", || Ok(ask(site, "rebalance --dry-run")?[0]["planned"] == 97))?;
    let start_slowly = || {
        let mut run = site.balancer.spawn(&mut agent("rebalance --clients-per-second 1")?)?;
        wait_until("an answer", || Ok(!run.is_running() || run.log().contains("at 1 a second")))?;
        ensure!(run.is_running(), "{}", run.log());
        Ok(run)
    };
    let mut first = start_slowly()?;
    assert!(first.log().contains("moves 97 clients"), "{}", first.log());
    assert!(refusal(site, "rebalance")?.contains("being moved already"));
    assert!(refusal(site, "rebalance --clients-per-second 0")?.contains("1..=10000"));
    first.stop(Signal::SIGTERM)?;

    let mut second = wait_for("the first run to end with its caller", start_slowly)?;
    farm.write(&[1, 1, 98, 1])?;
    assert!(!second.wait()?.success());
    let log = second.log();
    assert!(log.contains("the backends of") && log.contains("run `rebalance` again"), "{log}");
    assert_eq!(farm.associations()?[2], 50);

    Farm { fields: json!({"affinity": {"by": "None"}}), ..farm }.write(&[1])?;
    wait_until("a refusal", || {
        Ok(refusal(site, "rebalance").is_ok_and(|why| why.contains("no clients to move")))
    })
}

/// The first server writes to a client that it has lost.
fn check_silenced(site: &Site, client: &Client) -> Result<()> {
    site.servers[0].echo.socket().send_to(b"stale", client.address())?;
    let dropped = || site.balancer.metric("ulb_dropped_packets_total", &[r#"reason="wrong_backend""#]);
    wait_until("the former server's packet to be dropped", || Ok(dropped()? == 1.0))
}

fn a_balancer_that_asks_for_it_is_rebalanced_at_its_rate(site: &Site) -> Result<()> {
    // With a second VIP the servers need reply records, which a move must revoke.
    let fields = json!({
        "affinity": {"rebalance": {"clientsPerSecond": 75}},
        "addresses": [site.vip().ip(), site.on_lan(50)],
    });
    let (farm, _agent) = Farm::start(site, 4, &[1], fields)?;
    let clients = site.clients(200)?;
    served_by(&clients)?;
    let started = Instant::now();
    farm.scale(&[1; 4])?;
    wait_until("150 moves", || {
        let count = site.balancer.metric("ulb_associations_moved_total", &[])?;
        // The backends must first settle for 5 s.
        let moving = started.elapsed().checked_sub(Duration::from_secs(5));
        let most = moving.map_or(0.0, |moving| 75.0 * (1.0 + moving.as_secs_f64()));
        assert!(count <= most, "{count} in {:?}", started.elapsed());
        Ok(count == 150.0)
    })?;
    assert_eq!(farm.associations()?, [50; 4]);
    let on_b = ask(site, &format!("associations --backend {}", site.on_lan(12)))?;
    let is_on_b = |client: &&Client| on_b[0]["client"] == client.address().to_string();
    let client = clients.iter().find(is_on_b).expect("it is one of the clients");
    check_silenced(site, client)?;
    assert!(explain(site, "farm", client)?["why"].to_string().contains("affinity.rebalance may move"));
    assert_eq!(Vec::from_iter(Clients::shares(&clients.servers()?).into_values()), [50; 4]);
    Ok(())
}
