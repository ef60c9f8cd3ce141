//! No packets may make a BFD session panic, spin, or send what a peer must discard.

use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use ulb_core::announce::bfd::{BfdState, ControlPacket, Session};
use ulb_core::desired::BfdTimers;

/// Each step of the input is a pause, an edit of the timers, and a packet.
pub fn packets(input: &[u8]) {
    let _ = ControlPacket::decode(input);
    let timers =
        |byte: u8| BfdTimers { interval: Duration::from_millis(50 << (byte % 8)), multiplier: 1 + byte / 8 };
    let (mut session, mut now) = (Session::new(NonZeroU32::MIN, timers(0), 0), Instant::now());
    for step in input.chunks(2 + ControlPacket::LENGTH) {
        let [pause, edit, datagram @ ..] = step else { return };
        now += Duration::from_millis(u64::from(*pause).pow(2));
        match *edit {
            0 => {}
            u8::MAX => session.close(),
            _ => session.set_timers(timers(*edit)),
        }
        if let Ok(packet) = ControlPacket::decode(datagram) {
            assert_eq!(ControlPacket::decode(&packet.encode()), Ok(packet));
            session.receive(&packet, now);
        }
        let sent: Vec<_> = std::iter::from_fn(|| session.poll(now)).take(3).collect();
        assert!(sent.len() <= 2, "more than a Final and a periodic packet: {sent:?}");
        for packet in sent {
            assert_eq!(ControlPacket::decode(&packet.encode()), Ok(packet));
            assert!(!(packet.is_poll && packet.is_final), "{packet:?}");
            assert!(packet.state == BfdState::Up || packet.desired_min_tx.as_secs() >= 1, "{packet:?}");
        }
        assert!(session.next_due().is_some_and(|due| due > now), "{session:?}");
    }
}
