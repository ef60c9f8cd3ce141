//! Starting, stopping, restarting and cleaning up.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ulb_testbed::{EchoServer, Signal, Traffic, checkout, program, wait_for, wait_until};

use crate::site::{PORT, Site, agent, served_by, wait_until_ready};

in_variants!([v4_native, v6_generic]: forwarding_outlives_the_agent_until_a_cleanup);
in_variants!([v4_generic]:
    a_restart_with_other_servers_moves_only_the_clients_of_removed_ones,
    a_server_that_is_down_delays_readiness_and_gets_a_warning,
    an_agent_that_cannot_forward_says_why_and_fails,
    a_full_table_still_takes_new_clients,
    two_agents_share_a_host_each_with_its_own_interface_and_folder,
    a_host_without_bpffs_gets_one,
    the_units_capabilities_are_enough_and_it_turns_snapshots_on,
);

fn forwarding_outlives_the_agent_until_a_cleanup(site: &Site) -> Result<()> {
    let _on_the_host = EchoServer::start(&site.balancer, "host", PORT)?;
    let mut running = site.start(&site.flags("abc"))?;
    let clients = site.clients(4)?;
    assert_eq!(served_by(&clients)?, "abca");
    let traffic = Traffic::start(clients, Duration::from_millis(5));

    // Picked while no agent runs, and by a round robin that goes on where it was.
    let mut latecomers = Vec::new();
    for signal in [Signal::SIGKILL, Signal::SIGTERM, Signal::SIGINT] {
        assert_eq!(running.stop(signal)?.success(), signal != Signal::SIGKILL);
        traffic.wait_for_answers(3)?;
        latecomers.push(site.client()?);
        assert_eq!(served_by(&latecomers)?, "bca"[..latecomers.len()]);
        running = site.start(&site.flags("abc"))?;
        traffic.wait_for_answers(3)?;
    }
    let (clients, histories) = traffic.stop()?;
    assert!(histories.iter().all(|history| history.lost() == 0 && !history.moved()), "{histories:?}");
    assert_eq!(served_by(&clients)?, "abca");

    running.stop(Signal::SIGTERM)?;
    assert!(running.log().contains("ulb-agent cleanup"));
    for _ in 0..2 {
        site.balancer.run(&mut agent("cleanup")?)?;
    }
    assert_eq!(served_by(&clients[..1])?, "host");
    assert!(!site.balancer.path("/sys/fs/bpf/ulb").exists());
    let traces = site.balancer.sh("ip link show; ip neighbour show nud all")?;
    assert!(!traces.contains("xdp") && !traces.contains("managed"), "{traces}");
    Ok(())
}

fn a_restart_with_other_servers_moves_only_the_clients_of_removed_ones(site: &Site) -> Result<()> {
    let mut first = site.start(&site.flags("ab"))?;
    let clients = site.clients(4)?;
    assert_eq!(served_by(&clients)?, "abab");
    first.stop(Signal::SIGTERM)?;
    let _second = site.start(&site.flags("cb"))?;
    assert_eq!(served_by(&clients)?, "cbbb");
    Ok(())
}

fn a_server_that_is_down_delays_readiness_and_gets_a_warning(site: &Site) -> Result<()> {
    const WARNING: &str = "unresolved after 5s";
    site.servers[1].host.interface("eth0").set("down")?;
    let systemd =
        site.balancer.enter(|| Ok(UnixDatagram::bind_addr(&SocketAddr::from_abstract_name("systemd")?)?))?;
    let mut agent = site.balancer.spawn(site.command(&site.flags("ab"))?.env("NOTIFY_SOCKET", "@systemd"))?;
    wait_until_ready(&mut agent, &systemd)?;
    assert!(agent.log().contains(WARNING), "{}", agent.log());
    assert_eq!(served_by(&site.clients(1)?)?, "a");

    agent.stop(Signal::SIGTERM)?;
    let log = site.start(&site.flags("ac"))?.log();
    assert!(!log.contains(WARNING), "{log}");
    Ok(())
}

fn an_agent_that_cannot_forward_says_why_and_fails(site: &Site) -> Result<()> {
    let refused = |flags: &str, words: &str| {
        let mut agent = site.balancer.spawn(&mut site.command(flags)?)?;
        ensure!(agent.wait()?.code() == Some(1) && agent.log().contains(words), "{flags}:\n{}", agent.log());
        Ok(())
    };
    refused(&site.flags("a").replace("eth0", "eth9"), "there is no interface \"eth9\"")?;
    refused(&site.flags("aa"), "10.0.0.11 is listed twice")?;
    refused("eth0 -vs 10.0.0.1 -rs fd00::11 -p 1", "needs IPv4 servers")?;
    refused("eth0 -vs 10.0.0.1 -cfg missing.ini -p 1", "can't read missing.ini")?;
    assert!(!site.balancer.path("/sys/fs/bpf/ulb").exists());
    refused("eth0 -vs 10.0.0.100 -rs 10.0.0.11 -p 1", "is this host's gateway")?;

    let _first = site.start(&site.flags("a"))?;
    refused(&site.flags("b"), "another ulb-agent")?;
    assert_eq!(served_by(&site.clients(2)?)?, "aa");
    Ok(())
}

fn a_full_table_still_takes_new_clients(site: &Site) -> Result<()> {
    let _agent = site.start(&format!("{} -ma 30", site.flags("abc")))?;
    let within_capacity = site.clients(30)?;
    assert_eq!(served_by(&within_capacity)?, "abc".repeat(10));
    // From the second on, so that new picks would differ from the old.
    assert_eq!(served_by(&within_capacity[1..])?, "abc".repeat(10)[1..]);

    let (beyond, picks) = (site.clients(600)?, "abc".repeat(200));
    assert_eq!(served_by(&beyond)?, picks);
    assert_ne!(served_by(&beyond[1..])?, picks[1..], "the table is larger than was asked for");
    Ok(())
}

fn two_agents_share_a_host_each_with_its_own_interface_and_folder(site: &Site) -> Result<()> {
    let neighbour = site.balancer.lab().host("neighbour")?;
    site.balancer.interface("eth1").wire_to(&neighbour.interface("eth0"))?;
    site.balancer.interface("eth1").add_addresses(&["10.2.0.1/24"])?;
    neighbour.interface("eth0").add_addresses(&["10.2.0.2/24"])?;
    let _first = site.start(&site.flags("a"))?;
    let mut second = site.start("eth1 -vs 10.2.0.1 -rs 10.2.0.2 -p 7 --pin-dir /sys/fs/bpf/second")?;
    let wait_for_next_hops = |expected: [bool; 2]| {
        wait_for("each agent's next hop to be kept resolved", || {
            let managed = site.balancer.sh("ip neighbour show proto 117")?;
            ensure!(["10.0.0.11", "10.2.0.2"].map(|hop| managed.contains(hop)) == expected, "{managed}");
            Ok(())
        })
    };
    wait_for_next_hops([true, true])?;

    second.stop(Signal::SIGTERM)?;
    site.balancer.run(&mut agent("cleanup --pin-dir /sys/fs/bpf/second")?)?;
    wait_for_next_hops([true, false])?;
    assert_eq!(served_by(&site.clients(1)?)?, "a");
    Ok(())
}

fn a_host_without_bpffs_gets_one(site: &Site) -> Result<()> {
    site.balancer.sh("umount /sys/fs/bpf")?;
    site.start(&site.flags("a"))?.stop(Signal::SIGTERM)?;
    assert_eq!(served_by(&site.clients(1)?)?, "a");
    Ok(())
}

fn the_units_capabilities_are_enough_and_it_turns_snapshots_on(site: &Site) -> Result<()> {
    let unit = std::fs::read_to_string(checkout().join("deploy/ulb.service"))?;
    let allowed =
        unit.lines().find_map(|line| line.strip_prefix("CapabilityBoundingSet=")).context("no set")?;
    let allowed = allowed.replace("CAP_", ",+").replace(' ', "").to_lowercase();
    let state_dir =
        unit.lines().find_map(|line| line.strip_prefix("Environment=")?.strip_suffix("=/var/lib/ulb"));
    for _start_and_restart in 0..2 {
        let mut limited = Command::new("setpriv");
        limited.env(state_dir.context("no variable names the state folder")?, site.file("state"));
        limited.args(["--no-new-privs", &format!("--bounding-set=-all{allowed}")]).arg(program("ulb-agent")?);
        let _agent =
            site.start_command(limited.arg("standalone").args(site.flags("ab").split_whitespace()))?;
        assert_eq!(served_by(&site.clients(2)?)?, "ab");
        wait_until("a snapshot", || Ok(site.file("state/associations").exists()))?;
    }
    Ok(())
}
