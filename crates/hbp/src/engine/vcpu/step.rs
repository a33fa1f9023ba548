//! Starting an ordinary step, with just those frames exposed that the instruction needs.

use hbp_core::{
    Action, AddressSpace, Error, ErrorKind, Gfn, GuestMemory, Gva, PAGE_SIZE, Result, Rights,
    VcpuId, Violation,
};
use hbp_views::View;

use super::{Next, cleared, run, shortcuts};
use crate::engine::traps::Traps;
use crate::engine::vm::{
    Attempt, Cause, MemoryAccess, MemoryAccesses, Vm, WatchedRange, needs_real_cpu,
};

/// No instruction accesses more guarded frames than this.
const MAX_UNEXPLAINED: u32 = 64;
/// `xsave` is the longest access whose size the instruction does not tell.
const PAGES_AFTER_UNKNOWN: u64 = 2;

pub(in crate::engine) fn start_step(vm: &mut Vm, traps: &Traps, id: VcpuId) -> Result<Next> {
    let vcpu = &vm.vcpus[id];
    if !vcpu.step.in_flight && vcpu.was_moved() {
        return Ok(run(vm, id));
    }
    let (written, watched) = (vcpu.step.written.len(), vcpu.step.watched.len());
    let mut accesses = MemoryAccesses::default();
    vm.list_accesses(id, &mut accesses)?;
    let stays_armed = plan_step(vm, traps, id, &accesses)?;
    if !vm.vcpus[id].step.in_flight {
        cleared::before_step(vm, id, &accesses)?;
    }
    let mut stop_at = None;
    if !stays_armed && !vm.vcpus[id].step.in_flight {
        stop_at = shortcuts::trap_that_a_step_may_pass(vm, traps, id, &accesses)?;
    }
    let has_to_wait =
        stop_at.map_or(Ok(false), |at| vm.awaits_emulator(at))? || has_left_breakpoint(vm, id)?;

    let vcpu = &mut vm.vcpus[id];
    let step = &mut vcpu.step;
    if has_to_wait {
        step.to_expose.clear();
        step.written.clear();
        step.watched.clear();
        if vcpu.current.counted {
            vm.retries.expect(step.attempt, Cause::Unfinished, None);
        }
        return Ok(run(vm, id));
    }
    let exposes = !step.to_expose.is_empty() || stop_at.is_some();
    if exposes && *vm.queue.exposer.get_or_insert(id) != id {
        // It plans again when its turn comes, since the frames will have changed.
        step.to_expose.clear();
        step.written.truncate(written);
        step.watched.truncate(watched);
        vm.queue.blocked.push(id);
        return Ok(Next::Wait);
    }
    for (frame, range, access) in step.to_expose.drain(..) {
        if vm.ledger.summary(frame).private {
            vm.ledger.map_to_sink(frame)?;
        }
        vm.ledger.expose(id, frame, range, access)?;
    }
    if let Some(at) = stop_at {
        vm.ledger.stop_step_at(id, at)?;
    }
    step.in_flight = true;
    let view = match (step.needs_open_view, stays_armed) {
        (true, _) => View::Open,
        (false, true) => View::Armed,
        (false, false) => View::Step,
    };
    Ok(Next::Reply(Action::Step, view))
}

/// Whether somebody else has resumed the guest, so that the step would be another instruction's.
fn has_left_breakpoint(vm: &mut Vm, id: VcpuId) -> Result<bool> {
    Ok(vm.info.capabilities.hardware.is_some()
        && vm.vcpus[id].stepper.is_none()
        && vm.ledger.has_moved()?)
}

/// Works out what the step has to expose. Returns whether the armed view will do for it.
fn plan_step(vm: &mut Vm, traps: &Traps, id: VcpuId, accesses: &MemoryAccesses) -> Result<bool> {
    let vcpu = &mut vm.vcpus[id];
    let (cause, is_new) = (vcpu.step.cause, !vcpu.step.in_flight);
    let mut stays_armed = is_new && cause.is_none() && vm.info.vcpus == 1 && accesses.known;
    if is_new {
        let instruction = (vcpu.current.fetched.as_ref()).and_then(|it| it.instruction.as_ref());
        let step = &mut vcpu.step;
        step.attempt = Attempt::of(&vcpu.event.registers);
        step.length = instruction.map_or(0, |found| found.length());
        step.repeats = instruction.is_some_and(|found| found.repeats());
        step.debugged = needs_real_cpu(&vcpu.event.registers);
        (step.needs_open_view, step.unexplained) = (false, 0);
        stays_armed &= plan_fetch(vm, traps, id) && vm.allows(View::Armed, accesses);
        for access in &accesses.list {
            plan_access(vm, traps, id, access, true)?;
        }
    }
    if let Some(cause) = cause.filter(|cause| !(is_new && accesses.explain(cause))) {
        plan_unexplained(vm, traps, id, &cause, accesses.known)?;
    }
    Ok(stays_armed)
}

/// Returns whether the armed view shows the original code, once any int3 in place is taken out.
fn plan_fetch(vm: &mut Vm, traps: &Traps, id: VcpuId) -> bool {
    let (vcpu, capabilities) = (&mut vm.vcpus[id], &vm.info.capabilities);
    let Some(fetched) = &vcpu.current.fetched else {
        return false;
    };
    let mut runs_armed = true;
    for (at, length) in fetched.spans() {
        let summary = vm.ledger.summary(at.frame());
        let executes = |view| summary.rights(view, capabilities).contains(Rights::EXECUTE);
        let has_int3 = summary.in_place() && traps.site(at).is_some();
        if has_int3 || summary.private || !capabilities.views && !executes(View::Armed) {
            let range = at.offset()..at.offset() + length;
            vcpu.step
                .to_expose
                .push((at.frame(), range, Rights::EXECUTE));
        }
        vcpu.step.needs_open_view |= !executes(View::Step);
        runs_armed &= executes(View::Armed) && (summary.in_place() || summary.placement.is_none());
    }
    runs_armed
}

/// `certain` says that the instruction is known to make this access.
fn plan_access(
    vm: &mut Vm,
    traps: &Traps,
    id: VcpuId,
    access: &MemoryAccess,
    certain: bool,
) -> Result<()> {
    let (frame, capabilities) = (access.at.frame(), &vm.info.capabilities);
    let (summary, vcpu) = (vm.ledger.summary(frame), &mut vm.vcpus[id]);
    let step = &mut vcpu.step;
    // A guard may go up on it before the step is made.
    if access.writes() || summary.private {
        step.written.push(frame);
    }
    let usual = if capabilities.views {
        View::Step
    } else {
        View::Armed
    };
    if summary.rights(usual, capabilities).contains(access.kind) {
        return Ok(());
    }
    step.needs_open_view = true;
    vm.stats.table_writes += u64::from(summary.table && access.writes() && certain);
    if access.writes() {
        step.to_expose.push((frame, 0..PAGE_SIZE, access.kind));
    } else if summary.in_place() || summary.private || !capabilities.views {
        let start = access.at.offset();
        step.to_expose
            .push((frame, start..start + access.length, access.kind));
    }
    let reported = vcpu.current.reported_access.is_some() && certain;
    if summary.watched.intersects(access.kind) && !reported {
        note_watches(vm, traps, id, access, certain)?;
    }
    Ok(())
}

fn note_watches(
    vm: &mut Vm,
    traps: &Traps,
    id: VcpuId,
    access: &MemoryAccess,
    certain: bool,
) -> Result<()> {
    for (trap, access) in traps.watches_of(&mut vm.ledger, access)? {
        (vm.vcpus[id].step.watched).push(WatchedRange {
            trap,
            access,
            certain,
        });
    }
    Ok(())
}

/// Plans for a violation that the instruction does not explain. It comes from a page walk, from the
/// delivery of an interrupt, or from an instruction whose accesses are not `known`.
fn plan_unexplained(
    vm: &mut Vm,
    traps: &Traps,
    id: VcpuId,
    cause: &Violation,
    known: bool,
) -> Result<()> {
    let step = &mut vm.vcpus[id].step;
    step.unexplained += 1;
    if step.unexplained > MAX_UNEXPLAINED {
        let cause = format!(
            "vCPU {id} cannot get past {}, whatever its rights",
            cause.gpa
        );
        return Err(Error::new(ErrorKind::Host, cause));
    }
    step.needs_open_view = true;
    let address = cause.gva.unwrap_or_default();
    let whole =
        |page: Gva, frame: Gfn| MemoryAccess::new(page, frame.at(0), PAGE_SIZE, cause.access);
    plan_access(
        vm,
        traps,
        id,
        &whole(address.page(), cause.gpa.frame()),
        false,
    )?;
    if cause.access == Rights::READ && !cause.in_walk {
        let first_byte = MemoryAccess::new(address, cause.gpa, 1, cause.access);
        note_watches(vm, traps, id, &first_byte, true)?;
    }
    if known || cause.in_walk || cause.gva.is_none() || cause.access.contains(Rights::EXECUTE) {
        return Ok(());
    }
    let space = AddressSpace::of(vm.registers(id));
    for page in (1..=PAGES_AFTER_UNKNOWN).map(|n| address.page() + n * PAGE_SIZE as u64) {
        if let Some(mapping) = vm.ledger.walk(space, page)?.mapping {
            plan_access(vm, traps, id, &whole(page, mapping.gpa.frame()), false)?;
        }
    }
    Ok(())
}
