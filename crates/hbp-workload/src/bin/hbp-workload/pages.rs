//! The pages at fixed addresses, and the only accesses that are made to them.

use std::sync::atomic::AtomicU64;
use std::{io, mem, slice};

use hbp_workload::layout::*;
use hbp_workload::mailbox::{CAPACITY, Word};

use crate::os;

const NOP: u8 = 0x90;
pub(crate) const RET: u8 = 0xc3;

/// The papers' page.
pub(crate) static CODE: [u8; PAGE_SIZE] = {
    let mut code = [NOP; PAGE_SIZE];
    code[PAGE_SIZE - 1] = RET;
    code
};

/// Proof that the layout is mapped. It stays so until the process ends.
pub(crate) struct Pages {
    restless_turn: u64,
}

impl Pages {
    pub(crate) fn new() -> io::Result<Self> {
        let mailbox = (Word::Samples as usize + CAPACITY) * 8;
        let field = FIELD_PAGES * PAGE_SIZE;
        let locked = [
            (MAILBOX, mailbox, 0),
            (DATA, PAGE_SIZE, 0),
            (PAGE, PAGE_SIZE, NOP),
            (FIELD, field, NOP),
        ];
        os::allow_locking(locked.iter().map(|region| region.1).sum());
        let mut all_locked = true;
        for (at, size, fill) in locked {
            os::allocate(at, size)?;
            // SAFETY: just allocated, and writable. Writing gives each page a frame of its own.
            unsafe { (at as *mut u8).write_bytes(fill, size) };
            all_locked &= os::lock(at, size);
        }
        if !all_locked {
            eprintln!("warning: some pages cannot be locked in memory; run as an administrator");
        }
        // SAFETY: the last byte of PAGE, which is still writable.
        unsafe { (SITE as *mut u8).write(RET) };
        os::make_executable(PAGE, PAGE_SIZE)?;
        os::make_executable(FIELD, field)?;
        os::allocate(HEAP, HEAP_PAGES * PAGE_SIZE)?;
        os::allocate(RESTLESS_PAGE, PAGE_SIZE)?;
        os::map_copy(RESTLESS_PAGE, &CODE)?;
        let pages = Self { restless_turn: 0 };
        pages.call_restless();
        Ok(pages)
    }

    pub(crate) fn word(&self, word: Word) -> &'static AtomicU64 {
        // SAFETY: an aligned word of the mailbox, which this process reaches only atomically.
        unsafe { AtomicU64::from_ptr(word.address() as *mut u64) }
    }

    pub(crate) fn samples(&self) -> &'static [AtomicU64] {
        // SAFETY: as in `word`; the mailbox ends with CAPACITY samples.
        unsafe { slice::from_raw_parts(Word::Samples.address() as *const AtomicU64, CAPACITY) }
    }

    #[inline(always)]
    pub(crate) fn call_site(&self) {
        call(SITE);
    }

    #[inline(always)]
    pub(crate) fn call_page(&self) {
        call(PAGE);
    }

    #[inline(always)]
    pub(crate) fn call_restless(&self) {
        call(RESTLESS_SITE);
    }

    #[inline(always)]
    pub(crate) fn read_site(&self) -> u8 {
        // SAFETY: PAGE is readable.
        unsafe { (SITE as *const u8).read_volatile() }
    }

    pub(crate) fn read_restless(&self) -> u8 {
        // SAFETY: RESTLESS_PAGE is readable.
        unsafe { (RESTLESS_SITE as *const u8).read_volatile() }
    }

    /// Copies the page with one load for each element, an integer.
    #[inline(always)]
    pub(crate) fn read_page<T: Copy + Into<u64>, const N: usize>(&self, copy: &mut [T; N]) {
        const { assert!(size_of::<[T; N]>() == PAGE_SIZE) };
        for (index, element) in copy.iter_mut().enumerate() {
            // SAFETY: aligned and within PAGE, by the assertion; any bits make an integer.
            *element = unsafe { (PAGE as *const T).add(index).read_volatile() };
        }
    }

    #[inline(always)]
    pub(crate) fn write_data(&mut self, value: u64) {
        // SAFETY: DATA is aligned and writable.
        unsafe { (DATA as *mut u64).write_volatile(value) }
    }

    pub(crate) fn read_data(&self) -> u64 {
        // SAFETY: DATA is aligned and readable.
        unsafe { (DATA as *const u64).read_volatile() }
    }

    /// Drops, copies or moves the restless page, in turn.
    pub(crate) fn disturb(&mut self) -> io::Result<()> {
        self.restless_turn += 1;
        match self.restless_turn % 3 {
            1 => os::drop_copy(RESTLESS_PAGE),
            2 => {
                // SAFETY: the page is mapped copy-on-write, and already starts with a NOP.
                unsafe { (RESTLESS_PAGE as *mut u8).write_volatile(NOP) };
                Ok(())
            }
            _ => os::map_copy(RESTLESS_PAGE, &CODE),
        }
    }

    /// Uses the heap's first `pages` as an allocator does: `rounds` times over, offering them back
    /// to the system in between, then frees them. Returns how many values came back wrong.
    pub(crate) fn churn(&mut self, pages: usize, rounds: u64) -> io::Result<u64> {
        assert!(pages <= HEAP_PAGES);
        let mut wrong = 0;
        for round in 1..=rounds {
            for page in 0..pages {
                let word = (HEAP as usize + page * PAGE_SIZE) as *mut u64;
                // SAFETY: aligned, writable and within HEAP, by the assertion.
                let stored = unsafe {
                    word.write_volatile(round);
                    word.read_volatile()
                };
                wrong += u64::from(stored != round);
            }
            if round < rounds {
                os::offer(HEAP, pages * PAGE_SIZE)?;
            }
        }
        os::release(HEAP, pages * PAGE_SIZE)?;
        Ok(wrong)
    }
}

#[inline(always)]
fn call(address: u64) {
    // SAFETY: only `Pages` calls this, with an address in an executable copy of CODE, from where
    // NOPs lead to a RET.
    unsafe { mem::transmute::<*const (), extern "C" fn()>(address as *const ())() }
}
