//! What a user-mode CPU cannot be asked about.

use hbp_core::{Gva, Registers};
use hbp_emulate::{Instruction, Stop};

use crate::world::{Data, WRITABLE};

fn decoded(bytes: &[u8]) -> Instruction {
    Instruction::decode(bytes).unwrap()
}

fn run(bytes: &[u8], prepare: impl FnOnce(&mut Registers)) -> Result<Registers, Stop> {
    let mut registers = Registers::default();
    prepare(&mut registers);
    let mut data = Data(std::array::from_fn(|index| index as u8));
    decoded(bytes)
        .execute(&mut registers, &mut data)
        .map(|()| registers)
}

#[test]
fn fs_adds_its_base() {
    let load_canary = [0x64, 0x8b, 0x04, 0x25, 0x28, 0, 0, 0];
    let after = run(&load_canary, |registers| registers.fs_base = WRITABLE.start).unwrap();
    assert_eq!(after.rax, 0x2b2a_2928);
    assert_eq!(
        decoded(&load_canary).accesses(&after).unwrap()[0].address,
        Gva(WRITABLE.start + 0x28)
    );
}

#[test]
fn a_misaligned_access_stops_only_where_alignment_is_checked() {
    let load = |cpl| {
        run(&[0x8b, 0x07], |registers| {
            (registers.rdi, registers.cpl) = (WRITABLE.start + 1, cpl);
            (registers.rflags, registers.cr0) = (1 << 18, 1 << 18);
        })
    };
    assert_eq!(load(3), Err(Stop::Unsupported));
    assert_eq!(load(0).unwrap().rax, 0x0403_0201);
}

#[test]
fn the_paging_mode_decides_which_targets_are_canonical() {
    let jump = |cr4| {
        run(&[0xff, 0xe0], |registers| {
            (registers.rax, registers.cr4) = (1 << 50, cr4)
        })
    };
    assert_eq!(jump(0), Err(Stop::Unsupported));
    assert_eq!(jump(1 << 12).unwrap().rip, 1 << 50);
}

#[test]
fn the_resume_flag_lasts_one_instruction() {
    assert_eq!(
        run(&[0x90], |registers| registers.rflags = 1 << 16 | 2)
            .unwrap()
            .rflags,
        2
    );
}

#[test]
fn atomic_instructions_are_stepped() {
    for bytes in [&[0xf0, 0xff, 0x07][..], &[0x87, 0x07]] {
        assert_eq!(
            run(bytes, |registers| registers.rdi = WRITABLE.start),
            Err(Stop::Unsupported)
        );
        assert!(
            !decoded(bytes).hypervisor_can_emulate() && decoded(bytes).unlocked().can_execute()
        );
    }
}

#[test]
fn system_instructions_are_neither_executed_nor_plain() {
    let (hlt, cli, syscall, ud2, mov_cr3, iretq) = (
        [0xf4],
        [0xfa],
        [0x0f, 5],
        [0x0f, 0x0b],
        [0x0f, 0x22, 0xd8],
        [0x48, 0xcf],
    );
    for bytes in [&hlt[..], &cli, &syscall, &ud2, &mov_cr3, &iretq, &[0xcc]] {
        let instruction = decoded(bytes);
        assert!(
            !instruction.can_execute() && !instruction.is_plain(),
            "{bytes:x?}"
        );
    }
}

#[test]
fn accesses_that_registers_do_not_tell_are_unknown() {
    let (iretq, xsave, mov_ds, gather) = (
        [0x48, 0xcf],
        [0x0f, 0xae, 0x27],
        [0x8e, 0xd8],
        [0xc4, 0xe2, 0x69, 0x90, 0x04, 0x0f],
    );
    for bytes in [&iretq[..], &xsave, &mov_ds, &gather, &[0xcc]] {
        assert!(
            decoded(bytes).accesses(&Registers::default()).is_none(),
            "{bytes:x?}"
        );
    }
}

#[test]
fn invalid_and_truncated_bytes_do_not_decode() {
    for bytes in [&[][..], &[0x06], &[0xe8, 0, 0], &[0x66; 16]] {
        assert!(Instruction::decode(bytes).is_none(), "{bytes:x?}");
    }
}
