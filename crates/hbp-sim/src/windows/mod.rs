//! A small guest that is laid out as 64-bit Windows 10 is, with KVA shadowing.
//!
//! It has what hbp looks for: a PE kernel that names its PDB, processors' blocks, processes, threads,
//! drivers and trees of mapped images. It has no scheduler: each thread runs when it is told to.
//!
//! ```
//! use hbp_sim::Machine;
//! use hbp_sim::windows::{Image, Windows};
//!
//! let windows = Windows::boot(Machine::builder())?;
//! let notepad = windows.spawn(&windows.system(), &Image::new("notepad.exe"))?;
//! assert_eq!(windows.system_call(&notepad, "NtClose", &[7])?, 7);
//! # Ok::<(), hbp_core::Error>(())
//! ```
//!
//! Its services are `NtCreateFile`, which returns its eighth argument, and `NtClose` and the
//! unexported `NtOpenKey`, which return their first.

mod code;
mod image;
mod layout;
mod life;
mod memory;
#[cfg(test)]
mod tests;

use std::sync::atomic::AtomicU32;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use hbp_core::{AddressSpace, Error, Gva, Result, Root, VcpuId};

use crate::{Builder, Call, Machine, Page, invalid};
pub use image::Image;
use layout::{KPCR_CURRENT_THREAD, KPCR_SELF, KPCR_SHADOW, KPCR_SIZE};
use memory::Allocations;
pub use memory::Module;

/// Room below a stack's top for the arguments of the first call.
const ARGUMENT_ROOM: u64 = 0x100;

/// A machine that has booted the guest.
#[derive(Debug)]
pub struct Windows {
    machine: Machine,
    kernel: Module,
    ntdll: Image,
    processors: Vec<Gva>,
    system: OnceLock<Thread>,
    last_id: AtomicU32,
    allocations: Mutex<Allocations>,
}

/// A handle on one of the guest's threads, and so on its process.
#[derive(Clone, Debug)]
pub struct Thread {
    process: Process,
    record: Gva,
    tid: u32,
    kernel_stack_top: Gva,
    /// Zero in the System process.
    user_stack_top: Gva,
    vcpu: VcpuId,
}

#[derive(Clone, Debug)]
struct Process {
    record: Gva,
    pid: u32,
    space: AddressSpace,
    user_root: Root,
    /// The program and ntdll. The System process has neither.
    images: Option<[Module; 2]>,
}

impl Thread {
    /// Its process's id.
    pub fn pid(&self) -> u32 {
        self.process.pid
    }

    /// Its own id.
    pub fn tid(&self) -> u32 {
        self.tid
    }

    /// Its process's address space, as kernel mode has it.
    #[doc(hidden)]
    pub fn space(&self) -> AddressSpace {
        self.process.space
    }

    /// The address of a function of its program or of ntdll.
    pub fn symbol(&self, name: &str) -> Result<Gva> {
        let [program, ntdll] = self.process.images.as_ref().ok_or_else(no_user_mode)?;
        program.symbol(name).or_else(|_| ntdll.symbol(name))
    }

    /// The same thread, to be run on another vCPU than the first.
    #[must_use]
    pub fn on(&self, vcpu: VcpuId) -> Self {
        Self {
            vcpu,
            ..self.clone()
        }
    }
}

impl Windows {
    /// Builds a machine and boots it as far as the System process.
    pub fn boot(builder: Builder) -> Result<Self> {
        let (vcpus, image) = (builder.vcpus, code::kernel());
        let linked = image.link();
        let mut windows = Self {
            machine: builder.five_level_paging(false).build()?,
            kernel: Module {
                base: code::KERNEL_BASE,
                symbols: linked.symbols.clone(),
            },
            ntdll: code::ntdll(&linked),
            processors: Vec::new(),
            system: OnceLock::new(),
            last_id: AtomicU32::new(0),
            allocations: Mutex::default(),
        };
        windows.map_driver(&image.name, linked, Some(code::KERNEL_BASE))?;
        let system = windows.start_system()?;
        let entry = windows.kernel.symbol("KiSystemCall64Shadow")?;
        for vcpu in (0..vcpus).map(VcpuId) {
            let root = system.space().root().table().0;
            let fields = [(KPCR_CURRENT_THREAD, system.record.0), (KPCR_SHADOW, root)];
            let kpcr = windows.record(KPCR_SIZE, &fields)?;
            windows.set(kpcr + KPCR_SELF, kpcr.0)?;
            windows
                .machine
                .set_registers(vcpu, |r| (r.gs_base, r.lstar) = (kpcr.0, entry.0))?;
            windows.processors.push(kpcr);
        }
        windows.system = system.into();
        Ok(windows)
    }

    /// The machine that it runs on.
    pub fn machine(&self) -> &Machine {
        &self.machine
    }

    /// The kernel's profile, as the text of a Volatility 3 ISF file, for `hbp::Profile::from_bytes`.
    pub fn profile(&self) -> String {
        layout::isf(&self.kernel.symbols)
    }

    /// The kernel's image.
    pub fn kernel(&self) -> &Module {
        &self.kernel
    }

    /// The System process's thread.
    pub fn system(&self) -> Thread {
        self.system.get().expect("booting made it").clone()
    }

    /// Loads a driver.
    pub fn load_driver(&self, image: &Image) -> Result<Module> {
        self.map_driver(&image.name, image.link(), None)
    }

    /// Has a thread call a function with up to 17 arguments, in the mode that its address implies.
    pub fn call(&self, thread: &Thread, function: Gva, arguments: &[u64]) -> Result<u64> {
        if arguments.len() > code::ARGUMENT_LIMIT {
            let cause = format!("a call takes {} arguments at most", code::ARGUMENT_LIMIT);
            return Err(invalid(cause));
        }
        let (stack, start) = if function.is_kernel() {
            (thread.kernel_stack_top, Gva(0))
        } else {
            (thread.user_stack_top, thread.symbol("RtlUserThreadStart")?)
        };
        let [rcx, rdx, r8, r9] = std::array::from_fn(|n| arguments.get(n).copied().unwrap_or(0));
        // `Call` stacks what follows six arguments. Four spare slots come first here.
        let stacked = [0; 6 + 4]
            .into_iter()
            .chain(arguments.iter().copied().skip(4));
        let roots = [thread.space().root(), thread.process.user_root].map(|root| root.table().0);
        let (record, top) = (thread.record.0, thread.kernel_stack_top.0);
        let call = Call::new(self.kernel.symbol("SwapContext")?).args(stacked);
        let call = call
            .on(thread.vcpu)
            .space(thread.space())
            .prepare(move |r| {
                (r.rcx, r.rdx, r.r8, r.r9) = (rcx, rdx, r8, r9);
                (r.r12, r.r13, r.r14, r.r15) = (record, roots[0], roots[1], top);
                (r.rbx, r.rbp, r.rsp) = (function.0, start.0, stack.0 - ARGUMENT_ROOM);
            });
        Ok(self.machine.call(call)?)
    }

    /// Has a thread call one of ntdll's services, which enters the kernel by `syscall`.
    pub fn system_call(&self, thread: &Thread, name: &str, arguments: &[u64]) -> Result<u64> {
        self.call(thread, thread.symbol(name)?, arguments)
    }

    /// Puts a `UNICODE_STRING` in a process's memory, with its text on another page.
    pub fn unicode_string(&self, thread: &Thread, text: &str) -> Result<Gva> {
        let (lengths, units) = memory::counted(text)?;
        let buffer = self.heap(&thread.process, &units)?;
        self.heap(
            &thread.process,
            &[lengths.to_le_bytes(), buffer.0.to_le_bytes()].concat(),
        )
    }

    /// Has the kernel take a page out of a working set. It stays in RAM, behind a transition entry.
    #[doc(hidden)]
    pub fn trim(&self, thread: &Thread, address: Gva) -> Result<()> {
        let frame = self.machine.translate(thread.space(), address)?;
        let entry = self.machine.entry(thread.space(), address, Page::DATA)?;
        let store = Call::store(self.machine.direct(entry), memory::transition_entry(frame));
        Ok(self.machine.call(store.on(thread.vcpu)).map(drop)?)
    }

    fn allocations(&self) -> MutexGuard<'_, Allocations> {
        self.allocations
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }
}

fn no_user_mode() -> Error {
    invalid("the System process has no user mode").cure("spawn a process")
}
