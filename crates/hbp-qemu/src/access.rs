//! Reading and writing a stopped vCPU's registers, although somebody else can resume the guest at any moment.
//!
//! The vCPU may then have left its breakpoint for an interrupt handler, where the write must not land. It is
//! postponed until the thread is back, and that hit is not reported again.

#[cfg(test)]
mod tests;

use hbp_core::{Error, ErrorKind, Gva, Registers, Result, VcpuId};

use crate::qmp::Qmp;
use crate::registers;
use crate::resumes::Resumes;
use crate::stub::{Stub, breakpoint_packet};

pub(crate) const RESUME_FLAG: u64 = 1 << 16;
const READ_RSP: &str = "p7";

pub(crate) struct Write {
    pub old: Registers,
    pub new: Registers,
}

pub(crate) struct RegisterAccess {
    pub resumes: Resumes,
    /// The registers that were read last.
    latest: Registers,
    /// Whether the last stop named their vCPU. The stub goes back to the one that it named whenever it is interrupted.
    is_named: bool,
    /// The last write under KVM, and how the answers after it end if it has landed.
    unconfirmed: Option<(Write, String)>,
    postponed: Vec<Write>,
}

impl RegisterAccess {
    pub(crate) fn new(qmp: &Qmp) -> Self {
        Self {
            resumes: Resumes::new(qmp),
            latest: Registers::default(),
            is_named: false,
            unconfirmed: None,
            postponed: Vec::new(),
        }
    }

    /// Forgets the writes of threads whose breakpoint is gone.
    pub(crate) fn retain(&mut self, is_armed: impl Fn(Gva) -> bool) {
        self.postponed.retain(|write| is_armed(write.old.ip()));
        self.unconfirmed
            .take_if(|(write, _)| !is_armed(write.old.ip()));
    }

    /// With `is_named`, the last stop reply named this vCPU, so the stub answers for it unless the guest has run since.
    pub(crate) fn read(
        &mut self,
        stub: &mut Stub,
        qmp: &mut Qmp,
        vcpu: VcpuId,
        is_named: bool,
    ) -> Result<Registers> {
        let answers = is_named.then(|| stub.ask(&["g"])).transpose()?;
        let was_resumed = self.resumes.take_foreign(qmp)?;
        if let Some((write, expected)) = self.unconfirmed.take()
            && was_resumed
            && !stub.write_answers.ends_with(expected.as_bytes())
        {
            self.postponed.push(write);
        }
        self.is_named = is_named && !was_resumed;
        self.latest = match answers.filter(|_| !was_resumed) {
            Some(answers) => parse(&answers[0]),
            None => select_and_read(stub, vcpu, []),
        }?;
        Ok(self.latest.clone())
    }

    /// Whether the vCPU that was read last has left the place where it had these registers.
    pub(crate) fn has_moved(
        &mut self,
        stub: &mut Stub,
        qmp: &mut Qmp,
        vcpu: VcpuId,
        old: &Registers,
    ) -> Result<bool> {
        if self.resumes.take_foreign(qmp)? {
            (self.latest, self.is_named) = (select_and_read(stub, vcpu, [])?, false);
        }
        Ok(!is_unmoved(old, &self.latest))
    }

    /// The registers that a postponed write has for the thread that is back with these.
    pub(crate) fn take_postponed(&mut self, now: &Registers) -> Option<Registers> {
        let is_due = |write: &Write| is_unmoved(&write.old, now);
        let index = self.postponed.iter().position(is_due)?;
        Some(self.postponed.swap_remove(index).new)
    }

    /// Makes the write or postpones it. Returns the packets that are still to be sent, which can go with the resume.
    pub(crate) fn write(
        &mut self,
        stub: &mut Stub,
        qmp: &mut Qmp,
        vcpu: VcpuId,
        mut write: Write,
        is_kvm: bool,
    ) -> Result<Vec<String>> {
        if self.has_moved(stub, qmp, vcpu, &write.old)? {
            self.postponed.push(write);
            return Ok(Vec::new());
        }
        write.old.rflags = self.latest.rflags;
        if is_kvm {
            return Ok(self.packets_for_kvm(vcpu, write));
        }
        self.write_on_tcg(stub, vcpu, write)
    }

    /// QEMU drops a write under KVM if the vCPU has run since the last `g`, so a late one does no harm.
    /// The reads after it show whether it has landed.
    fn packets_for_kvm(&mut self, vcpu: VcpuId, write: Write) -> Vec<String> {
        let mut packets = Vec::from_iter(registers::changes(&write.old, &write.new));
        let Some((number, value)) = packets.last().and_then(|it| it[1..].split_once('=')) else {
            return packets;
        };
        // An empty read of memory makes QEMU fetch the registers, for a fraction of what `g` costs.
        let reads = ["m0,0".into(), format!("p{number}"), READ_RSP.into()];
        let expected = format!("{value}{}", hex::encode(write.new.rsp.to_le_bytes()));
        packets.extend(reads);
        // The other vCPU may not have run since its own `g`, and would take the write.
        if !self.is_named {
            packets.insert(0, select(vcpu));
        }
        self.unconfirmed = Some((write, expected));
        packets
    }

    /// Under TCG a write always lands. A read in the same batch shows whether it has to be undone, and a breakpoint
    /// at the new RIP keeps the vCPU from executing anything until then.
    fn write_on_tcg(&mut self, stub: &mut Stub, vcpu: VcpuId, write: Write) -> Result<Vec<String>> {
        let [insert, remove] = ['Z', 'z'].map(|it| breakpoint_packet(it, write.new.ip(), &None));
        let changes = registers::changes(&write.old, &write.new);
        let held = [registers::set_rip(write.new.rip), insert];
        let found = select_and_read(stub, vcpu, changes.chain(held))?;
        if !is_unmoved(&write.old, &found) {
            select_and_read(stub, vcpu, registers::changes(&write.new, &found))?;
            self.postponed.push(write);
        }
        Ok(vec![remove])
    }
}

fn select(vcpu: VcpuId) -> String {
    format!("Hg{:x}", vcpu.0 + 1)
}

/// Reads a vCPU's registers, and `then` sends more packets in the same batch.
fn select_and_read(
    stub: &mut Stub,
    vcpu: VcpuId,
    then: impl IntoIterator<Item = String>,
) -> Result<Registers> {
    let packets = Vec::from_iter([select(vcpu), "g".into()].into_iter().chain(then));
    parse(&stub.ask(&packets)?[1])
}

fn parse(answer: &[u8]) -> Result<Registers> {
    let cause = "QEMU's gdb stub did not give the registers of an x86-64 vCPU";
    registers::from_stub(answer).ok_or_else(|| Error::new(ErrorKind::Host, cause))
}

/// Whether a thread is still, or again, where it was. An interrupt can leave the resume flag changed.
/// After a `fork`, two processes have the same registers but for the root.
fn is_unmoved(old: &Registers, now: &Registers) -> bool {
    (0..16).all(|number| old.general(number) == now.general(number))
        && old.rip == now.rip
        && (old.rflags ^ now.rflags) & !RESUME_FLAG == 0
        && (old.cpl == 0 || old.root() == now.root())
}
