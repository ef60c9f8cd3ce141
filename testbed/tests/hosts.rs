//! The lab itself: other tests are only as good as it is.

#![forbid(unsafe_code)]

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ulb_testbed::router::{BfdState, Daemon, Neighbor, Router, RouterConfig};
use ulb_testbed::{
    Capture, Client, Clients, EchoServer, Host, Lab, Signal, Switch, Traffic, wait_for, wait_until,
};

const SERVERS: [&str; 2] = ["10.0.0.2:7", "[fd00::2]:7"];

fn client_and_server() -> Result<(Host, Host, Switch)> {
    let lab = Lab::new()?;
    let (client, server, lan) = (lab.host("client")?, lab.host("server")?, lab.switch("lan")?);
    lan.connect(&client, "eth0", &["10.0.0.1/24", "fd00::1/64"])?;
    lan.connect(&server, "eth0", &["10.0.0.2/24", "fd00::2/64"])?;
    Ok((client, server, lan))
}

#[test]
fn a_new_socket_never_gets_the_port_of_a_closed_one() -> Result<()> {
    // Among this many, the kernel's random choice would repeat some 17 ports.
    const SOCKETS: usize = 1000;
    let host = Lab::new()?.host("client")?;
    let port = |_| Ok(host.udp_socket("0.0.0.0:0".parse()?)?.local_addr()?.port());
    let ports: BTreeSet<u16> = (0..SOCKETS).map(port).collect::<Result<_>>()?;
    assert_eq!(ports.len(), SOCKETS);
    Ok(())
}

#[test]
fn a_capture_tells_finished_checksums_from_unfinished_ones() -> Result<()> {
    let (client, server, _lan) = client_and_server()?;
    let _echo = EchoServer::start(&server, "one", 7)?;
    for offload in [true, false] {
        client.interface("eth0").set_checksum_offload(offload)?;
        for target in SERVERS {
            let (capture, client) = (Capture::start(&server)?, Client::connect(&client, target.parse()?)?);
            assert_eq!(client.ask()?.seen_as, client.address());
            let request = capture.take()?.into_iter().find(|seen| seen.source == client.address());
            assert_eq!(request.context("nothing was captured")?.checksums_right, !offload);
        }
    }
    Ok(())
}

#[test]
fn traffic_counts_a_replaced_server_as_a_move_and_the_gap_as_loss() -> Result<()> {
    let (client, server, _lan) = client_and_server()?;
    let first = EchoServer::start(&server, "first", 7)?;
    let traffic =
        Traffic::start(Clients::connect(&client, SERVERS[0].parse()?, 3)?, Duration::from_millis(5));
    traffic.wait_for_answers(2)?;

    drop(first);
    let sent = traffic.histories()[2].sent;
    wait_for("datagrams into the gap", || {
        (traffic.histories()[2].sent > sent + 3).then_some(()).context("none")
    })?;
    let _second = EchoServer::start(&server, "second", 7)?;
    traffic.wait_for_answers(2)?;

    for history in traffic.stop()?.1 {
        assert_eq!(history.servers, ["first", "second"]);
        assert!(history.lost() > 0, "{history:?}");
    }
    Ok(())
}

#[test]
fn each_host_has_a_bpffs_of_its_own_that_outlives_its_processes() -> Result<()> {
    let lab = Lab::new()?;
    let (one, other) = (lab.host("one")?, lab.host("other")?);
    one.sh("mkdir /sys/fs/bpf/mine")?;
    assert_eq!(one.sh("stat -fc %T /sys/fs/bpf/mine")?.trim(), "bpf_fs");
    assert!(one.path("/sys/fs/bpf/mine").exists());
    assert!(!other.path("/sys/fs/bpf/mine").exists());
    Ok(())
}

#[test]
fn the_echo_program_answers_and_ends_on_sigterm() -> Result<()> {
    let host = Lab::new()?.host("server")?;
    let mut echo =
        host.spawn(Command::new(ulb_testbed::program("ulb-echo")?).args(["--name", "pod", "7"]))?;
    Client::connect(&host, "[::1]:7".parse()?)?.wait_until_answered()?;
    assert_eq!(Client::connect(&host, "[::1]:7".parse()?)?.ask()?.server, "pod");
    assert!(echo.stop(Signal::SIGTERM)?.success());
    Ok(())
}

#[test]
fn killing_the_owner_removes_its_hosts_processes_and_files() -> Result<()> {
    const OWNER: &str = "ULB_TEST_OWNER";
    if std::env::var_os(OWNER).is_some() {
        let host = Lab::new()?.host("doomed")?;
        let process = host.spawn(Command::new("sleep").arg("600"))?;
        eprintln!("/proc/{}/ns/net\n/proc/{}/ns/net", host.pid(), process.pid());
        eprintln!("{}", host.lab().dir().display());
        std::io::stdin().read_line(&mut String::new())?;
        return Ok(());
    }

    let mut owner = Command::new(std::env::current_exe()?)
        .args(["--nocapture", "killing_the_owner"])
        .env(OWNER, "1")
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()?;
    let lines = BufReader::new(owner.stderr.take().context("no pipe")?).lines();
    let traces: Vec<PathBuf> = lines.take(3).map(|line| Ok(line?.into())).collect::<Result<_>>()?;
    assert_eq!(traces.iter().filter(|trace| trace.exists()).count(), 3, "{traces:?}");

    owner.kill()?;
    owner.wait()?;
    wait_for("the lab to go", || {
        ensure!(!traces.iter().any(|trace| Path::exists(trace)), "some are left of {traces:?}");
        Ok(())
    })
}

#[test]
fn each_routing_daemon_shows_what_a_neighbour_sent() -> Result<()> {
    const NEIGHBOR: &str = r#"
        router id 10.0.0.1;
        protocol device {}
        protocol bfd { interface "*" { interval 100 ms; }; }
        protocol static { ipv4; route 192.0.2.1/32 blackhole; }
        protocol static { ipv6; route 2001:db8::1/128 blackhole; }
        filter tagged { bgp_community.add((1, 2)); bgp_large_community.add((3, 4, 5)); accept; }
        protocol bgp {
            local as 4200000000; neighbor 10.0.0.2 as 64512; password "secret";
            bfd on; graceful restart on; connect delay time 1; connect retry time 1; error wait time 1, 1;
            ipv4 { import none; export filter tagged; };
            ipv6 { import none; export filter tagged; };
        }"#;
    let check = |daemon| {
        let (client, server, _lan) = client_and_server()?;
        let (peer, has_bfd) = ("10.0.0.1".parse()?, daemon != Daemon::GoBgp);
        let neighbor =
            Neighbor { password: Some("secret".into()), bfd: has_bfd, ..Neighbor::at(peer, 4_200_000_000) };
        let mut router = Router::start(&server, daemon, &RouterConfig::new(64512, [neighbor]))?;
        let mut sender = Router::start_with_text(&client, Daemon::Bird, NEIGHBOR)?;
        for (address, next_hop) in [("192.0.2.1", peer), ("2001:db8::1", "fd00::1".parse()?)] {
            let route = &router.wait_for_next_hops(address.parse()?, &[next_hop])?[0];
            assert_eq!((route.peer, &route.as_path[..]), (peer, &[4_200_000_000][..]));
            assert_eq!(route.communities, ["1:2".into()].into());
            assert_eq!(route.large_communities, ["3:4:5".into()].into());
        }
        let first = router.wait_for_session(peer)?;
        if has_bfd {
            router.wait_for_bfd(peer, BfdState::Up)?;
            router.request_refresh(peer)?;
            wait_until("the routes again", || Ok(router.wait_for_session(peer)?.updates > first.updates))?;
        } else {
            sender.stop(Signal::SIGKILL)?;
            wait_until("stale routes", || Ok(router.routes()?.iter().any(|route| route.stale)))?;
            sender.start_again()?;
        }
        router.stop(Signal::SIGKILL)?;
        router.start_again()?;
        assert_ne!(router.wait_for_session(peer)?.connection, first.connection);
        anyhow::Ok(())
    };
    std::thread::scope(|scope| {
        let runs =
            Daemon::ALL.map(|daemon| scope.spawn(move || check(daemon).context(format!("{daemon:?}"))));
        runs.into_iter().try_for_each(|run| run.join().expect("a check panicked"))
    })
}
