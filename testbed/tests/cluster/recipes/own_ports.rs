//! The RTP example as it is.

use std::net::{Ipv6Addr, SocketAddr, UdpSocket};

use anyhow::{Context, Result, ensure};
use ulb_testbed::cluster::{Pod, addresses_of, shared};
use ulb_testbed::{Client, DEADLINE, recipes};

/// The second size needs fragments.
const SIZES: [usize; 2] = [200, 3000];

fn check_heard_from(socket: &UdpSocket, wanted: (usize, SocketAddr)) -> Result<()> {
    socket.set_read_timeout(Some(DEADLINE))?;
    let (length, source) = socket.recv_from(&mut [0; 4096]).with_context(|| format!("{wanted:?} is lost"))?;
    let got = (length, SocketAddr::new(source.ip().to_canonical(), source.port()));
    ensure!(got == wanted, "{wanted:?} came as {got:?}");
    Ok(())
}

#[test]
fn each_media_server_has_its_own_ports_toward_a_peer_and_toward_the_others() -> Result<()> {
    shared(|tenant| {
        recipes::deploy(tenant, "rtp.yaml")?;
        let mut pods = tenant.cluster.wait_for_pods(&tenant.namespace, "", 2)?;
        pods.sort_by_key(|pod| pod.name.clone());
        tenant.wait_until_serving("rtp", &pods)?;
        recipes::wait_for_port_owners(tenant, "rtp", 2)?;
        let open = |pod: &Pod, port: u16| {
            let bind = || Ok(UdpSocket::bind((Ipv6Addr::UNSPECIFIED, port))?);
            anyhow::Ok((port, tenant.cluster.node_of(pod)?.enter_pod(pod, bind)?))
        };
        let streams = [open(&pods[0], 10002)?, open(&pods[0], 10004)?, open(&pods[1], 11002)?];

        for (vip, source) in addresses_of(&tenant.object("rtp")?).into_iter().zip(tenant.client.addresses) {
            let peer = tenant.client.udp_socket((source, 0).into())?;
            for (pod, port) in pods.iter().zip([10999, 11000]) {
                assert_eq!(Client::connect(&tenant.client, (vip, port).into())?.server()?, pod.name);
            }
            for (size, (port, socket)) in
                SIZES.into_iter().flat_map(|size| streams.iter().map(move |it| (size, it)))
            {
                let others = streams.iter().filter(|(other, _)| other != port);
                let others = others.map(|(port, socket)| (SocketAddr::new(vip, *port), socket));
                for (address, receiver) in others.chain([(peer.local_addr()?, &peer)]) {
                    socket.send_to(&vec![0; size], address)?;
                    check_heard_from(receiver, (size, (vip, *port).into()))?;
                }
            }
        }
        Ok(())
    })
}
