//! A vCPU's registers, as the gdb stub and the human monitor give them.

use hbp_core::Registers;

use crate::ram::hexadecimal;

/// For each of gdb's first 16 registers, its number in [`Registers::general`].
const GENERAL: [usize; 16] = [0, 3, 1, 2, 6, 7, 5, 4, 8, 9, 10, 11, 12, 13, 14, 15];
const NAMES: [&str; 16] = [
    "RAX", "RCX", "RDX", "RBX", "RSP", "RBP", "RSI", "RDI", "R8", "R9", "R10", "R11", "R12", "R13",
    "R14", "R15",
];
const RIP: usize = 16;
const RFLAGS: usize = 17;
/// The general registers and RIP; RFLAGS and six selectors of four bytes; three bases, five control
/// registers and EFER.
const SIZE: usize = 17 * 8 + 7 * 4 + 9 * 8;
/// The stub does not give CS.L. Linux has 32-bit code under this selector, and in the LDT.
const USER_CODE_32: u64 = 0x23;
const IN_LDT: u64 = 4;

/// Reads the answer to `g`.
pub(crate) fn from_stub(digits: &[u8]) -> Option<Registers> {
    let mut bytes = [0; SIZE];
    hex::decode_to_slice(digits.get(..2 * SIZE)?, &mut bytes).ok()?;
    let (mut rest, mut it) = (&bytes[..], Registers::default());
    let mut next = |size: usize| {
        let mut word = [0; 8];
        word[..size].copy_from_slice(&rest[..size]);
        rest = &rest[size..];
        u64::from_le_bytes(word)
    };
    for number in GENERAL {
        *it.general_mut(number) = next(8);
    }
    (it.rip, it.rflags) = (next(8), next(4));
    let [code, ..] = [4; 6].map(&mut next);
    [
        it.fs_base,
        it.gs_base,
        it.kernel_gs_base,
        it.cr0,
        it.cr2,
        it.cr3,
        it.cr4,
        _,
        it.efer,
    ] = [8; 9].map(next);
    it.cpl = code as u8 & 3;
    it.code64 = it.long_mode() && code != USER_CODE_32 && code & IN_LDT == 0;
    Some(it)
}

/// The `P` packets that turn `old` into `new`.
pub(crate) fn changes(old: &Registers, new: &Registers) -> impl Iterator<Item = String> {
    let values = |it: &Registers| {
        let mut values = [0; RFLAGS + 1];
        values[..RIP].copy_from_slice(&GENERAL.map(|number| it.general(number)));
        (values[RIP], values[RFLAGS]) = (it.rip, it.rflags);
        values
    };
    let pairs = values(old).into_iter().zip(values(new)).enumerate();
    pairs
        .filter(|(_, (old, new))| old != new)
        .map(|(number, (_, new))| set(number, new))
}

pub(crate) fn set_rip(value: u64) -> String {
    set(RIP, value)
}

fn set(number: usize, value: u64) -> String {
    let size = if number == RFLAGS { 4 } else { 8 };
    format!("P{number:x}={}", hex::encode(&value.to_le_bytes()[..size]))
}

/// Reads the output of `info registers`, which lacks the other GS base.
pub(crate) fn from_monitor(text: &str) -> Option<Registers> {
    let text = text.replace(" =", "=").replace('=', "= ");
    let words = Vec::from_iter(text.split_whitespace());
    let after = |name: &str, skipped: usize| {
        let at = words
            .iter()
            .position(|word| word.strip_suffix('=') == Some(name))?;
        hexadecimal(words.get(at + 1 + skipped)?)
    };
    let (value, mut it) = (|name| after(name, 0).unwrap_or(0), Registers::default());
    for (number, name) in NAMES.into_iter().enumerate() {
        *it.general_mut(number) = value(name);
    }
    [
        it.rip,
        it.rflags,
        it.cr0,
        it.cr2,
        it.cr3,
        it.cr4,
        it.efer,
        it.idt_base,
    ] = ["RIP", "RFL", "CR0", "CR2", "CR3", "CR4", "EFER", "IDT"].map(value);
    (it.fs_base, it.gs_base) = (after("FS", 1)?, after("GS", 1)?);
    (it.cpl, it.code64) = (value("CPL") as u8, words.contains(&"CS64"));
    Some(it)
}
