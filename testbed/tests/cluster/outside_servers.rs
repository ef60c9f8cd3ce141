//! Static backends.

use anyhow::Result;
use serde_json::json;
use ulb_testbed::cluster::{PORT, shared};
use ulb_testbed::{ANSWER_TIMEOUT, Capture, Clients, EchoServer};

const SERVER_PORT: u16 = 7000;

#[test]
fn static_backends_see_the_client_and_answer_from_the_vip() -> Result<()> {
    shared(|tenant| {
        let servers = [tenant.cluster.outside_host("one")?, tenant.cluster.outside_host("other")?];
        let mut echoes = Vec::new();
        for server in &servers {
            server.answer_through(&tenant.cluster.nodes[0], &tenant.client)?;
            echoes.push(EchoServer::start(server, server.name(), SERVER_PORT)?);
        }
        let addresses = servers.iter().flat_map(|server| server.addresses);
        let statics: Vec<_> = addresses.map(|address| json!({"address": address})).collect();
        let ports = json!([{"port": PORT, "backendPort": SERVER_PORT}]);
        tenant.apply(&[tenant.balancer(json!({"backends": {"static": statics}, "ports": ports}))])?;
        tenant.wait_for_homes("echo")?;

        for offload in [true, false] {
            for host in servers.iter().chain([&tenant.client]) {
                host.interface("eth0").set_checksum_offload(offload)?;
            }
            for frontend in tenant.frontends() {
                let (at_server, at_client) = (Capture::start(&servers[0])?, Capture::start(&tenant.client)?);
                let answered_by = Clients::connect(&tenant.client, frontend, 40)?.servers()?;
                assert_eq!(Clients::shares(&answered_by).len(), servers.len());

                for (capture, host) in [(at_server, &servers[0]), (at_client, &tenant.client)] {
                    let mut arrived = capture.take()?;
                    arrived.retain(|datagram| host.addresses.contains(&datagram.destination.ip()));
                    let right = arrived.iter().all(|datagram| datagram.checksums_right);
                    assert!(
                        right && !arrived.is_empty(),
                        "offload {offload}, at {}: {arrived:?}",
                        host.name()
                    );
                }
            }
        }
        Ok(())
    })
}

#[test]
fn under_snat_a_server_needs_no_route_and_either_node_passes_its_answers_on() -> Result<()> {
    ["Direct", "ViaIngress"].into_iter().try_for_each(check_snat)
}

fn check_snat(reply_path: &str) -> Result<()> {
    shared(|tenant| {
        let (server, snat) = (tenant.cluster.outside_host("server")?, tenant.more_vips());
        let _echo = EchoServer::start(&server, server.name(), PORT)?;
        let fields = json!({
            "backends": {"static": server.addresses.map(|address| json!({"address": address}))},
            "replyPath": reply_path,
            "snat": {"addresses": [format!("{}/32", snat[0]), format!("{}/128", snat[1])]},
        });
        tenant.apply(&[tenant.balancer(fields)])?;
        tenant.wait_for_homes("echo")?;
        for node in &tenant.cluster.nodes {
            server.route_through(node)?;
            let on_a_node = tenant.clients_on(&tenant.cluster.nodes[1], 2)?;
            for client in tenant.clients(10)?.iter().chain(on_a_node.iter()) {
                let seen = [client.ask()?.seen_as, client.ask()?.seen_as];
                assert!(snat.contains(&seen[0].ip()) && seen[0] == seen[1], "by {}: {seen:?}", node.name());
                let large = [b'='; 4000];
                client.socket().send(&large)?;
                assert_eq!(
                    client.receive(ANSWER_TIMEOUT)?.as_deref(),
                    Some(&large[..]),
                    "by {}",
                    node.name()
                );
            }
        }
        Ok(())
    })
}
