//! A strategy of one's own, written against the public trait alone.

use hbp::strategy::{Plan, Trap};
use hbp::{GuestInfo, Result, Stopped, Strategy};

/// Interrupts wait while hbp runs the guest's code, so a loop has to be let go now and then.
const MOST_AT_ONCE: usize = 4096;

/// Forbids the page to execute, and runs its code in hbp up to the next breakpoint or the way out.
///
/// As with `no-exec`, no byte changes and reads are free. But a stretch of instructions costs one
/// round trip, and not one each.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RunAhead;

impl Strategy for RunAhead {
    fn name(&self) -> &str {
        "run-ahead"
    }

    fn trap(&self, _: &GuestInfo) -> Result<Trap> {
        Ok(Trap::NoExecute)
    }

    fn pass(&self, vcpu: &mut dyn Stopped) -> Plan {
        if vcpu.interpret() {
            for _ in 1..MOST_AT_ONCE {
                if !vcpu.on_unexecutable_page() || !vcpu.interpret() {
                    break;
                }
            }
            Plan::SetRegisters
        } else if vcpu.can_fast_step() {
            Plan::FastStep
        } else {
            Plan::Step
        }
    }
}
