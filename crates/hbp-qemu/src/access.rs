//! Reading and writing a stopped vCPU's registers, although somebody else can resume the guest at any moment.
//!
//! The vCPU may then have left its breakpoint for an interrupt handler, where the write must not land. It is
//! postponed until the thread is back, and that hit is not reported again.

use hbp_core::{Error, ErrorKind, Gva, Registers, Result, VcpuId};

use crate::qmp::Qmp;
use crate::registers;
use crate::stub::Stub;

pub(crate) const RESUME_FLAG: u64 = 1 << 16;
const READ_RSP: &str = "p7";

pub(crate) struct Write {
    pub old: Registers,
    pub new: Registers,
}

pub(crate) struct RegisterAccess {
    /// What QMP's count of resumes will be, if nobody but hbp resumes the guest.
    resumes: u64,
    /// The last write under KVM, and how the answers after it end if it has landed.
    unconfirmed: Option<(Write, String)>,
    postponed: Vec<Write>,
}

impl RegisterAccess {
    pub(crate) fn new(qmp: &Qmp) -> Self {
        Self {
            resumes: qmp.events.resumes,
            unconfirmed: None,
            postponed: Vec::new(),
        }
    }

    pub(crate) fn count_resume(&mut self) {
        self.resumes += 1;
    }

    /// Whether QMP has yet to report hbp's last resume.
    pub(crate) fn awaits_resume(&self, qmp: &Qmp) -> bool {
        qmp.events.resumes < self.resumes
    }

    /// Forgets the writes of threads whose breakpoint is gone.
    pub(crate) fn retain(&mut self, is_armed: impl Fn(Gva) -> bool) {
        self.postponed.retain(|write| is_armed(write.old.ip()));
        self.unconfirmed
            .take_if(|(write, _)| !is_armed(write.old.ip()));
    }

    /// With `selected`, the last stop reply named this vCPU, so the stub answers for it unless the guest has run since.
    pub(crate) fn read(
        &mut self,
        stub: &mut Stub,
        qmp: &mut Qmp,
        vcpu: VcpuId,
        selected: bool,
    ) -> Result<Registers> {
        let answers = selected.then(|| stub.ask(&["g"])).transpose()?;
        let was_resumed = self.was_resumed(qmp)?;
        if let Some((write, expected)) = self.unconfirmed.take()
            && was_resumed
            && !stub.write_answers.ends_with(expected.as_bytes())
        {
            self.postponed.push(write);
        }
        match answers.filter(|_| !was_resumed) {
            Some(answers) => parse(&answers[0]),
            None => fetch(stub, vcpu, None),
        }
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
        if self.was_resumed(qmp)? {
            let found = fetch(stub, vcpu, None)?;
            if !is_unmoved(&write.old, &found) {
                self.postponed.push(write);
                return Ok(Vec::new());
            }
            write.old = found;
        }
        if is_kvm {
            return Ok(self.packets_for_kvm(write));
        }
        self.write_on_tcg(stub, vcpu, write).map(|()| Vec::new())
    }

    /// QEMU drops a write under KVM if the vCPU has run since the last `g`, so a late one does no harm.
    /// The reads after it show whether it has landed.
    fn packets_for_kvm(&mut self, write: Write) -> Vec<String> {
        let mut packets = Vec::from_iter(registers::changes(&write.old, &write.new));
        let Some((number, value)) = packets.last().and_then(|it| it[1..].split_once('=')) else {
            return packets;
        };
        // An empty read of memory makes QEMU fetch the registers, for a fraction of what `g` costs.
        let reads = ["m0,0".into(), format!("p{number}"), READ_RSP.into()];
        let expected = format!("{value}{}", hex::encode(write.new.rsp.to_le_bytes()));
        packets.extend(reads);
        self.unconfirmed = Some((write, expected));
        packets
    }

    /// Under TCG a write always lands. A read in the same batch shows whether it has to be undone.
    fn write_on_tcg(&mut self, stub: &mut Stub, vcpu: VcpuId, write: Write) -> Result<()> {
        let found = fetch(stub, vcpu, Some((&write.old, &write.new)))?;
        if !is_unmoved(&write.old, &found) {
            fetch(stub, vcpu, Some((&write.new, &found)))?;
            self.postponed.push(write);
        }
        Ok(())
    }

    /// Whether somebody else has resumed the guest since the last call.
    fn was_resumed(&mut self, qmp: &mut Qmp) -> Result<bool> {
        qmp.drain()?;
        Ok(std::mem::replace(&mut self.resumes, qmp.events.resumes) != qmp.events.resumes)
    }
}

/// Selects a vCPU and reads its registers. Then it makes a change, if there is one.
fn fetch(
    stub: &mut Stub,
    vcpu: VcpuId,
    change: Option<(&Registers, &Registers)>,
) -> Result<Registers> {
    let mut packets = vec![format!("Hg{:x}", vcpu.0 + 1), "g".into()];
    packets.extend(
        change
            .iter()
            .flat_map(|(from, to)| registers::changes(from, to)),
    );
    parse(&stub.ask(&packets)?[1])
}

fn parse(answer: &[u8]) -> Result<Registers> {
    let cause = "QEMU's gdb stub did not give the registers of an x86-64 vCPU";
    registers::from_stub(answer).ok_or_else(|| Error::new(ErrorKind::Host, cause))
}

/// Whether a thread is still, or again, where it was. An interrupt can leave the resume flag changed.
fn is_unmoved(old: &Registers, now: &Registers) -> bool {
    let mut old = old.clone();
    old.rflags = old.rflags & !RESUME_FLAG | now.rflags & RESUME_FLAG;
    registers::changes(&old, now).next().is_none()
}
