//! Forgetting the calls that `longjmp` unwinds. Control often goes on from `setjmp` to the
//! instruction after such a call, with the stack just as a return would leave it.

use hbp_core::{Gva, Result, VcpuId};
use hbp_os::{Family, Symbol};

use super::anchors::{AnchorId, Role};
use super::resolve::Owner;
use super::standing::Trust;
use super::{Engine, ProbeId, if_present, is_hosts_fault};
use crate::target::Goal;

/// The file of glibc, and that of musl.
const C_LIBRARIES: [&str; 2] = ["libc", "ld-musl-x86_64"];
const PATTERN: &str = "*longjmp*";
/// Those of its matches that take a jump buffer.
const JUMPS: [&str; 7] = [
    "longjmp",
    "_longjmp",
    "siglongjmp",
    "__longjmp",
    "__longjmp_chk",
    "__libc_longjmp",
    "__libc_siglongjmp",
];

/// Where both libraries keep RSP in a jump buffer.
const SAVED_RSP: u64 = 0x30;
/// glibc mixes it with this word of the thread's data, and rotates it.
const POINTER_GUARD: u64 = 0x30;
const ROTATION: u32 = 17;
/// How much of the stack below its target a jump from a signal stack is taken to unwind.
const UNWOUND_FROM_ELSEWHERE: u64 = 64 << 10;
const LONGEST_STACK: u64 = 8 << 20;

impl Engine {
    /// Hooks the C library of a member, once that is loaded, if its returns are followed.
    pub(super) fn hook_library_jumps(&mut self, probe: ProbeId, owner: Owner) -> Result<()> {
        let os = self.kernel.clone()?;
        if !self.watches_jumps(probe)
            || (self.member(probe, owner.pid)).is_none_or(|member| member.jumps.is_some())
        {
            return Ok(());
        }
        for library in C_LIBRARIES {
            let found = os.module_symbols(&mut self.ledger, Some(owner.task), library, PATTERN);
            if let Some(symbols) = if_any(found)? {
                let anchors = self.hook_jumps(probe, owner, symbols)?;
                if let Some(member) = self.member(probe, owner.pid) {
                    member.jumps = Some(anchors);
                }
                break;
            }
        }
        Ok(())
    }

    /// A static program has its own `longjmp`, which only its file names.
    pub(super) fn hook_file_jumps(
        &mut self,
        probe: ProbeId,
        goal: &Goal,
        owner: Owner,
    ) -> Result<Vec<AnchorId>> {
        let os = self.kernel.clone()?;
        let Some(file) = goal.file().filter(|_| self.watches_jumps(probe)) else {
            return Ok(Vec::new());
        };
        let found = os.file_symbols(&mut self.ledger, owner.task, file, PATTERN);
        self.hook_jumps(probe, owner, if_any(found)?.unwrap_or_default())
    }

    fn watches_jumps(&self, probe: ProbeId) -> bool {
        let request = &self.probes[&probe].request;
        request.returns
            && request.goals.iter().any(Goal::is_per_process)
            && (self.kernel.as_ref()).is_ok_and(|os| os.family() == Family::Linux)
    }

    fn hook_jumps(
        &mut self,
        probe: ProbeId,
        owner: Owner,
        symbols: Vec<Symbol>,
    ) -> Result<Vec<AnchorId>> {
        let mut anchors = Vec::new();
        for symbol in symbols {
            if JUMPS.contains(&&*symbol.name) && !symbol.address.is_kernel() {
                let place = self.place_of(owner.space, symbol.address)?;
                let mut anchor = self.anchor_of(probe, Role::Jump, symbol.name.into(), place);
                (anchor.trust, anchor.process) = (Trust::Boundary, Some(owner.pid));
                anchors.push(self.add_anchor(anchor)?);
            }
        }
        Ok(anchors)
    }

    /// A member's thread has called `longjmp`.
    pub(super) fn jump(&mut self, id: VcpuId, probe: ProbeId) -> Result<()> {
        let (Some(target), Some((_, thread))) = (self.jump_target(id)?, self.current(id)?) else {
            return Ok(());
        };
        let rsp = self.registers(id).rsp;
        let start = match target.wrapping_sub(rsp) <= LONGEST_STACK {
            true => rsp,
            false => target.saturating_sub(UNWOUND_FROM_ELSEWHERE),
        };
        self.forget_unwound(probe, thread, Gva(start)..Gva(target));
        Ok(())
    }

    fn jump_target(&mut self, id: VcpuId) -> Result<Option<u64>> {
        let registers = self.registers(id);
        let (buffer, thread_data) = (Gva(registers.rdi), Gva(registers.fs_base));
        let space = self.space_at_hit(id, buffer);
        let mut word = |at| if_present(space.read_u64(&mut self.ledger, at));
        Ok(match word(buffer + SAVED_RSP)? {
            // A mangled word looks like a stack address once in a million times.
            Some(plain) if plain >> 47 == 0 && plain % 8 == 0 => Some(plain),
            Some(mangled) => word(thread_data + POINTER_GUARD)?
                .map(|guard| mangled.rotate_right(ROTATION) ^ guard),
            None => None,
        })
    }
}

/// A process whose jumps cannot be found is still traced.
fn if_any(found: Result<Option<Vec<Symbol>>>) -> Result<Option<Vec<Symbol>>> {
    match found {
        Err(error) if !is_hosts_fault(&error) => Ok(None),
        found => found,
    }
}
