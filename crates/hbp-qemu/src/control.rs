//! Stopping and resuming the guest through the stub. QEMU stops all vCPUs or none.

use std::collections::BTreeMap;

use hbp_core::{Error, ErrorKind, Gpa, GuestInfo, Gva, Registers, Result, VcpuId};

use crate::access::{RESUME_FLAG, RegisterAccess, Write};
use crate::qmp::Qmp;
use crate::stub::{self, Owner, Stop, Stub, breakpoint_packet};

pub(crate) struct Control {
    pub stub: Stub,
    /// Each has the place of its int3 and the byte under it, if it is one.
    pub breakpoints: BTreeMap<Gva, Option<(Gpa, u8)>>,
    pub state: State,
    /// Whether hbp has paused the guest, and whether somebody else has.
    pub paused: bool,
    pub paused_by_other: bool,
    pub access: RegisterAccess,
    is_kvm: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum State {
    Running,
    /// One vCPU makes a step. The breakpoint at its RIP is out meanwhile, if that has to be.
    Stepping(VcpuId, Option<Gva>),
    /// Nothing but a pause keeps the guest from running, or from making this step.
    Stopped(Option<(VcpuId, Option<Gva>)>),
    /// A vCPU has an event that hbp has not heard of. It says whether that is the end of a step.
    Trapped(VcpuId, bool),
    /// It waits for its reply, with these registers.
    Waiting(VcpuId, Box<Registers>),
}

impl Control {
    /// Adds the stub, which stops the guest.
    pub(crate) fn take(qmp: &mut Qmp, guest: &GuestInfo) -> Result<Self> {
        let mut owner = stub::owner(qmp)?;
        if let Owner::Dead(device) = &owner {
            stub::remove(qmp, device)?;
            owner = stub::owner(qmp)?;
        }
        let Owner::Nobody(replaced) = owner else {
            let cause = "a debugger or another monitor is connected to QEMU's gdb stub";
            return Err(
                Error::new(ErrorKind::Busy, cause).cure("stop it first: a guest has one at a time")
            );
        };
        let paused_by_other = is_paused(&qmp.status()?);
        let mut stub = Stub::add(qmp, replaced, guest.vcpus)?;
        // This removes the breakpoints that an earlier client may have left.
        stub.remove_all()?;
        Ok(Self {
            stub,
            breakpoints: BTreeMap::new(),
            state: State::Stopped(None),
            paused: false,
            paused_by_other,
            access: RegisterAccess::new(qmp),
            is_kvm: guest.capabilities.uses_debug_registers(),
        })
    }

    /// Removes the breakpoints and the stub. The guest runs on, unless it is paused.
    pub(crate) fn release(mut self, qmp: &mut Qmp) -> Result<()> {
        self.set_breakpoints(BTreeMap::new())?;
        self.notice_resume(qmp)?;
        if !self.paused && !self.paused_by_other {
            self.stub.order(&["D;1"])?;
        }
        stub::remove(qmp, &self.stub.device)
    }

    /// Drops what was meant for a boot that has ended.
    pub(crate) fn forget_boot(&mut self) {
        self.access.retain(|_| false);
        self.paused = false;
    }

    /// Stops the guest, unless it is stopped.
    pub(crate) fn stop(&mut self) -> Result<()> {
        self.stub.poll()?;
        self.notice_stop()?;
        if matches!(self.state, State::Running | State::Stepping(..)) {
            self.stub.ask(&["qC"])?;
            let stop = self.stub.stop.take();
            self.stopped(stop.unwrap_or(Stop::Other))?;
        }
        Ok(())
    }

    /// Sends packets that need the guest stopped, and must succeed.
    pub(crate) fn order(&mut self, packets: &[String]) -> Result<()> {
        self.stop()?;
        let done = self.stub.order(packets);
        self.notice_interrupt();
        done
    }

    /// If hbp's packets have stopped a guest that was stopped before, somebody else has resumed it.
    fn notice_interrupt(&mut self) {
        self.paused_by_other &= self.stub.stop.take().is_none();
    }

    /// Takes note of a stop that hbp has not asked for.
    pub(crate) fn notice_stop(&mut self) -> Result<()> {
        let Some(stop) = self.stub.stop.take() else {
            return Ok(());
        };
        self.paused_by_other |= stop == Stop::Other;
        self.stopped(stop)
    }

    /// After somebody else's pause, QEMU reports no hit until the stub itself resumes the guest.
    pub(crate) fn notice_resume(&mut self, qmp: &mut Qmp) -> Result<()> {
        if self.paused_by_other && !is_paused(&qmp.status()?) {
            self.stub.ask(&["qC"])?;
            (self.stub.stop, self.paused_by_other) = (None, false);
        }
        Ok(())
    }

    fn stopped(&mut self, stop: Stop) -> Result<()> {
        match (&self.state, stop) {
            // The engine sees from the registers whether a step was cut short.
            (&State::Stepping(vcpu, lifted), _) => {
                self.state = State::Trapped(vcpu, true);
                let again = lifted
                    .and_then(|at| Some(breakpoint_packet('Z', at, self.breakpoints.get(&at)?)));
                self.stub.order(again.as_slice())?;
            }
            (State::Running, Stop::Trap(vcpu)) => self.state = State::Trapped(vcpu, false),
            (State::Running, Stop::Other) => self.state = State::Stopped(None),
            _ => {}
        }
        Ok(())
    }

    /// The vCPU that has a new event, whether that ends a step, and its registers.
    pub(crate) fn take_event(
        &mut self,
        qmp: &mut Qmp,
    ) -> Result<Option<(VcpuId, bool, &Registers)>> {
        let State::Trapped(vcpu, stepped) = self.state else {
            return Ok(None);
        };
        let registers = self.access.read(&mut self.stub, qmp, vcpu, !stepped)?;
        self.notice_interrupt();
        // A stop can come late, when its vCPU has been let past the breakpoint already.
        if self.is_kvm
            && !stepped
            && registers.rflags & RESUME_FLAG != 0
            && self
                .breakpoints
                .get(&registers.ip())
                .is_none_or(Option::is_none)
        {
            self.state = State::Stopped(None);
            return Ok(None);
        }
        if !stepped && let Some(new) = self.access.take_postponed(&registers) {
            self.state = State::Stopped(None);
            let old = registers;
            return self.write(qmp, vcpu, Write { old, new }).map(|()| None);
        }
        self.state = State::Waiting(vcpu, Box::new(registers));
        Ok(match &self.state {
            State::Waiting(_, registers) => Some((vcpu, stepped, registers)),
            _ => None,
        })
    }

    /// Whether the vCPU that waits for a reply has run on, since somebody else has resumed the guest.
    pub(crate) fn has_moved(&mut self, qmp: &mut Qmp) -> Result<bool> {
        let State::Waiting(vcpu, old) = &self.state else {
            return Ok(false);
        };
        let has_moved = self.access.has_moved(&mut self.stub, qmp, *vcpu, old);
        self.notice_interrupt();
        has_moved
    }

    /// Under KVM, a step takes the breakpoint at RIP out of the way.
    pub(crate) fn reply(
        &mut self,
        qmp: &mut Qmp,
        new: Option<&Registers>,
        steps: bool,
    ) -> Result<()> {
        let State::Waiting(vcpu, old) = &self.state else {
            return Err(Error::new(ErrorKind::Host, "no vCPU waits for a reply"));
        };
        let (vcpu, old) = (*vcpu, Registers::clone(old));
        self.state = State::Stopped(steps.then_some((vcpu, self.is_kvm.then(|| old.ip()))));
        new.cloned()
            .map_or(Ok(()), |new| self.write(qmp, vcpu, Write { old, new }))
    }

    /// It may resume the guest in the same batch, which spares a round trip.
    fn write(&mut self, qmp: &mut Qmp, vcpu: VcpuId, write: Write) -> Result<()> {
        let packets = (self.access).write(&mut self.stub, qmp, vcpu, write, self.is_kvm)?;
        self.notice_interrupt();
        if self.state == State::Stopped(None) && !self.paused && !self.paused_by_other {
            return self.resume_after(packets);
        }
        self.stub.write_answers = self.stub.ask(&packets)?.concat();
        self.notice_interrupt();
        Ok(())
    }

    /// Lets the guest run, unless something keeps it stopped.
    pub(crate) fn resume(&mut self) -> Result<()> {
        self.resume_after(Vec::new())
    }

    fn resume_after(&mut self, mut packets: Vec<String>) -> Result<()> {
        let State::Stopped(step) = self.state else {
            return Ok(());
        };
        if self.paused || self.paused_by_other {
            return Ok(());
        }
        if let Some((vcpu, lifted)) = step {
            let lifted = lifted.and_then(|at| Some((at, self.breakpoints.get(&at)?)));
            packets.extend(lifted.map(|(at, kind)| breakpoint_packet('z', at, kind)));
            packets.push(format!("vCont;s:{:x}", vcpu.0 + 1));
            self.state = State::Stepping(vcpu, lifted.map(|(at, _)| at));
        } else {
            packets.push("c".into());
            self.state = State::Running;
        }
        // An answer has to come first, so that one to the interrupt is not taken for a new stop.
        if packets.len() == 1 {
            packets.insert(0, "qC".into());
        }
        self.access.resumes.count_own();
        self.stub.resume(&packets)
    }

    pub(crate) fn set_breakpoints(
        &mut self,
        wanted: BTreeMap<Gva, Option<(Gpa, u8)>>,
    ) -> Result<()> {
        let lacking = |letter, from: &BTreeMap<_, _>, other: &BTreeMap<_, _>| {
            let only = from
                .iter()
                .filter(|&(at, kind)| other.get(at) != Some(kind));
            Vec::from_iter(only.map(|(&at, kind)| breakpoint_packet(letter, at, kind)))
        };
        // A step that is cut short puts its breakpoint back first.
        self.stop()?;
        let packets = [
            lacking('z', &self.breakpoints, &wanted),
            lacking('Z', &wanted, &self.breakpoints),
        ];
        // Where there has been no breakpoint, a write would be taken for a later call's.
        (self.access).retain(|at| wanted.contains_key(&at) && self.breakpoints.contains_key(&at));
        self.breakpoints = wanted;
        self.order(&packets.concat())
    }
}

/// Whether a guest in this run state was stopped by somebody else than the stub.
fn is_paused(status: &str) -> bool {
    !matches!(status, "running" | "debug")
}
