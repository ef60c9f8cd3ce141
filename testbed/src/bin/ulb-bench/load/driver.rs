//! Times an XDP program under `BPF_PROG_TEST_RUN`. That alone would feed the rewritten packet back in. So a driver
//! restores the packet, makes it another client's, and tail-calls the program.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;

use anyhow::{Context, Result, ensure};
use aya_obj::generated::bpf_map_type::BPF_MAP_TYPE_LRU_HASH;
use nix::net::if_::if_nametoindex;
use serde_json::Value;
use ulb_testbed::Interface;
use ulb_testbed::paths::{Fragment, Packet};

use super::assembler::Operation::{Add, And, Set, ShiftLeft, ShiftRight, Xor};
use super::assembler::Register::{R0, R1, R2, R3, R4, R6, R7, R10};
use super::assembler::{Code, Helper, Size};
use super::bpf::{self, NATIVE_XDP, Single};
use super::generator::mac;

const ABORTED: i32 = 0;
const DROP: i32 = 1;
const TX: i32 = 3;
const PACKETS_A_RUN: u32 = 1_000_000;
/// With more clients, their entries miss the cache. How far a CPU overlaps the misses of several packets varies
/// twofold from run to run, so each packet then waits for the one before.
const FIT_IN_CACHE: u32 = 1 << 14;

/// The number that the next client is drawn from, and then the frame.
type State = [u64; 12];

/// The packets that a program is given.
pub struct Scene {
    /// Its length is a multiple of 8.
    frame: Vec<u8>,
    /// The offset of the source address's last two bytes.
    host: i16,
    /// The offset of the UDP header.
    udp: i16,
    clients: u32,
    ifindex: u32,
}

impl Scene {
    /// `clients` is a power of two.
    pub fn new(uplink: &Interface, target: SocketAddr, clients: u32) -> Result<Self> {
        let (source, ether_type, payload, [host, udp]): (IpAddr, u16, _, _) = match target {
            SocketAddr::V4(_) => ([100, 64, 0, 0].into(), 0x0800, 22, [28, 34]),
            SocketAddr::V6(_) => {
                (Ipv6Addr::new(0x2001, 0xdb8, 0xc, 0, 0, 0, 0, 0).into(), 0x86dd, 18, [36, 54])
            }
        };
        // The words that the driver fills in must be 0, and IPv4's id is one of them.
        let fragment = target.is_ipv4().then_some(Fragment { id: 0, offset: 0, more: false });
        let packet =
            Packet { fragment, ..Packet::udp((source, 0).into(), target, &vec![0; payload]) }.bytes();
        let frame = [&mac(uplink)?[..], &[2, 0, 0, 0, 0, 1], &ether_type.to_be_bytes(), &packet].concat();
        let ifindex = uplink.host().enter(|| Ok(if_nametoindex(uplink.name())?))?;
        Ok(Self { frame, host, udp, clients, ifindex })
    }

    /// Keeps the context in R7, and points R6 at the frame.
    fn prologue(&self) -> Code {
        let mut code = Code::default();
        code.combine(Set, R7, R1).packet_into_r6(0, self.frame.len() as i32, ABORTED);
        code
    }

    /// `step` turns the last number, in R1, into the next.
    fn driver(&self, state: &OwnedFd, target: &OwnedFd, step: fn(&mut Code)) -> Code {
        const IP_ID: i16 = 18;
        let mut code = Code::default();
        // This call changes nothing. Without it, the CPU overlaps two packets, and a program seems a quarter faster.
        code.combine(Set, R7, R1).apply(Set, R2, 0).call(Helper::AdjustHead).combine(Set, R1, R7);
        code.0.extend(self.prologue().0);
        if self.clients > FIT_IN_CACHE {
            // Reading the clock waits for all earlier loads. The client then depends on its top bit, which is 0.
            code.call(Helper::Clock).apply(ShiftRight, R0, 63);
        } else {
            code.apply(Set, R0, 0);
        }
        code.point_at(R4, state);
        for offset in (0..self.frame.len() as i16).step_by(8) {
            code.load(Size::U64, R1, R4, 8 + offset).store(Size::U64, R6, offset, R1);
        }
        step(code.load(Size::U64, R1, R4, 0).combine(Add, R1, R0));
        code.store(Size::U64, R4, 0, R1).apply(And, R1, self.clients as i32 - 1);
        code.combine(Set, R2, R1).apply(ShiftRight, R2, 16).apply(Add, R2, 0x8080);
        // Each word that is filled in gets its complement elsewhere, so that the checksums stay right.
        code.store(Size::U16, R6, self.host, R1).store(Size::U16, R6, self.udp, R2);
        code.apply(Xor, R1, -1).store(Size::U16, R6, self.udp + 8, R1);
        code.apply(Xor, R2, -1).store(Size::U16, R6, self.udp + 10, R2);
        if self.frame[14] >> 4 == 4 {
            code.store(Size::U16, R6, IP_ID, R1);
        }
        code.combine(Set, R1, R7)
            .name_map(R2, target)
            .apply(Set, R3, 0)
            .call(Helper::TailCall)
            .finish(ABORTED);
        code
    }

    /// The least that a stateful balancer does with a stock map: a lookup in an LRU hash, and an insert on a miss.
    fn reference(&self, table: &OwnedFd) -> Code {
        let (mut code, mut insert) = (self.prologue(), Code::default());
        code.load(Size::U16, R1, R6, self.udp).apply(ShiftLeft, R1, 16);
        code.load(Size::U16, R2, R6, self.host).combine(Add, R1, R2).store(Size::U64, R10, -8, R1);
        for code in [&mut code, &mut insert] {
            code.name_map(R1, table).combine(Set, R2, R10).apply(Add, R2, -8);
        }
        insert.combine(Set, R3, R2).apply(Set, R4, 0).call(Helper::Update).finish(TX);
        code.call(Helper::Lookup).if_zero(R0, &insert).load(Size::U32, R1, R0, 0).finish(TX);
        code
    }
}

fn count_up(code: &mut Code) {
    code.apply(Add, R1, 1);
}

/// Marsaglia's xorshift64.
fn draw(code: &mut Code) {
    for (shift, bits) in [(ShiftLeft, 13), (ShiftRight, 7), (ShiftLeft, 17)] {
        code.combine(Set, R2, R1).apply(shift, R2, bits).combine(Xor, R1, R2);
    }
}

/// One program behind the driver.
struct Driver {
    in_order: OwnedFd,
    at_random: OwnedFd,
    /// The kernel empties this map once nobody has it open.
    _target: Single<u32>,
}

impl Driver {
    fn new(scene: &Scene, program: &OwnedFd) -> Result<Self> {
        let mut state: State = [ulb_layout::mix(1); _];
        bytemuck::bytes_of_mut(&mut state)[8..][..scene.frame.len()].copy_from_slice(&scene.frame);
        let (state, target) = (Single::array(state)?, Single::program(program)?);
        let load = |step| bpf::load(&NATIVE_XDP, &scene.driver(state.map(), target.map(), step));
        Ok(Self { in_order: load(count_up)?, at_random: load(draw)?, _target: target })
    }
}

/// Drivers for an interface's program, for the reference, and for a program that does nothing. Their methods must be
/// called in the interface's namespace.
pub struct Drivers {
    scene: Scene,
    all: [Driver; 3],
}

impl Drivers {
    pub fn new(uplink: &Interface, scene: Scene) -> Result<Self> {
        let link: Value =
            serde_json::from_str(&uplink.host().sh(&format!("ip -j link show {}", uplink.name()))?)?;
        let id = link[0]["xdp"]["prog"]["id"].as_u64().context("the uplink has no XDP program")?;
        let table = bpf::create_map(BPF_MAP_TYPE_LRU_HASH, [8, 4], 1 << 21)?;
        let all = [
            Driver::new(&scene, &bpf::program_by_id(id.try_into()?)?)?,
            Driver::new(&scene, &bpf::load(&NATIVE_XDP, &scene.reference(&table))?)?,
            Driver::new(&scene, &bpf::load(&NATIVE_XDP, Code::default().finish(DROP))?)?,
        ];
        Ok(Self { scene, all })
    }

    pub fn meet_each_client(&self) -> Result<()> {
        self.all.iter().try_for_each(|driver| self.run(&driver.in_order, self.scene.clients).map(drop))
    }

    /// Nanoseconds a packet for the interface's program and for the reference, less the driver's own.
    pub fn round(&self) -> Result<[f64; 2]> {
        let time =
            |index: usize| self.run(&self.all[index].at_random, PACKETS_A_RUN).map(|it| it.nanoseconds);
        let [program, reference, nothing] = [time(0)?, time(1)?, time(2)?].map(f64::from);
        Ok([program - nothing, reference - nothing])
    }

    /// A packet that is passed on or dropped costs less. A few are passed, whose checksum looks like an offloaded one.
    pub fn ensure_packets_are_forwarded(&self) -> Result<()> {
        let verdicts = (0..1000).map(|_| Ok(self.run(&self.all[0].at_random, 1)?.last_verdict));
        let forwarded =
            verdicts.collect::<Result<Vec<_>>>()?.into_iter().filter(|it| *it == TX as u32).count();
        ensure!(forwarded >= 995, "the program forwarded only {forwarded} of 1,000 packets");
        Ok(())
    }

    fn run(&self, driver: &OwnedFd, packets: u32) -> Result<bpf::TestRun> {
        bpf::test_run(driver, &self.scene.frame, self.scene.ifindex, packets)
    }
}
