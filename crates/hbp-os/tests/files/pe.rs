//! PE files.

use hbp_core::ErrorKind;
use hbp_lab::host::Suite;
use hbp_os::Executable;

use crate::{DLL_GZ, damage, read_all};

const WINE_DIRECTORY: &str = "usr/lib/x86_64-linux-gnu/wine/x86_64-windows";

fn dll() -> Vec<u8> {
    read_all(flate2::read::GzDecoder::new(DLL_GZ))
}

fn wine(name: &str) -> Executable {
    let root = Suite::Bookworm.unpack(&["libwine"]).unwrap();
    Executable::open(root.join(WINE_DIRECTORY).join(name)).unwrap()
}

#[test]
fn exports_of_a_linked_library_are_code_data_or_forwarded() {
    let file = Executable::from_bytes("kernel.dll", dll()).unwrap();
    let load_process_id = b"\x48\x8b\x81\x40\x04\0\0\xc3";
    assert!(
        file.code("PsGetProcessId")
            .unwrap()
            .starts_with(load_process_id)
    );
    file.check("NtBuildNumber").unwrap();
    assert_eq!(file.code("NtBuildNumber"), None);
    assert_eq!(file.check("Nt*").unwrap_err().kind(), ErrorKind::NotFound);
    assert!(
        file.check("HeapAlloc")
            .unwrap_err()
            .cause()
            .contains("forwarded")
    );
}

#[test]
fn a_truncated_or_32_bit_file_is_refused() {
    let mut i386 = dll();
    let machine = usize::from(i386[0x3c]) + 4;
    i386[machine..machine + 2].copy_from_slice(&0x14c_u16.to_le_bytes());
    for (bytes, cause) in [
        (dll()[..100].to_vec(), "not a whole"),
        (dll()[..0x600].to_vec(), "ends inside a section"),
        (i386, "not built for x86-64"),
    ] {
        let error = Executable::from_bytes("kernel.dll", bytes).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.cause().contains(cause), "{error}");
    }
}

#[test]
fn a_damaged_file_causes_no_panic() {
    damage(&dll(), 2000, |bytes| {
        match Executable::from_bytes("kernel.dll", bytes) {
            Ok(file) => assert!(
                file.code("PsGetProcessId")
                    .is_none_or(|code| code.len() < 3072)
            ),
            Err(error) => assert_eq!(error.kind(), ErrorKind::InvalidInput),
        }
    });
}

#[test]
#[ignore = "needs Debian's packages"]
fn wines_system_call_stubs_are_found_by_export() {
    let ntdll = wine("ntdll.dll");
    for name in [
        "NtCreateFile",
        "NtClose",
        "ZwReadFile",
        "NtAllocateVirtualMemory",
    ] {
        // mov r10, rcx; mov eax, ..
        assert!(
            ntdll.code(name).unwrap().starts_with(b"\x4c\x8b\xd1\xb8"),
            "{name}"
        );
    }
    assert_ne!(ntdll.code("NtCreateFile"), ntdll.code("NtClose"));
    // A static function, which only the COFF symbols name.
    assert!(ntdll.code("load_dll").is_some());
}

#[test]
#[ignore = "needs Debian's packages"]
fn wines_forwarders_and_variables_are_not_code() {
    let kernel32 = wine("kernel32.dll");
    assert!(kernel32.code("CreateFileW").is_some());
    assert_eq!(
        kernel32.check("HeapAlloc").unwrap_err().kind(),
        ErrorKind::Unsupported
    );
    let kernel = wine("ntoskrnl.exe");
    assert!(kernel.code("PsGetCurrentProcessId").is_some());
    kernel.check("PsInitialSystemProcess").unwrap();
    assert_eq!(kernel.code("PsInitialSystemProcess"), None);
}
