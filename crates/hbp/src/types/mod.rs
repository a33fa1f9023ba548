//! Plain values that every layer shares.

mod binding;
mod errors;
mod hit;
mod location;
mod news;
pub(crate) mod record;
mod request;
mod stats;
mod target;
mod watch;

pub use binding::Binding;
pub(crate) use errors::{if_present, is_hosts_fault};
pub(crate) use hit::{HitEvent, HitKind};
pub use location::Location;
pub use news::{End, News};
pub(crate) use record::{Contents, Layout};
pub use record::{Fields, Recorded};
pub(crate) use request::{BoundProcess, Request, Selector};
pub use stats::{Caches, Stats};
pub use target::Target;
pub(crate) use target::{Module, ParsedTarget, TargetKind};
pub use watch::{Access, Watch};

/// Names one breakpoint or watch of the user's, across reboots.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct ProbeId(pub u64);

/// Names one trap. An id is never used again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct TrapId(pub u64);
