//! Telling the retry of an instruction that faulted, or has rounds left, from a new execution.

use hbp_core::{Gva, Registers, Root};
use hbp_os::Diversion;
use rustc_hash::FxHashMap;

use super::accesses::TRAP_FLAG;

/// Some instructions are never tried again, so the table is emptied at this size.
const MAX_RETRIES: usize = 4096;

/// One try at an instruction. A retry comes with the very same registers.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(in crate::engine) struct Attempt {
    pub rip: u64,
    pub rsp: u64,
    pub root: Root,
    fingerprint: u64,
}

impl Attempt {
    pub(in crate::engine) fn of(registers: &Registers) -> Self {
        Self {
            rip: registers.rip,
            rsp: registers.rsp,
            root: registers.root(),
            fingerprint: fingerprint(registers),
        }
    }

    fn key(self) -> (u64, u64, Root) {
        (self.rip, self.rsp, self.root)
    }
}

/// A hash of RIP and the general registers.
pub(in crate::engine) fn fingerprint(registers: &Registers) -> u64 {
    let mix =
        |sum: u64, value: u64| (sum.rotate_left(23) ^ value).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (0..16)
        .map(|number| registers.general(number))
        .fold(registers.rip, mix)
}

/// Why an instruction whose hit has been reported may come again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::engine) enum Cause {
    /// A fault or an interrupt took its place, or it has rounds left.
    Unfinished,
    /// The guest's own int3 covers it. A debugger takes that out, and goes back to run it.
    GuestInt3,
}

struct Retry {
    fingerprint: u64,
    cause: Cause,
    thread: Option<u32>,
    /// Whether its thread has gone on elsewhere. The same registers are then those of a new call.
    diverted: bool,
}

#[derive(Default)]
pub(in crate::engine) struct Retries {
    /// Keyed by root too, since after a `fork` two processes have the same registers.
    expected: FxHashMap<(u64, u64, Root), Retry>,
    /// Set when the kernel has to be hooked for [`divert`](Self::divert).
    pub needs_hooks: bool,
}

impl Retries {
    /// With its `thread`, the retry is expected only while the kernel does not divert that.
    pub(in crate::engine) fn expect(
        &mut self,
        attempt: Attempt,
        cause: Cause,
        thread: Option<u32>,
    ) {
        if self.expected.len() >= MAX_RETRIES {
            self.expected.clear();
        }
        let retry = Retry {
            fingerprint: attempt.fingerprint,
            cause,
            thread,
            diverted: false,
        };
        self.expected.insert(attempt.key(), retry);
        self.needs_hooks |= thread.is_some();
    }

    pub(in crate::engine) fn is_empty(&self) -> bool {
        self.expected.is_empty()
    }

    pub(super) fn is_expected(&self, attempt: Attempt) -> bool {
        self.expected.contains_key(&attempt.key())
    }

    pub(super) fn forget(&mut self, attempt: Attempt) {
        self.expected.remove(&attempt.key());
    }

    /// Whether these registers are those of an expected retry, which is then expected no more.
    /// `on_int3` says whether the guest's own int3 is at RIP.
    #[inline]
    pub(in crate::engine) fn take(
        &mut self,
        registers: &Registers,
        on_int3: impl FnOnce() -> bool,
    ) -> bool {
        if self.expected.is_empty() {
            return false;
        }
        let key = (registers.rip, registers.rsp, registers.root());
        let Some(retry) = self.expected.remove(&key).filter(|it| !it.diverted) else {
            return false;
        };
        let same = retry.fingerprint == fingerprint(registers);
        match retry.cause {
            Cause::Unfinished => same,
            // A debugger that steps may have changed a register. Without a step, only the kernel's
            // hooks rule out a signal handler that has skipped the instruction.
            Cause::GuestInt3 => {
                (same && retry.thread.is_some() || registers.rflags & TRAP_FLAG != 0) && !on_int3()
            }
        }
    }

    /// Takes note of where the kernel sends `thread`.
    pub(in crate::engine) fn divert(&mut self, thread: u32, diversion: Diversion) {
        self.expected.retain(|&(rip, rsp, _), retry| {
            match diversion {
                _ if retry.thread != Some(thread) => {}
                // The return from a 32-bit program's handler is not seen.
                Diversion::Signalled => retry.diverted |= !Gva(rip).is_kernel() && rsp >> 32 != 0,
                Diversion::Resumed { rip: to, rsp: with } => {
                    retry.diverted &= (rip, rsp) != (to, with)
                }
                Diversion::FixedUp(at) => return at != rip,
            }
            true
        });
    }

    pub(in crate::engine) fn forget_thread(&mut self, thread: u32) {
        self.expected
            .retain(|_, retry| retry.thread != Some(thread));
    }
}
