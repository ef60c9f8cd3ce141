//! Headers that are longer than usual, or wrong.

use anyhow::{Context, Result, ensure};

use super::flow::{Flow, IpOption, Peer, payload};
use super::packet::{
    DESTINATION_OPTIONS, Fragment, HOP_BY_HOP, Packet, ROUTING, set_ipv4_checksum, set_word,
};

const NO_OPERATION: u8 = 1;

/// The content of an options header of `length` bytes: one experimental option, which receivers skip.
fn options(length: u8) -> Vec<u8> {
    [vec![0x1e, length - 4], vec![0x5a; usize::from(length) - 4]].concat()
}

fn extensions(peer: &Peer) -> Vec<Vec<(u8, Vec<u8>)>> {
    if peer.is_ipv4() {
        let router_alert = vec![0x94, 4, 0, 0];
        return [vec![NO_OPERATION; 4], router_alert, vec![NO_OPERATION; 40]].map(|it| vec![(0, it)]).into();
    }
    let (hop, end) = ((HOP_BY_HOP, options(8)), |length| (DESTINATION_OPTIONS, options(length)));
    // The routing header has an experimental type, with no segment left.
    let routing = (ROUTING, vec![253, 0, 0, 0, 0, 0]);
    vec![vec![hop.clone()], vec![end(8)], vec![end(248)], vec![hop, end(16), routing, end(8)]]
}

pub fn options_and_extension_headers_are_forwarded(flow: &mut Flow) -> Result<()> {
    for (id, extensions) in (1..).zip(extensions(&flow.client)) {
        flow.switch_to_new_client()?;
        let shape: Vec<_> = extensions.iter().map(|(kind, content)| (*kind, content.len())).collect();
        flow.in_both_directions(|from, to| {
            let packet = |size| Packet { extensions: extensions.clone(), ..from.packet(payload(size)) };
            for size in [0, 21, flow.path.mtu - from.growth - packet(0).bytes().len()] {
                from.send_raw(&packet(size).bytes())?;
                let arrived = to.expect(payload(size)).with_context(|| format!("{size} bytes"))?;
                ensure!(arrived.extensions == extensions, "they became {:?}", arrived.extensions);
            }
            // A last header of destination options belongs behind the fragment header.
            if extensions.last().is_some_and(|(kind, _)| *kind != DESTINATION_OPTIONS) {
                packet(2500)
                    .split(id, 1000)
                    .iter()
                    .try_for_each(|fragment| from.send_raw(&fragment.bytes()))?;
                to.expect(payload(2500)).context("in fragments")?;
            }
            Ok(())
        })
        .with_context(|| format!("the kinds and lengths {shape:?}"))?;
    }
    Ok(())
}

pub fn a_sockets_options_are_forwarded(flow: &mut Flow) -> Result<()> {
    flow.in_both_directions(|from, to| {
        let value = if from.is_ipv4() { vec![NO_OPERATION; 8] } else { [vec![0, 0], options(8)].concat() };
        from.set_ip_option(IpOption::HeaderOptions, &value)?;
        ensure!(from.deliver(to, payload(33))?.extensions.len() == 1, "they are gone");
        // In IPv6 the options now lie in the first fragment, ahead of the UDP header.
        let large = payload(flow.path.mtu * 2);
        from.socket().send(large)?;
        ensure!(to.receive().context("in fragments")? == large, "the fragments' payload changed");
        to.take_captured().map(drop)
    })
}

/// A name, and a function that corrupts a packet with 20 bytes of payload, given the length of its IP header.
type Damage = (&'static str, fn(&mut Vec<u8>, usize));

const DAMAGES: [Damage; 8] = [
    ("a frame that ends in the IP header", |packet, ip| packet.truncate(ip - 3)),
    ("a frame that ends in the UDP header", |packet, ip| packet.truncate(ip + 5)),
    ("a frame that ends in the payload", |packet, ip| packet.truncate(ip + 15)),
    ("a UDP length past the packet", |packet, ip| set_word(packet, ip + 4, 29)),
    ("a UDP length of 7", |packet, ip| set_word(packet, ip + 4, 7)),
    ("an IP length that ends in the UDP header", |packet, ip| match ip {
        20 => set_word(packet, 2, 24),
        _ => set_word(packet, 4, 4),
    }),
    ("another IP version", |packet, _| packet[0] ^= 0x20),
    ("a header that is too short, or runs past the packet", |packet, ip| match ip {
        20 => packet[0] = 0x44,
        _ => (packet[6], packet[41]) = (DESTINATION_OPTIONS, 200),
    }),
];

pub fn malformed_packets_make_no_association(flow: &mut Flow) -> Result<()> {
    let is_ipv4 = flow.client.is_ipv4();
    let mut associates = |corrupt: &dyn Fn(Packet) -> Vec<u8>| {
        flow.switch_to_new_client()?;
        flow.client.send_raw(&corrupt(flow.client.packet(payload(20))))?;
        is_associated(flow)
    };
    ensure!(associates(&|packet| packet.bytes())?, "a sound packet made no association");
    for (name, damage) in DAMAGES {
        let corrupt = |packet: Packet| {
            let mut bytes = packet.bytes();
            damage(&mut bytes, if is_ipv4 { 20 } else { 40 });
            if is_ipv4 {
                set_ipv4_checksum(&mut bytes);
            }
            bytes
        };
        ensure!(!associates(&corrupt).context(name)?, "{name} made an association");
    }
    let tiny_first_fragment = |mut packet: Packet| {
        packet.body.truncate(4);
        Packet { fragment: Some(Fragment { id: 77, offset: 0, more: true }), ..packet }.bytes()
    };
    ensure!(
        !associates(&tiny_first_fragment)?,
        "a first fragment with half a UDP header made an association"
    );
    let wrong_ip_checksum = |packet: Packet| {
        let mut bytes = packet.bytes();
        bytes[10] ^= 1;
        bytes
    };
    ensure!(!is_ipv4 || !associates(&wrong_ip_checksum)?, "a wrong IP checksum made an association");
    Ok(())
}

/// A backend's packet gets reverse NAT only if its client has an association.
fn is_associated(flow: &mut Flow) -> Result<bool> {
    let (suspect, vip) = (flow.client.address, flow.client.other);
    // A later client's exchange shows that the earlier packet has been processed.
    flow.switch_to_new_client()?;
    let settle = |flow: &Flow| {
        flow.client.socket().send(b"settle")?;
        flow.backend.receive()?;
        flow.backend.socket().send(b"settle")?;
        anyhow::Ok(flow.client.receive()?)
    };
    settle(flow)?;
    flow.backend.socket().send_to(b"probe", suspect)?;
    settle(flow)?;
    Ok(flow.client.take_captured()?.iter().any(|packet| packet.endpoints() == Some((vip, suspect))))
}
