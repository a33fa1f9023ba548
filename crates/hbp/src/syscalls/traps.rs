//! Which kernel functions to trap.
//!
//! Since Linux 4.17 each system call has a function that takes the saved registers. It is called
//! from another source file, so it is never inlined, and its name gives the call's.

use std::collections::BTreeSet;

use hbp_core::{Error, ErrorKind, Result, near_matches, printable};

use super::Abi;
use crate::{Kernel, Target};

/// From Linux 5.9 to 6.15 every call leaves through it, even one that the kernel turned away.
pub(super) const COMMON_EXIT: &str = "syscall_exit_to_user_mode";
/// Stands in the kernel's tables for the numbers that have no call.
const NO_CALL: &str = "ni_syscall";

const PREFIXES: [(&str, Abi); 5] = [
    ("__x64_sys_", Abi::X64),
    ("__ia32_sys_", Abi::I386),
    ("__ia32_compat_sys_", Abi::I386),
    ("__x64_compat_sys_", Abi::X32),
    ("__x32_compat_sys_", Abi::X32),
];

/// The functions that are not named after their calls.
const RENAMED: [(&str, &str); 11] = [
    ("newstat", "stat"),
    ("newlstat", "lstat"),
    ("newfstat", "fstat"),
    ("newuname", "uname"),
    ("sendfile64", "sendfile"),
    ("umount", "umount2"),
    ("mmap_pgoff", "mmap2"),
    ("llseek", "_llseek"),
    ("old_select", "select"),
    ("old_getrlimit", "getrlimit"),
    ("x32_rt_sigreturn", "rt_sigreturn"),
];

/// 32-bit calls, each with the 64-bit ones whose work it can do.
#[rustfmt::skip]
const COUNTERPARTS: [(&str, &[&str]); 8] = [
    ("socketcall", &[
        "socket", "socketpair", "bind", "connect", "listen", "accept", "accept4", "shutdown",
        "getsockname", "getpeername", "getsockopt", "setsockopt", "sendto", "sendmsg", "sendmmsg",
        "recvfrom", "recvmsg", "recvmmsg",
    ]),
    ("ipc", &[
        "semget", "semop", "semtimedop", "semctl", "msgget", "msgsnd", "msgrcv", "msgctl",
        "shmget", "shmat", "shmdt", "shmctl",
    ]),
    ("mmap2", &["mmap"]),
    ("_llseek", &["lseek"]),
    ("fstatat64", &["newfstatat"]),
    ("waitpid", &["wait4"]),
    ("oldumount", &["umount2"]),
    ("sigaction", &["rt_sigaction"]),
];

pub(super) struct Traps {
    pub targets: Vec<Target>,
    /// Whether results have to come from return hooks, since the common exit is not trapped.
    pub needs_returns: bool,
}

impl Traps {
    pub(super) fn choose(kernel: &Kernel, only: Option<&[String]>) -> Result<Self> {
        let (mut globs, mut functions) = (Vec::new(), Vec::new());
        for glob in PREFIXES.map(|(prefix, _)| format!("{prefix}*")) {
            if let Ok(found) = kernel.symbols(&glob) {
                globs.push(Target::from(glob));
                functions.extend(found.into_iter().map(|symbol| symbol.name));
            }
        }
        if functions.is_empty() {
            let cause = "the guest's kernel has no `__x64_sys_*` functions";
            return Err(Error::new(ErrorKind::Unsupported, cause).cure(
                "system calls need Linux 4.17 or later; on this one, trace functions by name",
            ));
        }
        let Some(only) = only else {
            let needs_returns = kernel.symbols(COMMON_EXIT).is_err();
            globs.extend((!needs_returns).then(|| COMMON_EXIT.into()));
            return Ok(Self {
                targets: globs,
                needs_returns,
            });
        };
        Ok(Self {
            targets: Vec::from_iter(select(&functions, only)?.into_iter().map(Target::from)),
            needs_returns: true,
        })
    }
}

fn select<'a>(functions: &'a [String], only: &[String]) -> Result<BTreeSet<&'a str>> {
    if only.is_empty() {
        let cause = "the list of system calls is empty";
        return Err(Error::new(ErrorKind::InvalidInput, cause).cure("name at least one"));
    }
    let calls = Vec::from_iter(functions.iter().filter_map(|function| {
        let (name, abi) = call_of(function)?;
        Some((function.as_str(), name?, abi))
    }));
    let mut chosen = BTreeSet::new();
    for wanted in only {
        let fits = |(_, name, abi): &&(&str, &str, Abi)| {
            name == wanted || *abi == Abi::I386 && stands_in_for(name, wanted)
        };
        if !calls.iter().any(|call| fits(&call)) {
            return Err(unknown(wanted, calls.iter().map(|call| call.1).collect()));
        }
        chosen.extend(calls.iter().filter(fits).map(|call| call.0));
    }
    Ok(chosen)
}

fn stands_in_for(name: &str, wanted: &str) -> bool {
    let is_listed = |(own, others): &(&str, &[&str])| *own == name && others.contains(&wanted);
    matches!(name.strip_prefix(wanted), Some("64" | "_64" | "_time64"))
        || COUNTERPARTS.iter().any(is_listed)
}

fn unknown(wanted: &str, names: BTreeSet<&str>) -> Error {
    let shown: String = printable(wanted.as_bytes()).chars().take(80).collect();
    let cause = format!("the guest's kernel has no system call `{shown}`");
    Error::new(ErrorKind::NotFound, cause).cure(match near_matches(wanted, names) {
        near if near.is_empty() => "use the names of syscalls(2)".into(),
        near => format!("did you mean {}?", near.join(", ")),
    })
}

/// The name, unless it has none, and the table of the call that a kernel function serves.
pub(super) fn call_of(function: &str) -> Option<(Option<&str>, Abi)> {
    let strip = |&(prefix, abi): &(&str, Abi)| Some((function.strip_prefix(prefix)?, abi));
    // A dot marks a part that the compiler has split off.
    let (name, abi) = (PREFIXES.iter().find_map(strip)).filter(|(name, _)| !name.contains('.'))?;
    let name = name.strip_prefix("ia32_").unwrap_or(name);
    let name = name.trim_end_matches("_time32").trim_end_matches("16");
    let renamed = RENAMED.iter().find(|(own, _)| *own == name);
    let name = renamed.map_or(name, |(_, name)| name);
    Some(((name != NO_CALL).then_some(name), abi))
}
