//! `sites`: runs instructions that are hard to step over, for the tests of Xen's fast path.
//!
//! It prints its process id, then the virtual and physical addresses of the `plain` site, the
//! `store` site, the word that `store` writes and the `nop` site. Each line of input is `COMMAND N`,
//! and is answered with the ticks that it took. Call number `i` has `i` in RSI.

#![allow(unsafe_code, reason = "it runs its own machine code")]

use std::arch::{global_asm, x86_64::_rdtsc};
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::{io, process, ptr, thread};

use hbp_lab_guest::physical;

const PAGE: usize = hbp_lab_guest::PAGE as usize;

global_asm!(
    ".pushsection .text.sites, \"ax\"",
    ".balign 4096",
    ".globl site_plain, site_store, site_nop",
    "site_plain: lea rax, [rsi + 1]; ret",
    "site_store: mov [rdi], rsi; ret",
    "site_nop: endbr64; lea rax, [rsi + 1]; ret",
    ".balign 4096",
    ".popsection",
);

unsafe extern "C" {
    safe fn site_plain(anything: *const u8, number: u64) -> u64;
    safe fn site_nop(anything: *const u8, number: u64) -> u64;
    fn site_store(word: *mut u64, number: u64);
    fn mmap(
        address: *mut u8,
        length: usize,
        rights: i32,
        flags: i32,
        file: i32,
        offset: i64,
    ) -> *mut u8;
    fn syscall(number: i64, ...) -> i64;
    fn fork() -> i32;
    fn wait(status: *mut i32) -> i32;
}

#[repr(align(4096))]
struct Alone(AtomicU64);

static WORD: Alone = Alone(AtomicU64::new(0));

fn main() -> io::Result<()> {
    // Both pages have to be present before they have a physical address.
    store(WORD.0.as_ptr(), 0);
    println!("{}", process::id());
    for address in [
        site_plain as *const () as u64,
        site_store as *const () as u64,
        WORD.0.as_ptr() as u64,
        site_nop as *const () as u64,
    ] {
        println!("{address} {}", physical(address)?);
    }
    for line in io::stdin().lines() {
        let line = line?;
        let parsed = line
            .split_once(' ')
            .and_then(|(command, times)| Some((command, times.parse().ok()?)));
        let (command, times) = parsed.ok_or_else(|| io::Error::other("expected COMMAND N"))?;
        let started = ticks();
        run(command, times)?;
        println!("{}", ticks() - started);
    }
    Ok(())
}

fn run(command: &str, times: u64) -> io::Result<()> {
    let plain = |pointer: *const u8| {
        (0..times).for_each(|number| assert_eq!(site_plain(pointer, number), number + 1))
    };
    match command {
        "plain" => plain(ptr::null()),
        "nop" => {
            (0..times).for_each(|number| assert_eq!(site_nop(ptr::null(), number), number + 1))
        }
        // RDI leads to a pointer to a string that straddles two pages, or runs into an absent one.
        "string" | "torn" => {
            let text = fresh_pages(2).wrapping_add(PAGE - 3);
            let bytes: &[u8] = if command == "torn" {
                b"str"
            } else {
                b"straddles\0"
            };
            // SAFETY: the bytes fit in the two pages.
            unsafe { text.copy_from(bytes.as_ptr(), bytes.len()) };
            plain(ptr::from_ref(&text).cast());
        }
        "store" => (0..times).for_each(|number| store(WORD.0.as_ptr(), number)),
        "fault" => (0..times).for_each(|number| store(fresh_pages(1).cast(), number)),
        "mixed" => (0..times).for_each(|number| {
            site_plain(ptr::null(), number);
            store(WORD.0.as_ptr(), number);
        }),
        // One call with a hardware breakpoint set, and one without.
        "debugged" => {
            for number in 0..times {
                let breakpoint = hardware_breakpoint()?;
                site_plain(ptr::null(), number);
                drop(breakpoint);
                site_plain(ptr::null(), number);
            }
        }
        "threads" => {
            thread::scope(|scope| (0..2).for_each(|_| _ = scope.spawn(|| plain(ptr::null()))))
        }
        "child" => {
            // SAFETY: there is no other thread.
            if unsafe { fork() } == 0 {
                plain(ptr::null());
                process::exit(0);
            }
            let mut status = -1;
            // SAFETY: the call writes one number.
            unsafe { wait(&mut status) };
            assert_eq!(status, 0);
        }
        _ => return Err(io::Error::other(format!("no command `{command}`"))),
    }
    Ok(())
}

fn store(word: *mut u64, number: u64) {
    // SAFETY: callers pass a word that nothing else uses.
    unsafe {
        site_store(word, number);
        assert_eq!(word.read_volatile(), number);
    }
}

/// Has a debug register watch writes to [`WORD`] until the descriptor is closed.
fn hardware_breakpoint() -> io::Result<OwnedFd> {
    const PERF_EVENT_OPEN: i64 = 298;
    const PERF_TYPE_BREAKPOINT: u64 = 5;
    const WRITES: u64 = 2;
    // A `perf_event_attr`: its type and size, and later `bp_type`, `bp_addr` and `bp_len`.
    let mut attributes = [0; 9];
    attributes[0] = 72 << 32 | PERF_TYPE_BREAKPOINT;
    attributes[6..].copy_from_slice(&[WRITES << 32, WORD.0.as_ptr() as u64, 8]);
    // SAFETY: the call reads 72 bytes, and returns a new descriptor or an error.
    unsafe {
        match syscall(PERF_EVENT_OPEN, attributes.as_ptr(), 0, -1, -1, 0_u64) {
            ..0 => Err(io::Error::last_os_error()),
            descriptor => Ok(OwnedFd::from_raw_fd(descriptor as i32)),
        }
    }
}

/// Memory that faults at its first use. It is never freed.
fn fresh_pages(count: usize) -> *mut u8 {
    const READ_WRITE: i32 = 3;
    const PRIVATE_ANONYMOUS: i32 = 0x22;
    // SAFETY: a new mapping replaces nothing.
    let pages = unsafe {
        mmap(
            ptr::null_mut(),
            count * PAGE,
            READ_WRITE,
            PRIVATE_ANONYMOUS,
            -1,
            0,
        )
    };
    assert_ne!(pages as isize, -1);
    pages
}

fn ticks() -> u64 {
    // SAFETY: every x86-64 processor has the instruction.
    unsafe { _rdtsc() }
}
