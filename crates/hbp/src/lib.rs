//! Hidden breakpoints in a running Xen or KVM-VMI guest, set from outside.
//!
//! A sensor needs four ideas: [`attach`], a [`Target`], [`capture`](Builder::capture) and
//! [`detach`](Guest::detach).
//!
//! ```
//! #[tokio::main]
//! async fn main() -> hbp::Result<()> {
//!     let guest = hbp::attach("sim:").await?; // or a Xen domain's name
//!     let mut opens = guest
//!         .breakpoint("do_sys_openat2")
//!         .capture(|hit| Ok((hit.process()?.name, hit.read_c_string(hit.arg(1))?)))
//!         .await?;
//!     while let Some(open) = opens.next().await {
//!         match open {
//!             Ok((who, path)) => println!("{who} opens {path}"),
//!             Err(unreadable) => eprintln!("{unreadable}"),
//!         }
//! #       break;
//!     }
//!     guest.detach().await
//! }
//! ```

mod async_hit;
mod attach;
mod binding;
mod breakpoint;
mod builder;
mod captures;
mod connect;
mod dispatcher;
mod engine;
mod guard;
mod guest;
mod hit;
mod host;
mod kernel;
mod news;
mod process_events;
mod queue;
mod record;
mod signals;
mod stats;
mod syscalls;
mod target;
pub mod testing;
mod watch;

pub use async_hit::AsyncHit;
pub use attach::{Attach, attach};
pub use binding::Binding;
pub use breakpoint::Breakpoint;
pub use builder::Builder;
pub use captures::Captures;
pub use guard::guard;
pub use guest::{Guest, Location};
pub use hbp_core::{
    CacheCounts, Capabilities, Error, ErrorKind, Finding, Gpa, GuestInfo, Gva, Registers, Result,
    Rights, Root, VcpuId, Verdict, printable,
};
pub use hbp_kvmi::Options as KvmiOptions;
pub use hbp_os::{Family, Parameter, Process, Profile, Signature, Symbol, ValueKind};
pub use hbp_strategy::{Hiding, Stopped, Strategy, hiding, strategy};
pub use hbp_views::Recovery;
pub use hbp_xen::{Domain, State as DomainState};
pub use hit::Hit;
pub use host::{doctor, domains, recover};
pub use kernel::Kernel;
pub use news::{End, News};
pub use process_events::{ProcessEvent, ProcessStep};
pub use record::{Fields, Recorded};
pub use signals::OnSignal;
pub use stats::{Caches, Stats};
pub use syscalls::{Abi, Argument, Syscall};
pub use target::Target;
pub use watch::{Access, Watch};

/// A mutex's contents are whole at every point where this crate calls code that may panic.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}
