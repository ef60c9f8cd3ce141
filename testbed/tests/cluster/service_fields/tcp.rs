//! TCP and SCTP ports, which kube-proxy serves on the addresses that ulb announces.

use std::net::{IpAddr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use ulb_testbed::cluster::{PORT, Pod, Tenant, condition, manifests, shared};
use ulb_testbed::paths::Netns;
use ulb_testbed::recipes::dns::{self, Transport};
use ulb_testbed::{ANSWER_TIMEOUT, wait_for};

const SECOND: Duration = Duration::from_secs(1);

fn port(protocol: &str) -> Value {
    json!({"name": protocol.to_lowercase(), "protocol": protocol, "port": PORT})
}

fn listen_in(tenant: &Tenant, pod: &Pod) -> Result<TcpListener> {
    tenant.cluster.node_of(pod)?.enter_pod(pod, || Ok(TcpListener::bind((Ipv6Addr::UNSPECIFIED, PORT))?))
}

/// Connects to each VIP once kube-proxy serves it, and returns the client's addresses as the listener saw them.
fn connect(tenant: &Tenant, listener: &TcpListener) -> Result<Vec<IpAddr>> {
    listener.set_nonblocking(true)?;
    let seen_through = |frontend: SocketAddr| {
        wait_for(&format!("a connection to {frontend}"), || {
            let _client = tenant.client.enter(|| Ok(TcpStream::connect_timeout(&frontend, SECOND)?))?;
            // An earlier attempt's connection may still wait.
            let mut clients = std::iter::from_fn(|| Some(listener.accept().ok()?.1.ip().to_canonical()));
            clients.find(|client| client.is_ipv4() == frontend.is_ipv4()).context("the listener has none")
        })
    };
    tenant.frontends().into_iter().map(seen_through).collect()
}

#[test]
fn a_service_with_only_tcp_ports_gets_addresses_and_is_announced() -> Result<()> {
    shared(|tenant| {
        let service = manifests::load_balancer("echo", json!({"ports": [port("TCP")]}));
        tenant.apply(&[manifests::deployment(1), tenant.pool(&tenant.vips, json!({})), service])?;
        let listener = listen_in(tenant, &tenant.wait_for_pods(1)?[0])?;
        tenant.wait_for_addresses("service/echo", &tenant.vips)?;
        tenant.wait_until_ready("service/echo")?;
        let announcer = tenant.cluster.wait_for_announcer(&tenant.namespace, |_| true)?;

        tenant.client.find_vips_on_link()?;
        connect(tenant, &listener)?;
        for vip in tenant.vips {
            assert_eq!(tenant.client.mac_of(vip)?, tenant.cluster.nodes[announcer].interface("eth0").mac()?);
        }
        // It has no backends of ulb's, which must not raise the alert UlbNoBackends.
        let page = tenant.cluster.nodes[announcer].metrics_page()?;
        assert!(!page.contains(&format!("ulb_backends{{namespace={:?}", tenant.namespace)), "{page}");
        let status = tenant.ask_agents("status service/echo")?.remove(0);
        assert_eq!(status["nodes"][announcer]["announces"], json!(tenant.vips));
        Ok(())
    })
}

#[test]
fn a_service_with_only_an_sctp_port_is_announced_too() -> Result<()> {
    shared(|tenant| {
        let service = manifests::load_balancer("echo", json!({"ports": [port("SCTP")]}));
        tenant.apply(&[tenant.pool(&tenant.vips, json!({})), service])?;
        tenant.wait_for_addresses("service/echo", &tenant.vips)?;
        tenant.cluster.wait_for_announcer(&tenant.namespace, |_| true).map(drop)
    })
}

#[test]
fn under_the_local_policy_the_announcer_follows_the_pod_and_tcp_shows_the_client() -> Result<()> {
    shared(|tenant| {
        let fields = json!({"externalTrafficPolicy": "Local", "ports": [port("TCP"), port("UDP")]});
        tenant.apply(&[tenant.pool(&tenant.vips, json!({})), manifests::load_balancer("echo", fields)])?;
        tenant.client.find_vips_on_link()?;
        for (index, node) in tenant.cluster.nodes.iter().enumerate() {
            tenant.apply(&[manifests::pod(node.name(), node.name())])?;
            let pods = tenant.wait_for_pods(1)?;
            let listener = listen_in(tenant, &pods[0])?;
            tenant.cluster.wait_for_announcer(&tenant.namespace, |announcer| announcer == index)?;
            tenant.wait_until_serving("service/echo", &pods)?;
            assert_eq!(connect(tenant, &listener)?, tenant.client.addresses);
            assert_eq!(tenant.clients(1)?.servers()?, [node.name(); 2]);

            tenant.kubectl(&format!("delete pod {} --now", node.name()))?;
            wait_for("the announcing to end", || {
                let announcers = tenant.cluster.announcers(&tenant.namespace);
                ensure!(announcers.is_empty(), "the nodes with the indexes {announcers:?} announce");
                Ok(())
            })?;
        }
        Ok(())
    })
}

#[test]
fn a_balancer_alone_says_that_dns_over_tcp_is_not_served_and_its_remedy_works() -> Result<()> {
    shared(|tenant| {
        let (client, vips) = (Netns::Host(&tenant.client), tenant.vips);
        let (pods, service) = dns::start_pods(tenant)?;
        let mut plain = service.clone();
        (plain["spec"]["type"], plain["spec"]["loadBalancerClass"]) = ("ClusterIP".into(), Value::Null);
        let mut fields = json!({"ports": [{"port": dns::PORT}], "backends": {"service": {"name": "dns"}}});
        tenant.apply(&[plain, manifests::balancer("dns", &vips, fields.clone())])?;
        tenant.wait_until_serving("dns", &pods)?;
        tenant.client.find_vips_on_link()?;
        dns::dig(client, vips[0], Transport::Udp, ANSWER_TIMEOUT)?;
        assert!(dns::dig(client, vips[0], Transport::Tcp, SECOND).is_err());

        tenant.wait_for_condition("dns", "TcpServed", "TcpNotServed")?;
        let hint = tenant.wait_for_event("dns", "TcpNotServed")?;
        for words in [&format!("TCP port 53 of {}", vips[0]), "LoadBalancer", "addressesFrom.service"] {
            assert!(hint.contains(words), "{hint}");
        }

        (fields["addresses"], fields["addressesFrom"]) = (Value::Null, json!({"service": {"name": "dns"}}));
        tenant.apply(&[tenant.pool(&vips, json!({})), service, manifests::balancer("dns", &[], fields)])?;
        tenant.wait_for_addresses("service/dns", &vips)?;
        tenant.wait_for_addresses("dns", &vips)?;
        tenant.wait_until_serving("dns", &pods)?;
        dns::wait_for_tcp(client, &vips)?;
        dns::check_both_transports(client, &vips, &pods)?;
        assert_eq!(*condition(&tenant.object("dns")?, "TcpServed"), Value::Null);
        Ok(())
    })
}
