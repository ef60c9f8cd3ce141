use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::*;
use crate::desired::{
    Backend, BackendState, Balancer, Cluster, Config, Desired, HandOffKeys, HealthCheck, HealthSettings,
    Place, PortRange, Probe, Service, Split, Vip,
};

const GRACE: Duration = Duration::from_secs(10);
const VNI: u32 = 7;

/// A name ends in the last part of its address, which is IPv6 from 6 on.
fn address(name: char) -> IpAddr {
    let text = if name < '6' { format!("10.0.0.{name}") } else { format!("fd00::{name}") };
    text.parse().unwrap()
}

fn addresses(names: &str) -> BTreeSet<IpAddr> {
    names.chars().map(address).collect()
}

fn balancer(names: &str) -> Balancer {
    let backend = |name: char| Backend {
        identity: name.into(),
        name: name.into(),
        address: address(name),
        place: Place::Outside,
        state: BackendState::Ready,
        ports: vec![Some(5353)],
        weight: 1,
        services: Default::default(),
        server_id: None,
        holder: None,
    };
    let (interval, timeout) = (Duration::from_secs(2), Duration::from_secs(1));
    Balancer {
        uid: "dns".into(),
        vni: VNI,
        vips: ['0', '9'].map(|name| Vip { address: address(name), ingress: true }).into(),
        ports: vec![53.into()],
        health_check: Some(HealthCheck {
            proxy_protocol: false,
            probe: Probe::Dns,
            port: None,
            interval,
            timeout,
            failure_threshold: 3,
        }),
        health: HealthSettings { probes_servers: true, ..HealthSettings::default() },
        backends: names.chars().map(backend).collect(),
        ..Balancer::default()
    }
}

struct Scene {
    monitor: Monitor,
    cluster: Option<Arc<Cluster>>,
    now: Instant,
    config: Arc<Config>,
    desired: Desired,
}

impl Scene {
    fn new(cluster: Option<Arc<Cluster>>, balancer: Balancer) -> Self {
        let (config, desired) = Default::default();
        let mut scene = Self { monitor: Monitor::new(GRACE), cluster, now: Instant::now(), config, desired };
        scene.give(balancer);
        scene
    }

    fn single_host(balancer: Balancer) -> Self {
        Self::new(None, balancer)
    }

    fn on_node1(balancer: Balancer) -> Self {
        let cluster = Cluster {
            this_node: "node1".into(),
            nodes: BTreeMap::new(),
            keys: HandOffKeys { current: [0; 16], other: None },
            inside: Vec::new(),
            leaving: BTreeSet::new(),
            without_agent: BTreeSet::new(),
            has_pods: true,
        };
        Self::new(Some(cluster.into()), balancer)
    }

    fn give(&mut self, balancer: Balancer) {
        let balancers = [(balancer.uid.clone(), Arc::new(balancer))].into();
        self.config = Config { balancers, cluster: self.cluster.clone(), ..Config::default() }.into();
        self.monitor.follow(Arc::clone(&self.config));
    }

    /// `results` has a `+` for each probe that passes, and a `-` for each that does not.
    fn probe(&mut self, names: &str, results: &str) {
        for name in names.chars() {
            let target = ProbeTarget { uid: "dns".into(), address: (address(name), 5353).into() };
            for result in results.chars() {
                self.monitor.note(&target, result == '+');
            }
        }
    }

    fn targets(&self) -> Vec<String> {
        self.monitor.targets().map(|(target, _)| target.address.to_string()).collect()
    }

    fn joined(&mut self) -> Arc<Balancer> {
        self.desired = Desired::join(&self.monitor.checked_config(self.now), &Arc::default(), &self.desired);
        Arc::clone(&self.desired.balancers["dns"])
    }

    /// Those that linger are in brackets.
    fn backends(&mut self) -> String {
        let show = |backend: &Backend| match backend.state {
            BackendState::Lingering => format!("({})", backend.name),
            _ => backend.name.clone(),
        };
        self.joined().backends.iter().map(show).collect()
    }
}

#[test]
fn a_backend_fails_after_misses_in_a_row_and_returns_with_one_answer() {
    let mut scene = Scene::single_host(balancer("123"));
    scene.probe("2", "--+--");
    assert_eq!(scene.backends(), "123");
    scene.probe("2", "-");
    assert_eq!(scene.backends(), "1(2)3");
    scene.probe("2", "+");
    assert_eq!((scene.backends(), scene.monitor.deadline()), ("123".into(), None));
}

#[test]
fn a_failing_backend_loses_its_clients_after_the_grace_and_hold_for() {
    for hold_for in [Duration::ZERO, Duration::from_secs(120)] {
        let mut source = balancer("12");
        source.health.hold_for = hold_for;
        let mut scene = Scene::single_host(source.clone());
        scene.probe("2", "---");
        scene.joined();
        assert_eq!(scene.monitor.deadline(), Some(scene.now + GRACE + hold_for));

        scene.now += GRACE + hold_for - Duration::from_millis(1);
        scene.give(source.clone());
        assert_eq!(scene.backends(), "1(2)");
        scene.now += Duration::from_millis(1);
        assert_eq!((scene.backends(), scene.monitor.deadline()), ("1".into(), None));
        assert_eq!(scene.desired.health["dns"].ejected, [source.backends[1].clone()]);
        assert_eq!(scene.targets().len(), 2);
    }
}

#[test]
fn where_all_of_a_family_fail_all_are_used_and_the_first_to_return_ousts_no_one_at_once() {
    let mut scene = Scene::single_host(balancer("1267"));
    scene.probe("126", "---");
    assert_eq!(scene.backends(), "12(6)7");
    assert_eq!(scene.desired.health["dns"].failing, addresses("126"));
    scene.now += 2 * GRACE;
    assert_eq!(scene.backends(), "127");
    scene.probe("1", "+");
    assert_eq!(scene.backends(), "1(2)7");
}

#[test]
fn a_backend_that_takes_no_clients_is_no_substitute_for_failing_ones() {
    let mut source = balancer("123");
    source.backends[1].weight = 0;
    source.backends[2].state = BackendState::Lingering;
    let mut scene = Scene::single_host(source);
    scene.probe("1", "---");
    assert_eq!(scene.backends(), "12(3)");
}

#[test]
fn a_service_of_weight_0_is_no_substitute_for_failing_backends() {
    let mut source = balancer("12");
    let services = [1, 0].map(|weight| Service { name: weight.to_string(), weight }).into();
    source.split = Some(Split { services, ..Default::default() });
    for (index, backend) in source.backends.iter_mut().enumerate() {
        backend.services = [index].into_iter().collect();
    }
    let mut scene = Scene::single_host(source);
    scene.probe("1", "---");
    assert_eq!(scene.backends(), "12");
}

#[test]
fn a_balancer_whose_health_is_unchanged_is_not_planned_again() {
    let mut scene = Scene::single_host(balancer("12"));
    assert!(Arc::ptr_eq(&scene.joined(), &scene.config.balancers["dns"]));
    scene.probe("2", "---");
    let before = scene.joined();
    scene.probe("2", "-");
    scene.monitor.follow(Arc::clone(&scene.config));
    assert!(Arc::ptr_eq(&before, &scene.joined()));
}

/// The planner notes a balancer's health only when it gets a new `Arc`.
#[test]
fn a_balancer_whose_health_changes_is_planned_again_even_if_it_keeps_its_backends() {
    let mut scene = Scene::single_host(balancer("16"));
    scene.probe("1", "---");
    let before = scene.joined();
    scene.probe("6", "---");
    let after = scene.joined();
    assert!(before == after && !Arc::ptr_eq(&before, &after));
}

#[test]
fn removing_the_check_brings_a_failing_backend_back() {
    let mut scene = Scene::single_host(balancer("12"));
    scene.probe("2", "---");
    scene.give(Balancer { health_check: None, ..balancer("12") });
    assert_eq!((scene.backends(), scene.targets()), ("12".into(), vec![]));
}

#[test]
fn a_node_probes_its_own_serving_pods_and_servers_only_when_told() {
    let mut source = balancer("12346");
    source.vips.truncate(1);
    for (index, node) in [(0, "node1"), (1, "node2"), (2, "node1")] {
        source.backends[index].place = Place::Node(node.into());
    }
    source.backends[2].state = BackendState::Absent;
    assert_eq!(Scene::on_node1(source.clone()).targets(), ["10.0.0.1:5353", "10.0.0.4:5353"]);
    source.health.probes_servers = false;
    source.ports = vec![PortRange { first: 100, last: 200 }];
    assert_eq!(Scene::on_node1(source.clone()).targets(), ["10.0.0.1:100"]);
    source.health_check.as_mut().unwrap().port = Some(9);
    assert_eq!(Scene::on_node1(source).targets(), ["10.0.0.1:9"]);
}

#[test]
fn a_node_reports_its_findings_and_acts_on_the_verdict() {
    let mut source = balancer("123");
    source.backends[0].place = Place::Node("node1".into());
    let mut scene = Scene::on_node1(source.clone());
    assert_eq!(scene.monitor.findings(), ProbeFindings::default());
    scene.probe("12", "---");
    let ProbeFindings { failing_pods, failing_servers } = scene.monitor.findings();
    assert_eq!((&failing_pods[&VNI], &failing_servers[&VNI]), (&addresses("1"), &addresses("2")));
    assert_eq!(scene.backends(), "123");

    source.health.declared_failing = addresses("12");
    scene.give(source);
    assert_eq!(scene.backends(), "(1)(2)3");
}

#[test]
fn a_new_prober_upholds_the_verdict_until_the_backend_answers() {
    let mut source = balancer("12");
    source.health.declared_failing = addresses("2");
    let mut scene = Scene::on_node1(source);
    scene.probe("2", "-");
    assert_eq!(scene.monitor.findings().failing_servers[&VNI], addresses("2"));
    scene.probe("2", "+");
    assert_eq!(scene.monitor.findings().failing_servers[&VNI], addresses(""));
}
