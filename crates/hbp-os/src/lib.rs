//! What guest operating systems keep where: symbols, types, processes and their life cycle.

mod bytes;
mod detect;
mod elf;
mod executable;
mod linux;
mod os;
mod pattern;
mod pe;
mod process;
mod profile;
mod signature;
mod table;
mod windows;

pub use detect::detect;
pub use executable::Executable;
pub use os::{Convention, Family, Os, Symbol};
pub use process::{Hook, Lifecycle, Process, Task, TaskIds};
pub use profile::Profile;
pub use signature::{Parameter, Signature, ValueKind};
pub use windows::read_unicode_string;
