//! String instructions, one round at a time.

use hbp_core::{Gva, Registers};
use hbp_emulate::Instruction;
use iced_x86::OpKind;

use super::exception::Exception;
use super::mmu::Mmu;
use super::{DIRECTION_FLAG, Exit};

const ZERO_FLAG: u64 = 1 << 6;

/// Runs one round, and says whether it was the last.
pub(super) fn round(
    decoded: &iced_x86::Instruction,
    registers: &mut Registers,
    mmu: &mut Mmu<'_>,
) -> Result<bool, Exit> {
    use OpKind::{MemoryESRDI as Rdi, MemorySegRSI as Rsi, Register as Rax};
    let repeats = decoded.has_rep_prefix() || decoded.has_repne_prefix();
    if repeats && registers.rcx == 0 {
        return Ok(true);
    }
    let size = decoded.memory_size().size();
    let operands = [decoded.op0_kind(), decoded.op1_kind()];
    let mut get = |operand| {
        let mut bytes = [0; 8];
        match operand {
            Rsi => mmu.read(Gva(registers.rsi), &mut bytes[..size])?,
            Rdi => mmu.read(Gva(registers.rdi), &mut bytes[..size])?,
            _ => bytes = registers.rax.to_le_bytes(),
        }
        Ok::<_, Exit>(u64::from_le_bytes(bytes))
    };
    let mut ended = false;
    match operands {
        _ if decoded.op0_register() == iced_x86::Register::DX
            || decoded.op1_register() == iced_x86::Register::DX =>
        {
            return Err(Exception::INVALID_OPCODE.into());
        }
        [Rdi, from] => {
            let value = get(from)?;
            mmu.write(Gva(registers.rdi), &value.to_le_bytes()[..size])?;
        }
        [Rax, Rsi] => {
            let kept = if size < 4 {
                registers.rax >> (8 * size) << (8 * size)
            } else {
                0
            };
            registers.rax = kept | get(Rsi)?;
        }
        [left, Rdi] => {
            let (left, right) = (get(left)?, get(Rdi)?);
            registers.rflags = compare(left, right, size, registers.rflags, mmu);
            ended = (registers.rflags & ZERO_FLAG != 0) == decoded.has_repne_prefix();
        }
        _ => return Err(Exception::INVALID_OPCODE.into()),
    }
    let stride = if registers.rflags & DIRECTION_FLAG == 0 {
        size as i64
    } else {
        -(size as i64)
    };
    for (operand, pointer) in [(Rsi, &mut registers.rsi), (Rdi, &mut registers.rdi)] {
        if operands.contains(&operand) {
            *pointer = pointer.wrapping_add_signed(stride);
        }
    }
    registers.rcx -= u64::from(repeats);
    Ok(!repeats || ended || registers.rcx == 0)
}

/// The flags of a `cmp` between two registers of this size.
fn compare(left: u64, right: u64, size: usize, flags: u64, mmu: &mut Mmu<'_>) -> u64 {
    let code: &[u8] = match size {
        1 => &[0x38, 0xc8],
        2 => &[0x66, 0x39, 0xc8],
        4 => &[0x39, 0xc8],
        _ => &[0x48, 0x39, 0xc8],
    };
    let mut scratch = Registers::default();
    (scratch.rax, scratch.rcx, scratch.rflags) = (left, right, flags);
    let compared = Instruction::decode(code).map(|cmp| cmp.execute(&mut scratch, mmu));
    debug_assert_eq!(compared, Some(Ok(())));
    scratch.rflags
}
