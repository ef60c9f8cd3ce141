//! `kubectl ulb`, run by kubectl itself.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, UdpSocket};
use std::os::fd::AsRawFd;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::sys::socket::{AddressFamily, SockFlag, SockProtocol, SockType, SockaddrIn, bind, socket};
use serde_json::{Value, json};
use ulb_testbed::cluster::{PORT, Tenant, ULB_NAMESPACE, shared};
use ulb_testbed::{Signal, checkout, program, wait_for};

fn command(tenant: &Tenant, arguments: &str) -> Result<Command> {
    let folders = [
        program("kubectl-ulb")?.with_file_name(""),
        checkout().join(".tools/bin"),
        tenant.cluster.lab().dir().into(),
    ];
    let mut command = tenant.cluster.command("kubectl");
    command.env("PATH", std::env::join_paths(folders)?).args(arguments.split_whitespace());
    Ok(command)
}

fn ulb(tenant: &Tenant, arguments: &str) -> Result<String> {
    tenant.cluster.control.run(&mut command(tenant, &format!("ulb {arguments} -n {}", tenant.namespace))?)
}

pub fn ulb_json(tenant: &Tenant, arguments: &str) -> Result<Vec<Value>> {
    let printed = ulb(tenant, &format!("{arguments} -o json"))?;
    Ok(serde_json::Deserializer::from_str(&printed).into_iter().collect::<Result<_, _>>()?)
}

fn column(rows: &Value, field: &str) -> Vec<Value> {
    rows.as_array().into_iter().flatten().map(|row| row[field].clone()).collect()
}

#[test]
fn the_verbs_agree_with_real_packets_on_both_nodes() -> Result<()> {
    shared(|tenant| {
        let pods = tenant.balance_echo(2, json!({}))?;
        let clients = tenant.clients(2)?;
        for client in clients.iter() {
            let nodes =
                &ulb_json(tenant, &format!("explain echo --client {}", client.address()))?[0]["nodes"];
            let server = client.ask()?.server;
            assert_eq!(column(nodes, "backend"), [server.as_str(); 2]);
            let home = &pods.iter().find(|pod| pod.name == server).context("no such pod")?.node;
            let decisions =
                ["node1", "node2"].map(|node| if node == home { "delivered" } else { "handed_off" });
            assert_eq!(column(nodes, "decision"), decisions);
        }

        let (client, server) = (clients[0].address(), clients[0].ask()?.server);
        tenant.client.route_through(&tenant.cluster.nodes[1])?;
        clients[0].ask()?;
        let listed = Value::from(ulb_json(tenant, &format!("associations echo --client {client}"))?);
        assert_eq!(column(&listed, "backend"), [server.as_str(); 2]);
        let forgotten = ulb(tenant, &format!("forget echo --client {client}"))?;
        assert_eq!(forgotten, "node1: forgot 1 association\nnode2: forgot 1 association\n");
        assert_eq!(ulb(tenant, &format!("associations echo --client {client}"))?, "");

        let status = &ulb_json(tenant, "status echo")?[0];
        assert_eq!(column(&status["conditions"], "status"), ["True"; 4]);
        assert_eq!(column(&status["nodes"], "programmed"), [true; 2]);
        assert_eq!(status["nodes"][1]["uplinks"][0]["xdpMode"], "generic");
        assert_eq!(column(&status["backends"], "state"), ["ready"; 4]);
        assert_eq!(ulb(tenant, "status echo --node node2")?.matches("50.0%").count(), 4);
        assert!(ulb(tenant, "status echo -o yaml")?.contains("xdpMode: generic"));
        assert!(ulb(tenant, "status ecco").is_err_and(|error| error.to_string().contains("has no balancer")));

        let mut trace = command(tenant, &format!("ulb trace echo -n {}", tenant.namespace))?;
        let mut trace = tenant.cluster.control.spawn(&mut trace)?;
        ["tracing on node1", "tracing on node2"].iter().try_for_each(|text| trace.wait_for_log(text))?;
        clients[0].ask()?;
        ["delivered", "replied", &client.to_string(), &server]
            .iter()
            .try_for_each(|text| trace.wait_for_log(text))?;
        trace.stop(Signal::SIGKILL)?;
        tenant.cluster.nodes.iter().try_for_each(|node| node.host.wait_until_tracing_is_off())
    })
}

#[test]
fn doctor_works_from_the_unprivileged_pods() -> Result<()> {
    shared(|tenant| {
        // Another test's balancer may be refused on purpose, which is a fault of the agent's check.
        let run = tenant.cluster.control.output(&mut command(tenant, "ulb doctor -o json")?)?;
        let report: Value = serde_json::from_slice(&run.stdout).with_context(|| format!("{run:?}"))?;
        let findings = report["findings"].as_array().context("no findings")?;
        for check in
            ["kernel", "bpffs", "driver", "foreign-xdp", "mtu", "rp-filter", "forward-policy", "conntrack"]
        {
            let found: Vec<_> = findings.iter().filter(|finding| finding["check"] == check).collect();
            assert!(found.len() == 2 && found.iter().all(|finding| finding["level"] == "ok"), "{found:?}");
        }
        Ok(())
    })
}

#[test]
fn the_inspect_role_is_what_a_user_needs() -> Result<()> {
    shared(|tenant| {
        let (namespace, dir) = (&tenant.namespace, tenant.cluster.lab().dir());
        tenant.apply(&[tenant.balancer(json!({}))])?;
        tenant.wait_for_condition("echo", "Programmed", "True")?;
        let config = dir.join(format!("{namespace}.kubeconfig"));
        std::fs::copy(dir.join("admin.kubeconfig"), &config)?;
        let config = format!("--kubeconfig {}", config.display());
        let token = tenant.kubectl("create token default")?;
        tenant.cluster.kubectl(&format!("config {config} set-credentials user --token {token}"))?;
        tenant.cluster.kubectl(&format!(
            "config {config} set-context user --cluster lab --user user --namespace {namespace}"
        ))?;
        let as_user = |arguments: &str| {
            tenant
                .cluster
                .control
                .run(&mut command(tenant, &format!("ulb {arguments} {config} --context user"))?)
        };
        let bind = |place: &str, name: &str, role: &str| {
            tenant.cluster.kubectl(&format!(
                "-n {place} create rolebinding {name} {role} --serviceaccount {namespace}:default"
            ))
        };
        let refused = |arguments: &str, words: &[&str]| {
            wait_for(&format!("a refusal with {words:?}"), || {
                let error = as_user(arguments).err().context("it was allowed")?.to_string();
                ensure!(words.iter().all(|word| error.contains(word)), "{error}");
                Ok(())
            })
        };

        refused("status echo", &["forbidden"])?;
        bind(namespace, "view", "--clusterrole ulb-view")?;
        refused("status echo", &["ServiceNotFound", "ulb-inspect"])?;
        bind(ULB_NAMESPACE, &format!("{namespace}-view"), "--clusterrole view")?;
        refused("forget echo --client 10.0.0.1", &["node1, node2: forbidden", "ulb-inspect"])?;
        bind(ULB_NAMESPACE, namespace, "--role ulb-inspect")?;
        tenant.cluster.kubectl(&format!("-n {ULB_NAMESPACE} delete rolebinding {namespace}-view"))?;
        let explained = wait_for("access", || as_user("explain echo --client 10.0.0.1:1"))?;
        assert_eq!(explained.matches("dropped: no_backend").count(), 2, "{explained}");
        Ok(())
    })
}

#[test]
fn kubectl_completes_verbs_and_balancers() -> Result<()> {
    shared(|tenant| {
        std::os::unix::fs::symlink(
            program("kubectl-ulb")?,
            tenant.cluster.lab().dir().join("kubectl_complete-ulb"),
        )?;
        tenant.apply(&[tenant.balancer(json!({}))])?;
        for (typed, offered) in
            [("ex".into(), "explain"), (format!("explain -n {} e", tenant.namespace), "echo")]
        {
            let printed =
                tenant.cluster.control.run(&mut command(tenant, &format!("__complete ulb {typed}"))?)?;
            assert_eq!(printed.lines().next(), Some(offered));
        }
        let script = tenant.cluster.lab().dir().join("completion.bash");
        std::fs::write(&script, ulb(tenant, "completion bash")?)?;
        let typing = "source $0; COMP_WORDS=(kubectl-ulb doc); COMP_CWORD=1
            $(complete -p kubectl-ulb | grep -o '_kubectl[^ ]*') kubectl-ulb doc kubectl-ulb; echo $COMPREPLY";
        assert_eq!(
            tenant.cluster.control.run(Command::new("bash").args(["-c", typing]).arg(script))?,
            "doctor\n"
        );
        Ok(())
    })
}

#[test]
fn associations_streams_each_row_once() -> Result<()> {
    streams(1)
}

#[test]
#[ignore = "takes a minute of both cores in a debug build, and nearly fills the shared table"]
fn associations_streams_a_million_rows() -> Result<()> {
    streams(20)
}

fn streams(addresses: u8) -> Result<()> {
    const PORTS: u16 = 50_000;
    shared(|tenant| {
        // An outside server, since a pod's clients would fill the machine's conntrack table.
        let server = tenant.cluster.outside_host("sink")?;
        let _sink = server.udp_socket((Ipv4Addr::UNSPECIFIED, PORT).into())?;
        let backends = json!({"static": [{"address": server.addresses[0]}]});
        tenant.apply(&[tenant.balancer(json!({"addresses": [tenant.vips[0]], "backends": backends}))])?;
        tenant.wait_until_ready("echo")?;

        let sources: Vec<_> = (1..=addresses).map(|number| Ipv4Addr::new(100, 64, 0, number)).collect();
        tenant.client.sh("ip address add 100.64.0.0/24 dev lo")?;
        let expected = sources.len() * usize::from(PORTS);
        wait_for("every client to have an association", || {
            for source in &sources {
                tenant.client.enter(|| send_from_ports(*source, PORTS, tenant.frontends()[0]))?;
            }
            let count = ulb_json(tenant, "status echo")?[0]["backends"][0]["associations"].take();
            ensure!(count == expected, "there are {count}");
            Ok(())
        })?;

        let listed = ulb(tenant, "associations echo")?;
        let clients: Vec<_> = listed.lines().skip(1).map(|line| line.split_whitespace().nth(1)).collect();
        assert_eq!((clients.len(), BTreeSet::from_iter(&clients).len()), (expected, expected));
        Ok(())
    })
}

/// One empty datagram from each port up to `ports`, without a socket for each.
fn send_from_ports(source: Ipv4Addr, ports: u16, to: SocketAddr) -> Result<()> {
    let raw = socket(AddressFamily::Inet, SockType::Raw, SockFlag::SOCK_CLOEXEC, SockProtocol::Udp)?;
    bind(raw.as_raw_fd(), &SockaddrIn::from(SocketAddrV4::new(source, 0)))?;
    let raw = UdpSocket::from(raw);
    for port in 1..=ports {
        raw.send_to([port, to.port(), 8, 0].map(u16::to_be_bytes).as_flattened(), to)?;
    }
    Ok(())
}
