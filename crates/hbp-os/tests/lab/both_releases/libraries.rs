use hbp_core::{ErrorKind, Gva};
use hbp_lab::{guest, guest_file};
use hbp_os::Executable;
use object::{Object, ObjectSymbol};

use crate::monitor::{Monitor, hex};

const LIBC: &str = "/lib/x86_64-linux-gnu/libc.so.6";

/// Where the guest's `/proc/PID/maps` and the file's own tables put a symbol.
fn expected(pid: u32, path: &str, name: &str) -> Gva {
    let file_name = path.rsplit('/').next().unwrap();
    let first = guest().sh(&format!("grep -m1 '/{file_name}$' /proc/{pid}/maps"));
    let bytes = std::fs::read(guest_file(path)).unwrap();
    let file = object::File::parse(&*bytes).unwrap();
    let mut symbols = file.dynamic_symbols().chain(file.symbols());
    let symbol = symbols.find(|symbol| symbol.name() == Ok(name)).unwrap();
    Gva(hex(first.split('-').next().unwrap())) + symbol.address()
}

#[test]
#[ignore = "needs the lab"]
fn libraries_and_programs_are_where_the_guest_mapped_them() {
    let mut program = guest().spawn("exec threads");
    let pid = program.read_line().parse().unwrap();
    let mut monitor = Monitor::open();
    let task = monitor.task(pid);
    let Monitor { mut xen, os } = monitor;

    let libc = Executable::open(guest_file(LIBC)).unwrap();
    let mut in_memory = |module, pattern| {
        os.module_symbols(&mut xen, Some(task), module, pattern)
            .unwrap()
    };
    assert_eq!(
        in_memory("libc", "getpid").unwrap()[0].address,
        expected(pid, LIBC, "getpid")
    );
    assert_eq!(in_memory("libnowhere", "getpid"), None);
    let everything = in_memory("libc.so.6", "*");
    assert!(everything.as_ref().unwrap().len() > 1500);
    assert_eq!(
        os.file_symbols(&mut xen, task, &libc, "*").unwrap(),
        everything
    );

    let bytes = std::fs::read(guest_file(LIBC)).unwrap();
    let renamed = Executable::from_bytes("copy.so", bytes).unwrap();
    assert_eq!(
        os.file_symbols(&mut xen, task, &renamed, "*").unwrap(),
        everything
    );

    let other = std::fs::read(guest_file("/lib/x86_64-linux-gnu/libgcc_s.so.1")).unwrap();
    let mut other_build = other.clone();
    let id = object::File::parse(&*other)
        .unwrap()
        .build_id()
        .unwrap()
        .unwrap();
    other_build[id.as_ptr().addr() - other.as_ptr().addr()] ^= 1;
    let other_build = Executable::from_bytes("libgcc_s.so.1", other_build).unwrap();
    let refusal = os
        .file_symbols(&mut xen, task, &other_build, "*")
        .unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::InvalidInput);
    assert_eq!(refusal.cause().matches("build id").count(), 2, "{refusal}");

    let own = Executable::open(guest_file("/bin/threads")).unwrap();
    let main = os
        .file_symbols(&mut xen, task, &own, "main")
        .unwrap()
        .unwrap();
    assert_eq!(main[0].address, expected(pid, "/bin/threads", "main"));
}
