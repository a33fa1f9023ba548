//! A model machine on which hbp sensors run with no hypervisor.
//!
//! Its guest runs real x86-64 code through real page tables, views and rights, on several vCPUs in
//! a seeded order, and its [`Transport`](hbp_core::Transport) keeps Xen's rules. A test lays out
//! code, gives the vCPUs [`Call`]s to make, and can fail or kill the monitor at any call.
//!
//! ```
//! use hbp_core::{Action, Event, Reply};
//! use hbp_sim::{Call, Machine};
//!
//! let machine = Machine::new();
//! let double = machine.add(&[0x48, 0x8d, 0x04, 0x3f, 0xc3])?; // lea rax, [rdi+rdi]; ret
//! assert_eq!(machine.call(Call::new(double).args([21]))?, 42);
//!
//! let mut monitor = machine.connect();
//! monitor.start_monitoring()?;
//! let job = machine.start(machine.add(&[0xcc, 0xc3])?); // int3; ret
//! let mut event = Event::default();
//! assert!(monitor.next_event(&mut event, None)?);
//! (event.registers.rax, event.registers.rip) = (7, event.registers.rip + 1);
//! let registers = Some(&event.registers);
//! monitor.reply(event.vcpu, &Reply { action: Action::Run, view: None, registers })?;
//! assert_eq!(job.wait()?, 7);
//! # Ok::<(), hbp_core::Error>(())
//! ```
//!
//! # What the guest can run
//!
//! All that `hbp-emulate` executes, with or without `lock`; string instructions; `int3`, `int`,
//! `iretq`, `syscall`, `sysretq`, `swapgs`, `cli`, `sti`, `popfq`, `hlt`, `cpuid`, `rdtsc`, `invlpg`,
//! 32- and 64-bit `div`, 16-byte SSE moves, reads of CR0 to CR4 and writes of CR0 to CR3. Anything
//! else raises #UD, and `vmcall` ends the job.
//!
//! It is a test double, not a PC: there is no TLB, no segmentation, no timer and no device.

mod builder;
mod counts;
mod cpu;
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
pub use counts::Counts;
pub use job::{Call, Failure, Job};
pub use machine::Machine;
pub use page::Page;
pub use snapshot::Snapshot;
