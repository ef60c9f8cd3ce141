//! Media servers with their own ports, as in `deploy/examples/rtp.yaml`. Plain sockets stand in for their streams.

use std::net::{IpAddr, Ipv6Addr, SocketAddr, UdpSocket};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::wait_for_port_owners;
use crate::cluster::{Pod, Tenant, addresses_of};
use crate::{Client, DEADLINE};

/// The second size needs fragments.
const SIZES: [usize; 2] = [200, 3000];

/// Two streams on the first pod, and one on the second.
pub fn check(tenant: &Tenant) -> Result<()> {
    let mut pods = tenant.cluster.wait_for_pods(&tenant.namespace, "app=rtp", 2)?;
    pods.sort_by_key(|pod| pod.name.clone());
    tenant.cluster.wait_for_backends(&tenant.namespace, "rtp", &pods)?;
    wait_for_port_owners(tenant, "rtp", pods.len())?;
    let streams =
        [open(tenant, &pods[0], 10002)?, open(tenant, &pods[0], 10004)?, open(tenant, &pods[1], 11002)?];

    let vips = addresses_of(&tenant.object("rtp")?);
    for &vip in &vips {
        for (pod, port) in pods.iter().zip([10999, 11000]) {
            let server = Client::connect(&tenant.client, (vip, port).into())?.server()?;
            ensure!(server == pod.name || server == pod.node, "port {port} leads to {server}");
        }
        let peer =
            tenant.client.udp_socket((tenant.client.addresses[usize::from(vip.is_ipv6())], 0).into())?;
        let peer = (peer.local_addr()?, &peer);
        let streams = streams.each_ref().map(|(port, socket)| (SocketAddr::new(vip, *port), socket));
        for stream in streams {
            // With more VIPs, only the peer's packet tells which one it knows.
            if vips.len() > 2 {
                check_sent(peer, stream)?;
            }
            let mut others = streams.into_iter().filter(|other| other.0 != stream.0).chain([peer]);
            others.try_for_each(|other| check_sent(stream, other))?;
        }
    }
    Ok(())
}

/// A second balancer gives the same pods another range, on these VIPs. Its streams and the first's reach each other.
pub fn check_between_balancers(tenant: &Tenant, other_vips: [IpAddr; 2]) -> Result<()> {
    let mut other = super::balancer("rtp.yaml", "rtp")?;
    (other["metadata"]["name"], other["spec"]["addresses"]) = (json!("other"), json!(other_vips));
    other["spec"]["ports"] = json!([{"port": 20000, "endPort": 21999, "portsPerBackend": 1000}]);
    tenant.apply(&[other])?;
    let mut pods = tenant.cluster.wait_for_pods(&tenant.namespace, "app=rtp", 2)?;
    pods.sort_by_key(|pod| pod.name.clone());
    for balancer in ["rtp", "other"] {
        tenant.wait_until_serving(balancer, &pods)?;
        wait_for_port_owners(tenant, balancer, pods.len())?;
    }
    let (own_port, own) = open(tenant, &pods[0], 10006)?;
    for (port, socket) in [open(tenant, &pods[0], 20002)?, open(tenant, &pods[1], 21002)?] {
        for (vip, other_vip) in addresses_of(&tenant.object("rtp")?).into_iter().zip(other_vips) {
            let ends = [(SocketAddr::new(vip, own_port), &own), (SocketAddr::new(other_vip, port), &socket)];
            check_sent(ends[0], ends[1])?;
            check_sent(ends[1], ends[0])?;
        }
    }
    Ok(())
}

fn open(tenant: &Tenant, pod: &Pod, port: u16) -> Result<(u16, UdpSocket)> {
    let (node, bind) = (tenant.cluster.node_of(pod)?, || Ok(UdpSocket::bind((Ipv6Addr::UNSPECIFIED, port))?));
    Ok((port, if pod.host_network_port.is_some() { node.enter(bind)? } else { node.enter_pod(pod, bind)? }))
}

/// Each end is a socket, and the address that the other knows it by.
fn check_sent(
    (from, sender): (SocketAddr, &UdpSocket),
    (to, receiver): (SocketAddr, &UdpSocket),
) -> Result<()> {
    receiver.set_read_timeout(Some(DEADLINE))?;
    for size in SIZES {
        let sent = format!("{size} bytes from {from} to {to}");
        sender.send_to(&vec![0; size], to)?;
        let (length, source) =
            receiver.recv_from(&mut [0; 4096]).with_context(|| format!("{sent} are lost"))?;
        let source = SocketAddr::new(source.ip().to_canonical(), source.port());
        ensure!((length, source) == (size, from), "{sent} came as {length} from {source}");
    }
    Ok(())
}
