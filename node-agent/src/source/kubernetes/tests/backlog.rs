//! Which changes wait while a burst of new balancers is paced.

use super::*;

struct Paced {
    agent: Agent,
    backlog: Backlog,
}

impl Paced {
    /// In a pause, and holding back the new balancer `new`.
    fn new() -> Self {
        let mut paced = Self { agent: Agent::with(&[ready("a", 1)]), backlog: Backlog::default() };
        (0..3).for_each(|_| paced.backlog.pacer.charge(1000, paced.agent.now));
        assert!(!paced.see(cluster(&["echo", "new"])) && !paced.see(balancer("new", json!({}))));
        paced
    }

    /// Says whether a new config came of it.
    fn offer(&mut self, change: Change) -> bool {
        self.backlog.offer(change, &mut self.agent.state, self.agent.now);
        self.wait(Duration::ZERO)
    }

    fn see(&mut self, (key, config): (ObjectKey, Option<ConfigObject>)) -> bool {
        self.offer(Change::Configs(Update::One(key, config)))
    }

    fn wait(&mut self, time: Duration) -> bool {
        self.backlog.release_if_due(&mut self.agent.state, self.agent.now + time);
        self.agent.wait(time)
    }

    fn running(&self) -> Vec<(&str, &str)> {
        self.agent.desired().balancers.values().map(|it| (it.uid.as_str(), it.revision.as_str())).collect()
    }
}

#[test]
fn endpoints_and_a_running_balancers_settings_overtake_new_balancers() {
    let mut paced = Paced::new();
    assert!(paced.offer(Change::Slices(all([slice("echo", "a", &[ready("a", 1), ready("b", 2)])]))));
    assert!(paced.see(balancer("echo", json!({"revision": "r2", "holdFor": {"secs": 5, "nanos": 0}}))));
    assert_eq!(paced.running(), [("echo", "r2")]);
}

#[test]
fn a_new_address_or_port_waits_and_so_does_what_follows_it_for_that_balancer() {
    let ports = json!([{"port": 1, "target": {"slicePort": "coap"}}]);
    for edit in [json!({"addresses": ["203.0.113.11"]}), json!({"ports": ports})] {
        let mut paced = Paced::new();
        assert!(!paced.see(balancer("echo", edit)));
        assert!(!paced.see(balancer("echo", json!({"revision": "r3"}))));
        paced.wait(GRACE);
        assert_eq!(paced.running(), [("echo", "r3"), ("new", "r1")]);
    }
}

#[test]
fn a_change_of_the_nodes_or_a_list_comes_at_once_and_no_held_change_undoes_it() {
    let change = || cluster_without_agents(&["echo", "new"], &["node-2"]);
    let list = all([change(), balancer("echo", json!({})), balancer("new", json!({}))]);
    for update in [Update::One(change().0, change().1), list] {
        let mut paced = Paced::new();
        assert!(paced.offer(Change::Configs(update)));
        assert_eq!(paced.running(), [("echo", "r1"), ("new", "r1")]);
        paced.wait(GRACE);
        assert!(paced.agent.desired().cluster.as_ref().unwrap().without_agent.contains("node-2"));
    }
}

#[test]
fn a_later_charge_does_not_prolong_a_wait() {
    let mut paced = Paced::new();
    let pause = paced.backlog.release_at().unwrap() - paced.agent.now;
    assert!(!paced.wait(pause.saturating_sub(MOMENT)));
    paced.backlog.pacer.charge(1000, paced.agent.now);
    assert!(!paced.see(balancer("later", json!({}))));
    assert!(paced.wait(MOMENT));
    assert_eq!(paced.running(), [("echo", "r1"), ("new", "r1")]);
}
