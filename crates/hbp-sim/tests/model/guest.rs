//! The guest by itself.

use std::collections::BTreeSet;

use hbp_core::{ErrorKind, Gpa, Gva, VcpuId};
use hbp_sim::linux::Linux;
use hbp_sim::{Call, Failure, Machine, Page};

use crate::rig::{COPY, COUNT, FIRST, FOREVER, SEVEN, USER, word};

fn vector(result: Result<u64, Failure>) -> u8 {
    match result {
        Err(Failure::Exception { vector, .. }) => vector,
        other => panic!("{other:?} is no exception"),
    }
}

#[test]
fn arguments_arrive_in_registers_and_on_the_stack() {
    let machine = Machine::new();
    // mov rax, [rsp+16]; add rax, r9; add rax, rcx; ret
    let sum = machine
        .add(&[
            0x48, 0x8b, 0x44, 0x24, 0x10, 0x4c, 0x01, 0xc8, 0x48, 0x01, 0xc8, 0xc3,
        ])
        .unwrap();
    assert_eq!(
        machine.call(Call::new(sum).args((0..8).map(|bit| 1 << bit))),
        Ok(128 + 32 + 8)
    );
}

#[test]
fn every_page_size_works_in_both_paging_modes() {
    for five_levels in [false, true] {
        let machine = Machine::builder()
            .five_level_paging(five_levels)
            .build()
            .unwrap();
        let space = machine.new_space().unwrap();
        let code = machine
            .load(space, USER + 0x1234, SEVEN, Page::CODE.large())
            .unwrap();
        let far = Gva(if five_levels { 1 << 55 } else { 1 << 40 });
        machine.map(space, far, Gpa(0), Page::CODE.huge()).unwrap();
        for address in [USER + 0x1234, far + code.0] {
            assert_eq!(machine.call(Call::new(address).space(space).user()), Ok(7));
            assert_eq!(machine.translate(space, address), Ok(code));
        }
    }
}

#[test]
fn kernel_pages_appear_in_older_address_spaces_and_user_pages_do_not() {
    let machine = Machine::new();
    let (one, other) = (machine.new_space().unwrap(), machine.new_space().unwrap());
    let kernel = machine.add(SEVEN).unwrap();
    machine.load(one, USER, SEVEN, Page::CODE).unwrap();
    assert_eq!(machine.call(Call::new(kernel).space(other)), Ok(7));
    assert_eq!(vector(machine.call(Call::new(USER).space(other))), 14);
}

#[test]
fn the_walk_sets_accessed_and_dirty_bits() {
    let machine = Machine::new();
    let space = machine.kernel_space();
    machine.load(space, USER, &[], Page::DATA).unwrap();
    let bits = || {
        word(
            &machine,
            machine.direct(machine.entry(space, USER, Page::DATA).unwrap()),
        ) & 0x60
    };
    assert_eq!(bits(), 0);
    machine.call(Call::load(USER)).unwrap();
    assert_eq!(bits(), 0x20);
    machine.call(Call::store(USER, 1)).unwrap();
    assert_eq!(bits(), 0x60);
}

#[test]
fn page_rights_and_privilege_are_enforced() {
    let machine = Machine::new();
    machine
        .load(machine.kernel_space(), USER, SEVEN, Page::READ_ONLY)
        .unwrap();
    machine
        .load(
            machine.kernel_space(),
            USER + 0x1000,
            &[0xfa, 0xc3],
            Page::CODE,
        )
        .unwrap();
    assert_eq!(vector(machine.call(USER)), 14);
    assert_eq!(vector(machine.call(Call::store_byte(USER, 1))), 14);
    assert_eq!(
        vector(machine.call(Call::new(machine.add(SEVEN).unwrap()).user())),
        14
    );
    assert_eq!(vector(machine.call(Call::new(USER + 0x1000).user())), 13);
    assert_eq!(vector(machine.call(Call::load(Gva(1 << 60)))), 13);
}

#[test]
fn a_handler_can_map_the_page_that_user_code_faulted_on() {
    let machine = Machine::new();
    let space = machine.new_space().unwrap();
    let code = machine
        .translate(space, machine.add(SEVEN).unwrap())
        .unwrap();
    let entry = machine.direct(machine.entry(space, USER, Page::CODE).unwrap());
    // mov [rdi], rsi; pop r8; mov r9, cr2; iretq
    let handler = [
        0x48, 0x89, 0x37, 0x41, 0x58, 0x41, 0x0f, 0x20, 0xd1, 0x48, 0xcf,
    ];
    machine
        .set_handler(14, machine.add(&handler).unwrap())
        .unwrap();
    let job = machine.start(
        Call::new(USER)
            .space(space)
            .user()
            .args([entry.0, Page::CODE.entry(USER, code)]),
    );
    assert_eq!(job.wait(), Ok(7));
    let registers = job.registers().unwrap();
    assert_eq!(
        (registers.r8, registers.r9, registers.cpl),
        (0x14, USER.0, 3)
    );
}

#[test]
fn an_instruction_touches_the_next_page_only_if_it_reaches_into_it() {
    let machine = Machine::new();
    machine
        .load(machine.kernel_space(), USER + 0xffa, SEVEN, Page::ANY)
        .unwrap();
    assert_eq!(machine.call(USER + 0xffa), Ok(7));
    machine.call(Call::store_byte(USER + 0xfff, 0xb8)).unwrap();
    assert_eq!(
        machine.call(USER + 0xffa),
        Err(Failure::Exception {
            vector: 14,
            at: USER + 0xfff
        })
    );
}

#[test]
fn traps_and_interrupts_return_after_their_instruction() {
    let machine = Machine::new();
    let count = machine.add(&[0xff, 0xc0, 0x48, 0xcf]).unwrap(); // inc eax; iretq
    for vector in [1, 3, 32, 0x80] {
        machine.set_handler(vector, count).unwrap();
    }
    assert_eq!(
        machine.call(machine.add(&[0xcc, 0xcd, 0x03, 0xcd, 0x80, 0xc3]).unwrap()),
        Ok(3)
    );
    // pushfq; push 0x302; popfq; nop; nop; popfq; ret
    let traced = [0x9c, 0x68, 2, 3, 0, 0, 0x9d, 0x90, 0x90, 0x9d, 0xc3];
    assert_eq!(machine.call(machine.add(&traced).unwrap()), Ok(3));
    machine.interrupt(FIRST, 32).unwrap();
    assert_eq!(machine.call(machine.add(&[0xf4, 0xc3]).unwrap()), Ok(1));
}

#[test]
fn a_system_call_reaches_the_kernels_gs_and_returns() {
    let machine = Machine::new();
    // swapgs; mov rax, gs:[0]; swapgs; sysretq
    let entry = [
        0x0f, 1, 0xf8, 0x65, 0x48, 0x8b, 4, 0x25, 0, 0, 0, 0, 0x0f, 1, 0xf8, 0x48, 0x0f, 7,
    ];
    let (entry, per_cpu) = (machine.add(&entry).unwrap(), machine.add(&[42]).unwrap());
    machine
        .set_registers(FIRST, |registers| {
            (registers.lstar, registers.gs_base) = (entry.0, per_cpu.0)
        })
        .unwrap();
    machine
        .load(
            machine.kernel_space(),
            USER,
            &[0x0f, 0x05, 0xc3],
            Page::CODE,
        )
        .unwrap();
    for _ in 0..2 {
        assert_eq!(machine.call(Call::new(USER).user()), Ok(42));
    }
}

#[test]
fn string_instructions_copy_fill_compare_and_scan() {
    let machine = Machine::new();
    let (from, to) = (machine.add(b"abcdefgh").unwrap(), machine.add(&[]).unwrap());
    let run = |code: &[u8], arguments: [u64; 4]| {
        machine.call(Call::new(machine.add(code).unwrap()).args(arguments))
    };
    run(COPY, [to.0, from.0, 5, 0]).unwrap();
    assert_eq!(word(&machine, to).to_le_bytes(), *b"abcde\0\0\0");
    // repe cmpsb, or repne scasb; mov eax, ecx; ret
    assert_eq!(
        run(&[0xf3, 0xa6, 0x89, 0xc8, 0xc3], [to.0, from.0, 0, 8]),
        Ok(2)
    );
    assert_eq!(
        run(&[0xf2, 0xae, 0x89, 0xc8, 0xc3], [from.0, 0, 0, 20]),
        Ok(11)
    );
    // lodsw; rep stosw; ret
    run(&[0x66, 0xad, 0x66, 0xf3, 0xab, 0xc3], [to.0, from.0, 0, 3]).unwrap();
    assert_eq!(word(&machine, to).to_le_bytes(), *b"ababab\0\0");
}

#[test]
fn vector_moves_and_division_compute_or_fault() {
    let machine = Machine::new();
    let data = machine.add(b"0123456789abcdefg").unwrap();
    // movups xmm1, [rdi+1]; movaps [rdi], xmm1; ret
    let shift = machine
        .add(&[0x0f, 0x10, 0x4f, 1, 0x0f, 0x29, 0x0f, 0xc3])
        .unwrap();
    machine.call(Call::new(shift).args([data.0])).unwrap();
    assert_eq!(word(&machine, data + 8).to_le_bytes(), *b"9abcdefg");
    assert_eq!(
        vector(machine.call(Call::new(shift).args([data.0 + 1]))),
        13
    );
    let divide = machine.add(&[0x89, 0xf8, 0xf7, 0xf6, 0xc3]).unwrap(); // mov eax, edi; div esi; ret
    assert_eq!(machine.call(Call::new(divide).args([45, 7])), Ok(6));
    assert_eq!(vector(machine.call(Call::new(divide).args([45, 0]))), 0);
    assert_eq!(vector(machine.call(machine.add(&[0x0f, 0x0b]).unwrap())), 6);
}

fn count_on_two_vcpus(seed: u64, code: &[u8]) -> u64 {
    let machine = Machine::builder().vcpus(2).seed(seed).build().unwrap();
    let (code, counter) = (machine.add(code).unwrap(), machine.add(&[]).unwrap());
    for vcpu in [0, 1] {
        machine.start(Call::new(code).args([counter.0, 100]).on(VcpuId(vcpu)));
    }
    assert!(machine.run(10_000) && machine.is_idle());
    word(&machine, counter)
}

#[test]
fn the_seed_decides_a_race_and_locked_instructions_have_none() {
    // again: mov eax, [rdi]; inc eax; mov [rdi], eax; dec esi; jnz again; ret
    let racy = [
        0x8b, 0x07, 0xff, 0xc0, 0x89, 0x07, 0xff, 0xce, 0x75, 0xf6, 0xc3,
    ];
    let totals = || {
        (0..20)
            .map(|seed| count_on_two_vcpus(seed, &racy))
            .collect::<Vec<_>>()
    };
    assert_eq!(totals(), totals());
    assert!(BTreeSet::from_iter(totals()).len() > 5);
    assert!((0..20).all(|seed| count_on_two_vcpus(seed, COUNT) == 200));
}

#[test]
fn an_endless_job_is_stuck_and_the_next_one_runs() {
    let machine = Machine::new();
    let endless = machine.start(Call::new(machine.add(FOREVER).unwrap()).limit(100));
    assert_eq!(machine.call(machine.add(SEVEN).unwrap()), Ok(7));
    assert!(matches!(endless.result(), Some(Err(Failure::Stuck(_)))));
}

#[test]
fn random_code_ends_without_a_panic() {
    let mut state = 1u64;
    let mut byte = |_| {
        state = state
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1);
        (state >> 56) as u8
    };
    for _ in 0..3000 {
        let machine = Machine::new();
        let code = machine
            .add(&std::array::from_fn::<u8, 64, _>(&mut byte))
            .unwrap();
        // Each fault moves on by a byte: add rsp, 8 where there is an error code; inc qword [rsp]; iretq
        let handler = machine
            .add(&[0x48, 0x83, 0xc4, 8, 0x48, 0xff, 0x04, 0x24, 0x48, 0xcf])
            .unwrap();
        for (vector, skipped) in [(0, 4), (6, 4), (13, 0), (14, 0)] {
            machine.set_handler(vector, handler + skipped).unwrap();
        }
        let job = machine.start(Call::new(code).args([code.0; 4]).limit(100));
        assert!(machine.run(200) && job.result().is_some());
    }
}

#[test]
fn impossible_requests_say_what_would_work() {
    let machine = Machine::new();
    let space = machine.kernel_space();
    for error in [
        Machine::builder().vcpus(0).build().unwrap_err(),
        Machine::builder().memory(u64::MAX).build().unwrap_err(),
        Linux::builder()
            .function("init_task", SEVEN)
            .boot()
            .unwrap_err(),
        machine.allocate(u64::MAX).unwrap_err(),
        machine
            .map(space, USER + 1, Gpa(0), Page::CODE)
            .unwrap_err(),
        machine
            .map(space, Gva(1 << 55), Gpa(0), Page::CODE)
            .unwrap_err(),
        machine
            .map(space, machine.direct(Gpa(0)), Gpa(0), Page::CODE)
            .unwrap_err(),
    ] {
        assert!(
            error.kind() == ErrorKind::InvalidInput && error.advice().is_some(),
            "{error}"
        );
    }
    for call in [Call::new(USER).on(VcpuId(1)), Call::new(USER).args([0; 71])] {
        assert!(matches!(machine.call(call), Err(Failure::Invalid(_))));
    }
    assert!(Machine::builder().vcpus(64).memory(4 << 20).build().is_ok());
}
