//! `make demo`: balances clients over pods, by a Service and then by a `UdpBalancer`, and checks that they keep
//! their pods.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use ulb_testbed::Clients;
use ulb_testbed::cluster::{Addresses, Cluster, ExpectedHomes, Outside, Pod, addresses_of};

use crate::setup::{self, Options, step};

const PORT: u16 = 5683;
const CLIENTS_PER_FAMILY: usize = 100;
/// How many of each family's clients are listed one by one.
const SHOWN: usize = 6;

pub fn run(options: &Options) -> Result<()> {
    let cluster = setup::start(options)?;
    let client = setup::client_on_segment(&cluster)?;
    balance(&cluster, &client).inspect_err(|_| eprintln!("{}", cluster.ulb_logs()))?;
    step("Removing the cluster");
    drop((client, cluster));
    step("The demo passed");
    Ok(())
}

fn balance(cluster: &Cluster, host: &Outside) -> Result<()> {
    let vips = apply(cluster, "service.yaml", "service")?;
    println!("{}", cluster.kubectl("get addresspools")?);

    let [v4, v6] = vips.map(|vip| SocketAddr::new(vip, PORT));
    step(&format!("Sending from {CLIENTS_PER_FAMILY} clients each to {v4} and {v6}, through node1"));
    let clients: Clients = (Clients::connect(host, v4, CLIENTS_PER_FAMILY)?.into_iter())
        .chain(Clients::connect(host, v6, CLIENTS_PER_FAMILY)?)
        .collect();
    let pods = cluster.wait_for_pods("default", "app=echo", 4)?;
    cluster.wait_for_backends("default", "service/echo", &pods)?;
    cluster.wait_for_homes(&vips, ExpectedHomes::Announcer)?;
    let before = clients.servers()?;
    show_shares(&pods, &before);
    ensure!(Clients::shares(&before).len() == pods.len(), "a pod has no clients");
    step("Every pod saw its clients' own addresses, and every answer came from the VIP");

    let last = cluster.nodes.last().context("no node")?;
    step(&format!("Sending from the same clients through {}", last.name()));
    host.route_through(last)?;
    ensure!(clients.servers()? == before, "a client changed pods along with its node");
    host.route_through(&cluster.nodes[0])?;
    step("Every client reached the same pod");

    step("A UdpBalancer takes over the Service's port, to give new clients to each pod in turn");
    apply(cluster, "service-options.yaml", "udpbalancer")?;
    cluster.wait_for_backends("default", "echo", &pods)?;
    cluster.wait_for_homes(&vips, ExpectedHomes::Announcer)?;
    ensure!(clients.servers_in_random_order()? == before, "a client changed pods in the take-over");
    step(&format!("Every client kept its pod. Sending from {CLIENTS_PER_FAMILY} new ones"));
    let in_turn = Clients::connect(host, v4, CLIENTS_PER_FAMILY)?.servers()?;
    show_shares(&pods, &in_turn);
    ensure!(Clients::shares(&in_turn).len() == pods.len(), "a pod has no new clients");

    step("kubectl scale deployment/echo --replicas 2");
    cluster.kubectl("scale deployment/echo --replicas 2")?;
    let pods = cluster.wait_for_pods("default", "app=echo", 2)?;
    let remains = |name: &String| pods.iter().any(|pod| pod.name == *name);
    cluster.wait_for_backends("default", "echo", &pods)?;
    let after = clients.servers()?;
    ensure!(after.iter().all(remains), "a pod that is gone has answered");
    show_shares(&pods, &after);
    show_moves(&clients, &before, &after);

    let kept: Vec<_> = before.iter().zip(&after).filter(|(before, _)| remains(before)).collect();
    ensure!(kept.iter().all(|(before, after)| before == after), "a client of a remaining pod moved");
    let moved = clients.len() - kept.len();
    step(&format!("{} clients kept their pods; the {moved} whose pods went away got new ones", kept.len()));
    Ok(())
}

/// Applies an example, waits for its resource `echo` of this kind, and returns that one's addresses.
fn apply(cluster: &Cluster, example: &str, kind: &str) -> Result<Addresses> {
    step(&format!("kubectl apply -f deploy/examples/{example}"));
    setup::apply_example(cluster, example)?;
    step(&format!("kubectl wait --for=condition=Ready {kind}/echo"));
    cluster.kubectl(&format!("wait --for=condition=Ready {kind}/echo --timeout 90s"))?;
    println!("\n{}", cluster.kubectl(&format!("get {kind} echo"))?);
    let object = serde_json::from_str(&cluster.kubectl(&format!("get {kind} echo --output json"))?)?;
    addresses_of(&object).as_slice().try_into().context("it lacks an address of each family")
}

fn show_shares(pods: &[Pod], servers: &[String]) {
    let shares = Clients::shares(servers);
    println!("\n{:<24} {:<8} CLIENTS", "POD", "NODE");
    for pod in pods {
        println!("{:<24} {:<8} {}", pod.name, pod.node, shares.get(pod.name.as_str()).unwrap_or(&0));
    }
    println!();
}

fn show_moves(clients: &Clients, before: &[String], after: &[String]) {
    println!("{:<24} {:<24} AFTER", "CLIENT", "BEFORE");
    for index in (0..clients.len()).filter(|index| index % CLIENTS_PER_FAMILY < SHOWN) {
        let note = if before[index] == after[index] { "" } else { "  moved" };
        println!("{:<24} {:<24} {}{note}", clients[index].address(), before[index], after[index]);
    }
    println!("... and {} more\n", clients.len() - 2 * SHOWN);
}
