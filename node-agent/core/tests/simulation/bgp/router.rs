//! A model router. It reads messages without the speaker's code, and helps with graceful restart (RFC 4724).

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use bytes::Buf;
use ulb_core::desired::PathAttributes;

pub const ASN: u32 = 64512;
const OPEN: u8 = 1;
const UPDATE: u8 = 2;
const NOTIFICATION: u8 = 3;
const KEEPALIVE: u8 = 4;
const ROUTE_REFRESH: u8 = 5;

#[derive(Default)]
pub struct Router {
    pub table: BTreeMap<IpAddr, PathAttributes>,
    pub stale: BTreeSet<IpAddr>,
    /// The codes that the speaker has sent.
    pub notifications: Vec<[u8; 2]>,
    pub routes_heard: usize,
    /// When each of the speaker's keepalives came.
    pub keepalives: Vec<Instant>,
    /// The R bit of the latest OPEN.
    pub has_seen_restart: bool,
    pub offers_no_hold_time: bool,
    /// It answers an OPEN with Bad Peer AS.
    pub rejects: bool,
    /// For the speaker.
    pub output: Vec<u8>,
    input: Vec<u8>,
    next_keepalive: Option<Instant>,
    restart_time: Duration,
    stale_until: Option<Instant>,
}

impl Router {
    fn send(&mut self, kind: u8, body: &[u8]) {
        self.output
            .extend([&[0xff; 16][..], &(19 + body.len() as u16).to_be_bytes(), &[kind], body].concat());
    }

    pub fn request_refresh(&mut self) {
        if self.next_keepalive.is_some() {
            [1, 2].into_iter().for_each(|afi| self.send(ROUTE_REFRESH, &[0, afi, 0, 1]));
        }
    }

    pub fn connection_ends(&mut self, now: Instant) {
        (self.input, self.output) = Default::default();
        if self.next_keepalive.take().is_some() {
            self.stale = self.table.keys().copied().collect();
            self.stale_until = Some(now + self.restart_time);
        }
    }

    pub fn tick(&mut self, now: Instant) {
        if self.stale_until.take_if(|until| *until <= now).is_some() {
            self.drop_stale(|_| true);
        }
        if self.next_keepalive.is_some_and(|due| due <= now) {
            self.next_keepalive = Some(now + Duration::from_secs(1));
            self.send(KEEPALIVE, &[]);
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.next_keepalive.into_iter().chain(self.stale_until).min()
    }

    fn drop_stale(&mut self, is_meant: impl Fn(&IpAddr) -> bool) {
        self.stale.extract_if(.., is_meant).for_each(|address| _ = self.table.remove(&address));
    }

    pub fn receive(&mut self, bytes: &[u8], now: Instant) {
        self.input.extend(bytes);
        while let Some(header) = self.input.get(..19) {
            let (length, kind) = (usize::from((&header[16..]).get_u16()), header[18]);
            assert!(header[..16] == [0xff; 16] && (19..=4096).contains(&length), "{header:?}");
            if self.input.len() < length {
                return;
            }
            let body: Vec<_> = self.input.drain(..length).skip(19).collect();
            match kind {
                OPEN if self.rejects => self.send(NOTIFICATION, &[2, 2]),
                OPEN => self.open(&body, now),
                UPDATE => self.update(&body),
                NOTIFICATION => {
                    self.notifications.push([body[0], body[1]]);
                    (self.table, self.stale) = Default::default();
                }
                KEEPALIVE => self.keepalives.push(now),
                _ => panic!("a message of type {kind}"),
            }
        }
    }

    fn open(&mut self, body: &[u8], now: Instant) {
        let (mut capabilities, mut has_kept_forwarding) = (&body[12..], false);
        self.restart_time = Duration::ZERO;
        while !capabilities.is_empty() {
            let (code, mut value) = (capabilities.get_u8(), sized(&mut capabilities, 1));
            if code == 64 {
                let flags_and_time = value.get_u16();
                self.has_seen_restart = flags_and_time & 0x8000 != 0;
                self.restart_time = Duration::from_secs((flags_and_time & 0xfff).into());
                has_kept_forwarding = value.chunks(4).all(|family| family[3] & 0x80 != 0);
            }
        }
        self.drop_stale(|_| !has_kept_forwarding);
        let ([a, b, c, d], hold) = (ASN.to_be_bytes(), if self.offers_no_hold_time { 0 } else { 90 });
        let offers = [1, 4, 0, 1, 0, 1, 1, 4, 0, 2, 0, 1, 64, 2, 0, 0, 65, 4, a, b, c, d];
        self.send(OPEN, &[&[4, c, d, 0, hold, 10, 0, 0, 9, 24, 2, 22][..], &offers].concat());
        (self.next_keepalive, self.stale_until) = (Some(now), None);
    }

    fn update(&mut self, mut body: &[u8]) {
        if body == [0; 4] {
            return self.drop_stale(IpAddr::is_ipv4);
        }
        let (mut withdrawn, mut attributes) = (hosts(sized(&mut body, 2)), sized(&mut body, 2));
        let (mut announced, mut found) = (hosts(body), PathAttributes::default());
        while !attributes.is_empty() {
            let (flags, code) = (attributes.get_u8(), attributes.get_u8());
            let value = sized(&mut attributes, if flags & 0x10 == 0 { 1 } else { 2 });
            match code {
                8 => found.communities.extend(value.chunks(4).map(|mut it| (it.get_u16(), it.get_u16()))),
                14 => announced.extend(hosts(&value[5 + usize::from(value[3])..])),
                15 if value.len() == 3 => self.drop_stale(IpAddr::is_ipv6),
                15 => withdrawn.extend(hosts(&value[3..])),
                _ => {}
            }
        }
        for address in withdrawn {
            assert!(self.table.remove(&address).is_some(), "{address} was never announced");
        }
        for address in announced {
            self.stale.remove(&address);
            self.table.insert(address, found.clone());
            self.routes_heard += 1;
        }
    }
}

/// Takes a length of `width` bytes, and as many bytes as it says.
fn sized<'a>(bytes: &mut &'a [u8], width: usize) -> &'a [u8] {
    let length = bytes.get_uint(width) as usize;
    bytes.split_off(..length).unwrap()
}

fn hosts(mut list: &[u8]) -> Vec<IpAddr> {
    let next = || match list.try_get_u8().ok()? {
        32 => Some(IpAddr::V4(list.get_u32().into())),
        128 => Some(IpAddr::V6(list.get_u128().into())),
        bits => panic!("a prefix of {bits} bits"),
    };
    std::iter::from_fn(next).collect()
}
