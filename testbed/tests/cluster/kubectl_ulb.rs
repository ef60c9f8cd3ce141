//! `kubectl ulb`, run by kubectl itself.

mod kinds;
mod logins;
mod ports;
mod proxy;

use std::path::PathBuf;
use std::process::Command;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use ulb_testbed::cluster::{Tenant, ULB_NAMESPACE, manifests, shared};
use ulb_testbed::{Process, Signal, checkout, program, wait_for};

/// Runs `kubectl ulb trace`, which `check` must end, and sees that the kernels then stop tracing.
///
/// One at a time: for traces of two balancers a kernel traces all, and other tests' packets would use up its budget.
fn with_trace(
    tenant: &Tenant,
    arguments: &str,
    check: impl FnOnce(&mut Process) -> Result<()>,
) -> Result<()> {
    static TRACING: Mutex<()> = Mutex::new(());
    let _alone = TRACING.lock().unwrap_or_else(PoisonError::into_inner);
    let mut trace = command(tenant, &format!("ulb trace {arguments} -n {}", tenant.namespace))?;
    check(&mut tenant.cluster.control.spawn(&mut trace)?)?;
    tenant.cluster.nodes.iter().try_for_each(|node| node.host.wait_until_tracing_is_off())
}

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

/// The tenant's own copy of the administrator's kubeconfig.
pub fn edited_kubeconfig(tenant: &Tenant, edit: impl FnOnce(&mut Value)) -> Result<PathBuf> {
    let dir = tenant.cluster.lab().dir();
    let mut config: Value = serde_saphyr::from_str(&std::fs::read_to_string(dir.join("admin.kubeconfig"))?)?;
    edit(&mut config);
    let file = dir.join(format!("{}.kubeconfig", tenant.namespace));
    std::fs::write(&file, config.to_string())?;
    Ok(file)
}

pub fn ulb(tenant: &Tenant, arguments: &str) -> Result<String> {
    tenant.cluster.control.run(&mut command(tenant, &format!("ulb {arguments} -n {}", tenant.namespace))?)
}

pub fn ulb_json(tenant: &Tenant, arguments: &str) -> Result<Vec<Value>> {
    let printed = ulb(tenant, &format!("{arguments} -o json"))?;
    Ok(serde_json::Deserializer::from_str(&printed).into_iter().collect::<Result<_, _>>()?)
}

pub fn column(rows: &Value, field: &str) -> Vec<Value> {
    rows.as_array().into_iter().flatten().map(|row| row[field].clone()).collect()
}

#[test]
fn the_verbs_agree_with_real_packets_on_both_nodes() -> Result<()> {
    shared(|tenant| {
        let pods = tenant.balance_echo(2, json!({}))?;
        let clients = tenant.clients(1)?;
        let status = wait_for("a home and a standby", || {
            let status = ulb_json(tenant, "status echo")?.remove(0);
            let roles = column(&status["nodes"], "role");
            ensure!(roles == ["home", "standby"] || roles == ["standby", "home"], "{roles:?}");
            Ok(status)
        })?;
        let home = usize::from(status["nodes"][1]["role"] == "home");
        assert_eq!(status["nodes"][home]["announces"], json!(tenant.vips));
        for client in clients.iter() {
            let question = format!("explain echo --client {}", client.address());
            let explain = || anyhow::Ok(ulb_json(tenant, &question)?[0]["nodes"].take());
            let (before, server) = (explain()?, client.ask()?.server);
            assert_eq!([&before[home]["decidedBy"], &before[home]["backend"]], ["pick", &server]);
            assert_eq!(before[1 - home]["decision"], "passed_on");
            assert_eq!(before[1 - home]["home"], before[home]["node"]);

            let after = wait_for("the standby's copy", || {
                let after = explain()?;
                ensure!(column(&after, "decidedBy") == ["association"; 2], "{after}");
                Ok(after)
            })?;
            let place = &pods.iter().find(|pod| pod.name == server).context("no such pod")?.node;
            let decisions =
                ["node1", "node2"].map(|node| if node == place { "delivered" } else { "handed_off" });
            assert_eq!(column(&after, "decision"), decisions);
        }

        let (client, server) = (clients[0].address(), clients[0].ask()?.server);
        let listed = Value::from(ulb_json(tenant, &format!("associations echo --client {client}"))?);
        assert_eq!(column(&listed, "backend"), [server.as_str(); 2]);
        // The node that is asked last may have heard of it from the other.
        assert!(ulb(tenant, &format!("forget echo --client {client}"))?.contains("forgot 1 association\n"));
        assert_eq!(ulb(tenant, &format!("associations echo --client {client}"))?, "");

        assert!(column(&status["conditions"], "type").contains(&"Ready".into()));
        assert_eq!(column(&status["nodes"], "programmed"), [true; 2]);
        assert_eq!(status["nodes"][1]["uplinks"][0]["xdpMode"], "generic");
        assert_eq!(column(&status["backends"], "state"), ["ready"; 4]);
        assert_eq!(ulb(tenant, "status echo --node node2")?.matches("50.0%").count(), 4);
        assert!(ulb(tenant, "status echo -o yaml")?.contains("xdpMode: generic"));
        assert!(ulb(tenant, "status ecco").is_err_and(|error| error.to_string().contains("has no balancer")));

        with_trace(tenant, "echo", |trace| {
            ["tracing on node1", "tracing on node2"].iter().try_for_each(|text| trace.wait_for_log(text))?;
            tenant.client.route_through(&tenant.cluster.nodes[1 - home])?;
            clients[0].ask()?;
            ["passed_on", "delivered", "replied", &client.to_string(), &server]
                .iter()
                .try_for_each(|text| trace.wait_for_log(text))?;
            trace.stop(Signal::SIGKILL).map(drop)
        })
    })
}

#[test]
fn doctor_works_from_the_unprivileged_pods() -> Result<()> {
    shared(|tenant| {
        // Another test's balancer may be refused on purpose, which is a fault of the agent's check. Another's backend
        // may have a low MTU for a while.
        wait_for("the checks of the nodes to pass", || {
            let run = tenant.cluster.control.output(&mut command(tenant, "ulb doctor -o json")?)?;
            let report: Value = serde_json::from_slice(&run.stdout).with_context(|| format!("{run:?}"))?;
            let findings = report["findings"].as_array().context("no findings")?;
            for check in [
                "kernel",
                "bpffs",
                "driver",
                "foreign-xdp",
                "mtu",
                "rp-filter",
                "forward-policy",
                "conntrack",
            ] {
                let found: Vec<_> = findings.iter().filter(|finding| finding["check"] == check).collect();
                ensure!(
                    found.len() == 2 && found.iter().all(|finding| finding["level"] == "ok"),
                    "{found:?}"
                );
            }
            Ok(())
        })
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
        wait_for("access", || {
            let explained = as_user("explain echo --client 10.0.0.1:1")?;
            ensure!(explained.contains("dropped: no_backend"), "{explained}");
            Ok(())
        })
    })
}

#[test]
fn kubectl_completes_verbs_and_balancers() -> Result<()> {
    shared(|tenant| {
        std::os::unix::fs::symlink(
            program("kubectl-ulb")?,
            tenant.cluster.lab().dir().join("kubectl_complete-ulb"),
        )?;
        tenant.apply(&[tenant.balancer(json!({})), manifests::load_balancer("dns", json!({}))])?;
        let name = |start| format!("explain -n {} {start}", tenant.namespace);
        for (typed, offered) in [
            ("expl".into(), "explain"),
            (name("e"), "echo"),
            (name("s"), "service/dns"),
            (name("svc/"), "svc/dns"),
        ] {
            // Completion gives up on a slow API server.
            wait_for(&format!("{typed:?} to be completed"), || {
                let printed =
                    tenant.cluster.control.run(&mut command(tenant, &format!("__complete ulb {typed}"))?)?;
                ensure!(printed.lines().next() == Some(offered), "{printed}");
                Ok(())
            })?;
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
