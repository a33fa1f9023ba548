//! The kernel's state: how it boots, and how it runs a thread.

use std::sync::atomic::AtomicU32;
use std::sync::{Mutex, MutexGuard, PoisonError};

use hbp_core::{AddressSpace, Gva, Result, Root, VcpuId};

use super::layout::{KPCR_CURRENT_THREAD, KPCR_SELF, KPCR_SHADOW, KPCR_SIZE};
use super::memory::{Allocations, Module};
use super::{Image, code};
use crate::{Call, Machine, invalid};

/// Room below a stack's top for the arguments of the first call.
const ARGUMENT_ROOM: u64 = 0x100;

pub(super) struct Kernel {
    pub(super) machine: Machine,
    pub(super) image: Module,
    pub(super) ntdll: Image,
    pub(super) processors: Vec<Gva>,
    pub(super) last_id: AtomicU32,
    allocations: Mutex<Allocations>,
}

/// A thread as the kernel knows it.
#[derive(Clone)]
pub(super) struct Task {
    pub(super) process: Process,
    pub(super) record: Gva,
    pub(super) tid: u32,
    pub(super) kernel_stack_top: Gva,
    /// Zero in the System process.
    pub(super) user_stack_top: Gva,
    pub(super) vcpu: VcpuId,
}

#[derive(Clone)]
pub(super) struct Process {
    pub(super) record: Gva,
    pub(super) pid: u32,
    pub(super) space: AddressSpace,
    pub(super) user_root: Root,
    /// The program and ntdll. The System process has neither.
    pub(super) images: Option<[Module; 2]>,
}

impl Process {
    pub(super) fn symbol(&self, name: &str) -> Result<Gva> {
        let [program, ntdll] = self.images.as_ref().ok_or_else(|| {
            invalid("the System process has no user mode").cure("spawn a process")
        })?;
        program.symbol(name).or_else(|_| ntdll.symbol(name))
    }
}

impl Kernel {
    /// Also returns the System process's thread.
    pub(super) fn boot(machine: Machine) -> Result<(Self, Task)> {
        let settings = machine.lock().settings.clone();
        if settings.five_levels {
            let cause = "the model's Windows has no five-level paging";
            return Err(invalid(cause).cure("boot it on a machine with four levels"));
        }
        let image = code::kernel();
        let linked = image.link();
        let mut kernel = Self {
            machine,
            image: Module {
                base: code::KERNEL_BASE,
                symbols: linked.symbols.clone(),
            },
            ntdll: code::ntdll(&linked),
            processors: Vec::new(),
            last_id: AtomicU32::new(0),
            allocations: Mutex::default(),
        };
        kernel.map_driver(&image.name, linked, Some(code::KERNEL_BASE))?;
        let system = kernel.start_system()?;
        let entry = kernel.image.symbol("KiSystemCall64Shadow")?;
        for vcpu in (0..settings.vcpus).map(VcpuId) {
            let root = system.process.space.root().table().0;
            let fields = [(KPCR_CURRENT_THREAD, system.record.0), (KPCR_SHADOW, root)];
            let kpcr = kernel.record(KPCR_SIZE, &fields)?;
            kernel.set(kpcr + KPCR_SELF, kpcr.0)?;
            kernel
                .machine
                .set_registers(vcpu, |r| (r.gs_base, r.lstar) = (kpcr.0, entry.0))?;
            kernel.processors.push(kpcr);
        }
        Ok((kernel, system))
    }

    /// Switches to `task`, and calls a function in the mode that its address implies.
    pub(super) fn call(&self, task: &Task, function: Gva, arguments: &[u64]) -> Result<u64> {
        if arguments.len() > code::ARGUMENT_LIMIT {
            let cause = format!("a call takes {} arguments at most", code::ARGUMENT_LIMIT);
            return Err(invalid(cause));
        }
        let process = &task.process;
        let (stack, start) = if function.is_kernel() {
            (task.kernel_stack_top, Gva(0))
        } else {
            (task.user_stack_top, process.symbol("RtlUserThreadStart")?)
        };
        let [rcx, rdx, r8, r9] = std::array::from_fn(|n| arguments.get(n).copied().unwrap_or(0));
        // `Call` stacks what follows six arguments. Four spare slots come first here.
        let stacked = [0; 6 + 4]
            .into_iter()
            .chain(arguments.iter().copied().skip(4));
        let roots = [process.space.root(), process.user_root].map(|root| root.table().0);
        let (record, top) = (task.record.0, task.kernel_stack_top.0);
        let call = Call::new(self.image.symbol("SwapContext")?).args(stacked);
        let call = call.on(task.vcpu).space(process.space).prepare(move |r| {
            (r.rcx, r.rdx, r.r8, r.r9) = (rcx, rdx, r8, r9);
            (r.r12, r.r13, r.r14, r.r15) = (record, roots[0], roots[1], top);
            (r.rbx, r.rbp, r.rsp) = (function.0, start.0, stack.0 - ARGUMENT_ROOM);
        });
        Ok(self.machine.call(call)?)
    }

    pub(super) fn allocations(&self) -> MutexGuard<'_, Allocations> {
        self.allocations
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }
}
