//! What each field of a manifest becomes.

use ulb_core::desired::{Affinity, Balancer, Limits, PortRange, Probe, ReplyPath};
use ulb_layout::connection_id;

use super::*;

fn only(format: Format, text: &str) -> Arc<Balancer> {
    parse(format, text).unwrap().balancers.values().next().unwrap().clone()
}

#[test]
fn every_field_reaches_the_desired_state() {
    let fields = r"        weight: 0
        serverId: 0x31441a
  announce: {mode: None}
  affinity: {by: Address, idleTimeout: 1h30m}
  serverInitiated: {to: [100.64.0.0/10]}
  limits: {perNode: {associations: 7, newClientsPerSecond: 9}, perClient: {packetsPerSecond: 5}}
  replyPath: ViaIngress
  proxyProtocol: V2
  connectionId: {quicLb: {configId: 2, serverIdLength: 3, nonceLength: 4}}
  healthCheck: {protocol: Custom, interval: 500ms, send: 'é\x00\\', expect: ok}
";
    let text = YAML.replace("port: 5683", "{port: 10000, endPort: 20000}") + fields;
    let balancer = only(Format::Manifests, &text);
    assert_eq!(balancer.ports, [PortRange { first: 10000, last: 20000 }]);
    let backends: Vec<_> = balancer.backends.iter().map(|it| (it.weight, it.server_id)).collect();
    assert_eq!(backends, [(1, None), (0, Some(0x31441a))]);
    assert!(!balancer.announce);
    assert_eq!(
        (balancer.affinity, balancer.idle_timeout),
        (Affinity::Address, Some(Duration::from_mins(90)))
    );
    assert_eq!(balancer.server_initiated, ["100.64.0.0/10".parse().unwrap()]);
    assert_eq!(
        balancer.limits,
        Limits { associations: Some(7), new_clients_per_second: Some(9), client_packets_per_second: Some(5) }
    );
    assert_eq!(balancer.reply_path, ReplyPath::ViaIngress);
    let protocol = connection_id::IdProtocol::QUIC_LB;
    let format = connection_id::IdFormat { protocol, length: 8, server_id_length: 3, config_id: 2 };
    assert_eq!(balancer.connection_id, Some(format));
    let check = balancer.health_check.as_ref().unwrap();
    assert!(balancer.proxy_protocol && check.proxy_protocol);
    assert_eq!(check.probe, Probe::Custom { send: "é\0\\".into(), expect: "ok".into() });
    assert_eq!((check.timeout, check.failure_threshold), (Duration::from_millis(500), 3));
}

#[test]
fn both_formats_announce_and_only_sbulbs_lets_servers_speak_first() {
    let (manifest, sbulb) = (only(Format::Manifests, YAML), only(ini(), INI));
    assert!(manifest.announce && sbulb.announce && manifest.server_initiated.is_empty());
    assert_eq!(Vec::from_iter(sbulb.server_initiated.iter().map(ToString::to_string)), ["0.0.0.0/0", "::/0"]);
}

#[test]
fn a_range_may_touch_another_balancers_port_and_not_hold_it() {
    let with_range = |last| {
        let range = another(YAML).replace("port: 53", &format!("{{port: 53, endPort: {last}}}"));
        format!("{YAML}---\n{range}")
    };
    assert!(parse(Format::Manifests, with_range(5682)).is_ok());
    assert_refused(Format::Manifests, &with_range(5683), 19, "10.0.0.1:5683 is taken by default/coap");
}
