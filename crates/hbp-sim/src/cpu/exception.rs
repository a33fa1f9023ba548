//! Into a handler through the IDT, and back with `iretq`.

use hbp_core::{Gva, Registers};

use super::mmu::Mmu;
use super::{Exit, INTERRUPT_FLAG, RESUME_FLAG, TRAP_FLAG};

/// Linux's code and stack selectors. Only their privilege level matters.
const KERNEL_SELECTORS: (u64, u64) = (0x10, 0x18);
const USER_SELECTORS: (u64, u64) = (0x33, 0x2b);
const GATE_PRESENT: u8 = 0x80;

#[derive(Clone, Copy)]
pub(super) struct Exception {
    pub(super) vector: u8,
    code: Option<u64>,
    address: Option<Gva>,
    /// How far past RIP the handler returns to. `None` for a fault.
    skip: Option<u8>,
}

impl Exception {
    pub(super) const DIVIDE: Self = Self::fault(0, None);
    pub(super) const DEBUG: Self = Self::trap(1, 0);
    pub(super) const INVALID_OPCODE: Self = Self::fault(6, None);
    pub(super) const PROTECTION: Self = Self::fault(13, Some(0));

    const fn fault(vector: u8, code: Option<u64>) -> Self {
        Self {
            vector,
            code,
            address: None,
            skip: None,
        }
    }

    pub(super) const fn trap(vector: u8, length: u8) -> Self {
        Self {
            skip: Some(length),
            ..Self::fault(vector, None)
        }
    }

    pub(super) const fn page_fault(address: Gva, code: u64) -> Self {
        Self {
            address: Some(address),
            ..Self::fault(14, Some(code))
        }
    }

    /// Whether an `int3` or an `int` raised it.
    pub(super) fn is_software(self) -> bool {
        self.skip.is_some_and(|length| length > 0)
    }

    /// Pushes the frame and enters the handler, or changes no register. There is no TSS: user mode
    /// is left for `kernel_stack`.
    pub(super) fn deliver(
        self,
        registers: &mut Registers,
        mmu: &mut Mmu<'_>,
        kernel_stack: Gva,
    ) -> Result<(), Exit> {
        let from_user = std::mem::replace(&mut mmu.user, false);
        let mut gate = [0; 16];
        mmu.read(
            Gva(registers.idt_base) + 16 * u64::from(self.vector),
            &mut gate,
        )?;
        if gate[5] & GATE_PRESENT == 0 {
            return Err(self.into());
        }
        let (cs, ss) = if from_user {
            USER_SELECTORS
        } else {
            KERNEL_SELECTORS
        };
        let rip = registers.rip.wrapping_add(self.skip.unwrap_or(0).into());
        let flags = registers.rflags | if self.skip.is_none() { RESUME_FLAG } else { 0 };
        let words = self
            .code
            .into_iter()
            .chain([rip, cs, flags, registers.rsp, ss]);
        let frame: Vec<u8> = words.flat_map(u64::to_le_bytes).collect();
        let top = if from_user {
            kernel_stack
        } else {
            Gva(registers.rsp & !15)
        } - frame.len() as u64;
        mmu.write(top, &frame)?;
        registers.cr2 = self.address.map_or(registers.cr2, |address| address.0);
        registers.rip = u64::from_le_bytes([0, 1, 6, 7, 8, 9, 10, 11].map(|index| gate[index]));
        registers.rflags &= !(TRAP_FLAG | INTERRUPT_FLAG | RESUME_FLAG);
        (registers.rsp, registers.cpl) = (top.0, 0);
        Ok(())
    }
}

impl From<Exception> for Exit {
    fn from(exception: Exception) -> Self {
        Self::Exception(exception)
    }
}

/// An interrupt gate that user mode may use too.
pub(crate) fn gate(handler: Gva) -> [u8; 16] {
    let [a, b, c, d, e, f, g, h] = handler.0.to_le_bytes();
    [
        a,
        b,
        KERNEL_SELECTORS.0 as u8,
        0,
        0,
        GATE_PRESENT | 0x6e,
        c,
        d,
        e,
        f,
        g,
        h,
        0,
        0,
        0,
        0,
    ]
}

pub(super) fn iretq(registers: &mut Registers, mmu: &mut Mmu<'_>) -> Result<(), Exit> {
    let mut frame = [[0; 8]; 5];
    mmu.read(Gva(registers.rsp), frame.as_flattened_mut())?;
    let [rip, cs, flags, rsp, _] = frame.map(u64::from_le_bytes);
    let cpl = (cs & 3) as u8;
    if cpl < registers.cpl {
        return Err(Exception::PROTECTION.into());
    }
    load_flags(registers, flags);
    (registers.rip, registers.rsp, registers.cpl) = (rip, rsp, cpl);
    Ok(())
}

/// Sets those flags that code at this privilege level may.
pub(super) fn load_flags(registers: &mut Registers, flags: u64) {
    let open = 0x25_4dd5
        | if registers.cpl == 0 {
            INTERRUPT_FLAG
        } else {
            0
        };
    registers.rflags = registers.rflags & !open | flags & open;
}
