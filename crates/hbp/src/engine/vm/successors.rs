//! Hardware breakpoints behind stepped instructions.
//!
//! Somebody else can resume a guest of QEMU before hbp has seen how a step ended. The thread then stops at its
//! successor if the instruction has run, and back at the instruction if not.

use hbp_core::{Gva, Registers, VcpuId};

use super::Vm;
use super::retries::Attempt;

/// Few instructions that hbp cannot interpret move RSP further.
const RSP_TOLERANCE: u64 = 16;

/// Where the thread of an attempt is once its instruction has run.
pub(in crate::engine) struct Successor {
    pub attempt: Attempt,
    pub rip: Gva,
    pub rsp: u64,
}

impl Successor {
    fn is_reached(&self, now: &Registers) -> bool {
        self.rip == now.ip()
            && self.rsp.abs_diff(now.rsp) <= RSP_TOLERANCE
            && (now.cpl == 0 || self.attempt.root == now.root())
    }
}

impl Vm {
    /// Without a free breakpoint, the registers at the end of the step have to do.
    pub(in crate::engine) fn add_successor(&mut self, successor: Successor) {
        if self.ledger.file_breakpoint(successor.rip, None).is_ok() {
            self.successors.push(successor);
        }
    }

    pub(in crate::engine) fn is_successor(&self, rip: Gva) -> bool {
        self.successors.iter().any(|it| it.rip == rip)
    }

    /// Whether a vCPU's step has run its instruction. `None` if its registers tell that by themselves.
    #[inline]
    pub(in crate::engine) fn reached_successor(&mut self, id: VcpuId) -> Option<bool> {
        let attempt = self.vcpus[id].step.attempt;
        let own = self.successors.iter().find(|it| it.attempt == attempt)?;
        (self.ledger.is_contended()).then_some(own.is_reached(self.registers(id)))
    }

    /// Takes note of a thread that has come to its successor. Keeps only those of instructions that are still to be
    /// tried again, at an address that `is_trapped`.
    pub(in crate::engine) fn update_successors(
        &mut self,
        id: VcpuId,
        is_trapped: impl Fn(Gva) -> bool,
    ) {
        let now = &self.vcpus[id].event.registers;
        self.successors.retain(|it| {
            if it.is_reached(now) || !is_trapped(Gva(it.attempt.rip)) {
                self.retries.forget(it.attempt);
            }
            let is_open = self.retries.is_expected(it.attempt);
            if !is_open {
                self.ledger.withdraw_breakpoint(it.rip, false);
            }
            is_open
        });
    }
}
