//! Decoding, which the instruction cache spares, and executing what functions start with.

use std::hint::black_box;

use criterion::Criterion;
use hbp_core::{Gva, Registers};
use hbp_emulate::{Bus, Instruction};

const INSTRUCTIONS: [(&str, &[u8]); 5] = [
    ("nop5", &[0x0f, 0x1f, 0x44, 0, 0]),
    ("push rbp", &[0x55]),
    ("sub rsp, 40", &[0x48, 0x83, 0xec, 0x28]),
    ("mov rax, [rdi+8]", &[0x48, 0x8b, 0x47, 0x08]),
    ("ret", &[0xc3]),
];

/// Reads as zeros, and forgets what is written.
struct Zeros;

impl Bus for Zeros {
    fn load(&mut self, _: Gva, into: &mut [u8]) -> bool {
        into.fill(0);
        true
    }

    fn store(&mut self, _: Gva, bytes: &[u8]) -> bool {
        black_box(bytes);
        true
    }
}

pub(crate) fn emulator(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("emulator");
    for (name, bytes) in INSTRUCTIONS {
        group.bench_function(format!("decode/{name}"), |bencher| {
            bencher.iter(|| Instruction::decode(black_box(bytes)));
        });
        let (instruction, mut registers) =
            (Instruction::decode(bytes).unwrap(), Registers::default());
        group.bench_function(format!("execute/{name}"), |bencher| {
            bencher.iter(|| {
                (registers.rip, registers.rsp) = (0x1000, 0x8000);
                black_box(&instruction)
                    .execute(black_box(&mut registers), &mut Zeros)
                    .unwrap();
            });
        });
    }
}
