//! Carrying out an instruction in hbp, where that is exact and safe.

use hbp_core::{GuestMemory, Gva, Result, Rights, VcpuId};
use hbp_emulate::Bus;
use hbp_views::{Ledger, View};

use super::Engine;
use super::touches::{Touch, Touches, needs_real_cpu};

/// How far from RSP a store still counts as one to the thread's own stack frame.
const BELOW_RSP: u64 = 136;
const ABOVE_RSP: u64 = 4096;

/// The memory of an instruction whose accesses were all checked beforehand.
struct Checked<'a> {
    ledger: &'a mut Ledger,
    touches: &'a [Touch],
}

impl Bus for Checked<'_> {
    #[inline]
    fn load(&mut self, at: Gva, into: &mut [u8]) -> bool {
        let touch = self
            .touches
            .iter()
            .find(|t| t.address == at && t.length >= into.len());
        touch.is_some_and(|touch| self.ledger.read(touch.at, into).is_ok())
    }

    #[inline]
    fn store(&mut self, at: Gva, bytes: &[u8]) -> bool {
        let fits = |t: &&Touch| t.address == at && t.length >= bytes.len() && t.writes();
        let touch = self.touches.iter().find(fits);
        touch.is_some_and(|touch| self.ledger.write(touch.at, bytes).is_ok())
    }
}

impl Engine {
    /// The trapped instruction if `first`, and else one that follows it.
    #[inline]
    pub(super) fn interpret(&mut self, id: VcpuId, first: bool) -> Result<bool> {
        if needs_real_cpu(self.registers(id)) || !first && self.is_due_at_rip(id)? {
            return Ok(false);
        }
        let mut touches = Touches::default();
        self.list_touches(id, &mut touches)?;
        let rsp = self.registers(id).rsp;
        // If the monitor dies before its reply, the instruction runs again. Only a plain store to
        // the thread's own stack can be made twice unnoticed.
        let harmless = |touch: &Touch| {
            let on_stack = touch.address.0.wrapping_sub(rsp).wrapping_add(BELOW_RSP) < ABOVE_RSP;
            touch.marked && (!touch.writes() || first && on_stack && touch.access == Rights::WRITE)
        };
        Ok(touches.list.iter().all(harmless)
            && self.allows(View::Armed, &touches)
            && self.execute(id, &touches))
    }

    /// An instruction whose only access is the hidden read at which it stopped. `touches` are out
    /// of date once the registers have changed.
    pub(super) fn interpret_read(&mut self, id: VcpuId, touches: &Touches) -> bool {
        let vcpu = &self.vcpus[id.index()];
        matches!(touches.list[..], [only] if only.marked && !only.writes())
            && !vcpu.changed
            && !needs_real_cpu(&vcpu.event.registers)
            && self.execute(id, touches)
    }

    #[inline(always)]
    fn execute(&mut self, id: VcpuId, touches: &Touches) -> bool {
        let vcpu = &mut self.vcpus[id.index()];
        let Some(fetched) = (vcpu.fetched.as_ref())
            .filter(|fetched| fetched.rest.is_none() && touches.safe && !touches.crosses_pages)
        else {
            return false;
        };
        let registers = &mut vcpu.event.registers;
        let (page, frame) = (registers.ip().page(), fetched.at.frame());
        let mut bus = Checked {
            ledger: &mut self.ledger,
            touches: &touches.list,
        };
        let instruction = fetched.instruction.as_ref();
        if instruction.is_none_or(|found| found.execute(registers, &mut bus).is_err()) {
            return false;
        }
        let next = registers.ip();
        (vcpu.changed, vcpu.fetched) = (true, None);
        vcpu.code = (next.page() == page).then(|| frame.at(next.offset()));
        true
    }

    /// Whether somebody has to be told before the instruction at RIP runs, or it has to be run by
    /// the CPU so that its page counts as accessed.
    fn is_due_at_rip(&mut self, id: VcpuId) -> Result<bool> {
        let vcpu = &self.vcpus[id.index()];
        let same_page = vcpu.event.registers.ip().page() == Gva(vcpu.trapped_at).page();
        Ok(match self.locate(id)? {
            Some(at) if same_page => self.sites.contains_key(&at) || self.is_execute_watched(at)?,
            _ => true,
        })
    }
}
