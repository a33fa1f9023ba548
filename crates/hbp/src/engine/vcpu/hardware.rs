//! A vCPU at one of the hypervisor's own breakpoints.

use hbp_core::{Gva, Result, VcpuId};
use hbp_emulate::Bus;
use hbp_strategy::Stopped;

use super::pass::{CheckedBus, StoppedVcpu};
use super::{Next, run, step};
use crate::engine::traps::{Role, Traps};
use crate::engine::vm::{Attempt, MemoryAccesses, PendingHit, State, Successor, Vm};

const RESUME_FLAG: u64 = 1 << 16;
const HLT: [u8; 1] = [0xf4];

/// Queues a hit for each trap at RIP, unless this is the retry of an execution that has been counted.
pub(super) fn classify(vm: &mut Vm, traps: &mut Traps, id: VcpuId) -> Result<Next> {
    traps.skip_stack_checks(vm, id)?;
    let vcpu = &mut vm.vcpus[id];
    let rip = vcpu.event.registers.ip();
    vcpu.current.counted = true;
    let is_retry = vm.retries.take(&vcpu.event.registers, || false);
    let due = (traps.hardware_site(rip).iter())
        .filter(|&&trap| !is_retry || traps[trap].role == Role::Step);
    vcpu.pending.extend(due.map(|&trap| PendingHit {
        trap,
        rip,
        access: None,
    }));
    update_successors(vm, traps, id);
    Ok(Next::State(State::AtTrap))
}

pub(super) fn update_successors(vm: &mut Vm, traps: &Traps, id: VcpuId) {
    vm.update_successors(id, |rip| !traps.hardware_site(rip).is_empty());
}

/// Asks the strategy for a plan. With a debug register the resume flag is exact for every instruction
/// and a step is not, so any other plan becomes that.
pub(super) fn pass(vm: &mut Vm, traps: &Traps, id: VcpuId) -> Result<Next> {
    let rip = vm.registers(id).ip();
    if vm.vcpus[id].was_moved() {
        return Ok(run(vm, id));
    }
    let last = traps.hardware_site(rip).last();
    if last.is_none() && !vm.is_successor(rip) {
        return Ok(run(vm, id));
    }
    vm.vcpus[id].current.counted = last.is_some();
    // Under TCG a write of registers lands wherever a resume has taken the vCPU. A step does no harm there.
    let is_tcg = !vm.info.capabilities.uses_debug_registers();
    let must_step = is_tcg && (vm.ledger.has_moved()? || vm.ledger.is_contended());
    let mut stopped = StoppedVcpu::new(vm, traps, id, None);
    if let Some(&last) = last.filter(|_| !must_step) {
        traps[last].config.mechanism.strategy.pass(&mut stopped);
    }
    if stopped.is_past() {
        return Ok(run(vm, id));
    }
    if stopped.can_resume() {
        stopped.registers_mut().rflags |= RESUME_FLAG;
    } else if stopped.instruction() == HLT && stopped.registers().cpl == 0 {
        // A step keeps interrupts out, so it would never end. Any halt may end early.
        stopped.registers_mut().rip += 1;
    } else {
        if is_tcg
            && last.is_some()
            && let Some(successor) = successor(vm, id)?
        {
            vm.add_successor(successor);
        }
        return Ok(step(vm, id, None));
    }
    Ok(run(vm, id))
}

/// Where the instruction at RIP leads, if that can be told.
fn successor(vm: &mut Vm, id: VcpuId) -> Result<Option<Successor>> {
    let mut accesses = MemoryAccesses::default();
    vm.list_accesses(id, &mut accesses)?;
    let vcpu = &vm.vcpus[id];
    let Some((bytes, instruction)) = (vcpu.current.fetched.as_ref())
        .and_then(|it| Some((&it.bytes, it.instruction.filter(|it| !it.repeats())?)))
    else {
        return Ok(None);
    };
    let (before, mut after) = (&vcpu.event.registers, vcpu.event.registers.clone());
    let mut bus = LoadsOnly(CheckedBus {
        ledger: &mut vm.ledger,
        accesses: &accesses.list,
    });
    let place = match instruction.execute(&mut after, &mut bus) {
        Ok(_) => Some((after.ip(), after.rsp)),
        Err(_) => hbp_emulate::successor(bytes, before.ip()).map(|rip| (rip, before.rsp)),
    };
    let attempt = Attempt::of(before);
    Ok(place.map(|(rip, rsp)| Successor { attempt, rip, rsp }))
}

/// Lets an instruction be interpreted without an effect on memory.
struct LoadsOnly<'a>(CheckedBus<'a>);

impl Bus for LoadsOnly<'_> {
    fn load(&mut self, at: Gva, into: &mut [u8]) -> bool {
        self.0.load(at, into)
    }

    fn store(&mut self, _: Gva, _: &[u8]) -> bool {
        true
    }
}
