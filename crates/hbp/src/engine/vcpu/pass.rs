//! Getting a vCPU past a trapped instruction, by its strategy's plan.

use hbp_core::{Action, EventKind, GuestMemory, Gva, Registers, Result, Rights, VcpuId};
use hbp_emulate::Bus;
use hbp_strategy::Stopped;
use hbp_strategy::strategy::Plan;
use hbp_views::{INT3, Ledger, View};

use super::{Next, fast_step, hardware, run, shortcuts, single_step, step, stubs, unknown};
use crate::engine::traps::Traps;
use crate::engine::vm::{Attempt, Cause, MemoryAccess, MemoryAccesses, State, Vm, needs_real_cpu};
use crate::types::News;

/// How far from RSP a store still counts as one to the thread's own stack frame.
const BELOW_RSP: u64 = 136;
const ABOVE_RSP: u64 = 4096;

/// Asks the strategy for a plan and checks it. One that is not safe now becomes an ordinary step.
#[inline]
pub(in crate::engine) fn pass(
    vm: &mut Vm,
    traps: &mut Traps,
    news: &mut Vec<News>,
    id: VcpuId,
) -> Result<Next> {
    if traps.roots.any_bound() {
        traps.roots.choose_home(vm, id, vm.registers(id).root())?;
    }
    if vm.vcpus[id].stepper.is_some() {
        return single_step::begin(vm, traps, id);
    } else if vm.info.capabilities.hardware.is_some() {
        return hardware::pass(vm, traps, id);
    }
    if vm.vcpus[id].was_moved() {
        return Ok(run(vm, id));
    }
    if !traps.stubs.is_empty()
        && let Some(next) = stubs::pass(vm, traps, id)?
    {
        return Ok(next);
    }
    vm.fetch(id)?;
    if traps.disable_covered(vm, news, id)? {
        return Ok(Next::State(State::AtTrap));
    }
    let vcpu = &vm.vcpus[id];
    let Some(fetched) = &vcpu.current.fetched else {
        return Ok(step(vm, id, None));
    };
    let instruction = fetched.instruction.as_ref();
    let trapped = matches!(vcpu.event.kind, EventKind::Breakpoint { .. });
    // Our int3 over the guest's two-byte `int 3` is stepped first, which reports the true length.
    if let EventKind::Breakpoint { length, .. } = vcpu.event.kind
        && (fetched.bytes[0] == INT3
            || instruction
                .is_some_and(|it| it.is_breakpoint() && it.length() == usize::from(length)))
    {
        let (registers, home) = (&vcpu.event.registers, vcpu.home);
        // The kernel's own int3s run the instruction that they cover somewhere else.
        if vcpu.current.counted && registers.cpl != 0 {
            vm.expect_retry(id, Attempt::of(registers), Cause::GuestInt3)?;
        }
        return Ok(Next::Reply(Action::Reinject { length }, home));
    }
    // A step would run on past these, and miss a trap on the next instruction.
    if instruction.is_some_and(|it| it.leaves_guest())
        && shortcuts::emulator_sees_code(vm, traps, id)
    {
        return Ok(emulate(vm, id));
    }
    let Some(config) = traps.config_for(fetched.at) else {
        return Ok(if trapped {
            run(vm, id)
        } else {
            step(vm, id, None)
        });
    };
    let mut stopped = StoppedVcpu::new(vm, traps, id, None);
    let plan = config.mechanism.strategy.pass(&mut stopped);
    Ok(match plan {
        _ if stopped.is_past() => run(vm, id),
        Plan::Emulate if stopped.can_emulate() => emulate(vm, id),
        Plan::FastStep if stopped.can_fast_step() => fast_step(vm, id),
        Plan::SetRegisters | Plan::Emulate | Plan::FastStep | Plan::Resume | Plan::Step => {
            step(vm, id, None)
        }
        other => return Err(unknown(other)),
    })
}

#[inline]
fn emulate(vm: &Vm, id: VcpuId) -> Next {
    let vcpu = &vm.vcpus[id];
    let action = match (&vcpu.event.kind, &vcpu.current.fetched) {
        (EventKind::Breakpoint { .. }, Some(fetched)) => Action::EmulateInstruction(fetched.bytes),
        _ => Action::EmulateAccess,
    };
    Next::Reply(action, vcpu.home)
}

/// What a strategy or a hiding mode sees. If the transport fails, every answer is "no", and the
/// step that follows reports the failure.
pub(super) struct StoppedVcpu<'a> {
    vm: &'a mut Vm,
    traps: &'a Traps,
    id: VcpuId,
    /// Its accesses, if it stopped at a read of a hidden frame and not at a trap.
    hidden_read: Option<&'a MemoryAccesses>,
    interpreted: bool,
    can_emulate: Option<bool>,
    can_fast_step: Option<bool>,
}

impl<'a> StoppedVcpu<'a> {
    #[inline]
    pub(super) fn new(
        vm: &'a mut Vm,
        traps: &'a Traps,
        id: VcpuId,
        hidden_read: Option<&'a MemoryAccesses>,
    ) -> Self {
        Self {
            vm,
            traps,
            id,
            hidden_read,
            interpreted: false,
            can_emulate: None,
            can_fast_step: None,
        }
    }

    /// Whether the instruction is done with. Whatever the plan, the vCPU then has to run, so that
    /// the next instruction meets its own traps.
    #[inline]
    pub(super) fn is_past(&self) -> bool {
        self.interpreted || self.vm.vcpus[self.id].was_moved()
    }

    /// Interprets the trapped instruction or one that follows it, if that is exact and safe.
    #[inline]
    fn interpret_code(&mut self) -> Result<bool> {
        let (first, id) = (!self.is_past(), self.id);
        if needs_real_cpu(self.vm.registers(id)) || !first && self.must_stop()? {
            return Ok(false);
        }
        let mut accesses = MemoryAccesses::default();
        self.vm.list_accesses(id, &mut accesses)?;
        let Registers { rsp, cpl, .. } = *self.vm.registers(id);
        // Somebody else can resume a guest of QEMU meanwhile, and an interrupt's frame goes right below the kernel's RSP.
        let may_be_interrupted = self.vm.info.capabilities.hardware.is_some() && cpl == 0;
        let below = if may_be_interrupted { 0 } else { BELOW_RSP };
        // If the monitor dies before its reply, the instruction runs again. Only a plain store to
        // the thread's own stack can be made twice unnoticed.
        let harmless = |it: &MemoryAccess| {
            let on_stack = it.address.0.wrapping_sub(rsp).wrapping_add(below) < ABOVE_RSP;
            it.bits_set && (!it.writes() || first && on_stack && it.kind == Rights::WRITE)
        };
        Ok(accesses.list.iter().all(harmless)
            && self.vm.allows(View::Armed, &accesses)
            && self.execute(&accesses))
    }

    /// Interprets an instruction whose only access is the hidden read at which it stopped.
    fn interpret_read(&mut self, accesses: &MemoryAccesses) -> bool {
        let vcpu = &self.vm.vcpus[self.id];
        // The accesses are out of date once the registers have changed.
        matches!(accesses.list[..], [only] if only.bits_set && !only.writes())
            && !vcpu.changed
            && !needs_real_cpu(&vcpu.event.registers)
            && self.execute(accesses)
    }

    #[inline(always)]
    fn execute(&mut self, accesses: &MemoryAccesses) -> bool {
        let vcpu = &mut self.vm.vcpus[self.id];
        let simple = accesses.safe && !accesses.crosses_pages;
        let Some(fetched) =
            (vcpu.current.fetched.as_ref()).filter(|it| simple && it.rest.is_none())
        else {
            return false;
        };
        let registers = &mut vcpu.event.registers;
        let (page, frame) = (registers.ip().page(), fetched.at.frame());
        let mut bus = CheckedBus {
            ledger: &mut self.vm.ledger,
            accesses: &accesses.list,
        };
        let instruction = fetched.instruction.as_ref();
        if instruction.is_none_or(|found| found.execute(registers, &mut bus).is_err()) {
            return false;
        }
        let next = registers.ip();
        (vcpu.changed, vcpu.current.fetched) = (true, None);
        vcpu.current.code = (next.page() == page).then(|| frame.at(next.offset()));
        true
    }

    /// Whether the instruction at RIP has a trap of its own, or lies on another page, which the CPU
    /// has to mark as accessed.
    fn must_stop(&mut self) -> Result<bool> {
        let (vm, traps) = (&mut *self.vm, self.traps);
        let rip = vm.registers(self.id).ip();
        let same_page = rip.page() == Gva(vm.vcpus[self.id].current.rip).page();
        let Some(at) = vm.locate(self.id)?.filter(|_| same_page) else {
            return Ok(true);
        };
        Ok(traps.site(at).is_some()
            || !traps.hardware_site(rip).is_empty()
            || traps.any_execute_watch()
                && !traps
                    .execute_watches_of(&mut vm.ledger, rip, at)?
                    .is_empty())
    }
}

impl Stopped for StoppedVcpu<'_> {
    fn registers(&self) -> &Registers {
        self.vm.registers(self.id)
    }

    fn registers_mut(&mut self) -> &mut Registers {
        (self.can_emulate, self.can_fast_step) = (None, None);
        let vcpu = &mut self.vm.vcpus[self.id];
        vcpu.changed = true;
        vcpu.forget_code();
        &mut vcpu.event.registers
    }

    fn instruction(&mut self) -> &[u8] {
        let _ = self.vm.fetch(self.id);
        match &self.vm.vcpus[self.id].current.fetched {
            Some(fetched) if fetched.instruction.is_some() => &fetched.bytes[..fetched.length()],
            _ => &[],
        }
    }

    #[inline]
    fn interpret(&mut self) -> bool {
        let done = match self.hidden_read {
            Some(accesses) => self.interpret_read(accesses),
            None => self.interpret_code().unwrap_or(false),
        };
        if done {
            (self.interpreted, self.can_emulate, self.can_fast_step) = (true, None, None);
        }
        done
    }

    fn on_unexecutable_page(&mut self) -> bool {
        shortcuts::on_unexecutable_page(self.vm, self.id).unwrap_or(false)
    }

    fn can_emulate(&mut self) -> bool {
        let (vm, traps, id) = (&mut *self.vm, self.traps, self.id);
        *self
            .can_emulate
            .get_or_insert_with(|| match self.hidden_read {
                Some(accesses) => shortcuts::emulable_load(vm, traps, id, accesses).is_some(),
                None => shortcuts::can_emulate(vm, traps, id).unwrap_or(false),
            })
    }

    #[inline]
    fn can_resume(&self) -> bool {
        self.vm.info.capabilities.hardware.is_some()
            && self.vm.ledger.is_in_debug_register(self.registers().ip())
    }

    fn can_fast_step(&mut self) -> bool {
        let (vm, traps, id) = (&mut *self.vm, self.traps, self.id);
        *(self.can_fast_step)
            .get_or_insert_with(|| shortcuts::can_fast_step(vm, traps, id).unwrap_or(false))
    }
}

/// The memory of an instruction whose accesses were all checked beforehand.
pub(super) struct CheckedBus<'a> {
    pub ledger: &'a mut Ledger,
    pub accesses: &'a [MemoryAccess],
}

impl Bus for CheckedBus<'_> {
    #[inline]
    fn load(&mut self, at: Gva, into: &mut [u8]) -> bool {
        let fits = |it: &&MemoryAccess| it.address == at && it.length >= into.len();
        let access = self.accesses.iter().find(fits);
        access.is_some_and(|access| self.ledger.read(access.at, into).is_ok())
    }

    #[inline]
    fn store(&mut self, at: Gva, bytes: &[u8]) -> bool {
        let fits = |it: &&MemoryAccess| it.address == at && it.length >= bytes.len() && it.writes();
        let access = self.accesses.iter().find(fits);
        access.is_some_and(|access| self.ledger.write(access.at, bytes).is_ok())
    }
}
