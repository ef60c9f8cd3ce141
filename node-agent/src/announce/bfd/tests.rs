//! Sessions on real sockets, in a network namespace of the test's own.

use std::io::IoSliceMut;
use std::net::UdpSocket;
use std::os::fd::AsRawFd;
use std::process::Command;
use std::time::Duration;

use nix::net::if_::if_nametoindex;
use nix::sched::{CloneFlags, unshare};
use nix::sys::socket::{ControlMessageOwned, MsgFlags, SockaddrIn, recvmsg, setsockopt, sockopt};
use tokio::time::timeout;
use ulb_core::announce::bfd::{ControlPacket, Diagnostic};

use super::*;

/// No loaded machine stalls for its detection time.
const PATIENT: BfdTimers = BfdTimers { interval: Duration::from_millis(100), multiplier: 200 };
const DEADLINE: Duration = Duration::from_secs(30);

/// Threads that this one starts from now on share the namespace.
fn enter_namespace() {
    unshare(CloneFlags::CLONE_NEWNET).expect("this test needs root, for a network namespace");
    let script =
        "ip link set lo up; ip link add e0 type veth peer name e1; ip link set e0 up; ip link set e1 up
        ip address add fe80::a/64 dev e0 nodad; ip address add fe80::b/64 dev e1 nodad
        ip address add fd00::1/128 dev lo nodad; ip address add fd00::2/128 dev lo nodad";
    assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success());
}

fn path(local: &str, peer: &str) -> BfdPath {
    BfdPath {
        local: local.parse().unwrap(),
        peer: peer.parse().unwrap(),
        interface: None,
        is_multihop: false,
    }
}

async fn until(session: &BfdSession, holds: impl FnMut(&BfdStatus) -> bool) -> BfdStatus {
    let mut status = session.status();
    let reached = timeout(DEADLINE, status.wait_for(holds)).await.map(|status| status.unwrap().clone());
    reached.unwrap_or_else(|_| panic!("it stayed {:?}", *session.status.borrow()))
}

async fn until_up(session: &BfdSession) {
    until(session, |status| status.state == BfdState::Up).await;
}

async fn until_problem(session: &BfdSession, words: &str) -> BfdStatus {
    until(session, |status| status.problem.as_ref().is_some_and(|problem| problem.contains(words))).await
}

#[tokio::test]
async fn sessions_come_up_on_every_kind_of_path_and_closing_is_no_failure_and_frees_the_ports() {
    enter_namespace();
    let bfd = Bfd::default();
    let on = |name, path| BfdPath { interface: Some(if_nametoindex(name).unwrap()), ..path };
    let multihop = |path| BfdPath { is_multihop: true, ..path };
    let both_ways = |one, other| [path(one, other), path(other, one)];
    let paths = [
        both_ways("127.0.0.1", "127.0.0.2"),
        both_ways("127.0.0.1", "127.0.0.3"),
        both_ways("127.0.0.1", "127.0.0.2").map(multihop),
        both_ways("fd00::1", "fd00::2"),
        both_ways("fd00::1", "fd00::2").map(multihop),
        [on("e0", path("fe80::a", "fe80::b")), on("e1", path("fe80::b", "fe80::a"))],
    ];
    let mut others = Vec::new();
    for [one, other] in paths.map(|pair| pair.map(|path| bfd.open(path, PATIENT).unwrap())) {
        until_up(&one).await;
        until_up(&other).await;
        one.close().await;
        others.push(other);
    }
    for other in others {
        assert_eq!(until(&other, |status| status.state == BfdState::Down).await.failures, 0);
        other.close().await;
    }
    for path in paths.as_flattened() {
        UdpSocket::bind(path.socket_address(path.local, path.port())).unwrap();
    }
}

#[tokio::test]
async fn a_port_that_another_program_holds_is_a_problem_until_it_is_free() {
    enter_namespace();
    let (daemon, bfd) = (UdpSocket::bind("0.0.0.0:3784").unwrap(), Bfd::default());
    setsockopt(&daemon, sockopt::ReuseAddr, &true).unwrap();
    let session = bfd.open(path("127.0.0.1", "127.0.0.2"), PATIENT).unwrap();
    until_problem(&session, "holds UDP port 3784 of 127.0.0.1").await;
    drop(daemon);
    let _peer = bfd.open(path("127.0.0.2", "127.0.0.1"), PATIENT).unwrap();
    until_up(&session).await;
}

#[tokio::test]
async fn a_stall_with_packets_waiting_is_no_failure_but_silence_is() {
    enter_namespace();
    let (bfd, router) = (Bfd::default(), Bfd::default());
    let session = bfd.open(path("127.0.0.1", "127.0.0.2"), PATIENT).unwrap();
    let peer = router.open(path("127.0.0.2", "127.0.0.1"), BfdTimers { multiplier: 15, ..PATIENT }).unwrap();
    until_up(&session).await;
    until_up(&peer).await;

    let thread = bfd.thread.get().unwrap().handle();
    thread.spawn(async { std::thread::sleep(Duration::from_secs(3)) }).await.unwrap();
    // The session's timers are overdue, so they run before this one.
    thread.spawn(async { tokio::time::sleep(PATIENT.interval).await }).await.unwrap();
    assert_eq!(*session.status.borrow(), BfdStatus { state: BfdState::Up, failures: 0, problem: None });

    drop(router);
    assert_eq!(until_problem(&session, "no BFD packet comes").await.failures, 1);
}

#[tokio::test]
async fn packets_are_marked_as_rfc_5881_says_and_one_that_crossed_a_router_is_refused() {
    enter_namespace();
    let (router, bfd) = (UdpSocket::bind("127.0.0.2:3784").unwrap(), Bfd::default());
    router.set_read_timeout(Some(DEADLINE)).unwrap();
    setsockopt(&router, sockopt::Ipv4RecvTtl, &true).unwrap();
    setsockopt(&router, sockopt::IpRecvTos, &true).unwrap();
    let session = bfd.open(path("127.0.0.1", "127.0.0.2"), PATIENT).unwrap();
    let receive = || {
        let (mut bytes, mut control) = ([0; ControlPacket::LENGTH], nix::cmsg_space!(i32, i32));
        let mut buffers = [IoSliceMut::new(&mut bytes)];
        let message =
            recvmsg::<SockaddrIn>(router.as_raw_fd(), &mut buffers, Some(&mut control), MsgFlags::empty());
        let message = message.unwrap();
        let marks: Vec<_> = message.cmsgs().unwrap().collect();
        assert_eq!(marks, [ControlMessageOwned::Ipv4Ttl(255), ControlMessageOwned::Ipv4Tos(48 << 2)]);
        (message.address.unwrap().port(), ControlPacket::decode(&bytes).unwrap())
    };
    let (port, first) = receive();
    assert!(port >= 49152 && receive().0 == port);

    let (state, your_discriminator) = (BfdState::Init, first.my_discriminator);
    let answer = ControlPacket { state, your_discriminator, diagnostic: Diagnostic::NONE, ..first }.encode();
    router.set_ttl(254).unwrap();
    router.send_to(&answer, "127.0.0.1:3784").unwrap();
    until_problem(&session, "TTL is not 255").await;
    router.set_ttl(255).unwrap();
    router.send_to(&answer, "127.0.0.1:3784").unwrap();
    until_up(&session).await;

    // This router never answers AdminDown, so it is repeated.
    session.close().await;
    let states = std::iter::repeat_with(|| receive().1.state);
    assert!(states.skip_while(|state| *state != BfdState::AdminDown).take(3).eq([BfdState::AdminDown; 3]));
}
