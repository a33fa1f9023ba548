//! Seeded instructions, each with a world in which its accesses mostly land on the data.

use hbp_core::Registers;
use iced_x86::{Decoder, DecoderOptions, Instruction, OpKind, Register};

use crate::world::{CODE, Data, GS_BASE, READABLE, WRITABLE, World};

const STATUS_AND_DIRECTION: u64 = 0xcd5;
/// Too rare among random bytes: `endbr64`, `endbr32`, `pause` and the three fences.
const RARE: [&[u8]; 6] = [
    &[0xf3, 0x0f, 0x1e, 0xfa],
    &[0xf3, 0x0f, 0x1e, 0xfb],
    &[0xf3, 0x90],
    &[0x0f, 0xae, 0xe8],
    &[0x0f, 0xae, 0xf0],
    &[0x0f, 0xae, 0xf8],
];

pub(crate) struct Random(u64);

impl Random {
    /// `HBP_SEED` picks other cases.
    pub(crate) fn seeded() -> Self {
        Self(
            std::env::var("HBP_SEED").map_or(1, |seed| seed.parse().expect("HBP_SEED is a number")),
        )
    }

    fn next(&mut self) -> u64 {
        self.0 = self
            .0
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1);
        let mixed = (self.0 ^ self.0 >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93);
        mixed ^ mixed >> 32
    }

    fn below(&mut self, bound: u64) -> u64 {
        self.next() % bound
    }

    /// Often at or next to a boundary of some width, where flags change.
    fn value(&mut self) -> u64 {
        match self.below(4) {
            0 => self.below(70),
            1 => (1u128 << [0, 4, 7, 8, 15, 16, 31, 32, 63, 64][self.below(10) as usize]) as u64,
            2 => return self.next(),
            _ => self.next() >> 32,
        }
        .wrapping_sub(self.below(3))
    }

    /// Mostly well inside the writable page, and otherwise across an edge of the data.
    fn address(&mut self) -> u64 {
        match self.below(8) {
            0 => {
                [READABLE.start, WRITABLE.start, WRITABLE.end][self.below(3) as usize]
                    - self.below(36)
            }
            1..4 => WRITABLE.start + 64 + self.below(3900),
            _ => WRITABLE.start + 64 * (1 + self.below(60)),
        }
    }

    /// Every opcode of one and two bytes with every ModRM extension, `rounds` times over, with random
    /// prefixes and operands; and as many three-byte and VEX ones.
    pub(crate) fn encodings(&mut self, rounds: usize) -> Vec<[u8; 16]> {
        let mut all = Vec::new();
        for index in 0..rounds * 4 * 256 * 8 {
            let (extension, opcode, map) = ((index & 7) as u8, (index >> 3) as u8, index >> 11 & 3);
            let mut start = Vec::new();
            for (prefix, one_in) in [
                (0x66, 4),
                (0x67, 8),
                (0x65, 10),
                (0x2e, 20),
                (0xf0, 20),
                (0xf2, 16),
                (0xf3, 10),
            ] {
                start.extend((self.below(one_in) == 0).then_some(prefix));
            }
            start.extend((map != 3 && self.below(3) > 0).then(|| 0x40 | self.below(16) as u8));
            match map {
                0 => {}
                1 => start.push(0x0f),
                2 => start.extend([0x0f, [0x38, 0x3a][self.below(2) as usize]]),
                _ => start.extend([
                    0xc4,
                    (self.next() as u8 & 0xe0) | (1 + self.below(3) as u8),
                    self.next() as u8 | 0x78,
                ]),
            }
            start.extend([opcode, self.next() as u8 & 0xc7 | extension << 3]);
            all.push(self.complete(&start));
        }
        all.extend(RARE.map(|start| self.complete(start)));
        all
    }

    fn complete(&mut self, start: &[u8]) -> [u8; 16] {
        let tail = [self.value(), self.value()].map(u64::to_le_bytes);
        let mut bytes = start.iter().chain(tail.as_flattened());
        std::array::from_fn(|_| *bytes.next().unwrap())
    }

    pub(crate) fn data(&mut self) -> Data {
        let mut data = Data([0; 0x2000]);
        for word in data.0.chunks_mut(8) {
            word.copy_from_slice(&self.value().to_le_bytes());
        }
        data
    }

    /// Makes a world for this instruction, whose displacement may be changed to suit it.
    pub(crate) fn world(&mut self, bytes: &mut [u8; 16], data: &Data) -> World {
        let mut registers = Registers::default();
        for number in 0..16 {
            *registers.general_mut(number) = self.value();
        }
        (registers.rip, registers.gs_base, registers.cpl) = (CODE, GS_BASE, 3);
        registers.rflags = 0x202 | self.next() & STATUS_AND_DIRECTION;
        let decoded = decode(bytes, DecoderOptions::NONE);
        if decoded.is_stack_instruction() {
            (registers.rsp, registers.rbp) = (self.address(), self.address());
        }
        if decoded.is_string_instruction() {
            (registers.rsi, registers.rdi, registers.rcx) =
                (self.address(), self.address(), self.below(3));
        }
        if decoded.op_kinds().any(|kind| kind == OpKind::Memory) {
            self.aim(bytes, &decoded, &mut registers);
        }
        World {
            registers,
            data: data.clone(),
        }
    }

    /// Moves the memory operand onto the data. A miss only makes for a case that faults.
    fn aim(&mut self, bytes: &mut [u8; 16], decoded: &Instruction, registers: &mut Registers) {
        let (base, index) = (decoded.memory_base(), decoded.memory_index());
        let number = |register: Register| register.full_register().number();
        // Small enough for a 32-bit displacement, or a bit offset, to stay in reach.
        for register in [index, decoded.op1_register()] {
            if register.is_gpr() && register != base && (register == index || self.below(4) == 0) {
                *registers.general_mut(number(register)) = self.below(400).wrapping_sub(200);
            }
        }
        let operand = decoded
            .op_kinds()
            .position(|kind| kind == OpKind::Memory)
            .unwrap();
        let now = decoded.virtual_address(operand as u32, 0, |register, _, _| {
            Some(match register {
                Register::GS => GS_BASE,
                _ if register.is_gpr() => registers.general(number(register)),
                _ => 0,
            })
        });
        let shortfall = self.address().wrapping_sub(now.unwrap_or(0));
        if base.is_gpr() {
            let base = registers.general_mut(number(base));
            *base = base.wrapping_add(shortfall);
            return;
        }
        let mut decoder = Decoder::new(64, bytes, DecoderOptions::NONE);
        let again = decoder.decode();
        let offsets = decoder.get_constant_offsets(&again);
        let field = &mut bytes[offsets.displacement_offset()..][..offsets.displacement_size()];
        let old = field
            .iter()
            .rev()
            .fold(0, |value, &byte| value << 8 | u64::from(byte));
        field.copy_from_slice(&old.wrapping_add(shortfall).to_le_bytes()[..field.len()]);
    }
}

pub(crate) fn decode(bytes: &[u8], options: u32) -> Instruction {
    Decoder::with_ip(64, bytes, CODE, options).decode()
}
