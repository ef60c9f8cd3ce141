//! Balancers that are no `UdpBalancer`.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use ulb_testbed::cluster::{PORT, Tenant, manifests, shared};
use ulb_testbed::wait_for;

use super::{column, ulb, ulb_json, with_trace};

#[test]
fn every_verb_takes_a_service() -> Result<()> {
    shared(|tenant| {
        tenant.serve_echo(1, json!({}))?;
        let client = &tenant.clients(1)?[0];
        let (address, server) = (client.address(), client.server()?);

        let status = ulb_json(tenant, "status svc/echo")?.remove(0);
        assert!(column(&status["conditions"], "type").contains(&"AddressesAssigned".into()), "{status}");
        assert_eq!(column(&status["nodes"], "programmed"), [true; 2]);
        for verb in ["associations", "explain"] {
            let printed = ulb(tenant, &format!("{verb} service/echo --client {address}"))?;
            assert!(printed.contains(&server), "{verb}: {printed}");
        }

        let file = tenant.cluster.lab().dir().join(format!("{}.jsonl", tenant.namespace));
        std::fs::write(&file, ulb(tenant, "export service/echo")?)?;
        ulb(tenant, &format!("forget service/echo --client {address}"))?;
        assert_eq!(ulb(tenant, "associations service/echo")?, "");
        ulb(tenant, &format!("import service/echo -f {}", file.display()))?;
        assert!(ulb(tenant, "associations service/echo")?.contains(&address.to_string()));

        with_trace(tenant, "svc/echo --count 1", |trace| {
            ["tracing on node1", "tracing on node2"].iter().try_for_each(|text| trace.wait_for_log(text))?;
            client.ask()?;
            trace.wait_for_log(&address.to_string())?;
            trace.wait().map(drop)
        })?;

        let path = format!("/balancers/{}/service/echo/healthz", tenant.namespace);
        let agent = (tenant.cluster.nodes[0].addresses[0], 9478).into();
        assert_eq!(tenant.client.http_get(agent, &path)?.0, 200);
        Ok(())
    })
}

#[test]
fn verbs_know_only_the_ports_that_a_balancer_serves_and_refuse_one_that_serves_none() -> Result<()> {
    shared(|tenant| {
        let ports = [PORT, PORT + 1];
        let port =
            |port| json!({"name": format!("p{port}"), "protocol": "UDP", "port": port, "targetPort": "echo"});
        let pods = tenant.serve_echo(1, json!({"ports": ports.map(port)}))?;
        let file = tenant.cluster.lab().dir().join(format!("{}.jsonl", tenant.namespace));
        std::fs::write(&file, ulb(tenant, "export service/echo")?)?;
        let take_over = |ports| {
            tenant.apply(&[tenant.taker(ports, json!({}))])?;
            tenant.wait_until_serving("taker", &pods)?;
            tenant.wait_for_ports_taken_over(ports)
        };
        let listed_ports = || anyhow::Ok(ulb_json(tenant, "status service/echo")?[0]["ports"].take());

        take_over(&ports[..1])?;
        assert_eq!(listed_ports()?, json!([ports[1].to_string()]));
        let explained = ulb(tenant, "explain service/echo --client 192.0.2.200:9")?;
        assert!(explained.contains(&format!("{}:{}", tenant.vips[0], ports[1])), "{explained}");

        take_over(&ports)?;
        assert_eq!(listed_ports()?, json!([]));
        check_verbs_refuse(tenant, &file, "ask about the UdpBalancer taker");

        tenant.delete("taker")?;
        let tcp = json!({"ports": [{"name": "tcp", "protocol": "TCP", "port": 80}]});
        tenant.apply(&[manifests::load_balancer("echo", tcp)])?;
        wait_until_each_node_refuses(tenant, "serves no UDP port itself")?;
        assert_eq!(listed_ports()?, json!([]));
        check_verbs_refuse(tenant, &file, "serves no UDP port itself");
        Ok(())
    })
}

/// A Service has no generation, so its `Ready` does not tell whether the nodes have an edit.
fn wait_until_each_node_refuses(tenant: &Tenant, words: &str) -> Result<()> {
    tenant.cluster.nodes.iter().try_for_each(|node| {
        wait_for(&format!("{} to say {words:?}", node.name()), || {
            let asked = ulb(tenant, &format!("associations service/echo --node {}", node.name()));
            let refusal = asked.err().context("it still serves")?.to_string();
            ensure!(refusal.contains(words), "{refusal}");
            Ok(())
        })
    })
}

fn check_verbs_refuse(tenant: &Tenant, exported: &Path, words: &str) {
    let (client, import) = ("--client 192.0.2.200:9", format!("-f {}", exported.display()));
    for (verb, flags) in [
        ("associations", ""),
        ("export", ""),
        ("import", &import),
        ("forget", client),
        ("explain", client),
        ("trace", "--count 1"),
    ] {
        let refusal = ulb(tenant, &format!("{verb} service/echo {flags}")).expect_err(verb).to_string();
        assert!(refusal.contains(words), "{verb}: {refusal}");
    }
}

#[test]
fn status_lists_the_kinds_together_and_says_why_a_service_is_not_among_them() -> Result<()> {
    shared(|tenant| {
        let waiting = manifests::load_balancer("waiting", json!({}));
        let addresses = tenant.more_vips();
        tenant.apply(&[
            tenant.pool(&addresses, json!({})),
            tenant.balancer(json!({})),
            manifests::service("echo"),
            manifests::load_balancer("theirs", json!({"loadBalancerClass": "example.com/other"})),
            manifests::load_balancer("dns", json!({})),
        ])?;
        tenant.wait_for_addresses("service/dns", &addresses)?;
        tenant.wait_for_addresses("echo", &tenant.vips)?;
        tenant.apply(&[waiting])?;
        tenant.wait_for_condition("service/waiting", "Ready", "False")?;

        let listed = ulb_json(tenant, "status")?[0]["balancers"].take();
        assert_eq!(column(&listed, "name"), ["echo", "service/dns", "service/waiting"]);
        assert_eq!(column(&listed, "addresses"), [json!(tenant.vips), json!(addresses), json!([])]);
        assert!(
            ulb(tenant, "status")?
                .lines()
                .any(|it| it.contains("service/waiting") && it.contains("PoolFull"))
        );
        let everywhere = ulb_json(tenant, "status -A")?[0]["balancers"].take();
        assert!(column(&everywhere, "namespace").contains(&Value::from(&*tenant.namespace)));

        for (arguments, hint) in [
            ("status dns", "did you mean service/dns?"),
            ("status svc/echo", r#"its type is "ClusterIP""#),
            ("status svc/theirs", r#""example.com/other""#),
            ("associations svc/waiting", "PoolFull"),
        ] {
            let refusal = ulb(tenant, arguments).expect_err(arguments).to_string();
            assert!(refusal.contains(hint), "{refusal}");
        }
        Ok(())
    })
}
