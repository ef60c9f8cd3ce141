use std::time::SystemTime;

use ulb_core::announce::bgp::{BfdState, SessionState, SessionStatus};
use ulb_core::programmed::XdpMode;
use ulb_verbs::answers::Level::{self, Fault, Warning};

use super::evaluate;
use super::facts::{AgentState, BgpBalancer, HostFacts, TableFacts, UplinkFacts};
use crate::inspect::untranslated::Untranslated;

fn healthy_node() -> HostFacts {
    HostFacts {
        kernel: "6.12.0-1-cloud-amd64".into(),
        kernel_build: "#1 SMP Debian 6.12.48-1 (2025-09-20)".into(),
        pin_dir: "/sys/fs/bpf/ulb".into(),
        has_bpffs: true,
        agent: AgentState::Running { problems: Vec::new(), unresolved: 0 },
        uplinks: vec![UplinkFacts {
            name: "eth0".into(),
            driver: "ena".into(),
            mtu: 1500,
            up: true,
            mode: Some((XdpMode::Native, None)),
            foreign_program: None,
            strict_rp_filter: true,
            is_return_path: true,
        }],
        overtaken: Some(Vec::new()),
        has_calico: false,
        delivers: Some(true),
        lowest_mtu: Some((1500, "echo-1".into())),
        forwarding_off: Vec::new(),
        dropping_chains: Ok(Vec::new()),
        masquerades: false,
        conntrack: Some((79, 100)),
        fullest_table: Some(TableFacts { held: 90, promised: 100, capacity: 100 }),
        id_skews: Vec::new(),
        dsr_balancer: None,
        untranslated: Some(Vec::new()),
        bgp_sessions: ["a", "b"].map(established).into(),
        bgp_balancers: vec![BgpBalancer { name: "iot/coap".into(), peers: None }],
        of_balancers: Vec::new(),
        segments: [].into(),
    }
}

fn established(peer: &str) -> SessionStatus {
    SessionStatus {
        peer: peer.into(),
        address: Some([10, 0, 0, 1].into()),
        state: SessionState::Established,
        since: SystemTime::UNIX_EPOCH,
        times_established: 1,
        problem: None,
        announced: Default::default(),
        bfd: Some(BfdState::Up),
    }
}

#[track_caller]
fn finds(change: impl FnOnce(&mut HostFacts), expected: &[(&str, Level)]) {
    let mut facts = healthy_node();
    change(&mut facts);
    let findings: Vec<_> =
        evaluate(&facts).into_iter().filter(|finding| finding.level != Level::Ok).collect();
    assert_eq!(findings.iter().map(|it| (it.check.as_str(), it.level)).collect::<Vec<_>>(), expected);
}

#[test]
fn a_healthy_node_has_nothing_to_mend() {
    finds(|_| {}, &[]);
}

#[test]
fn a_kernel_without_a_later_fix_gets_a_warning() {
    finds(|facts| facts.kernel_build = "#1 SMP Debian 6.12.3-1 (2024-12-07)".into(), &[("kernel", Warning)]);
}

#[test]
fn an_old_kernel_is_a_fault_unless_the_programs_run_on_it() {
    let old = || "5.14.0-570.el9.x86_64".to_owned();
    finds(
        |facts| (facts.kernel, facts.agent) = (old(), AgentState::Absent),
        &[("kernel", Fault), ("agent", Warning)],
    );
    finds(|facts| facts.agent = AgentState::Absent, &[("agent", Warning)]);
    finds(|facts| facts.kernel = old(), &[]);
}

#[test]
fn each_fault_of_a_node_is_found_by_its_own_check() {
    finds(|facts| facts.has_bpffs = false, &[("bpffs", Fault)]);
    finds(|facts| facts.agent = AgentState::AwaitingConfig, &[("agent", Fault)]);
    let troubled = AgentState::Running { problems: vec!["no room".into()], unresolved: 1 };
    finds(|facts| facts.agent = troubled, &[("agent", Fault), ("next-hops", Warning)]);
    finds(|facts| facts.uplinks[0].up = false, &[("driver", Fault)]);
    finds(|facts| facts.uplinks[0].foreign_program = Some(7), &[("foreign-xdp", Warning)]);
    finds(|facts| facts.lowest_mtu = Some((1450, "echo-1".into())), &[("mtu", Warning)]);
    finds(|facts| facts.uplinks[0].is_return_path = false, &[("rp-filter", Warning)]);
    finds(|facts| facts.uplinks.push(facts.uplinks[0].clone()), &[("rp-filter", Warning); 2]);
    finds(|facts| facts.forwarding_off.push("net.ipv4.ip_forward"), &[("ip-forwarding", Fault)]);
    finds(|facts| facts.dropping_chains = Ok(vec!["FORWARD".into()]), &[("forward-policy", Warning)]);
    finds(|facts| facts.dropping_chains = Err("not permitted".into()), &[("forward-policy", Warning)]);
    finds(|facts| facts.conntrack = Some((80, 100)), &[("conntrack", Warning)]);
    finds(|facts| facts.conntrack = Some((100, 100)), &[("conntrack", Fault)]);
}

#[test]
fn calico_is_a_warning_only_beside_ulbs_xdp() {
    finds(|facts| facts.has_calico = true, &[("foreign-xdp", Warning)]);
    let off = Some((XdpMode::Off, None));
    finds(|facts| (facts.has_calico, facts.uplinks[0].mode) = (true, off), &[("driver", Warning)]);
}

#[test]
fn jumbo_frames_are_named_where_the_driver_refuses_native_xdp() {
    let jumbo = |facts: &mut HostFacts, mode| {
        (facts.uplinks[0].mtu, facts.uplinks[0].mode, facts.lowest_mtu) = (9001, Some((mode, None)), None);
    };
    finds(|facts| jumbo(facts, XdpMode::Generic), &[("driver", Warning), ("mtu", Warning)]);
    finds(|facts| jumbo(facts, XdpMode::Native), &[]);
}

#[test]
fn a_single_host_needs_nothing_of_the_kernels_forwarding() {
    let closed = |facts: &mut HostFacts, mtu| {
        facts.delivers = Some(false);
        facts.lowest_mtu = Some((mtu, "10.0.0.4".into()));
        facts.forwarding_off.push("net.ipv4.ip_forward");
        facts.dropping_chains = Ok(vec!["FORWARD".into()]);
        facts.conntrack = Some((100, 100));
        facts.uplinks[0].is_return_path = false;
    };
    finds(|facts| closed(facts, 1500), &[]);
    finds(|facts| closed(facts, 1400), &[("mtu", Warning)]);
}

#[test]
fn a_table_that_is_nearly_full_or_promised_twice_is_a_warning() {
    for (held, promised) in [(91, 0), (0, 101)] {
        finds(
            |facts| facts.fullest_table = Some(TableFacts { held, promised, capacity: 100 }),
            &[("table", Warning)],
        );
    }
}

#[test]
fn direct_replies_are_a_warning_only_on_a_clouds_network() {
    let on = |facts: &mut HostFacts, driver: &str| {
        (facts.dsr_balancer, facts.uplinks[0].driver) = (Some("iot/coap".into()), driver.into());
    };
    finds(|facts| on(facts, "ena"), &[("source-check", Warning)]);
    finds(|facts| on(facts, "mlx5_core"), &[]);
}

#[test]
fn a_reply_from_no_vip_is_a_fault_that_blames_the_pod_network_only_if_the_address_changed() {
    for (source, is_masqueraded) in [("10.244.2.7:50000", false), ("10.77.0.12:69", true)] {
        let reply = Untranslated {
            balancer: "iot/tftp".into(),
            vni: 1,
            backend: "tftp-1".into(),
            address: [10, 244, 2, 7].into(),
            source: source.parse().unwrap(),
            client: "100.64.3.7:40000".parse().unwrap(),
        };
        let findings = evaluate(&HostFacts { untranslated: Some(vec![reply]), ..healthy_node() });
        let fault = findings.into_iter().find(|finding| finding.level == Fault).unwrap();
        assert!(["iot/tftp", "tftp-1", source].iter().all(|word| fault.message.contains(word)), "{fault:?}");
        assert_eq!(fault.remedy.unwrap().contains("pod network"), is_masqueraded);
    }
}

#[test]
fn a_session_that_is_down_is_a_fault_only_if_a_balancer_has_no_other() {
    let down = |facts: &mut HostFacts, peers: &[&str]| {
        (facts.bgp_sessions[0].state, facts.bgp_sessions[0].bfd) = (SessionState::Down, Some(BfdState::Down));
        facts.bgp_balancers[0].peers = Some(peers.iter().map(ToString::to_string).collect());
    };
    finds(|facts| down(facts, &["a", "b"]), &[("bgp", Warning)]);
    finds(|facts| down(facts, &["b"]), &[("bgp", Warning)]);
    finds(|facts| down(facts, &["a"]), &[("bgp", Fault)]);
}

#[test]
fn an_established_sessions_problem_is_given_once() {
    let troubled = |facts: &mut HostFacts, bfd| {
        (facts.bgp_sessions[0].problem, facts.bgp_sessions[0].bfd) = (Some("trouble".into()), bfd);
    };
    finds(|facts| troubled(facts, Some(BfdState::Init)), &[("bfd", Warning)]);
    finds(|facts| troubled(facts, Some(BfdState::Up)), &[("bgp", Warning)]);
    finds(|facts| troubled(facts, None), &[("bgp", Warning)]);
}

#[test]
fn a_balancer_without_a_peer_is_a_fault_only_on_a_single_host() {
    finds(|facts| facts.bgp_balancers[0].peers = Some(["c".into()].into()), &[("bgp", Warning)]);
    finds(|facts| (facts.bgp_sessions, facts.delivers) = (Vec::new(), Some(false)), &[("bgp", Fault)]);
}
