use std::time::{Duration, Instant};

use hbp_core::{ErrorKind, Gva};
use hbp_lab::guest;
use hbp_os::{Profile, ValueKind};
use hbp_xen::Xen;

use crate::monitor::{Monitor, hex, registers};

/// Address, letter and name.
fn listed(lines: &str) -> Vec<(Gva, &str, &str)> {
    let fields = lines
        .lines()
        .map(|line| line.split_whitespace().collect::<Vec<_>>());
    fields.map(|f| (Gva(hex(f[0])), f[1], f[2])).collect()
}

#[test]
#[ignore = "needs the lab"]
fn symbols_are_where_the_guest_says() {
    let mut xen = Xen::open("guest").unwrap();
    let (vcpus, start) = (registers(&mut xen), Instant::now());
    let os = hbp_os::detect(&mut xen, &vcpus, None).unwrap();
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let peak = status
        .lines()
        .find(|line| line.starts_with("VmHWM"))
        .unwrap();
    println!(
        "found the kernel in {:?} (emulated); {peak}",
        start.elapsed()
    );
    assert_eq!(os.identity(), guest().sh("cat /proc/version"));

    // One address in 256, since the emulated guest is slow to print them all.
    let sample = guest().spawn("grep -F 'a00 ' /proc/kallsyms | grep -v -e __pfx_ -e '\\['");
    let sample = sample.within(Duration::from_secs(120)).wait().stdout;
    assert!(listed(&sample).len() > 200, "{sample}");
    for (address, letter, name) in listed(&sample) {
        match os.symbols(name) {
            Ok(found) if found.iter().any(|symbol| symbol.address == address) => {}
            _ if "tTW".contains(letter) && !os.is_permanent(address) => {}
            other => panic!("{name} is at {address}, not {other:?}"),
        }
        if address.is_kernel() {
            assert_eq!(os.symbol_at(address).unwrap().address, address, "{name}");
        }
    }
}

#[test]
#[ignore = "needs the lab"]
fn globs_and_signatures_describe_real_functions() {
    let Monitor { os, .. } = Monitor::open();
    let all = os.symbols("*").unwrap();
    let has = |name: &str| all.iter().any(|symbol| symbol.name == name);
    assert!(all.len() > 30_000 && has("vfs_read") && has("__x64_sys_openat"));
    for name in [
        "entry_SYSCALL_64",
        "exc_int3",
        "start_kernel",
        "init_task",
        "_stext",
        "ftrace_call",
    ] {
        assert!(!has(name), "{name}");
    }
    assert_eq!(
        os.symbols("start_kernel").unwrap_err().kind(),
        ErrorKind::Unsupported
    );
    assert!(
        os.symbols("do_sys_opneat2")
            .unwrap_err()
            .to_string()
            .contains("do_sys_openat2")
    );

    let open = os.signature("do_sys_openat2").unwrap();
    let parameters: Vec<_> = open
        .parameters
        .iter()
        .map(|p| (&*p.name, &*p.type_name, p.kind))
        .collect();
    let expected = [
        ("dfd", "int", ValueKind::Signed(4)),
        ("filename", "const char *", ValueKind::CString),
        ("how", "struct open_how *", ValueKind::Pointer),
    ];
    assert_eq!(parameters, expected);
    assert!(matches!(open.result, Some(ValueKind::Signed(_))));
    // Its `sockptr_t` fills two registers.
    let option = os.signature("sock_setsockopt").unwrap();
    assert_eq!(option.parameters[5].name, "optlen");
}

#[test]
#[ignore = "needs the lab"]
fn a_module_has_symbols_while_it_is_loaded() {
    let Monitor { mut xen, os } = Monitor::open();
    let mut find = || {
        os.module_symbols(&mut xen, None, "dummy", "dummy_xm*")
            .unwrap()
    };
    assert_eq!(find(), None);
    guest().sh("insmod /lib/modules/dummy.ko");
    let symbols = find().unwrap();
    let text = hex(&guest().sh("cat /sys/module/dummy/sections/.text")[2..]);
    guest().sh("rmmod dummy");
    assert_eq!((symbols.len(), &*symbols[0].name), (1, "dummy_xmit"));
    assert!((text..text + 4096).contains(&symbols[0].address.0));
    assert!(!os.is_permanent(symbols[0].address));
    assert_eq!(find(), None);
}

#[test]
#[ignore = "needs the lab"]
fn a_system_map_is_slid_into_place_or_refused() {
    let Monitor { mut xen, os } = Monitor::open();
    let address = |name| os.symbols(name).unwrap()[0].address.0;
    let slide = address("_stext") - 0xffff_ffff_8100_0000;
    let map = |shift: u64| {
        let line = |name| {
            format!(
                "{:x} T {name}\n",
                address(name) - slide + shift * u64::from(name == "vfs_read")
            )
        };
        let lines = [
            "_text",
            "_stext",
            "vfs_read",
            "_etext",
            "linux_banner",
            "_end",
        ]
        .map(line);
        Profile::from_bytes("System.map", lines.concat().as_bytes()).unwrap()
    };
    let vcpus = registers(&mut xen);
    let profiled = hbp_os::detect(&mut xen, &vcpus, Some(&map(0))).unwrap();
    assert_eq!(
        profiled.symbols("vfs_read").unwrap()[0].address.0,
        address("vfs_read")
    );
    // This map does not name the permanent root, which is then found by its content.
    assert_eq!(profiled.kernel_space(), os.kernel_space());
    let refusal = hbp_os::detect(&mut xen, &vcpus, Some(&map(16)))
        .err()
        .unwrap();
    assert!(
        refusal.cause().contains(os.identity()) && refusal.cause().contains("vfs_read"),
        "{refusal}"
    );
}
