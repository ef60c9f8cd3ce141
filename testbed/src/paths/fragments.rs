//! Fragmented datagrams.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, ensure};

use super::flow::{Flow, Peer, payload};
use super::packet::Packet;
use crate::{ANSWER_TIMEOUT, Answer, Client};

const LARGEST: usize = 65507;

pub fn new_id() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(1000);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

fn fragments_of(from: &Peer, size: usize, each: usize) -> Vec<Packet> {
    from.packet(payload(size)).split(new_id(), each)
}

fn send(from: &Peer, fragments: &[Packet]) -> Result<()> {
    fragments.iter().try_for_each(|fragment| from.send_raw(&fragment.bytes()))
}

pub fn a_kernels_fragments_arrive_whole(flow: &mut Flow) -> Result<()> {
    let full = flow.client.max_payload(flow.path.mtu);
    for size in [full + 1, 2 * full, 2 * full + 9, 20000, LARGEST] {
        flow.switch_to_new_client()?;
        flow.in_both_directions(|from, to| from.deliver(to, payload(size)).map(drop))?;
    }
    Ok(())
}

/// Nothing lies between a sender's kernel, which sends its fragments in order, and the node's uplink.
fn may_be_reordered(from: &Peer) -> bool {
    !from.netns.is_unhooked()
}

type Permutation = (&'static str, fn(&mut [Packet]));

const PERMUTATIONS: [Permutation; 4] = [
    ("in order", |_| {}),
    ("backwards", <[_]>::reverse),
    ("the first one last", |fragments| fragments.rotate_left(1)),
    ("shuffled", |fragments| {
        fragments.sort_by_key(|it| {
            it.fragment.map(|fragment| (fragment.offset as u32 + 1).wrapping_mul(0x9e37_79b1))
        });
    }),
];

pub fn fragments_arrive_in_any_order(flow: &mut Flow) -> Result<()> {
    // Tests may share a node, and two of these datagrams nearly fill its ring of early fragments.
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    // A first fragment may hold only the UDP header, and IPv6 allows a datagram of one fragment.
    for (size, each) in [(3000, 1232), (LARGEST - flow.client.growth, 1232), (30, 8), (30, 1232)] {
        for (name, reorder) in PERMUTATIONS {
            flow.switch_to_new_client()?;
            flow.in_both_directions(|from, to| {
                let mut fragments = fragments_of(from, size, each);
                if may_be_reordered(from) {
                    reorder(&mut fragments);
                }
                let _alone = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
                send(from, &fragments)?;
                to.expect(payload(size)).map(drop)
            })
            .with_context(|| format!("{size} bytes in fragments of {each}, {name}"))?;
        }
    }
    Ok(())
}

pub fn interleaved_fragments_arrive(flow: &mut Flow) -> Result<()> {
    let sizes = [2500, 2600, 2700, 2800];
    flow.in_both_directions(|from, to| {
        let datagrams = sizes.map(|size| fragments_of(from, size, 1232));
        for round in 0..3 {
            for (index, fragments) in datagrams.iter().enumerate() {
                from.send_raw(&fragments[(round + index * usize::from(may_be_reordered(from))) % 3].bytes())?;
            }
        }
        to.expect_all(&sizes.map(payload)).map(drop)
    })
}

pub fn orphan_fragments_do_not_crowd_out_a_datagram(flow: &mut Flow) -> Result<()> {
    let mut orphan = fragments_of(&flow.client, 16, 8).remove(1);
    // The orphans have another source, because each kernel limits one sender's unordered fragments.
    orphan.source = flow.path.vips[1];
    for id in 0..10000 {
        orphan.fragment.iter_mut().for_each(|fragment| fragment.id = 30000 + id);
        flow.client.send_raw(&orphan.bytes())?;
    }
    flow.round_trip()?;
    flow.in_both_directions(|from, to| {
        send(from, &fragments_of(from, 5000, 1232))?;
        to.expect(payload(5000)).map(drop)
    })
}

/// Checks that each client's fragments reach its own echo backend, and that the fragmented answer returns.
pub fn check_large_datagrams(clients: &[Client]) -> Result<()> {
    let text = "large".repeat(1000);
    for client in clients {
        let server = client.ask()?.server;

        client.socket().send(text.as_bytes())?;
        let answer =
            client.receive(ANSWER_TIMEOUT)?.with_context(|| format!("no answer to {}", client.address()))?;
        let expected = Answer { server, seen_as: client.address(), text: text.clone() };
        let answer = Answer::parse(&answer)?;
        ensure!(answer == expected, "{} saw {}, and not {}", answer.server, answer.seen_as, expected.server);
    }
    Ok(())
}
