//! Threads, processes and the steps in their lives.

use hbp_core::{Gva, Root};

/// A thread, as the address of the kernel's record of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Task(pub Gva);

/// The numbers by which the guest's users know a thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TaskIds {
    /// The process id.
    pub pid: u32,
    /// The thread id.
    pub tid: u32,
}

/// A thread and the process that it belongs to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Process {
    /// The process id.
    pub pid: u32,
    /// The thread id.
    pub tid: u32,
    /// The parent's process id.
    pub ppid: u32,
    /// The real user id, on systems that have one.
    pub uid: Option<u32>,
    /// The process's short name (15 bytes at most), safe to print.
    pub name: String,
}

/// A place in the kernel that reports a [`Lifecycle`] step. Each runs in the thread concerned.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Hook {
    /// Reports [`Lifecycle::Spawned`].
    Spawn,
    /// Reports [`Lifecycle::Replacing`].
    Replace,
    /// Reports [`Lifecycle::Executed`].
    Execute,
    /// Reports [`Lifecycle::Mapped`].
    Map,
    /// Reports [`Lifecycle::Exiting`].
    Exit,
}

/// A step in the life of the current thread.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Lifecycle {
    /// It made a thread or a process, which is complete but has not run yet.
    Spawned(Task),
    /// It is about to give up its address space for one with these roots.
    Replacing(Vec<Root>),
    /// It has its new name and address space, and has run none of the new program yet.
    Executed,
    /// It mapped code from a file, and has run none of it yet.
    Mapped,
    /// It is ending, and still has its page tables.
    Exiting {
        /// Whether the whole process ends with it. True for exactly one thread.
        last: bool,
        /// The exit status in the kernel's own encoding.
        status: u32,
    },
}
