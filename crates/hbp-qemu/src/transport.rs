//! [`Transport`] for QEMU.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};
use std::{fs, io};

use hbp_core::{
    Action, Capabilities, Error, ErrorKind, Event, EventKind, Gpa, GuestEnd, GuestInfo,
    GuestMemory, Gva, HardwareBreakpoints, Monitoring, Registers, Reply, Result, Transport, VcpuId,
    Waker, printable,
};
use rustix::event::{EventfdFlags, eventfd};
use serde_json::json;

use crate::control::{Control, State};
use crate::qmp::Qmp;
use crate::ram::Ram;
use crate::registers;
use crate::socket::wait;
use crate::stub::{self, Owner};

/// Both of QEMU's sockets are read at least this often.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// With its digits and the packets around it, a write of this many bytes is one batch.
const MAX_WRITE: usize = 1900;

/// QEMU does not count its guest's boots, so this counts the resets that this process has seen.
static RESETS: AtomicU64 = AtomicU64::new(0);

/// A connection to a running QEMU, through one of its QMP sockets.
pub struct Qemu {
    info: GuestInfo,
    qmp: Qmp,
    ram: Ram,
    /// Set while hbp has a stub: while it monitors, pauses or writes.
    control: Option<Control>,
    monitoring: bool,
    /// Whether hbp has turned on the events of migration, and has to turn them off.
    enabled_events: bool,
    wake: Arc<OwnedFd>,
}

impl Qemu {
    /// Connects, and changes nothing.
    pub fn open(socket: &Path) -> Result<Self> {
        let mut qmp = Qmp::connect(socket)?;
        let name = format!("qemu:{}", printable(socket.as_os_str().as_encoded_bytes()));
        let target = qmp.call("query-target", json!({}))?;
        if target["arch"] != "x86_64" {
            let arch = printable(target["arch"].as_str().unwrap_or("unknown").as_bytes());
            let cause = format!("{name} runs a guest of the architecture {arch}");
            return Err(
                Error::new(ErrorKind::Unsupported, cause).cure("hbp needs qemu-system-x86_64")
            );
        }
        let capabilities = if qmp.call("query-kvm", json!({}))?["enabled"] == true {
            Capabilities::QEMU_KVM
        } else {
            Capabilities::QEMU_TCG
        };
        let cpus = qmp.call("query-cpus-fast", json!({}))?;
        let vcpus = cpus
            .as_array()
            .map_or(0, Vec::len)
            .clamp(1, u16::MAX.into()) as u16;
        let pid = process(&qmp, cpus[0]["thread-id"].as_i64())?;
        let boot = format!("qemu-{pid}-{}", RESETS.load(Ordering::Relaxed));
        Ok(Self {
            info: GuestInfo::new(name, boot, vcpus, capabilities),
            ram: Ram::open(&mut qmp, pid)?,
            qmp,
            control: None,
            monitoring: false,
            enabled_events: false,
            wake: Arc::new(eventfd(0, EventfdFlags::CLOEXEC).map_err(io::Error::from)?),
        })
    }

    fn control(&mut self) -> Result<&mut Control> {
        let control = match self.control.take() {
            Some(control) => control,
            None => Control::take(&mut self.qmp, &self.info)?,
        };
        Ok(self.control.insert(control))
    }

    /// Resumes the guest if nothing keeps it stopped, and gives the stub up if nothing needs it.
    fn settle(&mut self) -> Result<()> {
        match self
            .control
            .take_if(|control| !self.monitoring && !control.paused)
        {
            Some(control) => control.release(&mut self.qmp),
            None => self.control.as_mut().map_or(Ok(()), Control::resume),
        }
    }

    /// Fails once the guest has been reset or has ended. The next boot must meet no breakpoint.
    fn check_alive(&mut self) -> Result<()> {
        let drained = self.qmp.drain();
        let Some(end) = self.qmp.events.end else {
            return drained;
        };
        if end != GuestEnd::Rebooted {
            return Err(Error::gone(end, "the guest has shut down"));
        }
        RESETS.fetch_add(1, Ordering::Relaxed);
        if let Some(mut control) = self.control.take() {
            control.stop()?;
            if self.qmp.events.reset_while_stopped && !control.paused_by_other {
                // The reply to a hit of the old boot may have overwritten the new one's registers.
                self.qmp.call("system_reset", json!({}))?;
            }
            control.forget_boot();
            control.release(&mut self.qmp)?;
            self.report_migration(false)?;
        }
        Err(Error::gone(end, "the guest rebooted"))
    }

    /// QEMU refuses this during a migration.
    fn report_migration(&mut self, on: bool) -> Result<()> {
        let is_events = |it: &&serde_json::Value| it["capability"] == "events";
        let known = self.qmp.call("query-migrate-capabilities", json!({}))?;
        let was_on = known
            .as_array()
            .and_then(|all| all.iter().find(is_events))
            .is_some_and(|it| it["state"] == true);
        if on || self.enabled_events && !self.qmp.events.migrating {
            let capabilities = json!({"capabilities": [{"capability": "events", "state": on}]});
            self.qmp.call("migrate-set-capabilities", capabilities)?;
        }
        self.enabled_events = on && !was_on;
        Ok(())
    }
}

/// QEMU's process. A socket that libvirt has made has libvirt as its peer, so this goes by a thread.
fn process(qmp: &Qmp, thread: Option<i64>) -> Result<i32> {
    let peer = rustix::net::sockopt::socket_peercred(&qmp.socket).map_err(io::Error::from)?;
    let peer = peer.pid.as_raw_nonzero().get();
    let status = |pid: i64| fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let field = |status: &str, name| {
        Some(
            status
                .lines()
                .find_map(|line| line.strip_prefix(name))?
                .trim()
                .to_owned(),
        )
    };
    // In a container, QEMU's threads have other numbers than here.
    let is_nested = field(&status(peer.into()), "NSpid:").is_some_and(|ids| ids.contains('\t'));
    let owner = thread
        .filter(|_| !is_nested)
        .and_then(|thread| field(&status(thread), "Tgid:")?.parse().ok());
    Ok(owner.unwrap_or(peer))
}

impl GuestMemory for Qemu {
    fn read(&mut self, at: Gpa, buffer: &mut [u8]) -> Result<()> {
        self.ram.read(&mut self.qmp, at, buffer)?;
        let is_kvm = self.info.capabilities.uses_debug_registers();
        for control in self.control.iter().filter(|_| is_kvm) {
            for &(site, original) in control.breakpoints.values().flatten() {
                if let Some(byte) = buffer.get_mut(site.0.wrapping_sub(at.0) as usize) {
                    *byte = original;
                }
            }
        }
        Ok(())
    }

    /// It goes through the stub, so that QEMU's translated code and its log of dirty pages follow.
    fn write(&mut self, at: Gpa, bytes: &[u8]) -> Result<()> {
        self.read(at, &mut bytes.to_vec())?;
        let control = self.control()?;
        let written = (0..)
            .step_by(MAX_WRITE)
            .zip(bytes.chunks(MAX_WRITE))
            .try_for_each(|(offset, part)| {
                let write = format!(
                    "M{:x},{:x}:{}",
                    at.0 + offset,
                    part.len(),
                    hex::encode(part)
                );
                control.order(&[
                    "Qqemu.PhyMemMode:1".into(),
                    write,
                    "Qqemu.PhyMemMode:0".into(),
                ])
            });
        self.settle().and(written)
    }
}

impl Transport for Qemu {
    fn info(&self) -> &GuestInfo {
        &self.info
    }

    fn registers(&mut self, vcpu: VcpuId) -> Result<Registers> {
        registers::from_monitor(&self.qmp.monitor("info registers", vcpu.0)?).ok_or_else(|| {
            Error::new(
                ErrorKind::Host,
                format!("QEMU did not give the registers of vCPU {vcpu}"),
            )
        })
    }

    fn is_paused(&mut self) -> Result<bool> {
        self.check_alive()?;
        // Somebody else's pause can end at any moment, so it does not count.
        Ok(self.control.as_ref().is_some_and(|control| control.paused))
    }

    fn pause(&mut self) -> Result<()> {
        let control = self.control()?;
        control.stop().map(|()| control.paused = true)
    }

    fn unpause(&mut self) -> Result<()> {
        self.control
            .iter_mut()
            .for_each(|control| control.paused = false);
        self.settle()
    }

    fn monitoring(&mut self) -> Result<Monitoring> {
        Ok(match stub::owner(&mut self.qmp)? {
            Owner::Nobody(_) => Monitoring::Off,
            Owner::Client => Monitoring::Alive,
            Owner::Dead(_) => Monitoring::Abandoned,
        })
    }

    fn start_monitoring(&mut self) -> Result<()> {
        self.report_migration(true)?;
        self.control()?;
        self.monitoring = true;
        self.settle()
    }

    fn stop_monitoring(&mut self) -> Result<()> {
        if let Some(control) = &mut self.control {
            control.set_breakpoints(BTreeMap::new())?;
        }
        if std::mem::take(&mut self.monitoring) {
            self.report_migration(false)?;
        }
        self.settle()
    }

    fn release_abandoned(&mut self) -> Result<()> {
        self.control()?;
        self.settle()
    }

    fn next_event(&mut self, event: &mut Event, timeout: Option<Duration>) -> Result<bool> {
        let deadline = timeout.map(|timeout| Instant::now() + timeout);
        let mut check = true;
        loop {
            let Some(control) = &mut self.control else {
                return Ok(false);
            };
            control.notice_stop()?;
            if matches!(control.state, State::Trapped(..)) {
                self.check_alive()?;
                if let Some(control) = &mut self.control
                    && let Some((vcpu, stepped, registers)) = control.take_event(&mut self.qmp)?
                {
                    let kind = if stepped {
                        EventKind::Stepped
                    } else {
                        EventKind::HardwareBreakpoint
                    };
                    (event.vcpu, event.kind) = (vcpu, kind);
                    event.registers.clone_from(registers);
                    return Ok(true);
                }
                continue;
            }
            if !std::mem::take(&mut check) && deadline.is_some_and(|it| Instant::now() >= it) {
                return Ok(false);
            }
            // If it ended while a vCPU waits, the reply would resume a guest that has moved on.
            if self.qmp.events.migrating && !control.breakpoints.is_empty() {
                return Err(Error::new(
                    ErrorKind::Unsupported,
                    "the guest is being migrated or saved, so hbp has left it",
                )
                .cure("attach again afterwards"));
            }
            control.notice_resume(&mut self.qmp)?;
            control.resume()?;
            let left = deadline.map_or(POLL_INTERVAL, |it| {
                it.saturating_duration_since(Instant::now())
            });
            // The stub would wake hbp twice for each packet of a resume. QMP does so once, after them all.
            // And only QMP tells of the end of somebody else's pause.
            let awaits_qmp =
                control.access.resumes.awaits_own(&self.qmp) || control.paused_by_other;
            let socket = if awaits_qmp {
                &self.qmp.socket
            } else {
                &control.stub.socket
            };
            let [is_ready, is_woken] =
                wait([socket.as_fd(), self.wake.as_fd()], left.min(POLL_INTERVAL))?;
            // If QEMU has gone, its last events say why.
            (control.stub.poll()).or_else(|error| self.check_alive().and(Err(error)))?;
            if awaits_qmp || !is_ready {
                self.check_alive()?;
            }
            if is_woken && !is_ready {
                let _ = rustix::io::read(&*self.wake, &mut [0; 8]);
                return Ok(false);
            }
        }
    }

    fn reply(&mut self, _: VcpuId, reply: &Reply<'_>) -> Result<()> {
        if !matches!(reply.action, Action::Run | Action::Step) {
            return Err(Error::new(
                ErrorKind::Unsupported,
                format!("QEMU cannot carry out {:?}", reply.action),
            ));
        }
        let Some(control) = &mut self.control else {
            return Err(Error::new(ErrorKind::Host, "no vCPU waits for a reply"));
        };
        control.reply(&mut self.qmp, reply.registers, reply.action.steps())?;
        control.resume()
    }

    fn settled(&mut self, _: VcpuId) -> Result<bool> {
        Ok(true)
    }

    fn waker(&self) -> Waker {
        let wake = self.wake.clone();
        Arc::new(move || _ = rustix::io::write(&*wake, &1_u64.to_ne_bytes()))
    }

    fn hardware_breakpoints(&mut self) -> Option<&mut dyn HardwareBreakpoints> {
        Some(self)
    }
}

impl HardwareBreakpoints for Qemu {
    fn set_breakpoints(&mut self, wanted: &BTreeMap<Gva, Option<Gpa>>) -> Result<()> {
        let mut all = BTreeMap::new();
        for (&address, &int3) in wanted {
            let mut original = [0];
            int3.map_or(Ok(()), |at| self.read(at, &mut original))?;
            all.insert(address, int3.map(|at| (at, original[0])));
        }
        let set = self.control()?.set_breakpoints(all);
        self.settle().and(set)
    }

    fn has_moved(&mut self) -> Result<bool> {
        (self.control.as_mut()).map_or(Ok(false), |control| control.has_moved(&mut self.qmp))
    }

    fn is_contended(&self) -> bool {
        (self.control.as_ref()).is_some_and(|control| control.access.resumes.is_contended())
    }
}
