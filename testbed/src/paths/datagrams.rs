//! Plain datagrams: sizes, checksums, GSO, DSCP and ECN.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};

use nix::sys::socket::{setsockopt, sockopt};

use super::flow::{Flow, IpOption, Peer, payload};
use super::packet::{Packet, set_word, word};
use super::{Netns, PORTS};

pub fn every_size_arrives_whole(flow: &mut Flow) -> Result<()> {
    let full = flow.client.max_payload(flow.path.mtu);
    // Above 1,500 bytes, only a sample of sizes and the largest ones are sent.
    let mut sizes = (0..=full).filter(|size| *size <= 1500 || size % 61 == 0 || size + 80 > full);
    sizes.try_for_each(|size| {
        flow.in_both_directions(|from, to| {
            from.socket().send(payload(size))?;
            let packets = to.expect_all(&[payload(size)]).with_context(|| format!("{size} bytes"))?;
            ensure!(packets.len() == 1, "{size} bytes came as {packets:?}");
            ensure!(word(&packets[0].body, 6) != Some(0), "{size} bytes lost their checksum");
            Ok(())
        })
    })
}

pub fn padding_is_not_payload(flow: &mut Flow) -> Result<()> {
    flow.in_both_directions(|from, to| {
        for (size, padding) in (0..18).map(|size| (size, 18 - size)).chain([(5, 1), (100, 4), (0, 900)]) {
            from.send_raw(&[from.packet(payload(size)).bytes(), vec![0xa5; padding]].concat())?;
            to.expect(payload(size)).with_context(|| format!("{size} bytes and {padding} of padding"))?;
        }
        // Conntrack finds the next packet invalid, so kube-proxy's rules may drop it.
        if matches!(to.netns, Netns::Pod(..)) {
            return Ok(());
        }
        let mut surplus = from.packet(b"short");
        surplus.body.extend([0xa5; 7]);
        from.send_raw(&surplus.bytes())?;
        to.expect(b"short").context("an IP packet that is longer than its datagram").map(drop)
    })
}

pub fn absent_and_wrong_checksums_stay_so(flow: &mut Flow) -> Result<()> {
    flow.in_both_directions(|from, to| {
        for size in [9, from.max_payload(flow.path.mtu), 3000].into_iter().filter(|_| from.is_ipv4()) {
            let mut packet = from.packet(payload(size));
            set_word(&mut packet.body, 6, 0);
            let fragments = packet.split(size as u32, if size == 3000 { 1200 } else { packet.body.len() });
            fragments.iter().try_for_each(|fragment| from.send_raw(&fragment.bytes()))?;
            to.expect(payload(size)).with_context(|| format!("{size} bytes with no checksum"))?;
        }
        let mut damaged = from.packet(b"damaged");
        damaged.body[8] ^= 1;
        from.send_raw(&damaged.bytes())?;
        from.socket().send(b"sound")?;
        // A veth may mark a wrong checksum as verified, so the socket may or may not get that datagram.
        while !to.receive()?.ends_with(b"sound") {}
        let is_repaired = |packet: &Packet| packet.payload().is_ok_and(|it| it.ends_with(&damaged.body[8..]));
        ensure!(!to.take_captured()?.iter().any(is_repaired), "a damaged datagram got a right checksum");
        while to.has_datagram() {
            to.receive()?;
        }
        Ok(())
    })
}

/// A checksum of zero must be sent as 0xFFFF. One that equals the pseudo-header's sum looks partial.
pub fn special_checksums_stay_right(flow: &mut Flow) -> Result<()> {
    flow.in_both_directions(|from, to| {
        for (when, source, destination) in
            [("sent", from.address, from.other), ("rewritten", to.other, to.address)]
        {
            let blank = Packet::udp(source, destination, &[0, 0]);
            let start = u64::from(word(&blank.body, 6).context("no checksum")?);
            for wanted in [0, 1, 0xfffe, blank.pseudo_header(blank.body.len()) % 0xffff] {
                let filler = ((start + 0xffff - wanted) % 0xffff) as u16;
                let arrived = from.deliver(to, &filler.to_be_bytes());
                let arrived = arrived.with_context(|| format!("a checksum of {wanted:#x} when {when}"))?;
                ensure!(word(&arrived.body, 6) != Some(0), "{wanted:#x} when {when} went out as zero");
            }
        }
        Ok(())
    })
}

pub fn gso_packets_arrive_as_datagrams(flow: &mut Flow) -> Result<()> {
    let full = flow.client.max_payload(flow.path.mtu);
    // Before Linux 6.11, a socket can use GSO only with checksum offload.
    let gso_packets =
        [(100, 250), (1, 9), (1200, 48000), (full, 3 * full + 1)].into_iter().filter(|_| flow.path.offload);
    for (segment, total) in gso_packets {
        // A GSO packet may be a client's first packet.
        flow.switch_to_new_client()?;
        flow.in_both_directions(|from, to| send_gso(from, to, segment, total))?;
    }
    Ok(())
}

pub fn send_gso(from: &Peer, to: &Peer, segment: usize, total: usize) -> Result<()> {
    setsockopt(from.socket(), sockopt::UdpGsoSegment, &segment.try_into()?)?;
    from.socket().send(payload(total))?;
    setsockopt(from.socket(), sockopt::UdpGsoSegment, &0)?;
    let datagrams: Vec<_> = payload(total).chunks(segment).collect();
    to.expect_all(&datagrams).with_context(|| format!("{total} bytes in segments of {segment}")).map(drop)
}

pub fn dscp_and_ecn_are_kept(flow: &mut Flow) -> Result<()> {
    flow.in_both_directions(|from, to| {
        for class in [0x01, 0x02, 0x03, 0xb8, 0x29, 0xff] {
            from.set_ip_option(IpOption::TrafficClass, &i32::from(class).to_ne_bytes())?;
            for size in [10, from.max_payload(flow.path.mtu), flow.path.mtu + 100] {
                let arrived = from.deliver(to, payload(size))?.class;
                ensure!(arrived == class, "with {size} bytes, {class:#x} became {arrived:#x}");
            }
        }
        Ok(())
    })
}

pub fn answers_come_from_the_vip_and_port_last_used(flow: &mut Flow) -> Result<()> {
    let (client, backend, [one, other]) = (flow.client.address, flow.backend.address.ip(), flow.path.vips);
    let seen_as = flow.backend.other;
    let mut turn_to = |vip, (port, backend_port): (u16, u16), speaks: bool| {
        let frontend = SocketAddr::new(vip, port);
        flow.client.bind(client, frontend)?;
        flow.backend.bind((backend, backend_port).into(), seen_as)?;
        let result =
            if speaks { flow.round_trip() } else { flow.backend.deliver(&flow.client, b"late").map(drop) };
        result.with_context(|| format!("by {frontend}"))
    };
    let [first, second, apart] = PORTS;
    for (vip, ports) in [(other, first), (one, second), (other, second), (one, first), (other, second)] {
        turn_to(vip, ports, true)?;
    }
    turn_to(one, apart, true)?;
    turn_to(other, second, false).context("after the client used another of the backend's ports")?;
    turn_to(one, apart, false)
}

pub fn a_priority_tag_names_no_vlan(flow: &mut Flow) -> Result<()> {
    flow.in_both_directions(|from, to| {
        [5, from.max_payload(flow.path.mtu)].into_iter().try_for_each(|size| {
            from.send_with_priority(&from.packet(payload(size)).bytes())?;
            to.expect(payload(size)).map(drop)
        })
    })
}
