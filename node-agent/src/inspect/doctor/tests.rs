use std::time::SystemTime;

use ulb_core::announce::bgp::{BfdState, SessionState, SessionStatus};
use ulb_core::announce::routes::NoRoute;
use ulb_core::programmed::XdpMode;
use ulb_verbs::answers::Level::{self, Fault, Warning};

use super::evaluate;
use super::facts::{AgentState, HostFacts, TableFacts, UplinkFacts};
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
        peers: Default::default(),
        dsr_balancer: None,
        untranslated: Some(Vec::new()),
        bgp_sessions: vec![SessionStatus {
            peer: "tor".into(),
            address: Some([10, 0, 0, 1].into()),
            interface: None,
            state: SessionState::Established,
            since: SystemTime::UNIX_EPOCH,
            times_established: 1,
            problem: None,
            announced: Default::default(),
            bfd: Some(BfdState::Up),
        }],
        routes_out: 1,
        unrouted: [].into(),
        of_balancers: Vec::new(),
        segments: [].into(),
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
    let second = |is_return_path| UplinkFacts { is_return_path, ..healthy_node().uplinks.remove(0) };
    finds(|facts| facts.uplinks.push(second(false)), &[("rp-filter", Warning); 2]);
    finds(|facts| facts.uplinks.push(second(true)), &[]);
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
fn a_session_alone_is_only_a_warning_and_bfd_counts_while_it_is_established() {
    let set = |facts: &mut HostFacts, state, problem: Option<&str>| {
        let session = &mut facts.bgp_sessions[0];
        (session.state, session.problem, session.bfd) =
            (state, problem.map(Into::into), Some(BfdState::Down));
    };
    finds(|facts| set(facts, SessionState::Down, Some("refused")), &[("bgp", Warning)]);
    finds(|facts| set(facts, SessionState::Established, None), &[("bfd", Warning)]);
}

#[test]
fn a_missing_route_is_a_fault_unless_it_may_be_meant() {
    let (peer, problem) = (|| "tor".to_owned(), || "trouble".to_owned());
    for (why, level) in [
        (NoRoute::SessionDown { peer: peer(), problem: None }, Some(Fault)),
        (NoRoute::HeldBack { peer: peer(), problem: problem() }, Some(Fault)),
        (NoRoute::Kernel { problem: problem() }, Some(Fault)),
        (NoRoute::NoPeer, Some(Warning)),
        (NoRoute::NoBackend, Some(Warning)),
        (NoRoute::Waiting, None),
    ] {
        let unrouted = [(why, ["iot/coap".to_owned()].into())].into();
        finds(|facts| facts.unrouted = unrouted, level.map(|level| ("routes", level)).as_slice());
    }
}

#[test]
fn strict_rp_filter_suits_several_uplinks_if_each_is_a_way_back() {
    let add_uplink = |facts: &mut HostFacts, is_return_path| {
        facts.uplinks.push(UplinkFacts { is_return_path, ..healthy_node().uplinks.remove(0) });
    };
    finds(|facts| add_uplink(facts, true), &[]);
    finds(|facts| add_uplink(facts, false), &[("rp-filter", Warning); 2]);
}
