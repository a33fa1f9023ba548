//! The assembled kernel. hbp's lab tests share this file.
#![allow(unsafe_code, reason = "the kernel is written in assembly")]

std::arch::global_asm!(include_str!("kernel.s"), options(att_syntax, raw));

unsafe extern "C" {
    /// The ELF file.
    pub(crate) safe static HBP_TEST_GUEST: [u8; 0x1000];
}
