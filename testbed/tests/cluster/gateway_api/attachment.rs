//! Which route gets a listener's packets, and what the statuses and `kubectl ulb` say of that.

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use ulb_testbed::cluster::gateway_api::{condition_in, gateway, listener, route};
use ulb_testbed::cluster::{PORT, Tenant, manifests};
use ulb_testbed::wait_for;

use super::{backends, clients, with_gateway_api};
use crate::kubectl_ulb::{column, edited_kubeconfig, ulb, ulb_json};

fn wait_for_attached_routes(tenant: &Tenant, wanted: [u8; 4]) -> Result<Value> {
    wait_for(&format!("the listeners to have {wanted:?} routes"), || {
        let listeners = tenant.object("gateway/edge")?["status"]["listeners"].take();
        ensure!(column(&listeners, "attachedRoutes") == wanted, "{listeners}");
        Ok(listeners)
    })
}

#[test]
fn each_listener_leads_to_its_oldest_route() -> Result<()> {
    with_gateway_api(|tenant| {
        let web = json!({"name": "web", "port": 80, "protocol": "HTTP"});
        tenant.apply(&[
            gateway(
                "edge",
                json!([listener("one", 5001), listener("two", 5002), listener("three", 5003), web]),
            ),
            route("by-name", json!([{"name": "edge", "sectionName": "one"}]), json!([{"name": "a"}])),
            route("by-port", json!([{"name": "edge", "port": 5002}]), json!([{"name": "b"}])),
            // Within one second, the order of the names decides.
            route("to-all", json!([{"name": "edge"}]), json!([{"name": "c"}])),
            route("to-web", json!([{"name": "edge", "sectionName": "web"}]), json!([{"name": "c"}])),
        ])?;
        tenant.wait_for_route("udproute/by-name", "ResolvedRefs", "BackendNotFound")?;
        let pods = backends(tenant, ["a", "b", "c"])?;
        tenant.wait_for_addresses("gateway/edge", &tenant.vips)?;
        for ((name, port), pod) in
            [("by-name", 5001), ("by-port", 5002), ("to-all", 5003)].into_iter().zip(&pods)
        {
            tenant.wait_until_routed(&format!("udproute/{name}"), &tenant.vips, std::slice::from_ref(pod))?;
            assert_eq!(clients(tenant, tenant.vips, port, 2)?.servers()?, [&*pod.name; 4]);
        }

        let listeners = wait_for_attached_routes(tenant, [2, 2, 1, 0])?;
        assert_eq!(
            listeners[0]["supportedKinds"],
            json!([{"group": "gateway.networking.k8s.io", "kind": "UDPRoute"}])
        );
        assert_eq!(condition_in(&listeners[3], "Accepted")["reason"], "UnsupportedProtocol");
        assert_eq!(
            tenant.wait_for_condition("gateway/edge", "Accepted", "True")?["reason"],
            "ListenersNotValid"
        );
        tenant.wait_for_condition("gateway/edge", "Programmed", "True")?;
        tenant.wait_for_route("udproute/to-web", "Accepted", "NotAllowedByListeners")?;
        tenant.wait_for_event("to-web", "NotAllowedByListeners")?;
        tenant.wait_for_condition("gatewayclass/ulb", "Accepted", "True")?;
        let features = column(&tenant.object("gatewayclass/ulb")?["status"]["supportedFeatures"], "name");
        assert!(features.contains(&json!("UDPRoute")), "{features:?}");
        check_the_plugin(tenant)?;

        tenant.delete("udproute/by-name")?;
        wait_for_attached_routes(tenant, [1, 2, 1, 0])?;
        wait_for("the younger route to take the port", || {
            let question =
                format!("explain udproute/to-all --client 192.0.2.200:9 --to {}:5001", tenant.vips[0]);
            let nodes = ulb_json(tenant, &question)?.remove(0)["nodes"].take();
            // Each node must have the port, and either pick the pod or ask the home.
            let takers = column(&nodes, "backend").into_iter().zip(column(&nodes, "home"));
            let takers = takers.filter(|(backend, home)| backend == "c" || home.is_string());
            ensure!(takers.count() == tenant.cluster.nodes.len(), "{nodes}");
            ensure!(column(&nodes, "backend").contains(&json!("c")), "{nodes}");
            Ok(())
        })?;
        tenant.wait_until_routed("udproute/to-all", &tenant.vips, &pods[2..])?;
        assert_eq!(clients(tenant, tenant.vips, 5001, 2)?.servers()?, ["c"; 4]);
        Ok(())
    })
}

fn check_the_plugin(tenant: &Tenant) -> Result<()> {
    let listed = ulb(tenant, "status")?;
    for name in ["gateway/edge", "udproute/by-name"] {
        let line = listed.lines().find(|line| line.contains(name)).unwrap_or_default();
        assert!(line.contains(&tenant.vips[0].to_string()), "{listed}");
        let status = ulb_json(tenant, &format!("status {name}"))?.remove(0);
        assert!(
            column(&status["conditions"], "reason").iter().any(|it| it == "Ready" || it == "Programmed"),
            "{status}"
        );
        assert_eq!(column(&status["nodes"], "node"), ["node1", "node2"]);
    }
    // A viewer of one namespace can't read the GatewayClasses.
    tenant.kubectl("create rolebinding view --clusterrole ulb-view --user viewer")?;
    let viewer = edited_kubeconfig(tenant, |config| config["users"][0]["user"]["as"] = "viewer".into())?;
    wait_for("a viewer to be shown the Gateway", || {
        let listed = ulb(tenant, &format!("status --kubeconfig {}", viewer.display()))?;
        ensure!(listed.contains("gateway/edge"), "{listed}");
        Ok(())
    })?;
    let explained = ulb_json(tenant, "explain udproute/by-port --client 192.0.2.200:9")?.remove(0);
    assert!(column(&explained["nodes"], "backend").contains(&json!("b")), "{explained}");
    Ok(())
}

#[test]
fn a_route_gains_a_gateway_and_loses_one_and_no_client_moves() -> Result<()> {
    with_gateway_api(|tenant| {
        let (more, second_name) = (tenant.more_vips(), format!("udproute/echo@{}.second", tenant.namespace));
        let to = |parents| route("echo", parents, json!([{"name": "echo"}]));
        let named = |name, addresses: [_; 2]| {
            let mut gateway = gateway(name, json!([listener("echo", PORT)]));
            gateway["spec"]["addresses"] = json!(addresses.map(|address| json!({"value": address})));
            gateway
        };
        tenant.apply(&[
            tenant.pool(&[tenant.vips, more].concat(), json!({})),
            manifests::service("echo"),
            manifests::deployment(1),
            named("first", tenant.vips),
            named("second", more),
            to(json!([{"name": "first"}])),
        ])?;
        let old_pod = tenant.wait_for_pods(1)?;
        tenant.wait_until_routed("udproute/echo", &tenant.vips, &old_pod)?;
        let of_first = clients(tenant, tenant.vips, PORT, 10)?;
        of_first.servers()?;

        // A client that lost its association would now pick this pod, half of the time.
        tenant.apply(&[manifests::deployment(2)])?;
        let pods = tenant.wait_for_pods(2)?;
        let theirs = write_foreign_entry(tenant)?;
        tenant.apply(&[to(json!([{"name": "second"}, {"name": "first"}]))])?;
        tenant.wait_until_routed("udproute/echo", &tenant.vips, &pods)?;
        tenant.wait_until_routed(&second_name, &more, &pods)?;
        assert_eq!(of_first.servers()?, [&*old_pod[0].name; 20]);
        let explained = ulb(tenant, &format!("explain {second_name} --client 192.0.2.200:9"))?;
        assert!(explained.contains(&more[0].to_string()), "{explained}");

        let of_second = clients(tenant, more, PORT, 10)?;
        let before = of_second.servers()?;
        tenant.apply(&[manifests::deployment(4), to(json!([{"name": "second"}]))])?;
        tenant.wait_until_routed("udproute/echo", &more, &tenant.wait_for_pods(4)?)?;
        assert_eq!(of_second.servers()?, before);
        assert_eq!(of_first.answered()?, 0);
        let parents = tenant.object("udproute/echo")?["status"]["parents"].take();
        assert_eq!([&parents[0], &parents[2]], [&theirs, &Value::Null]);
        Ok(())
    })
}

/// Adds to the route's status as another controller would, and returns the entry.
fn write_foreign_entry(tenant: &Tenant) -> Result<Value> {
    let entry = json!({
        "controllerName": "example.com/gateway",
        "parentRef": {"group": "gateway.networking.k8s.io", "kind": "Gateway", "name": "theirs"},
        "conditions": [{"type": "Accepted", "status": "True", "reason": "Accepted", "message": "",
                        "lastTransitionTime": "2020-01-01T00:00:00Z"}],
    });
    let patch = json!([{"op": "add", "path": "/status/parents/-", "value": entry}]);
    tenant.kubectl(&format!("patch udproute echo --subresource=status --type=json --patch={patch}"))?;
    Ok(entry)
}
