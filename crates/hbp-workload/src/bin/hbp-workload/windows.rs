//! Memory management on Windows. Every address is one of the layout's, where no Rust value lives.

use std::ffi::c_void;
use std::io;
use std::os::windows::io::{FromRawHandle, OwnedHandle};
use std::ptr::{self, null};

use hbp_workload::layout::PAGE_SIZE;
use windows_sys::Win32::Foundation::INVALID_HANDLE_VALUE;
use windows_sys::Win32::System::Memory::*;
use windows_sys::Win32::System::Threading::{GetCurrentProcess, SetProcessWorkingSetSize};

fn check(succeeded: bool, call: &str) -> io::Result<()> {
    if succeeded {
        return Ok(());
    }
    let cause = io::Error::last_os_error();
    Err(io::Error::other(format!("{call} failed: {cause}")))
}

fn virtual_alloc(at: u64, size: usize, kind: VIRTUAL_ALLOCATION_TYPE) -> io::Result<()> {
    // SAFETY: the range is the layout's, and reserving fails where something else is mapped.
    let got = unsafe { VirtualAlloc(at as *const c_void, size, kind, PAGE_READWRITE) };
    check(got as u64 == at, "VirtualAlloc")
}

pub(crate) fn allocate(at: u64, size: usize) -> io::Result<()> {
    virtual_alloc(at, size, MEM_RESERVE | MEM_COMMIT)
}

/// A process can lock no more than its minimum working set. If this fails, `lock` does too.
pub(crate) fn allow_locking(size: usize) {
    // SAFETY: neither call takes a pointer.
    unsafe { SetProcessWorkingSetSize(GetCurrentProcess(), 2 * size, 16 * size) };
}

pub(crate) fn lock(at: u64, size: usize) -> bool {
    // SAFETY: locking changes no contents.
    unsafe { VirtualLock(at as *const c_void, size) != 0 }
}

pub(crate) fn make_executable(at: u64, size: usize) -> io::Result<()> {
    // SAFETY: the range is the layout's, and is not written again.
    let status = unsafe { VirtualProtect(at as *const c_void, size, PAGE_EXECUTE_READ, &mut 0) };
    check(status != 0, "VirtualProtect")
}

/// Replaces the page at `at` with a copy-on-write mapping of `code` in a new frame.
pub(crate) fn map_copy(at: u64, code: &[u8; PAGE_SIZE]) -> io::Result<()> {
    let (paging_file, rights) = (INVALID_HANDLE_VALUE, PAGE_EXECUTE_READWRITE);
    // SAFETY: both pointers may be null.
    let section =
        unsafe { CreateFileMappingW(paging_file, null(), rights, 0, PAGE_SIZE as u32, null()) };
    check(!section.is_null(), "CreateFileMapping")?;
    // SAFETY: the handle is new, and nothing else owns it. A view keeps the section alive.
    let _owner = unsafe { OwnedHandle::from_raw_handle(section) };
    // SAFETY: the system picks a free address.
    let writable = unsafe { MapViewOfFile(section, FILE_MAP_WRITE, 0, 0, PAGE_SIZE) };
    check(!writable.Value.is_null(), "MapViewOfFile")?;
    let at = at as *mut c_void;
    // SAFETY: `writable` is a page long and is not used again. `at` is the layout's own page: an
    // allocation at first and a view later, so one of the two calls frees it.
    let view = unsafe {
        ptr::copy_nonoverlapping(code.as_ptr(), writable.Value.cast(), PAGE_SIZE);
        UnmapViewOfFile(writable);
        if UnmapViewOfFile(MEMORY_MAPPED_VIEW_ADDRESS { Value: at }) == 0 {
            VirtualFree(at, 0, MEM_RELEASE);
        }
        MapViewOfFileEx(
            section,
            FILE_MAP_COPY | FILE_MAP_EXECUTE,
            0,
            0,
            PAGE_SIZE,
            at,
        )
    };
    check(view.Value == at, "MapViewOfFileEx")
}

/// Takes a page of `map_copy` out of the page tables. The next use brings it back.
pub(crate) fn drop_copy(at: u64) -> io::Result<()> {
    // SAFETY: no contents change. Unlocking a page that is not locked reports a failure and
    // removes the page from the working set, as documented.
    unsafe { VirtualUnlock(at as *const c_void, PAGE_SIZE) };
    Ok(())
}

/// Lets the system take the pages if it is short, which clears their dirty bits.
pub(crate) fn offer(at: u64, size: usize) -> io::Result<()> {
    virtual_alloc(at, size, MEM_RESET)
}

/// Frees the frames. The addresses stay usable.
pub(crate) fn release(at: u64, size: usize) -> io::Result<()> {
    // SAFETY: the range is the layout's, and is committed again before any use.
    let status = unsafe { VirtualFree(at as *mut c_void, size, MEM_DECOMMIT) };
    check(status != 0, "VirtualFree")?;
    virtual_alloc(at, size, MEM_COMMIT)
}
