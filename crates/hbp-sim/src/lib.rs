//! A model machine on which hbp sensors run with no hypervisor.
//!
//! A test boots a small [`linux`] or [`windows`] guest, attaches its sensor with
//! `hbp::Attach::via(move || machine.connect())`, and tells the guest's threads what to do.
//! `examples/test_a_sensor.rs` in hbp's repository is a whole test.
//!
//! ```
//! let linux = hbp_sim::linux::Linux::boot();
//! let machine = linux.machine().clone(); // attach the sensor to this
//! linux.spawn("thief")?.open("/etc/shadow")?; // a breakpoint on `do_sys_openat2` hits
//! machine.reboot(); // the sensor's streams end
//! # Ok::<(), hbp_core::Error>(())
//! ```
//!
//! The [`Machine`] runs real x86-64 code through real page tables, views and rights, on several
//! vCPUs in a seeded order, and keeps Xen's rules. `hbp` re-exports the types that a test has to
//! name here: `Gva`, `VcpuId`, `Capabilities`, `Error` and `Result`.
//!
//! # What the guest can run
//!
//! All that `hbp-emulate` executes, with or without `lock`; string instructions; `int3`, `int`,
//! `iretq`, `syscall`, `sysretq`, `swapgs`, `cli`, `sti`, `popfq`, `hlt`, `cpuid`, `rdtsc`, `invlpg`,
//! 32- and 64-bit `div`, 16-byte SSE moves, reads of CR0 to CR4 and writes of CR0 to CR3. Anything
//! else raises #UD, and `vmcall` ends the job.
//!
//! It is a test double, not a PC: there is no TLB, no segmentation, no timer and no device.

// What is `#[doc(hidden)]` in this crate serves hbp's own crates, which pin its exact version.

mod builder;
mod bytes;
mod counts;
mod cpu;
mod harness;
mod hypervisor;
mod job;
mod layout;
pub mod linux;
mod machine;
mod page;
mod ram;
mod random;
mod setup;
mod snapshot;
mod state;
pub mod windows;

pub use builder::Builder;
#[doc(hidden)]
pub use counts::Counts;
pub use job::{Call, Failure, Job};
pub use machine::Machine;
#[doc(hidden)]
pub use page::Page;
#[doc(hidden)]
pub use snapshot::Snapshot;

use hbp_core::{Error, ErrorKind, PAGE_SIZE};

const PAGE: u64 = PAGE_SIZE as u64;

/// The test asked for something impossible.
fn invalid(cause: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidInput, cause)
}
