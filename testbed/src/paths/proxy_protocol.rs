//! Paths through a balancer that has `proxyProtocol: V2`.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};

use super::flow::{Flow, payload};
use super::icmp::PORT_UNREACHABLE;
use super::mtu::check_every_size;
use super::packet::{Packet, octets};

/// What starts each of the client's datagrams at the backend.
pub fn header(client: SocketAddr, vip: SocketAddr) -> Vec<u8> {
    const PADDING: [u8; 4] = [4, 0, 1, 0];
    let ports = [client.port(), vip.port()].map(u16::to_be_bytes).concat();
    let rest = [octets(client.ip()), octets(vip.ip()), ports, PADDING.into()].concat();
    let protocol = if client.is_ipv4() { 0x12 } else { 0x22 };
    [&b"\r\n\r\n\0\r\nQUIT\n"[..], &[0x21, protocol, 0, rest.len() as u8], &rest].concat()
}

pub fn what_the_header_pushes_past_the_mtu_causes_fragments_or_too_big(flow: &mut Flow) -> Result<()> {
    let (client, mtu) = (&flow.client, flow.path.mtu);
    check_every_size(client, &flow.backend, mtu + client.growth, mtu).and(client.netns.flush_path_mtus())
}

pub fn a_closed_ports_error_quotes_no_header(flow: &mut Flow) -> Result<()> {
    flow.backend.close()?;
    flow.client.socket().send(payload(101))?;
    let error = PORT_UNREACHABLE.wait_for_error(&flow.client)?;
    let quote = Packet::parse(&error.body[8..]).context("the quote is no packet")?;
    ensure!(quote.body[8..] == *payload(101), "it quotes {:?}", &quote.body[8..]);
    Ok(())
}
