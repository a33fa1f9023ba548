//! What guest operating systems keep where: symbols, types, processes and their life cycle.

mod os;
mod process;
mod signature;

pub use os::{Convention, Family, Os, Symbol};
pub use process::{Hook, Lifecycle, Process, Task, TaskIds};
pub use signature::{Parameter, Signature, ValueKind};
