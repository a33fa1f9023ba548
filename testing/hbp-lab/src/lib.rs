//! What tests use inside the lab's dom0. `docs/lab.md` is the manual.
//!
//! Functions panic with the failed command and its output; those named `try_` return the error instead.
//! Deadlines are in emulated time, so a busy host does not shorten them.

mod builder;
pub mod channel;
mod config;
mod console;
mod guest;
pub mod host;
pub mod mailbox;
mod process;
mod qemu;
mod qmp;

use std::path::PathBuf;

pub use builder::GuestBuilder;
pub use config::{Config, Cpu, Hypervisor, config};
pub use console::Console;
pub use guest::{Guest, guest};
pub use process::{Output, Process};
pub use qemu::{Qemu, QemuBuilder};
pub use qmp::Qmp;
pub use rustix::process::Signal;

const NOT_THE_LAB: &str = "this is not the lab: run `cargo xtask test`";

/// Where things are in dom0.
pub mod paths {
    /// `hbp`, the examples and the user's program. On `PATH`.
    pub const PROGRAMS: &str = "/lab/bin";
    /// The lab's [`Config`](crate::Config), as JSON.
    pub const CONFIG: &str = "/lab/config.json";
    /// The guests' kernel, as an ELF file.
    pub const GUEST_KERNEL: &str = "/lab/guest/vmlinux";
    /// A GRUB image that holds the compressed kernel and the initramfs. Only a KASLR lab has it.
    pub const GUEST_GRUB: &str = "/lab/guest/grub";
    /// The compressed kernel. Only a lab with QEMU has it.
    pub const GUEST_BZIMAGE: &str = "/lab/guest/vmlinuz";
    /// The Debian guest's initramfs. Only a Debian lab has it.
    pub const DEBIAN_INITRD: &str = "/lab/guest/debian";
    /// The BusyBox guests' initramfs.
    pub const GUEST_INITRD: &str = "/lab/guest/initrd";
    /// A copy of the BusyBox guests' files.
    pub const GUEST_ROOT: &str = "/lab/guest/root";
    /// gdb and strace, unless the guest is HVM or Debian. A KVM or TCG lab has QEMU and its firmware there too.
    pub const DEBIAN_PROGRAMS: &str = "/lab/debian";
    /// The shared libraries.
    pub const LIBRARIES: &str = "/lib/x86_64-linux-gnu";
    /// The program that loads them.
    pub const LOADER: &str = "/lib64/ld-linux-x86-64.so.2";
    /// The variable that names the directory in which a TCG lab has all these paths.
    pub const ROOT_VARIABLE: &str = "HBP_LAB_ROOT";
    /// Where the agent relays commands to guests.
    pub const RELAY: &str = "/run/lab.sock";
    /// Guests' kernel messages, in `NAME.log`.
    pub const CONSOLES: &str = "/var/log/lab";
}

/// Where this process finds one of the [`paths`].
pub fn locate(path: &str) -> PathBuf {
    let mut root = std::env::var_os(paths::ROOT_VARIABLE).unwrap_or_default();
    root.push(path);
    root.into()
}

/// The words that run one of Debian's programs in [`paths::DEBIAN_PROGRAMS`] with Debian's libraries, whatever the host has.
pub fn debian_program(name: &str) -> [String; 4] {
    let program = format!("{}/{name}", paths::DEBIAN_PROGRAMS);
    let shown = |path: &str| locate(path).display().to_string();
    [
        shown(paths::LOADER),
        "--library-path".into(),
        shown(paths::LIBRARIES),
        shown(&program),
    ]
}

/// Starts a shell command in dom0. Begin it with `exec` if it has redirections and is to get signals.
#[track_caller]
pub fn spawn(command: &str) -> Process {
    must(Process::in_dom0(command))
}

/// Runs a shell command in dom0.
#[track_caller]
pub fn run(command: &str) -> Output {
    spawn(command).wait()
}

/// Runs a shell command in dom0, panics if it fails, and returns its trimmed output.
#[track_caller]
pub fn sh(command: &str) -> String {
    must(run(command).into_text())
}

/// Runs `xl`, as [`sh`] does.
#[track_caller]
pub fn xl(arguments: &str) -> String {
    sh(&format!("xl {arguments}"))
}

/// dom0's copy of a guest's file, such as `/bin/opens` or `/lib/x86_64-linux-gnu/libc.so.6`.
#[track_caller]
pub fn guest_file(path: &str) -> PathBuf {
    let copy = locate(paths::GUEST_ROOT).join(path.trim_start_matches('/'));
    assert!(copy.exists(), "{path} was not carried into the lab");
    copy
}

/// The last `count` lines of `text`, for an error message.
pub fn last_lines(text: &str, count: usize) -> Vec<&str> {
    let skipped = text.lines().count().saturating_sub(count);
    text.lines().skip(skipped).collect()
}

#[track_caller]
fn must<T>(result: anyhow::Result<T>) -> T {
    match result {
        Ok(value) => value,
        Err(error) => panic!("{error:#}"),
    }
}
