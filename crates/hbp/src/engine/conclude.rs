//! The end of a step: what it did, who is told, and how the vCPU goes on.

use hbp_core::{Action, AddressSpace, EventKind, GuestMemory, Gva, Result, VcpuId};
use hbp_views::View;

use super::notice::Due;
use super::retries::Attempt;
use super::step::Watched;
use super::vcpu::State;
use super::{Engine, if_present};

/// Interrupts wait while a vCPU is stepped, so it runs freely after this many steps in a row.
const MOST_CHAINED_STEPS: u32 = 256;
/// An exception pushes at least five words, and no one instruction more than two.
const LARGEST_PUSH: u64 = 16;

impl Engine {
    /// An event has come from a vCPU that was told to step.
    pub(super) fn step_event(&mut self, id: VcpuId) -> Result<()> {
        let vcpu = &self.vcpus[id.index()];
        let same_instruction = vcpu.event.registers.rip == vcpu.step.attempt.rip;
        let completed = match vcpu.event.kind {
            EventKind::Violation(violation) if same_instruction => {
                self.step_over(id, Some(violation));
                return Ok(());
            }
            EventKind::Breakpoint { length, .. } if same_instruction => {
                if vcpu.step.open && self.instruction(id)?.is_some_and(|own| own.is_breakpoint()) {
                    return self.answer(id, Action::ReinjectAndStep { length }, View::Open);
                }
                false
            }
            EventKind::RootSwitch { .. } => true,
            _ => !self.was_interrupted(id)?,
        };
        self.end_step(id, completed)?;
        self.vcpus[id.index()].state = State::Concluding;
        Ok(())
    }

    /// Whether a fault or an interrupt took the instruction's place, so that it will be tried again.
    fn was_interrupted(&mut self, id: VcpuId) -> Result<bool> {
        let vcpu = &self.vcpus[id.index()];
        let (registers, before) = (&vcpu.event.registers, vcpu.step.attempt);
        if registers.rip == before.rip {
            return Ok(Attempt::of(registers) == before);
        }
        let next = before.rip.wrapping_add(vcpu.step.length as u64);
        if registers.rip == next || registers.rsp.abs_diff(before.rsp) <= LARGEST_PUSH {
            return Ok(false);
        }
        // The frame may lie on a page that we keep a copy of.
        for &frame in &vcpu.step.written {
            self.ledger.absorb(frame)?;
        }
        // An exception frame: an error code perhaps, then RIP, CS, RFLAGS and RSP.
        let (space, top) = (AddressSpace::of(registers), Gva(registers.rsp));
        for start in [top, top + 8] {
            let mut word = |at| if_present(space.read_u64(&mut self.ledger, at));
            if word(start)? == Some(before.rip) && word(start + 24)? == Some(before.rsp) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Takes in what the step wrote, and queues its watches.
    fn end_step(&mut self, id: VcpuId, completed: bool) -> Result<()> {
        let vcpu = &mut self.vcpus[id.index()];
        let step = &mut vcpu.step;
        (step.in_flight, step.completed) = (false, completed);
        if !completed && vcpu.counted {
            self.retries.expect(step.attempt);
        }
        while let Some(frame) = step.written.pop() {
            self.ledger.absorb(frame)?;
        }
        for Watched {
            anchor,
            mut access,
            certain,
        } in step.watched.drain(..)
        {
            self.ledger.read(access.physical, &mut access.after)?;
            if certain && completed || access.keep_only_changes() {
                vcpu.due.push_back(Due {
                    anchor,
                    rip: Gva(step.attempt.rip),
                    access: Some(Box::new(access)),
                });
            }
        }
        Ok(())
    }

    pub(super) fn conclude(&mut self, id: VcpuId) -> Result<()> {
        self.raise_guards(id)?;
        let vcpu = &mut self.vcpus[id.index()];
        if vcpu.event.kind != EventKind::Stepped {
            vcpu.state = State::Arrived;
            return Ok(());
        }
        vcpu.chained += 1;
        let (step, registers) = (&vcpu.step, &vcpu.event.registers);
        let may_chain = vcpu.chained < MOST_CHAINED_STEPS && step.completed;
        if step.completed && step.repeats && registers.rip == step.attempt.rip {
            // The next round belongs to the same execution.
            if may_chain && (vcpu.counted || step.open) {
                vcpu.access_told = false;
                self.step_over(id, None);
                return Ok(());
            }
            if vcpu.counted {
                self.retries.expect(Attempt::of(registers));
            }
        } else if may_chain && !step.debugged && self.chain(id)? {
            return Ok(());
        }
        self.run(id)
    }

    /// On a page that may not execute, running on would only bring the vCPU back.
    fn chain(&mut self, id: VcpuId) -> Result<bool> {
        if self.no_execute_claims == 0 && self.info.capabilities.execute_only
            || !self.on_unexecutable_page(id)?
            || self.instruction(id)?.is_none_or(|next| next.leaves_guest())
        {
            return Ok(false);
        }
        self.vcpus[id.index()].begin_instruction();
        if let Some(at) = self.locate(id)? {
            self.enter(id, at)?;
        }
        self.vcpus[id.index()].state = State::Passing;
        Ok(true)
    }

    fn raise_guards(&mut self, id: VcpuId) -> Result<()> {
        self.catch_up()?;
        if self.exposer == Some(id) {
            self.ledger.conceal(self.all_stopped())?;
            self.exposer = None;
            self.ready.extend(self.behind_exposer.drain(..));
        }
        Ok(())
    }
}
