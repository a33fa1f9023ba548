//! Starting an ordinary step, with just those guards down that the instruction would run into.

use std::ops::Range;

use hbp_core::{
    Action, AddressSpace, Error, ErrorKind, Gfn, GuestMemory, Gva, PAGE_SIZE, Result, Rights,
    VcpuId, Violation,
};
use hbp_views::View;

use super::Engine;
use super::access::explains;
use super::anchors::AnchorId;
use super::retries::Attempt;
use super::touches::{Touch, Touches, needs_real_cpu};
use super::vcpu::State;
use crate::Access;

/// No instruction touches more guarded frames than this.
const MOST_WIDENINGS: u32 = 64;
/// `xsave` is the longest access whose size the instruction does not tell.
const PAGES_AFTER_UNKNOWN: u64 = 2;

/// One step of one vCPU. Its lists are kept, so that the next allocates nothing.
#[derive(Default)]
pub(super) struct Step {
    /// Whether the vCPU has been told to make it.
    pub in_flight: bool,
    pub attempt: Attempt,
    pub length: usize,
    pub repeats: bool,
    /// Whether it may leave a debug exception pending, which must come before the next instruction.
    pub debugged: bool,
    /// Whether it needs the open view.
    pub open: bool,
    /// Whether the instruction ran to its end.
    pub completed: bool,
    /// The violation that it has to get past.
    pub cause: Option<Violation>,
    pub widenings: u32,
    pub parts: Vec<(Gfn, Range<usize>, Rights)>,
    pub written: Vec<Gfn>,
    pub watched: Vec<Watched>,
}

/// A watched range as it was before the step.
pub(super) struct Watched {
    pub anchor: AnchorId,
    pub access: Access,
    /// Whether the instruction is known to touch it. Otherwise only a change shows that it did.
    pub certain: bool,
}

impl Engine {
    #[inline]
    pub(super) fn step_over(&mut self, id: VcpuId, cause: Option<Violation>) {
        let vcpu = &mut self.vcpus[id.index()];
        vcpu.step.cause = cause;
        vcpu.state = State::Stepping;
    }

    pub(super) fn start_step(&mut self, id: VcpuId) -> Result<()> {
        let vcpu = &mut self.vcpus[id.index()];
        if !vcpu.step.in_flight && vcpu.was_moved() {
            return self.run(id);
        }
        let (written, watched) = (vcpu.step.written.len(), vcpu.step.watched.len());
        let stays_home = self.plan_step(id)?;

        let vcpu = &mut self.vcpus[id.index()];
        let step = &mut vcpu.step;
        if !step.parts.is_empty() && *self.exposer.get_or_insert(id) != id {
            // It plans again when its turn comes, since the frames will have changed.
            step.parts.clear();
            step.written.truncate(written);
            step.watched.truncate(watched);
            self.behind_exposer.push(id);
            return Ok(());
        }
        for (frame, range, access) in step.parts.drain(..) {
            if self.ledger.summary(frame).private {
                self.ledger.divert(frame)?;
            }
            self.ledger.expose(id, frame, range, access)?;
        }
        let view = match (step.open, stays_home) {
            (true, _) => View::Open,
            (false, true) => View::Armed,
            (false, false) => View::Step,
        };
        step.in_flight = true;
        self.answer(id, Action::Step, view)
    }

    /// Works out what the step has to expose. Returns whether the armed view will do for it.
    fn plan_step(&mut self, id: VcpuId) -> Result<bool> {
        let mut touches = Touches::default();
        self.list_touches(id, &mut touches)?;
        let vcpu = &mut self.vcpus[id.index()];
        let (cause, fresh) = (vcpu.step.cause, !vcpu.step.in_flight);
        let mut stays_home = fresh && cause.is_none() && self.info.vcpus == 1 && touches.known;
        if fresh {
            let instruction = vcpu
                .fetched
                .as_ref()
                .and_then(|fetched| fetched.instruction.as_ref());
            let step = &mut vcpu.step;
            step.attempt = Attempt::of(&vcpu.event.registers);
            step.length = instruction.map_or(0, |found| found.length());
            step.repeats = instruction.is_some_and(|found| found.repeats());
            step.debugged = needs_real_cpu(&vcpu.event.registers);
            (step.open, step.widenings) = (false, 0);
            stays_home &= self.plan_fetch(id) && self.allows(View::Armed, &touches);
            for touch in &touches.list {
                self.plan_touch(id, touch, true)?;
            }
        }
        let explained =
            |cause: &Violation| fresh && touches.list.iter().any(|touch| explains(touch, cause));
        if let Some(cause) = cause.filter(|cause| !explained(cause)) {
            self.plan_surprise(id, &cause, touches.known)?;
        }
        Ok(stays_home)
    }

    /// Returns whether the armed view shows the code itself, once any int3 in place is lifted.
    fn plan_fetch(&mut self, id: VcpuId) -> bool {
        let vcpu = &mut self.vcpus[id.index()];
        let capabilities = &self.info.capabilities;
        let mut runs_armed = vcpu.fetched.is_some();
        for (at, length) in vcpu.fetched.iter().flat_map(|fetched| fetched.spans()) {
            let summary = self.ledger.summary(at.frame());
            let executes = |view| summary.rights(view, capabilities).contains(Rights::EXECUTE);
            let planted = summary.in_place() && self.sites.contains_key(&at);
            if planted || summary.private || !capabilities.views && !executes(View::Armed) {
                let range = at.offset()..at.offset() + length;
                vcpu.step.parts.push((at.frame(), range, Rights::EXECUTE));
            }
            vcpu.step.open |= !executes(View::Step);
            runs_armed &=
                executes(View::Armed) && (summary.in_place() || summary.placement.is_none());
        }
        runs_armed
    }

    fn plan_touch(&mut self, id: VcpuId, touch: &Touch, certain: bool) -> Result<()> {
        let frame = touch.at.frame();
        let summary = self.ledger.summary(frame);
        let step = &mut self.vcpus[id.index()].step;
        // A guard may go up on it before the step is made.
        if touch.writes() || summary.private {
            step.written.push(frame);
        }
        let views = self.info.capabilities.views;
        let usual = if views { View::Step } else { View::Armed };
        if summary
            .rights(usual, &self.info.capabilities)
            .contains(touch.access)
        {
            return Ok(());
        }
        step.open = true;
        self.stats.table_writes += u64::from(summary.table && touch.writes() && certain);
        if touch.writes() {
            step.parts.push((frame, 0..PAGE_SIZE, touch.access));
        } else if summary.in_place() || summary.private || !views {
            let start = touch.at.offset();
            step.parts
                .push((frame, start..start + touch.length, touch.access));
        }
        let told = self.vcpus[id.index()].access_told && certain;
        if summary.watched.intersects(touch.access) && !told {
            let watchers = self.watchers(touch)?.into_iter();
            self.vcpus[id.index()]
                .step
                .watched
                .extend(watchers.map(|(anchor, access)| Watched {
                    anchor,
                    access,
                    certain,
                }));
        }
        Ok(())
    }

    /// The instruction does not explain this violation: it comes from a page walk, the delivery of
    /// an interrupt, or an instruction whose accesses are not known.
    fn plan_surprise(&mut self, id: VcpuId, cause: &Violation, known: bool) -> Result<()> {
        let step = &mut self.vcpus[id.index()].step;
        step.widenings += 1;
        if step.widenings > MOST_WIDENINGS {
            let cause = format!(
                "vCPU {id} cannot get past {}, whatever its rights",
                cause.gpa
            );
            return Err(Error::new(ErrorKind::Host, cause));
        }
        step.open = true;
        let address = cause.gva.unwrap_or_default();
        let whole = |page: Gva, frame: Gfn| Touch {
            address: page,
            at: frame.at(0),
            length: PAGE_SIZE,
            access: cause.access,
            marked: true,
        };
        self.plan_touch(id, &whole(address.page(), cause.gpa.frame()), false)?;
        if cause.access == Rights::READ && !cause.in_walk {
            let first_byte = Touch {
                address,
                at: cause.gpa,
                length: 1,
                ..whole(address, cause.gpa.frame())
            };
            let watchers = self.watchers(&first_byte)?.into_iter();
            self.vcpus[id.index()]
                .step
                .watched
                .extend(watchers.map(|(anchor, access)| Watched {
                    anchor,
                    access,
                    certain: true,
                }));
        }
        if known || cause.in_walk || cause.gva.is_none() || cause.access.contains(Rights::EXECUTE) {
            return Ok(());
        }
        let space = AddressSpace::of(self.registers(id));
        for page in (1..=PAGES_AFTER_UNKNOWN).map(|n| address.page() + n * PAGE_SIZE as u64) {
            if let Some(mapping) = self.ledger.walk(space, page)?.mapping {
                self.plan_touch(id, &whole(page, mapping.gpa.frame()), false)?;
            }
        }
        Ok(())
    }
}
