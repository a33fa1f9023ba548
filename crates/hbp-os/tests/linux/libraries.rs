use hbp_core::{ErrorKind, Gva};
use hbp_os::Executable;
use hbp_sim::linux::{Library, Linux, Thread};
use hbp_sim::{Call, Page};

use crate::{Monitor, RELEASES};

pub(crate) fn libc(version: u8) -> Library {
    Library::new(
        "libc.so.6",
        &[("open", &[0xc3]), ("getpid", &[0xb0, version, 0xc3])],
    )
}

fn unmap(linux: &Linux, thread: &Thread, page: Gva) {
    let machine = linux.machine();
    let entry = machine
        .entry(thread.space().unwrap(), page, Page::CODE)
        .unwrap();
    machine.call(Call::store(machine.direct(entry), 0)).unwrap();
}

#[test]
fn a_library_is_found_once_it_is_mapped() {
    for release in RELEASES {
        let linux = Linux::builder().release(release).boot().unwrap();
        let (cat, library) = (linux.spawn("cat").unwrap(), libc(1));
        let file = Executable::from_bytes("libc.so.6", library.bytes().into()).unwrap();
        let mut monitor = Monitor::of(&linux);
        let task = monitor.task(&cat);
        let Monitor { mut guest, os } = monitor;
        let mut find = || {
            let in_memory = os
                .module_symbols(&mut *guest, Some(task), "libc", "get*")
                .unwrap();
            assert_eq!(
                os.file_symbols(&mut *guest, task, &file, "get*").unwrap(),
                in_memory
            );
            in_memory.map(|symbols| symbols[0].address)
        };
        // With the library itself these fill a maple leaf.
        for number in 0..13 {
            assert_eq!(find(), None);
            cat.map(&Library::new(
                &format!("libc{number}.so"),
                &[("getpid", &[0xc3])],
            ))
            .unwrap();
        }
        let base = cat.map(&library).unwrap();
        assert_eq!(
            find(),
            Some(base + library.offset("getpid").unwrap()),
            "{release:?}"
        );
    }
}

#[test]
fn absent_pages_come_from_the_page_cache_or_are_unreadable() {
    let linux = Linux::boot();
    let cat = linux.spawn("cat").unwrap();
    let base = cat.map(&libc(1)).unwrap();
    let frame = linux
        .machine()
        .translate(cat.space().unwrap(), base)
        .unwrap()
        .frame();
    (0..3).for_each(|page| unmap(&linux, &cat, base + page * 4096));
    let mut monitor = Monitor::of(&linux);
    let task = monitor.task(&cat);
    let mut find = || {
        monitor
            .os
            .module_symbols(&mut *monitor.guest, Some(task), "libc", "open")
    };
    assert_eq!(find().unwrap().unwrap()[0].address, base + 4096);

    // Clearing the flags of its `struct page` says that the page is still being read from disk.
    let page = Gva(0xffff_ea00_0000_0000) + frame.0 * 64;
    linux.machine().call(Call::store(page, 0)).unwrap();
    assert_eq!(find().unwrap_err().kind(), ErrorKind::Unreadable);
}

#[test]
fn a_file_from_another_build_is_refused_with_both_ids() {
    let linux = Linux::boot();
    let cat = linux.spawn("cat").unwrap();
    cat.map(&libc(1)).unwrap();
    let mut monitor = Monitor::of(&linux);
    let task = monitor.task(&cat);
    let file = Executable::from_bytes("libc.so.6", libc(2).bytes().into()).unwrap();
    let refusal = monitor
        .os
        .file_symbols(&mut *monitor.guest, task, &file, "open")
        .unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::InvalidInput);
    assert_eq!(refusal.cause().matches("build id").count(), 2, "{refusal}");
}
