//! Runs one instruction on this machine's CPU.
//!
//! A signal handler swaps the thread's registers for the case's, with the trap flag set. The next
//! signal, be it the trap or a fault, swaps them back.

#![allow(
    unsafe_code,
    reason = "there is no safe way to run arbitrary instructions"
)]

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use libc::*;

use crate::world::{CODE, GS_BASE, READABLE, WRITABLE, World};

pub(crate) const TRAP_FLAG: u64 = 1 << 8;
const ARCH_SET_GS: c_int = 0x1001;
const PAGE: usize = 4096;
/// In the order of their encodings.
const GENERAL: [c_int; 16] = [
    REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI, REG_R8, REG_R9,
    REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15,
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    /// At this address.
    Page(u64),
    Other,
}

struct Exchange {
    /// The general registers, RIP and RFLAGS of whichever side is not running.
    parked: [u64; 18],
    fault: Option<Fault>,
}

static EXCHANGE: AtomicPtr<Exchange> = AtomicPtr::new(null_mut());

/// The right to use the pages and the handlers, for the thread that took it.
pub(crate) struct Cpu {
    _exclusive: MutexGuard<'static, ()>,
}

impl Cpu {
    pub(crate) fn take() -> Self {
        static LOCK: Mutex<()> = Mutex::new(());
        static SET_UP: Once = Once::new();
        let exclusive = LOCK.lock().unwrap_or_else(PoisonError::into_inner);
        SET_UP.call_once(set_up);
        let stack = vec![0u8; 1 << 16].leak();
        let stack = stack_t {
            ss_sp: stack.as_mut_ptr().cast(),
            ss_flags: 0,
            ss_size: stack.len(),
        };
        // SAFETY: the stack is never freed, and neither Rust nor libc uses GS.
        unsafe {
            assert_eq!(sigaltstack(&stack, null_mut()), 0);
            assert_eq!(syscall(SYS_arch_prctl, ARCH_SET_GS, GS_BASE), 0);
        }
        Self {
            _exclusive: exclusive,
        }
    }

    /// The instruction must leave FS, the kernel and the floating-point modes alone.
    pub(crate) fn run(&mut self, bytes: &[u8; 16], world: &World) -> Result<World, Fault> {
        let mut exchange = Exchange {
            parked: [0; 18],
            fault: None,
        };
        for number in 0..16 {
            exchange.parked[number] = world.registers.general(number);
        }
        exchange.parked[16..]
            .copy_from_slice(&[world.registers.rip, world.registers.rflags | TRAP_FLAG]);
        let mut after = world.clone();
        let (read_only, writable) = world.data.0.split_at(PAGE);
        EXCHANGE.store(&raw mut exchange, Ordering::SeqCst);
        // SAFETY: the pages are mapped and ours alone. The handler gives every general register
        // back, and the vector ones are declared lost.
        unsafe {
            (CODE as *mut [u8; 16]).write(*bytes);
            if std::slice::from_raw_parts(READABLE.start as *const u8, PAGE) != read_only {
                mprotect(READABLE.start as _, PAGE, PROT_READ | PROT_WRITE);
                (READABLE.start as *mut u8).copy_from(read_only.as_ptr(), PAGE);
                mprotect(READABLE.start as _, PAGE, PROT_READ);
            }
            (WRITABLE.start as *mut u8).copy_from(writable.as_ptr(), PAGE);
            std::arch::asm!("int3", clobber_abi("C"));
            (READABLE.start as *const u8).copy_to(after.data.0.as_mut_ptr(), 2 * PAGE);
        }
        EXCHANGE.store(null_mut(), Ordering::SeqCst);
        for number in 0..16 {
            *after.registers.general_mut(number) = exchange.parked[number];
        }
        (after.registers.rip, after.registers.rflags) = (exchange.parked[16], exchange.parked[17]);
        exchange.fault.map_or(Ok(after), Err)
    }
}

fn set_up() {
    let flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
    let writable = PROT_READ | PROT_WRITE;
    for (at, rights) in [
        (CODE, writable | PROT_EXEC),
        (READABLE.start, PROT_READ),
        (WRITABLE.start, writable),
    ] {
        // SAFETY: the mapping replaces nothing.
        let mapped = unsafe { mmap(at as _, PAGE, rights, flags, -1, 0) };
        assert_eq!(mapped as u64, at);
    }
    for signal in [SIGTRAP, SIGSEGV, SIGBUS, SIGILL, SIGFPE] {
        // SAFETY: zeros are a valid `sigaction`, and the handler has the shape that SA_SIGINFO asks for.
        unsafe {
            let mut action: sigaction = std::mem::zeroed();
            action.sa_sigaction = swap_sides as *const () as usize;
            action.sa_flags = SA_SIGINFO | SA_ONSTACK;
            assert_eq!(sigaction(signal, &action, null_mut()), 0);
        }
    }
}

extern "C" fn swap_sides(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel's pointers are valid here, and `run` keeps the exchange alive while it is set.
    let (exchange, address, context) = unsafe {
        (
            EXCHANGE.load(Ordering::SeqCst).as_mut(),
            (*info).si_addr() as u64,
            &mut *context.cast::<ucontext_t>(),
        )
    };
    let Some(exchange) = exchange else {
        std::process::abort()
    };
    let live = &mut context.uc_mcontext.gregs;
    exchange.fault = match signal {
        SIGTRAP => None,
        SIGSEGV if live[REG_TRAPNO as usize] == 14 => Some(Fault::Page(address)),
        _ => Some(Fault::Other),
    };
    for (parked, &place) in exchange
        .parked
        .iter_mut()
        .zip(GENERAL.iter().chain(&[REG_RIP, REG_EFL]))
    {
        *parked = std::mem::replace(&mut live[place as usize], *parked as i64) as u64;
    }
}
