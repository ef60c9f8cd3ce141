//! Paths whose MTU is lower than that of the sender's interface.

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;

use super::flow::{Flow, Peer, payload, timeout};
use super::fragments::new_id;
use super::icmp::{TOO_BIG, router};
use super::packet::{Packet, word};
use crate::wait_for_within;

const LOW_MTU: usize = 1300;

fn ensure_within(packets: &[Packet], mtu: usize) -> Result<()> {
    ensure!(packets.iter().all(|packet| packet.bytes().len() <= mtu), "{packets:?} exceed {mtu} bytes");
    Ok(())
}

pub fn too_big_about_a_reply_reaches_the_backend(flow: &mut Flow) -> Result<()> {
    let (client, backend) = (&flow.client, &flow.backend);
    let full = payload(client.max_payload(flow.path.mtu));
    let discover = || {
        let reply = backend.deliver(client, full)?.bytes();
        client.send_raw(
            &TOO_BIG.message(router(client), client.other.ip(), LOW_MTU as u32, &reply[..520]).bytes(),
        )?;
        TOO_BIG.wait_for_error(backend)?;
        let heard = backend.receive().map_err(|error| error.raw_os_error());
        ensure!(heard == Err(Some(Errno::EMSGSIZE as i32)), "the backend's socket heard {heard:?}");
        backend.socket().send(full)?;
        ensure_within(&client.expect_all(&[full])?, LOW_MTU)
    };
    discover().and(backend.netns.flush_path_mtus())
}

pub fn a_low_route_mtu_causes_fragments_or_too_big(flow: &mut Flow) -> Result<()> {
    let (node, mtu) = (flow.path.backend_node, flow.path.mtu);
    flow.in_both_directions(|from, to| {
        // The new route goes ahead of one that the node may have for just this address.
        let (address, metric) = (to.address.ip(), u8::from(!to.is_ipv4()));
        node.sh(&format!(
            "hop=$(ip route get {address} | grep -oE '(via|dev) [^ ]+')
             ip route prepend {address} $hop metric {metric} mtu lock {LOW_MTU}"
        ))?;
        // The agent learns of the route a moment later.
        let passed = wait_for_within(10 * timeout(), "the route's MTU to be used", || {
            check_delivery(from, to, from.max_payload(mtu), LOW_MTU)
        });
        let passed = passed.and_then(|()| check_every_size(from, to, mtu, LOW_MTU));
        node.sh(&format!("ip route del {address}"))?;
        from.netns.flush_path_mtus()?;
        passed?;
        let arrives_whole = || {
            from.socket().send(payload(from.max_payload(mtu)))?;
            ensure!(to.expect_all(&[payload(from.max_payload(mtu))])?.len() == 1, "it is still fragmented");
            Ok(())
        };
        wait_for_within(10 * timeout(), "the route's MTU to be lifted", || {
            from.netns.flush_path_mtus()?;
            check_delivery(from, to, from.max_payload(mtu), mtu).and_then(|()| arrives_whole())
        })?;
        arrives_whole()
    })
}

pub fn a_low_backend_mtu_causes_fragments_or_too_big(flow: &mut Flow) -> Result<()> {
    check_every_size(&flow.client, &flow.backend, 1500, flow.path.mtu)
        .and(flow.client.netns.flush_path_mtus())
}

pub fn check_every_size(from: &Peer, to: &Peer, link_mtu: usize, path_mtu: usize) -> Result<()> {
    for size in
        [from.max_payload(path_mtu), from.max_payload(path_mtu) + 1, from.max_payload(link_mtu), 3 * link_mtu]
    {
        from.netns.flush_path_mtus()?;
        check_delivery(from, to, size, path_mtu).with_context(|| format!("{size} bytes"))?;
    }
    if from.is_ipv4() {
        let full = payload(from.max_payload(link_mtu));
        from.send_raw(&from.packet(full).bytes())?;
        ensure_within(&to.expect_all(&[full]).context("with DF clear")?, path_mtu)?;
    }
    from.netns.flush_path_mtus()?;
    check_long_later_fragment(from, to, link_mtu)
}

/// The first fragment fits anywhere, and only the second is as long as `mtu` allows.
pub fn check_long_later_fragment(from: &Peer, to: &Peer, mtu: usize) -> Result<()> {
    let whole = payload(from.max_payload(mtu) & !7);
    let send =
        || from.packet(whole).split_once(new_id(), 8).iter().try_for_each(|it| from.send_raw(&it.bytes()));
    // A kernel on the path may reassemble the datagram, and then sends a "too big" about it.
    if gets_icmp_error(from, to, send).context("with a long later fragment")? {
        TOO_BIG.wait_for_error(from)?;
        return to.take_captured().map(drop);
    }
    to.expect(whole).map(drop)
}

/// Whether the sender's socket gets an error about what `send` sends. If not, a datagram has arrived.
pub fn gets_icmp_error(from: &Peer, to: &Peer, send: impl FnOnce() -> Result<()>) -> Result<bool> {
    from.take_captured()?;
    from.socket().take_error()?;
    send()?;
    let got_error = wait_for_within(timeout(), "the datagram, or an error about it", || {
        if from.socket().take_error()?.is_some() {
            return Ok(true);
        }
        ensure!(to.has_datagram(), "it was lost in silence");
        Ok(false)
    });
    got_error.with_context(|| format!("the sender saw {:?}", from.take_captured()))
}

/// The datagram arrives in packets that fit, at once or after one "too big".
fn check_delivery(from: &Peer, to: &Peer, size: usize, mtu: usize) -> Result<()> {
    if gets_icmp_error(from, to, || Ok(from.socket().send(payload(size)).map(drop)?))? {
        let error = TOO_BIG.wait_for_error(from)?;
        let room = mtu - from.growth;
        ensure!(word(&error.body, 6) == Some(room as u16), "{error:?} names another MTU than {room}");
        to.take_captured()?;
        // Each fragment may bring an error of its own, which fails the next send.
        wait_for_within(timeout(), "the errors to end", || Ok(from.socket().send(payload(size))?))?;
    }
    ensure_within(&to.expect_all(&[payload(size)])?, mtu)
}
