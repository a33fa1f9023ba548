//! A guest of QEMU, in a KVM or TCG lab.

use std::fs::{self, File};
use std::io::BufReader;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Config, Console, Hypervisor, Output, Process, Qmp, config, locate, must, paths};

const BOOT_DEADLINE: Duration = Duration::from_secs(300);

/// The settings of a new guest. It starts with the lab's own.
pub struct QemuBuilder {
    config: Config,
    kernel: Option<PathBuf>,
    la57: bool,
    arguments: Vec<String>,
}

/// A running QEMU. It is killed when dropped.
pub struct Qemu {
    child: Child,
    console: Arc<Console>,
    directory: TempDir,
}

impl QemuBuilder {
    /// Sets the number of vCPUs.
    pub fn vcpus(mut self, vcpus: u32) -> Self {
        self.config.vcpus = vcpus;
        self
    }

    /// Turns on KASLR, KPTI and, under TCG, five-level paging.
    pub fn hardened(mut self) -> Self {
        (self.config.kaslr, self.config.kpti, self.la57) = (true, true, true);
        self
    }

    /// Boots this bzImage, or ELF file with a PVH entry, instead of the lab's kernel.
    pub fn kernel(mut self, kernel: impl Into<PathBuf>) -> Self {
        self.kernel = Some(kernel.into());
        self
    }

    /// Adds arguments of QEMU's. Its working directory holds the sockets.
    pub fn args(mut self, arguments: &[&str]) -> Self {
        self.arguments.extend(arguments.iter().map(|&it| it.into()));
        self
    }

    /// Starts QEMU and waits until the guest runs commands.
    #[track_caller]
    pub fn boot(self) -> Qemu {
        let qemu = self.start();
        qemu.wait_until_up();
        qemu
    }

    /// Starts QEMU and waits until its sockets listen.
    #[track_caller]
    pub fn start(self) -> Qemu {
        must(self.try_start())
    }

    fn try_start(self) -> Result<Qemu> {
        let directory = tempfile::Builder::new().prefix("hbp-lab-").tempdir()?;
        let log = File::options()
            .create(true)
            .append(true)
            .open(directory.path().join("log"))?;
        let cpu = match (self.config.hypervisor, self.la57) {
            (Hypervisor::Xen, _) => bail!("QEMU's guests need a lab with --kvm or --tcg"),
            (Hypervisor::Kvm, _) => "-accel kvm -cpu host",
            (Hypervisor::Tcg, true) => "-accel tcg -cpu max",
            (Hypervisor::Tcg, false) => "-accel tcg -cpu max,la57=off",
        };
        // A quarter of the RAM lies above 4 GiB. SeaBIOS hangs with two vCPUs on two of Bochs's CPUs.
        let machine = format!(
            "{cpu} -smp {} -machine q35,max-ram-below-4g=256M -m 320 -bios qboot.rom \
             -nodefaults -no-user-config -display none \
             -chardev stdio,id=console,signal=off -serial chardev:console \
             -qmp unix:hbp,server=on,wait=off -qmp unix:spare,server=on,wait=off",
            self.config.vcpus
        );
        let kernel = self.kernel.unwrap_or(locate(if self.config.kaslr {
            paths::GUEST_BZIMAGE
        } else {
            paths::GUEST_KERNEL
        }));
        let [loader, program @ ..] = crate::debian_program("qemu-system-x86_64");
        let mut child = Command::new(loader)
            .args(program)
            .args(machine.split(' '))
            .args([Path::new("-L"), &locate(paths::DEBIAN_PROGRAMS)])
            .args([Path::new("-kernel"), &kernel])
            .args([Path::new("-initrd"), &locate(paths::GUEST_INITRD)])
            .args(["-append", &self.config.kernel_args()])
            .args(self.arguments)
            .current_dir(&directory)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(log.try_clone()?)
            .spawn()?;
        let input = OwnedFd::from(child.stdin.take().context("no pipe")?);
        let output = OwnedFd::from(child.stdout.take().context("no pipe")?);
        let qemu = Qemu {
            child,
            console: Console::open(input.into(), output.into(), log),
            directory,
        };
        let deadline = Instant::now() + BOOT_DEADLINE;
        while qemu.try_qmp("query-status", json!({})).is_err() {
            let is_starting = !qemu.console.is_closed() && Instant::now() < deadline;
            ensure!(is_starting, "QEMU did not start: {}", qemu.console());
            thread::sleep(Duration::from_millis(50));
        }
        Ok(qemu)
    }
}

impl Qemu {
    /// A guest with BusyBox and 320 MiB.
    #[track_caller]
    pub fn builder() -> QemuBuilder {
        QemuBuilder {
            config: config(),
            kernel: None,
            la57: false,
            arguments: Vec::new(),
        }
    }

    /// What hbp calls it: `qemu:SOCKET`.
    pub fn name(&self) -> String {
        format!("qemu:{}", self.path("hbp").display())
    }

    /// A file in QEMU's working directory. `spare` is a second QMP socket.
    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// QEMU's process id.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Starts a shell command.
    #[track_caller]
    pub fn spawn(&self, command: &str) -> Process {
        let (ours, theirs) = must(UnixStream::pair().map_err(Into::into));
        let console = self.console.clone();
        thread::spawn(move || console.serve(&theirs, BufReader::new(&theirs)));
        must(Process::through(ours, command))
    }

    /// Runs a shell command.
    #[track_caller]
    pub fn run(&self, command: &str) -> Output {
        must((self.spawn(command).try_wait()).with_context(|| self.console()))
    }

    /// Runs a shell command, panics if it fails, and returns its trimmed output.
    #[track_caller]
    pub fn sh(&self, command: &str) -> String {
        must(self.run(command).into_text())
    }

    /// The address of a symbol of the guest's kernel.
    #[track_caller]
    pub fn symbol(&self, name: &str) -> u64 {
        let line = self.sh(&format!("grep -m 1 ' {name}$' /proc/kallsyms"));
        must(u64::from_str_radix(&line[..16], 16).map_err(Into::into))
    }

    /// What QEMU and the guest's kernel have printed.
    pub fn console(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.path("log")).unwrap_or_default()).into_owned()
    }

    /// Resets the machine, and waits until it is up again.
    #[track_caller]
    pub fn reset(&self) {
        self.qmp("system_reset", json!({}));
        self.console.await_boot();
        self.wait_until_up();
    }

    /// Runs a QMP command on the spare socket, as a manager of guests would.
    #[track_caller]
    pub fn qmp(&self, command: &str, arguments: Value) -> Value {
        must((self.try_qmp(command, arguments)).with_context(|| self.console()))
    }

    /// Connects to the spare socket, for commands in quick succession.
    #[track_caller]
    pub fn manager(&self) -> Qmp {
        must(Qmp::connect(&self.path("spare")))
    }

    fn try_qmp(&self, command: &str, arguments: Value) -> Result<Value> {
        Qmp::connect(&self.path("spare"))?.try_call(command, arguments)
    }

    #[track_caller]
    fn wait_until_up(&self) {
        let up = self.spawn(":").within(BOOT_DEADLINE).try_wait();
        must(up.with_context(|| self.console()));
    }
}

impl Drop for Qemu {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}
