//! What a remote may do that ulb itself never does. The simulation has the rest.

use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use super::*;
use crate::desired::BfdTimers;

const OURS: u32 = 9;
/// Up, 3 times 100 ms, from discriminator 7 to ours.
const UP: [u8; 24] =
    [0x20, 0xc0, 3, 24, 0, 0, 0, 7, 0, 0, 0, 9, 0, 1, 0x86, 0xa0, 0, 1, 0x86, 0xa0, 0, 0, 0, 0];

fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

fn up() -> ControlPacket {
    ControlPacket::decode(&UP).unwrap()
}

fn timers(milliseconds: u64, multiplier: u8) -> BfdTimers {
    BfdTimers { interval: ms(milliseconds), multiplier }
}

struct Rig {
    session: Session,
    now: Instant,
}

impl Rig {
    fn new(multiplier: u8) -> Self {
        let session = Session::new(NonZeroU32::new(OURS).unwrap(), timers(100, multiplier), 1);
        Self { session, now: Instant::now() }
    }

    fn up(multiplier: u8) -> Self {
        let mut rig = Self::new(multiplier);
        rig.hear(ControlPacket { state: BfdState::Init, ..up() });
        rig.hear(ControlPacket { is_final: true, ..up() });
        rig.hear(up());
        rig
    }

    fn hear(&mut self, packet: ControlPacket) -> Vec<ControlPacket> {
        self.session.receive(&packet, self.now);
        std::iter::from_fn(|| self.session.poll(self.now)).collect()
    }

    /// Each packet sent, with its millisecond, while the remote repeats `heard` or is silent.
    fn run(&mut self, milliseconds: u64, heard: Option<ControlPacket>) -> Vec<(u64, ControlPacket)> {
        let step = |at| {
            self.now += ms(1);
            heard.iter().for_each(|packet| self.session.receive(packet, self.now));
            Some((at, self.session.poll(self.now)?))
        };
        (1..=milliseconds).filter_map(step).collect()
    }

    /// The shortest and the longest time between packets.
    fn gaps(&mut self, milliseconds: u64, heard: Option<ControlPacket>) -> (u64, u64) {
        let sent = self.run(milliseconds, heard);
        let gaps = || sent.windows(2).map(|pair| pair[1].0 - pair[0].0);
        (gaps().min().unwrap(), gaps().max().unwrap())
    }
}

#[test]
fn a_packet_has_the_layout_of_the_rfc() {
    let packet = up();
    assert_eq!((packet.state, packet.my_discriminator, packet.your_discriminator), (BfdState::Up, 7, OURS));
    assert_eq!((packet.desired_min_tx, packet.required_min_rx), (ms(100), ms(100)));
    assert_eq!(packet.encode(), UP);
    let mut rig = Rig::new(3);
    assert_eq!(rig.hear(ControlPacket { state: BfdState::Init, ..up() })[0].encode()[..2], [0x20, 0xe8]);
    rig.session.close();
    assert_eq!(rig.session.poll(rig.now).unwrap().encode()[..2], [0x27, 0x08]);
}

#[test]
fn each_fault_that_the_rfc_names_discards_a_packet() {
    for (offset, byte, fault) in [
        (0, 0x00, Discard::Version),
        (1, 0xc1, Discard::Multipoint),
        (1, 0xc4, Discard::Authentication),
        (2, 0, Discard::Multiplier),
        (3, 23, Discard::Length),
        (3, 25, Discard::Length),
        (7, 0, Discard::Discriminator),
        (11, 0, Discard::Discriminator),
    ] {
        let mut bytes = UP;
        bytes[offset] = byte;
        assert_eq!(ControlPacket::decode(&bytes), Err(fault), "{byte} at {offset}");
    }
    assert_eq!(ControlPacket::decode(&UP[..23]), Err(Discard::Length));
    assert_eq!(ControlPacket::decode(&[&UP[..], &[0; 8]].concat()), Ok(up()));
}

#[test]
fn a_packet_for_another_session_changes_nothing() {
    let mut rig = Rig::up(3);
    rig.hear(ControlPacket { state: BfdState::Down, your_discriminator: OURS + 1, ..up() });
    assert_eq!(rig.session.state(), BfdState::Up);
}

#[test]
fn packets_are_jittered_and_follow_the_slower_side() {
    assert_eq!(Rig::new(3).gaps(300_000, None), (750, 1000));
    assert_eq!(Rig::up(3).gaps(30_000, Some(up())), (75, 100));
    assert_eq!(Rig::up(1).gaps(30_000, Some(up())), (75, 90));
    assert_eq!(Rig::up(3).gaps(60_000, Some(ControlPacket { required_min_rx: ms(200), ..up() })), (150, 200));
}

#[test]
fn silence_for_the_remotes_multiplier_is_a_failure_and_forgets_the_remote() {
    let mut rig = Rig::up(3);
    rig.hear(ControlPacket { detect_multiplier: 5, desired_min_tx: ms(120), ..up() });
    let sent = rig.run(700, None);
    let (at, down) = sent.iter().find(|(_, packet)| packet.state == BfdState::Down).unwrap();
    assert_eq!((*at, down.diagnostic, down.your_discriminator), (600, Diagnostic::DETECTION_TIME_EXPIRED, 0));
    assert_eq!((rig.session.failures(), rig.session.why_not_up()), (1, Some(NotUp::Silence)));
}

#[test]
fn a_slower_interval_waits_for_the_final_and_so_does_a_shorter_detection_time() {
    let mut rig = Rig::up(3);
    rig.session.set_timers(timers(400, 3));
    assert!(rig.run(1000, Some(up())).iter().all(|(_, it)| it.is_poll && it.desired_min_tx == ms(400)));
    assert!(rig.gaps(2000, Some(up())).1 <= 100);
    rig.hear(ControlPacket { is_final: true, ..up() });
    assert!(rig.gaps(2000, Some(up())).0 >= 300);

    rig.session.set_timers(timers(100, 3));
    rig.run(1100, None);
    assert_eq!(rig.session.state(), BfdState::Up);
    rig.hear(ControlPacket { is_final: true, ..up() });
    rig.run(300, None);
    assert_eq!(rig.session.state(), BfdState::Down);
}

#[test]
fn a_remote_that_wants_no_periodic_packets_gets_only_finals_until_it_falls_silent() {
    for quiet in [ControlPacket { demand: true, ..up() }, ControlPacket { required_min_rx: ms(0), ..up() }] {
        let mut rig = Rig::up(3);
        assert_eq!(rig.run(2000, Some(quiet)), []);
        let answers = rig.hear(ControlPacket { is_poll: true, ..quiet });
        assert!(matches!(answers[..], [ControlPacket { is_final: true, is_poll: false, .. }]), "{answers:?}");

        rig.session.set_timers(timers(200, 3));
        assert_eq!(rig.run(1000, Some(quiet)).is_empty(), !quiet.demand, "only demand mode allows Polls");
        assert!(rig.run(5000, None).len() >= 4);
    }
}
