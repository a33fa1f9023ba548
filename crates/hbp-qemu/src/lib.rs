//! hbp's transport for an unmodified QEMU, on KVM or on its own emulator.
//!
//! This is a part of `hbp`. It adds a gdb stub through QMP, reads RAM from QEMU's process, and takes
//! the stub away when it leaves.

mod access;
mod control;
mod diagnose;
mod qmp;
mod ram;
mod registers;
mod resumes;
mod socket;
mod stub;
mod transport;

pub use diagnose::diagnose;
pub use transport::Qemu;
