//! A vCPU's registers.

use crate::{Gva, Root};

/// The registers of a stopped x86-64 vCPU. A reply can change the general ones, `rip` and
/// `rflags`; the rest are only read.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the fields carry the architecture's names")]
pub struct Registers {
    pub rax: u64,
    pub rcx: u64,
    pub rdx: u64,
    pub rbx: u64,
    pub rsp: u64,
    pub rbp: u64,
    pub rsi: u64,
    pub rdi: u64,
    pub r8: u64,
    pub r9: u64,
    pub r10: u64,
    pub r11: u64,
    pub r12: u64,
    pub r13: u64,
    pub r14: u64,
    pub r15: u64,
    pub rip: u64,
    pub rflags: u64,
    pub cr0: u64,
    pub cr2: u64,
    pub cr3: u64,
    pub cr4: u64,
    pub efer: u64,
    /// Zero where the transport cannot tell (KVMi).
    pub dr7: u64,
    /// Zero in 64-bit code, which ignores it.
    pub cs_base: u64,
    pub fs_base: u64,
    pub gs_base: u64,
    /// The base that `swapgs` would bring in.
    pub kernel_gs_base: u64,
    /// The entry point of `syscall`.
    pub lstar: u64,
    /// Zero in events from Xen, which leave it out.
    pub idt_base: u64,
    /// The privilege level: 0 in the kernel, 3 in user mode.
    pub cpl: u8,
    /// Whether the code segment is a 64-bit one.
    pub code64: bool,
}

impl Registers {
    /// The general register with this encoding: 0 is RAX, then RCX, RDX, RBX, RSP, RBP, RSI, RDI
    /// and R8 to R15. Only the low four bits count.
    #[inline]
    pub fn general(&self, number: usize) -> u64 {
        match number & 15 {
            0 => self.rax,
            1 => self.rcx,
            2 => self.rdx,
            3 => self.rbx,
            4 => self.rsp,
            5 => self.rbp,
            6 => self.rsi,
            7 => self.rdi,
            8 => self.r8,
            9 => self.r9,
            10 => self.r10,
            11 => self.r11,
            12 => self.r12,
            13 => self.r13,
            14 => self.r14,
            _ => self.r15,
        }
    }

    /// A [`general`](Self::general) register, to change.
    #[inline]
    pub fn general_mut(&mut self, number: usize) -> &mut u64 {
        match number & 15 {
            0 => &mut self.rax,
            1 => &mut self.rcx,
            2 => &mut self.rdx,
            3 => &mut self.rbx,
            4 => &mut self.rsp,
            5 => &mut self.rbp,
            6 => &mut self.rsi,
            7 => &mut self.rdi,
            8 => &mut self.r8,
            9 => &mut self.r9,
            10 => &mut self.r10,
            11 => &mut self.r11,
            12 => &mut self.r12,
            13 => &mut self.r13,
            14 => &mut self.r14,
            _ => &mut self.r15,
        }
    }

    /// Takes over all sixteen general registers.
    #[doc(hidden)]
    #[inline]
    pub fn copy_general(&mut self, from: &Self) {
        (self.rax, self.rcx, self.rdx, self.rbx) = (from.rax, from.rcx, from.rdx, from.rbx);
        (self.rsp, self.rbp, self.rsi, self.rdi) = (from.rsp, from.rbp, from.rsi, from.rdi);
        (self.r8, self.r9, self.r10, self.r11) = (from.r8, from.r9, from.r10, from.r11);
        (self.r12, self.r13, self.r14, self.r15) = (from.r12, from.r13, from.r14, from.r15);
    }

    /// The linear address of the next instruction.
    #[inline]
    pub fn ip(&self) -> Gva {
        match self.cs_base {
            0 => Gva(self.rip),
            base => Gva(base.wrapping_add(self.rip) & 0xffff_ffff),
        }
    }

    /// The loaded page-table root.
    pub fn root(&self) -> Root {
        Root::from_cr3(self.cr3)
    }

    /// Whether the vCPU translates addresses with 4- or 5-level paging.
    pub fn long_mode(&self) -> bool {
        const EFER_LMA: u64 = 1 << 10;
        self.efer & EFER_LMA != 0
    }
}
