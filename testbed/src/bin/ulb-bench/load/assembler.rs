//! The few BPF instructions that the sink and the driver need: too few for a build of their own. RFC 9669
//! has the encoding.

use std::os::fd::{AsRawFd, OwnedFd};

#[derive(Clone, Copy)]
pub enum Register {
    /// What the program returns.
    R0,
    /// The context, at the start.
    R1,
    R2,
    R3,
    R4,
    /// This one and the next outlast a call.
    R6 = 6,
    R7,
    /// The top of the stack.
    R10 = 10,
}

#[derive(Clone, Copy)]
pub enum Size {
    U32 = 0x00,
    U16 = 0x08,
    U8 = 0x10,
    U64 = 0x18,
}

#[derive(Clone, Copy)]
pub enum Operation {
    Add = 0x00,
    And = 0x50,
    ShiftLeft = 0x60,
    ShiftRight = 0x70,
    Xor = 0xa0,
    Set = 0xb0,
}

#[derive(Clone, Copy)]
pub enum Helper {
    Lookup = 1,
    Update = 2,
    Clock = 5,
    ThisCpu = 8,
    TailCall = 12,
    AdjustHead = 44,
}

use Register::{R0, R2, R3};

#[derive(Default)]
pub struct Code(pub Vec<[u8; 8]>);

impl Code {
    fn emit(&mut self, opcode: u8, to: Register, from: u8, offset: i16, constant: i32) -> &mut Self {
        let ([o0, o1], [c0, c1, c2, c3]) = (offset.to_le_bytes(), constant.to_le_bytes());
        self.0.push([opcode, from << 4 | to as u8, o0, o1, c0, c1, c2, c3]);
        self
    }

    pub fn apply(&mut self, operation: Operation, to: Register, constant: i32) -> &mut Self {
        self.emit(0x07 | operation as u8, to, 0, 0, constant)
    }

    pub fn combine(&mut self, operation: Operation, to: Register, from: Register) -> &mut Self {
        self.emit(0x0f | operation as u8, to, from as u8, 0, 0)
    }

    pub fn load(&mut self, size: Size, to: Register, base: Register, offset: i16) -> &mut Self {
        self.emit(0x61 | size as u8, to, base as u8, offset, 0)
    }

    pub fn store(&mut self, size: Size, base: Register, offset: i16, from: Register) -> &mut Self {
        self.emit(0x63 | size as u8, base, from as u8, offset, 0)
    }

    pub fn call(&mut self, helper: Helper) -> &mut Self {
        self.emit(0x85, R0, 0, 0, helper as i32)
    }

    /// Increments a counter, atomically, because several nodes may send to one sink at once.
    pub fn count(&mut self, counter: Register) -> &mut Self {
        const ATOMIC_ADD: u8 = 0xc3;
        self.apply(Operation::Set, R3, 1).emit(ATOMIC_ADD | Size::U64 as u8, counter, R3 as u8, 0, 0)
    }

    /// Points a register at the only value of an array.
    pub fn point_at(&mut self, to: Register, array: &OwnedFd) -> &mut Self {
        const MAP_VALUE: u8 = 2;
        self.emit(0x18, to, MAP_VALUE, 0, array.as_raw_fd()).emit(0, R0, 0, 0, 0)
    }

    pub fn name_map(&mut self, to: Register, map: &OwnedFd) -> &mut Self {
        const MAP: u8 = 1;
        self.emit(0x18, to, MAP, 0, map.as_raw_fd()).emit(0, R0, 0, 0, 0)
    }

    /// Runs `other` if the register is 0, and skips it if not.
    pub fn if_zero(&mut self, register: Register, other: &Self) -> &mut Self {
        self.emit(0x55, register, 0, other.0.len() as i16, 0).0.extend(&other.0);
        self
    }

    pub fn finish(&mut self, verdict: i32) -> &mut Self {
        self.apply(Operation::Set, R0, verdict).emit(0x95, R0, 0, 0, 0)
    }

    pub fn finish_unless(&mut self, register: Register, equals: i32, verdict: i32) -> &mut Self {
        self.emit(0x15, register, 0, 2, equals).finish(verdict)
    }

    /// Points R6 at the packet, or ends if that is shorter than `length`. The context, in R1, has
    /// the packet's start at `field` and its end right after.
    pub fn packet_into_r6(&mut self, field: i16, length: i32, verdict: i32) -> &mut Self {
        self.load(Size::U32, Register::R6, Register::R1, field).load(Size::U32, R2, Register::R1, field + 4);
        self.combine(Operation::Set, R3, Register::R6).apply(Operation::Add, R3, length);
        self.emit(0xbd, R3, R2 as u8, 2, 0).finish(verdict)
    }
}
