//! Memory management on Linux. Every address is one of the layout's, where no Rust value lives.

use std::ffi::c_void;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, FromRawFd};

use hbp_workload::layout::PAGE_SIZE;
use libc::{MAP_ANONYMOUS, MAP_FAILED, MAP_FIXED, MAP_PRIVATE, PROT_EXEC, PROT_READ, PROT_WRITE};

fn check(succeeded: bool, call: &str) -> io::Result<()> {
    if succeeded {
        return Ok(());
    }
    let cause = io::Error::last_os_error();
    Err(io::Error::other(format!("{call} failed: {cause}")))
}

pub(crate) fn allocate(at: u64, size: usize) -> io::Result<()> {
    let (rights, flags) = (PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS);
    // SAFETY: without MAP_FIXED the address is a hint, and nothing is replaced.
    let got = unsafe { libc::mmap(at as *mut c_void, size, rights, flags, -1, 0) };
    check(got != MAP_FAILED, "mmap")?;
    if got as u64 != at {
        return Err(io::Error::other(format!("{at:#x} is taken; start again")));
    }
    // A kernel without huge pages refuses this, and needs no telling.
    let _ = advise(at, size, libc::MADV_NOHUGEPAGE);
    Ok(())
}

/// The default limit, 8 MiB, is enough.
pub(crate) fn allow_locking(_size: usize) {}

pub(crate) fn lock(at: u64, size: usize) -> bool {
    // SAFETY: locking changes no contents.
    unsafe { libc::mlock(at as *const c_void, size) == 0 }
}

pub(crate) fn make_executable(at: u64, size: usize) -> io::Result<()> {
    // SAFETY: the range is the layout's, and is not written again.
    let status = unsafe { libc::mprotect(at as *mut c_void, size, PROT_READ | PROT_EXEC) };
    check(status == 0, "mprotect")
}

/// Replaces the page at `at` with a copy-on-write mapping of `code` in a new frame.
pub(crate) fn map_copy(at: u64, code: &[u8; PAGE_SIZE]) -> io::Result<()> {
    // SAFETY: the name is a C string.
    let descriptor = unsafe { libc::memfd_create(c"restless".as_ptr(), libc::MFD_CLOEXEC) };
    check(descriptor >= 0, "memfd_create")?;
    // SAFETY: the descriptor is new, and nothing else owns it.
    let mut file = unsafe { File::from_raw_fd(descriptor) };
    file.write_all(code)?;
    let (rights, flags) = (PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_FIXED);
    // SAFETY: what it replaces is the layout's own page.
    let got = unsafe { libc::mmap(at as _, PAGE_SIZE, rights, flags, file.as_raw_fd(), 0) };
    check(got != MAP_FAILED, "mmap")
}

/// Takes a page of `map_copy` out of the page tables. The next use brings it back.
pub(crate) fn drop_copy(at: u64) -> io::Result<()> {
    advise(at, PAGE_SIZE, libc::MADV_DONTNEED)
}

/// Lets the system take the pages if it is short, which clears their accessed and dirty bits.
pub(crate) fn offer(at: u64, size: usize) -> io::Result<()> {
    advise(at, size, libc::MADV_FREE)
}

/// Frees the frames. The addresses stay usable.
pub(crate) fn release(at: u64, size: usize) -> io::Result<()> {
    advise(at, size, libc::MADV_DONTNEED)
}

fn advise(at: u64, size: usize, advice: i32) -> io::Result<()> {
    // SAFETY: the range is the layout's, and stays mapped.
    let status = unsafe { libc::madvise(at as *mut c_void, size, advice) };
    check(status == 0, "madvise")
}
