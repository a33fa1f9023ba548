//! Nothing on a hit's path allocates.

#![allow(unsafe_code, reason = "an allocator cannot be written without it")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use hbp_emulate::Instruction;

use crate::cases::Random;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every request goes unchanged to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: as above.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(block, layout) }
    }
}

#[test]
fn once_prepared_no_bytes_make_it_allocate_or_panic() {
    let mut random = Random::seeded();
    let (encodings, data) = (random.encodings(8), random.data());
    let mut world = random.world(&mut [0x90; 16], &data);
    hbp_emulate::prepare();
    let before = ALLOCATIONS.get();
    let mut executed = 0;
    for instruction in encodings
        .iter()
        .filter_map(|bytes| Instruction::decode(bytes))
    {
        std::hint::black_box(instruction.accesses(&world.registers));
        executed += usize::from(
            instruction
                .execute(&mut world.registers, &mut world.data)
                .is_ok(),
        );
    }
    assert_eq!(ALLOCATIONS.get() - before, 0);
    assert!(executed > 1000, "only {executed} were executed");
}
