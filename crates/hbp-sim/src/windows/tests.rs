//! What `hbp-os` makes of this guest.

use std::sync::Arc;

use hbp_core::{ErrorKind, Gva, Registers, Result, Transport, VcpuId};
use hbp_os::{Executable, Family, Hook, Lifecycle, Os, Profile, Symbol, Task, read_unicode_string};

use super::layout::*;
use super::{Image, Thread, Windows};
use crate::Machine;
use crate::random::Random;

const RET: &[u8] = &[0xc3];

struct Bench {
    windows: Windows,
    memory: Box<dyn Transport>,
    notepad: Thread,
}

impl Bench {
    fn new() -> Result<Self> {
        let windows = Windows::boot(Machine::builder())?;
        let notepad = windows.spawn(&windows.system(), &Image::new("notepad.exe"))?;
        let memory = windows.machine().connect();
        Ok(Self {
            windows,
            memory,
            notepad,
        })
    }

    fn detect(&mut self, profile: Option<&str>) -> Result<Arc<dyn Os>> {
        let profile = profile.map(|text| Profile::from_bytes("nt.json", text.as_bytes()));
        let registers = self.memory.registers(VcpuId(0))?;
        hbp_os::detect(
            &mut *self.memory,
            &[registers],
            profile.transpose()?.as_ref(),
        )
    }

    fn os(&mut self) -> Result<Arc<dyn Os>> {
        self.detect(Some(&self.windows.profile()))
    }

    /// The registers of a vCPU whose current thread is `thread`.
    fn running(&mut self, thread: &Thread, rcx: u64) -> Result<Registers> {
        self.windows
            .call(thread, self.windows.kernel.symbol("NtClose")?, &[])?;
        let mut registers = self.memory.registers(VcpuId(0))?;
        registers.rcx = rcx;
        Ok(registers)
    }
}

fn task(thread: &Thread) -> Task {
    Task(thread.record)
}

fn names(symbols: &[Symbol]) -> Vec<&str> {
    symbols.iter().map(|symbol| &*symbol.name).collect()
}

fn failure<T>(result: Result<T>) -> (ErrorKind, String) {
    let error = result.err().expect("an error");
    (error.kind(), error.to_string())
}

#[test]
fn the_kernel_is_found_while_the_only_vcpu_is_in_user_mode_on_a_shadow_root() -> Result<()> {
    let mut bench = Bench::new()?;
    bench.windows.system_call(&bench.notepad, "NtClose", &[])?;
    let mut registers = bench.memory.registers(VcpuId(0))?;
    // User mode may put anything in its own GS base.
    (registers.cpl, registers.kernel_gs_base) = (3, registers.gs_base);
    registers.gs_base = 0xffff_dead_0000_0000;
    let shadow = hbp_core::AddressSpace::of(&registers);
    assert!(
        shadow
            .translate(&mut *bench.memory, bench.windows.kernel.base)
            .is_err()
    );

    let os = hbp_os::detect(&mut *bench.memory, std::slice::from_ref(&registers), None)?;
    assert_eq!(os.family(), Family::Windows);
    let identity = "Windows build 19041 with ntkrnlmp.pdb 0123456789ABCDEF00112233445566771";
    assert_eq!(os.identity(), identity);
    assert_eq!(
        os.kernel_space().root(),
        bench.windows.machine.kernel_space().root()
    );
    assert_eq!(
        os.current_task(&mut *bench.memory, &registers)?,
        task(&bench.notepad)
    );
    Ok(())
}

#[test]
fn without_a_profile_exports_work_and_the_rest_says_what_to_download() -> Result<()> {
    let mut bench = Bench::new()?;
    let os = bench.detect(None)?;
    assert_eq!(
        os.symbols("NtClose")?[0].address,
        bench.windows.kernel.symbol("NtClose")?
    );
    let memory = &mut *bench.memory;
    for (kind, text) in [
        failure(os.symbols("NtOpenKey")),
        failure(os.processes(memory)),
        failure(os.hook_address(Hook::Exit)),
        failure(os.module_symbols(memory, Some(task(&bench.notepad)), "ntdll", "NtClose")),
    ] {
        assert_eq!(kind, ErrorKind::NotFound);
        let path = "symbols/ntkrnlmp.pdb/0123456789ABCDEF00112233445566771/ntkrnlmp.pdb";
        assert!(text.contains(path) && text.contains("--profile"), "{text}");
    }
    Ok(())
}

#[test]
fn a_profile_of_another_age_or_system_is_refused_with_both_identities() -> Result<()> {
    let mut bench = Bench::new()?;
    let older = bench
        .windows
        .profile()
        .replace(r#""age": 1"#, r#""age": 26"#);
    let linux = "ffffffff81000000 T _text\nffffffff82000000 B _end\n";
    for (profile, identity) in [(&*older, "5566771A"), (linux, "Linux")] {
        let (kind, text) = failure(bench.detect(Some(profile)));
        assert_eq!(kind, ErrorKind::InvalidInput);
        assert!(
            text.contains(identity) && text.contains("5566771\""),
            "{text}"
        );
    }
    Ok(())
}

#[test]
fn a_kernel_that_is_still_booting_or_too_old_is_told_apart() -> Result<()> {
    let mut bench = Bench::new()?;
    bench
        .windows
        .set(bench.windows.kernel.symbol("PsInitialSystemProcess")?, 0)?;
    assert_eq!(failure(bench.os()).0, ErrorKind::NotFound);
    bench
        .windows
        .set(bench.windows.kernel.symbol("NtBuildNumber")?, 7601)?;
    assert_eq!(failure(bench.os()).0, ErrorKind::Unsupported);
    Ok(())
}

#[test]
fn globs_leave_out_strings_entry_stubs_and_freed_code() -> Result<()> {
    let mut bench = Bench::new()?;
    let os = bench.os()?;
    assert_eq!(
        names(&os.symbols("*Nt*")?),
        ["NtCreateFile", "NtClose", "NtOpenKey"]
    );
    assert_eq!(failure(os.symbols("KiSystemCall*")).0, ErrorKind::NotFound);
    assert!(os.symbols("KiSystemCall64Shadow")?[0].is_code);
    assert_eq!(
        failure(os.symbols("Phase1Initialization")).0,
        ErrorKind::Unsupported
    );

    let address = |name| bench.windows.kernel.symbol(name);
    assert_eq!(
        os.symbol_at(address("NtClose")? + 4)
            .map(|s| s.name)
            .as_deref(),
        Some("NtClose")
    );
    assert!(os.is_permanent(address("PsGetCurrentProcessId")?));
    assert!(!os.is_permanent(address("NtClose")?));
    assert_eq!(os.field_offset("EPROCESS", "UniqueProcessId")?, PROCESS_ID);
    Ok(())
}

#[test]
fn processes_have_both_roots_and_ended_ones_are_left_out() -> Result<()> {
    let mut bench = Bench::new()?;
    let os = bench.os()?;
    let (windows, memory, notepad) = (&bench.windows, &mut *bench.memory, &bench.notepad);
    let first = windows.spawn(notepad, &Image::new("RuntimeBroker.exe"))?;
    let second = windows.spawn_thread(&first)?;
    assert_eq!(
        os.threads(memory, task(&second))?,
        [task(&first), task(&second)]
    );
    windows.exit(&first, 0)?;
    windows.exit(&windows.spawn(notepad, &Image::new("gone.exe"))?, 0)?;

    let system = task(&windows.system());
    assert_eq!(
        os.processes(memory)?,
        [system, task(notepad), task(&second)]
    );
    let broker = os.process(memory, task(&second))?;
    assert_eq!(
        (broker.pid, broker.tid, broker.ppid),
        (first.pid(), second.tid(), notepad.pid())
    );
    assert_eq!(broker.name, "RuntimeBroker.e");
    assert_eq!(
        os.kernel_stack(memory, task(&second))?.end,
        second.kernel_stack_top
    );

    let roots = [notepad.space().root(), notepad.process.user_root];
    assert_eq!(os.roots(memory, task(notepad))?, roots);
    assert_eq!(os.roots(memory, system)?, []);
    windows.set(notepad.process.record + USER_ROOT, 1)?;
    assert_eq!(os.roots(memory, task(notepad))?, roots[..1]);
    Ok(())
}

#[test]
fn a_string_is_read_through_a_transition_entry_and_made_printable() -> Result<()> {
    let mut bench = Bench::new()?;
    let space = bench
        .os()?
        .kernel_space()
        .with_root(bench.notepad.space().root());
    let at = bench
        .windows
        .unicode_string(&bench.notepad, "C:\\é😀\u{1b}[2J")?;
    bench.windows.trim(&bench.notepad, at)?;
    assert!(
        bench
            .notepad
            .space()
            .translate(&mut *bench.memory, at)
            .is_err()
    );
    assert_eq!(
        read_unicode_string(&mut *bench.memory, space, at)?,
        r"C:\é😀\x1b[2J"
    );
    Ok(())
}

#[test]
fn modules_are_found_by_any_spelling_once_they_are_loaded() -> Result<()> {
    let mut bench = Bench::new()?;
    let os = bench.os()?;
    let (windows, notepad) = (&bench.windows, &bench.notepad);
    let mut find = |module, name| {
        let found = os.module_symbols(&mut *bench.memory, Some(task(notepad)), module, name)?;
        Ok(found.map(|symbols| symbols[0].address))
    };
    assert_eq!(find("kernel32", "Sleep")?, None);
    let image = Image::new("kernel32.dll").function("Sleep", RET);
    let library = windows.load_library(
        notepad,
        &image.forward("HeapAlloc", "NTDLL.RtlAllocateHeap"),
    )?;
    let driver = windows.load_driver(&Image::new("tcpip.sys").function("TcpSend", RET))?;
    for spelling in ["kernel32", "KERNEL32.DLL"] {
        assert_eq!(find(spelling, "Sleep")?, Some(library.symbol("Sleep")?));
    }
    assert_eq!(find("tcpip", "Tcp*")?, Some(driver.symbol("TcpSend")?));
    assert_eq!(
        find("nt", "NtOpenKey")?,
        Some(windows.kernel.symbol("NtOpenKey")?)
    );
    assert!(
        failure(find("kernel32", "HeapAlloc"))
            .1
            .ends_with("trap NTDLL!RtlAllocateHeap")
    );
    assert!(
        failure(find("kernel32", "Slep"))
            .1
            .ends_with("did you mean Sleep?")
    );
    Ok(())
}

#[test]
fn a_file_is_located_only_if_it_is_the_build_that_is_mapped() -> Result<()> {
    let mut bench = Bench::new()?;
    let os = bench.os()?;
    let image = Image::new("app.dll").function("Work", RET);
    let mut find = |image: &Image| {
        let file = Executable::from_bytes("App.dll", image.file())?;
        let found = os.file_symbols(&mut *bench.memory, task(&bench.notepad), &file, "Work")?;
        Ok(found.map(|symbols| symbols[0].address))
    };
    assert_eq!(find(&image)?, None);
    let library = bench.windows.load_library(&bench.notepad, &image)?;
    assert_eq!(find(&image)?, Some(library.symbol("Work")?));
    let mut rebuilt = image;
    rebuilt.time_stamp = 0xbeef;
    let (_, text) = failure(find(&rebuilt));
    assert!(
        text.contains("build 0000beef") && text.contains("build, 00000001"),
        "{text}"
    );
    Ok(())
}

#[test]
fn of_two_threads_that_end_together_exactly_one_is_the_last() -> Result<()> {
    let mut bench = Bench::new()?;
    let os = bench.os()?;
    let threads = [
        bench.notepad.clone(),
        bench.windows.spawn_thread(&bench.notepad)?,
    ];
    for (thread, is_first) in threads.iter().zip([true, false]) {
        let registers = bench.running(thread, 3)?;
        let started = os.lifecycle(&mut *bench.memory, Hook::Execute, &registers)?;
        assert_eq!(started, is_first.then_some(Lifecycle::Executed));
        let ending = os.lifecycle(&mut *bench.memory, Hook::Exit, &registers)?;
        assert_eq!(
            ending,
            Some(Lifecycle::Exiting {
                last: !is_first,
                status: 3
            })
        );
    }
    Ok(())
}

#[test]
fn lists_and_trees_that_loop_are_errors() -> Result<()> {
    let mut bench = Bench::new()?;
    let os = bench.os()?;
    let (windows, memory, process) = (
        &bench.windows,
        &mut *bench.memory,
        bench.notepad.process.record,
    );
    windows.set(process + PROCESS_LINKS, (process + PROCESS_LINKS).0)?;
    assert_eq!(failure(os.processes(memory)).0, ErrorKind::BadGuestData);
    let vad = windows.get(process + VAD_ROOT)?;
    windows.set(Gva(vad), vad)?;
    let found = os.module_symbols(memory, Some(task(&bench.notepad)), "absent", "f");
    assert_eq!(failure(found).0, ErrorKind::BadGuestData);
    Ok(())
}

#[test]
fn a_scribbled_kernel_causes_no_panic_and_no_control_character() -> Result<()> {
    let (mut random, mut survived) = (Random(8), 0);
    for _ in 0..100 {
        let mut bench = Bench::new()?;
        let (base, process) = (bench.windows.kernel.base, bench.notepad.process.record);
        let tables = base + super::code::kernel().file().len() as u64 - 0x1000;
        let places = [
            (base, 0x240),
            (tables, 0x200),
            (process + SHORT_NAME, 0x240),
        ];
        for (start, size) in places.into_iter().cycle().take(12) {
            bench
                .windows
                .put(start + random.below(size), &[random.below(256) as u8])?;
        }
        let Ok(os) = bench.os() else { continue };
        let (memory, notepad) = (&mut *bench.memory, task(&bench.notepad));
        let mut text = os.identity().to_owned();
        text.extend(os.process(memory, notepad).map(|process| process.name));
        text.extend(
            os.symbols("*")
                .into_iter()
                .flatten()
                .map(|symbol| symbol.name),
        );
        text.extend(os.processes(memory).err().map(|error| error.to_string()));
        let found = os.module_symbols(memory, Some(notepad), "ntdll", "*");
        text.extend(found.err().map(|error| error.to_string()));
        assert!(!text.contains(char::is_control), "{text:?}");
        survived += 1;
    }
    assert!(
        survived > 10,
        "only {survived} kernels were still recognised"
    );
    Ok(())
}
