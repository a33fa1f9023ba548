//! Getting a vCPU past a trapped instruction, by its strategy's plan.

use std::sync::Arc;

use hbp_core::{Action, EventKind, Gpa, Result, VcpuId};
use hbp_strategy::Stopped;
use hbp_strategy::strategy::Plan;
use hbp_views::{INT3, View};

use super::Engine;
use super::insight::Insight;
use super::way::Way;

impl Engine {
    #[inline]
    pub(super) fn pass(&mut self, id: VcpuId) -> Result<()> {
        if self.bound_probes > 0 {
            self.choose_home(id, self.registers(id).root())?;
        }
        if self.vcpus[id.index()].was_moved() {
            return self.run(id);
        }
        self.fetch(id)?;
        if self.suspects > 0 {
            self.disprove_covered(id)?;
        }
        let vcpu = &self.vcpus[id.index()];
        let Some(fetched) = &vcpu.fetched else {
            self.step_over(id, None);
            return Ok(());
        };
        let trapped = matches!(vcpu.event.kind, EventKind::Breakpoint { .. });
        // Our int3 over the guest's longer `int 3` is stepped first, which reports the true length.
        let own = |length: u8| {
            let found = fetched.instruction.filter(|found| found.is_breakpoint());
            fetched.bytes[0] == INT3
                || found.is_some_and(|found| found.length() == usize::from(length))
        };
        if let EventKind::Breakpoint { length, .. } = vcpu.event.kind
            && own(length)
        {
            return self.answer(id, Action::Reinject { length }, vcpu.home);
        }
        // A step would run on past these, and miss a trap on the next instruction.
        if fetched
            .instruction
            .is_some_and(|found| found.leaves_guest())
            && self.emulator_sees_code(id)
        {
            return self.emulate(id);
        }
        match self.way_past(fetched.at) {
            Some(way) => self.carry_out(id, &way),
            None if trapped => self.run(id),
            None => {
                self.step_over(id, None);
                Ok(())
            }
        }
    }

    /// The way of the newest breakpoint on this instruction, or else its page's.
    #[inline]
    fn way_past(&self, at: Gpa) -> Option<Arc<Way>> {
        match self.sites.get(&at) {
            Some(site) => Some(self.anchors.get(site.last()?)?.way.clone()),
            None => self.pages.get(&at.frame())?.stepper(),
        }
    }

    /// A plan that is not safe now becomes an ordinary step.
    #[inline]
    fn carry_out(&mut self, id: VcpuId, way: &Way) -> Result<()> {
        let mut stopped = Insight::new(self, id, None);
        let plan = way.mechanism.strategy.pass(&mut stopped);
        if stopped.is_past() {
            return self.run(id);
        }
        let safe = match plan {
            Plan::Emulate => stopped.can_emulate(),
            Plan::FastStep => stopped.can_fast_step(),
            _ => false,
        };
        if !safe {
            self.step_over(id, None);
            Ok(())
        } else if plan == Plan::Emulate {
            self.emulate(id)
        } else {
            self.fast_step(id)
        }
    }

    #[inline]
    fn emulate(&mut self, id: VcpuId) -> Result<()> {
        let vcpu = &self.vcpus[id.index()];
        let action = match (&vcpu.event.kind, &vcpu.fetched) {
            (EventKind::Breakpoint { .. }, Some(fetched)) => {
                Action::EmulateInstruction(fetched.bytes)
            }
            _ => Action::EmulateAccess,
        };
        self.answer(id, action, vcpu.home)
    }

    #[inline]
    pub(super) fn fast_step(&mut self, id: VcpuId) -> Result<()> {
        let then = self.ledger.id(self.vcpus[id.index()].home);
        self.answer(id, Action::FastStep { then }, View::Step)
    }
}
