//! `--state-dir`. A kill and a `cleanup` that does not know the folder stand in for a power cut.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use nix::fcntl::AT_FDCWD;
use nix::sys::fanotify::{EventFFlags, Fanotify, InitFlags, MarkFlags, MaskFlags};
use serde_json::json;
use ulb_testbed::{Clients, Process, Signal, Traffic, wait_for, wait_until};
use ulb_verbs::snapshot::SnapshotFile;

use crate::site::{PORT, Site, agent, quick_health_check, served_by, silence};
use crate::verbs::{ask, manifest};

in_variants!([v4_native, v6_generic]: clients_keep_their_servers_through_a_power_cut_even_if_they_never_stop_sending);
in_variants!([v4_generic]:
    a_snapshot_that_cannot_be_read_is_set_aside_and_the_one_before_is_used,
    what_was_forgotten_or_removed_stays_so_and_a_snapshot_can_be_imported,
    a_full_disk_is_reported_and_costs_no_packet,
    a_disk_that_hangs_delays_neither_packets_nor_changes,
    time_without_power_does_not_count_as_idle,
    a_server_that_returns_late_keeps_its_clients_in_spite_of_its_health_check,
);

const FLAGS: &str = "eth0 -f ulb.yaml --state-dir state --http-port 9478 -ma 4096";

fn configure(site: &Site, mut fields: serde_json::Value) -> Result<()> {
    fields["algorithm"] = json!("RoundRobin");
    Ok(fs::write(site.file("ulb.yaml"), manifest(site, "echo", PORT, fields))?)
}

fn snapshot(site: &Site) -> PathBuf {
    site.file("state/associations")
}

fn wait_until_saved(site: &Site, count: usize) -> Result<()> {
    wait_for("the snapshot", || {
        let file = SnapshotFile::parse(fs::read(snapshot(site))?)?;
        let established = file.entries(None, None)?.filter(|entry| entry.established).count();
        ensure!(established == count, "it has {established} clients");
        Ok(())
    })
}

fn lose_tables(site: &Site, mut running: Process, signal: Signal) -> Result<()> {
    running.stop(signal)?;
    site.balancer.run(&mut agent("cleanup")?).map(drop)
}

/// Established clients, whose servers round robin would not pick again in this order.
fn associate(site: &Site, count: usize) -> Result<(Clients, String)> {
    let clients = site.clients(count)?;
    clients.associate_in_reverse()?;
    let servers = served_by(&clients)?;
    Ok((clients, servers))
}

fn count(site: &Site) -> Result<usize> {
    Ok(ask(site, "associations")?.len())
}

fn clients_keep_their_servers_through_a_power_cut_even_if_they_never_stop_sending(site: &Site) -> Result<()> {
    configure(site, json!({}))?;
    let running = site.start(FLAGS)?;
    let ((silent, of_silent), (sending, of_sending)) = (associate(site, 8)?, associate(site, 8)?);
    wait_until_saved(site, 16)?;
    let mode = |path: PathBuf| anyhow::Ok(fs::metadata(path)?.permissions().mode() & 0o777);
    assert_eq!([mode(site.file("state"))?, mode(snapshot(site))?], [0o700, 0o600]);

    let traffic = Traffic::start(sending, Duration::from_millis(1));
    lose_tables(site, running, Signal::SIGKILL)?;
    let running = site.start(FLAGS)?;
    traffic.wait_for_answers(3)?;
    assert_eq!(String::from_iter(traffic.stop()?.1.iter().map(|it| it.servers.concat())), of_sending);
    assert_eq!(served_by(&silent)?, of_silent);

    let (latest, of_latest) = associate(site, 8)?;
    lose_tables(site, running, Signal::SIGTERM)?;
    let _running = site.start(FLAGS)?;
    assert_eq!(served_by(&latest)?, of_latest, "a stop saves the latest clients");
    Ok(())
}

fn a_snapshot_that_cannot_be_read_is_set_aside_and_the_one_before_is_used(site: &Site) -> Result<()> {
    configure(site, json!({}))?;
    let mut running = site.start(FLAGS)?;
    let (clients, servers) = associate(site, 8)?;
    type Damage = fn(&mut Vec<u8>);
    let damages: [(Damage, _); _] = [
        (|bytes| bytes.truncate(bytes.len() / 2), "it is cut short"),
        (|bytes| bytes[40] ^= 1, "it is corrupt"),
        (|bytes| bytes["ulb-snapshot ".len()] = b'2', "it has version 2"),
    ];
    for (damage, words) in damages {
        // Each agent starts a file.
        running.stop(Signal::SIGTERM)?;
        lose_tables(site, site.start(FLAGS)?, Signal::SIGTERM)?;
        let mut bytes = fs::read(snapshot(site))?;
        damage(&mut bytes);
        fs::write(snapshot(site), &bytes)?;
        running = site.start(FLAGS)?;
        running.wait_for_log(words)?;
        assert_eq!(fs::read(site.file("state/associations.unreadable"))?, bytes);
        assert_eq!(served_by(&clients)?, servers, "after {words:?}");
    }
    Ok(())
}

fn what_was_forgotten_or_removed_stays_so_and_a_snapshot_can_be_imported(site: &Site) -> Result<()> {
    configure(site, json!({}))?;
    let running = site.start(FLAGS)?;
    let (clients, _) = associate(site, 9)?;
    wait_until_saved(site, 9)?;
    ask(site, &format!("forget --backend {}", site.servers[0].address))?;
    wait_until_saved(site, 6)?;
    configure(site, json!({"backends": {"static": [{"address": site.servers[1].address}]}}))?;
    wait_until_saved(site, 3)?;
    lose_tables(site, running, Signal::SIGKILL)?;
    configure(site, json!({}))?;
    let mut running = site.start(FLAGS)?;
    assert_eq!(count(site)?, 3);

    running.stop(Signal::SIGTERM)?;
    fs::copy(snapshot(site), site.file("copy"))?;
    site.balancer.run(&mut agent(&format!("cleanup --state-dir {}", site.file("state").display()))?)?;
    let _running = site.start(FLAGS)?;
    assert_eq!(count(site)?, 0);
    let imported = ask(site, &format!("import -f {}", site.file("copy").display()))?;
    assert_eq!(imported[0]["nodes"][0]["imported"], 3);
    assert_eq!([1, 4, 7].map(|index| clients[index].server().ok()), [(); 3].map(|()| Some("b".to_owned())));
    Ok(())
}

fn a_full_disk_is_reported_and_costs_no_packet(site: &Site) -> Result<()> {
    configure(site, json!({}))?;
    let folder = site.file("state").display().to_string();
    site.balancer.sh(&format!(
        "mkdir {folder}; mount -t tmpfs -o size=64k tmpfs {folder}; fallocate -l 64k {folder}/filler"
    ))?;
    let running = site.start(FLAGS)?;
    let (clients, servers) = associate(site, 8)?;
    let (clients, _) = Traffic::across(clients, || {
        running.wait_for_log("No space left on device")?;
        wait_until(
            "a second failure",
            || Ok(site.balancer.metric("ulb_snapshot_errors_total", &[])? >= 2.0),
        )?;
        site.balancer.sh(&format!("rm {folder}/filler"))?;
        running.wait_for_log("saving the associations in state again")
    })?;
    assert_eq!(running.log().matches("No space left").count(), 1);
    lose_tables(site, running, Signal::SIGKILL)?;
    let _running = site.start(FLAGS)?;
    assert_eq!(served_by(&clients)?, servers);
    Ok(())
}

fn a_disk_that_hangs_delays_neither_packets_nor_changes(site: &Site) -> Result<()> {
    configure(site, json!({}))?;
    fs::create_dir(site.file("state"))?;
    // While this lives and gives no answer, whoever opens a file in the folder hangs.
    let hang = Fanotify::init(
        InitFlags::FAN_CLASS_CONTENT | InitFlags::FAN_CLOEXEC | InitFlags::FAN_NONBLOCK,
        EventFFlags::O_CLOEXEC,
    )?;
    let opens = MaskFlags::FAN_OPEN_PERM | MaskFlags::FAN_EVENT_ON_CHILD;
    hang.mark(MarkFlags::FAN_MARK_ADD, opens, AT_FDCWD, Some(&site.file("state")))?;
    let running = site.start(FLAGS)?;
    wait_for("a save to hang", || Ok(hang.read_events()?))?;
    let (clients, servers) = associate(site, 8)?;
    let (clients, _) = Traffic::across(clients, || {
        let both = fs::read_to_string(site.file("ulb.yaml"))? + &manifest(site, "new", PORT + 1, json!({}));
        fs::write(site.file("ulb.yaml"), both)?;
        site.client_of((site.vip().ip(), PORT + 1).into())?.wait_until_answered().map(drop)
    })?;
    drop(hang);
    lose_tables(site, running, Signal::SIGTERM)?;
    let _running = site.start(FLAGS)?;
    assert_eq!(served_by(&clients)?, servers);
    Ok(())
}

fn time_without_power_does_not_count_as_idle(site: &Site) -> Result<()> {
    const TIMEOUT: Duration = Duration::from_secs(6);
    configure(site, json!({}))?;
    let running = site.start(FLAGS)?;
    let entry = json!({"client": "100.64.0.1:1", "backend": site.servers[0].address, "idleSeconds": 7200});
    fs::write(
        site.file("old"),
        format!("{}\n{entry}\n{}", json!({"format": "ulb-associations", "version": 1}), json!({"end": true})),
    )?;
    ask(site, &format!("import -f {}", site.file("old").display()))?;
    lose_tables(site, running, Signal::SIGTERM)?;

    configure(site, json!({"affinity": {"idleTimeout": format!("{}s", TIMEOUT.as_secs())}}))?;
    let started = std::time::Instant::now();
    let _running = site.start(FLAGS)?;
    let ready = started.elapsed();
    wait_until("the client to expire", || Ok(count(site)? == 0))?;
    ensure!(
        started.elapsed() >= TIMEOUT,
        "it went {:?} after the agent was ready",
        started.elapsed() - ready
    );
    Ok(())
}

fn a_server_that_returns_late_keeps_its_clients_in_spite_of_its_health_check(site: &Site) -> Result<()> {
    configure(site, json!({"healthCheck": quick_health_check()}))?;
    let running = site.start(FLAGS)?;
    let (clients, servers) = associate(site, 8)?;
    lose_tables(site, running, Signal::SIGTERM)?;

    let silence = silence(&site.servers[0].host)?;
    let _running = site.start(&format!("{FLAGS} --not-serving-grace 0"))?;
    let in_state = |state: &str| site.balancer.metric("ulb_backends", &[&format!("state={state:?}")]);
    wait_until("the server to get no new clients", || Ok(in_state("lingering")? == 1.0))?;
    drop(silence);
    wait_until("it to pass again", || Ok(in_state("ready")? == 3.0))?;
    assert_eq!(served_by(&clients)?, servers);
    Ok(())
}
