//! The end of a step: what it did, which watches hear of that, and how the vCPU goes on.

use hbp_core::{Action, AddressSpace, EventKind, GuestMemory, Gva, Result, VcpuId};
use hbp_views::View;

use super::{Next, classify, cleared, hardware, run, shortcuts, single_step, step};
use crate::engine::traps::Traps;
use crate::engine::vm::{Attempt, Cause, PendingHit, State, Vm, WatchedRange};
use crate::types::if_present;

/// Interrupts wait while a vCPU is stepped, so it runs freely after this many steps in a row.
const MAX_CHAINED_STEPS: u32 = 256;
/// An exception pushes at least five words, and no one instruction more than two.
const LARGEST_PUSH: u64 = 16;

/// Handles an event from a vCPU that was told to step.
pub(super) fn event_during_step(vm: &mut Vm, id: VcpuId) -> Result<Next> {
    let vcpu = &vm.vcpus[id];
    let same_instruction = vcpu.event.registers.rip == vcpu.step.attempt.rip;
    let completed = match vcpu.event.kind {
        EventKind::Violation(violation) if same_instruction => {
            return Ok(step(vm, id, Some(violation)));
        }
        EventKind::Breakpoint { length, .. } if same_instruction => {
            if vcpu.step.needs_open_view
                && vm.instruction(id)?.is_some_and(|own| own.is_breakpoint())
            {
                return Ok(Next::Reply(Action::ReinjectAndStep { length }, View::Open));
            }
            false
        }
        EventKind::RootSwitch { .. } => true,
        EventKind::Stepped
        | EventKind::HardwareBreakpoint
        | EventKind::Violation(_)
        | EventKind::Breakpoint { .. } => match vm.reached_successor(id) {
            Some(is_reached) => is_reached,
            None => !was_interrupted(vm, id)?,
        },
    };
    if !completed && vm.vcpus[id].current.counted {
        vm.expect_retry(id, vm.vcpus[id].step.attempt, Cause::Unfinished)?;
    }
    let vcpu = &mut vm.vcpus[id];
    let step = &mut vcpu.step;
    (step.in_flight, step.completed) = (false, completed);
    while let Some(frame) = step.written.pop() {
        vm.ledger.reread(frame)?;
    }
    for WatchedRange {
        trap,
        mut access,
        certain,
    } in step.watched.drain(..)
    {
        vm.ledger.read(access.physical, &mut access.after)?;
        if certain && completed || access.keep_only_changes() {
            let (rip, access) = (Gva(step.attempt.rip), Some(Box::new(access)));
            vcpu.pending.push_back(PendingHit { trap, rip, access });
        }
    }
    Ok(Next::State(State::StepEnded))
}

/// Whether a fault or an interrupt took the instruction's place, so that it will be tried again.
fn was_interrupted(vm: &mut Vm, id: VcpuId) -> Result<bool> {
    let vcpu = &vm.vcpus[id];
    let (registers, before) = (&vcpu.event.registers, vcpu.step.attempt);
    if registers.rip == before.rip {
        return Ok(Attempt::of(registers) == before);
    }
    let next = before.rip.wrapping_add(vcpu.step.length as u64);
    if registers.rip == next || registers.rsp.abs_diff(before.rsp) <= LARGEST_PUSH {
        return Ok(false);
    }
    // The exception frame may lie on a page that the ledger keeps a copy of.
    for &frame in &vcpu.step.written {
        vm.ledger.reread(frame)?;
    }
    // It holds an error code perhaps, then RIP, CS, RFLAGS and RSP.
    let (space, top) = (AddressSpace::of(registers), Gva(registers.rsp));
    for start in [top, top + 8] {
        let mut word = |at| if_present(space.read_u64(&mut vm.ledger, at));
        if word(start)? == Some(before.rip) && word(start + 24)? == Some(before.rsp) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Guards the exposed frames again, and lets the vCPU go on.
pub(in crate::engine) fn finish_step(vm: &mut Vm, traps: &mut Traps, id: VcpuId) -> Result<Next> {
    if vm.queue.exposer == Some(id) {
        cleared::after_step(vm, id)?;
        vm.ledger.end_exposure(vm.all_stopped())?;
        vm.queue.exposer = None;
        vm.queue.ready.extend(vm.queue.blocked.drain(..));
    }
    hardware::update_successors(vm, traps, id);
    if vm.vcpus[id].stepper.is_some()
        && let Some(next) = single_step::end(vm, id)
    {
        return Ok(next);
    }
    let vcpu = &mut vm.vcpus[id];
    if vcpu.event.kind != EventKind::Stepped {
        return Ok(Next::State(State::Stopped));
    }
    vcpu.chained_steps += 1;
    let (last, registers) = (&vcpu.step, &vcpu.event.registers);
    let may_chain = vcpu.chained_steps < MAX_CHAINED_STEPS && last.completed;
    if last.completed && last.repeats && registers.rip == last.attempt.rip {
        // The next round of a `rep` belongs to the same execution.
        if may_chain && (vcpu.current.counted || last.needs_open_view) {
            vcpu.current.reported_access = None;
            return Ok(step(vm, id, None));
        }
        if vcpu.current.counted {
            (vm.retries).expect(Attempt::of(registers), Cause::Unfinished, None);
        }
    } else if may_chain && !last.debugged && would_trap_at_once(vm, traps, id)? {
        vm.vcpus[id].begin_instruction();
        if let Some(at) = vm.locate(id)? {
            if traps.arm_deferred(vm, at.frame())? {
                return Ok(Next::State(State::StepEnded));
            }
            classify::queue_hits(vm, traps, id, at)?;
        }
        return Ok(Next::State(State::AtTrap));
    }
    Ok(run(vm, id))
}

/// On a page that may not execute, running on would only bring the vCPU back.
fn would_trap_at_once(vm: &mut Vm, traps: &Traps, id: VcpuId) -> Result<bool> {
    Ok(
        (traps.any_unexecutable() || !vm.info.capabilities.execute_only)
            && shortcuts::on_unexecutable_page(vm, id)?
            && vm.instruction(id)?.is_some_and(|next| !next.leaves_guest()),
    )
}
