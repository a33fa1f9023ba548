//! A read that the host fails is an error. It is never taken for something that the guest lacks.

use hbp_core::{ErrorKind, Result, VcpuId};
use hbp_os::Executable;
use hbp_sim::linux::Linux;

use crate::Monitor;
use crate::libraries::libc;

/// The reads before these are the long search for the kernel's image.
const LAST_READS: u64 = 200;

#[track_caller]
fn assert_reported<T>(linux: &Linux, mut ask: impl FnMut() -> Result<T>) {
    let machine = linux.machine();
    let before = machine.counts().calls;
    ask().unwrap();
    let reads = machine.counts().calls - before;
    for read in reads.saturating_sub(LAST_READS)..reads {
        machine.fail_call(read);
        let kind = ask().err().map(|error| error.kind());
        assert_eq!(kind, Some(ErrorKind::Host), "read {read} of {reads}");
    }
}

#[test]
fn while_the_kernel_is_found() {
    let vmemmap = 0xffff_ea00_0000_0000_u64.to_le_bytes();
    let builder = Linux::builder().function("vmemmap_base", &vmemmap);
    let linux = builder.boot().unwrap();
    let mut guest = linux.machine().connect();
    let vcpus = [guest.registers(VcpuId(0)).unwrap()];
    assert_reported(&linux, || hbp_os::detect(&mut *guest, &vcpus, None));
}

#[test]
fn in_a_process_whose_first_thread_has_ended() {
    let linux = Linux::boot();
    let first = linux.spawn("cat").unwrap();
    first.spawn_thread().unwrap();
    first.exit(0).unwrap();
    let Monitor { mut guest, os } = Monitor::of(&linux);
    assert_reported(&linux, || os.processes(&mut *guest));
}

#[test]
fn in_a_library_that_is_known_by_its_build_id_alone() {
    let linux = Linux::boot();
    let (cat, library) = (linux.spawn("cat").unwrap(), libc(1));
    cat.map(&library).unwrap();
    let copy = Executable::from_bytes("copy.so", library.bytes().into()).unwrap();
    let mut monitor = Monitor::of(&linux);
    let task = monitor.task(&cat);
    let Monitor { mut guest, os } = monitor;
    assert_reported(&linux, || os.file_symbols(&mut *guest, task, &copy, "open"));
}
