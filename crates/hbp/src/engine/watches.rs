//! Telling watches of an access, and letting it through or denying it.

use hbp_core::{Action, Gpa, GuestMemory, Gva, Result, Rights, VcpuId};
use hbp_emulate::Bus;

use super::Engine;
use super::anchors::{AnchorId, Role};
use super::notice::Due;
use super::touches::Touch;
use super::vcpu::State;
use crate::Access;

impl Engine {
    /// Tells the watches of a plain load or store before it happens, which spares the step.
    pub(super) fn announce_simple(&mut self, id: VcpuId, touch: Touch) -> Result<bool> {
        let Some(&instruction) = self.instruction(id)? else {
            return Ok(false);
        };
        let simple = instruction.is_simple_load() || instruction.is_simple_store();
        if !simple || !instruction.hypervisor_can_emulate() || !self.emulator_sees_code(id) {
            return Ok(false);
        }
        let mut stored = Stored(None);
        if touch.writes()
            && instruction
                .execute(&mut self.registers(id).clone(), &mut stored)
                .is_err()
        {
            return Ok(false);
        }
        let mut watchers = self.watchers(&touch)?;
        // Only a whole store can be denied by skipping it.
        if touch.writes()
            && watchers
                .iter()
                .any(|(_, access)| access.before.len() != touch.length)
        {
            return Ok(false);
        }
        if let Some(value) = &stored.0 {
            watchers
                .iter_mut()
                .for_each(|(_, access)| access.after.clone_from(value));
        }
        let vcpu = &mut self.vcpus[id.index()];
        vcpu.access_told = true;
        let rip = vcpu.event.registers.ip();
        vcpu.due
            .extend(watchers.into_iter().map(|(anchor, access)| Due {
                anchor,
                rip,
                access: Some(Box::new(access)),
            }));
        Ok(true)
    }

    pub(super) fn emulate_watched(&mut self, id: VcpuId) -> Result<()> {
        let vcpu = &mut self.vcpus[id.index()];
        vcpu.skip_denied_store();
        if vcpu.was_moved() {
            self.run(id)
        } else if vcpu.changed {
            self.step_over(id, None);
            Ok(())
        } else {
            let home = vcpu.home;
            self.answer(id, Action::EmulateAccess, home)
        }
    }

    /// A handler has denied the write of `vcpu`'s notice.
    pub(crate) fn deny(&mut self, vcpu: VcpuId, access: &Access) -> Result<()> {
        let vcpu = &mut self.vcpus[vcpu.index()];
        if vcpu.state == State::Emulating {
            vcpu.access_denied = true;
            return Ok(());
        }
        // The frame is still exposed to this vCPU alone, so no other has seen the write.
        self.ledger.write(access.physical, &access.before)
    }

    /// The watches that `touch` falls into, each with its part of it as it is now.
    pub(super) fn watchers(&mut self, touch: &Touch) -> Result<Vec<(AnchorId, Access)>> {
        let mut found = Vec::new();
        let watches = self
            .pages
            .get(&touch.at.frame())
            .map(|page| &page.watches[..]);
        for id in watches.unwrap_or_default() {
            let anchor = &self.anchors[id];
            let (Role::Watch(part), Some(at)) = (anchor.role, anchor.at) else {
                continue;
            };
            let start = at.max(touch.at);
            let end = (at + part.length as u64).min(touch.at + touch.length as u64);
            if start >= end || !part.access.intersects(touch.access) {
                continue;
            }
            let mut before = vec![0; (end.0 - start.0) as usize];
            self.ledger.read(start, &mut before)?;
            let access = Access {
                kind: touch.access,
                address: touch.address + (start.0 - touch.at.0),
                physical: start,
                offset: part.offset + (start.0 - at.0),
                after: before.clone(),
                before,
            };
            found.push((*id, access));
        }
        Ok(found)
    }

    pub(super) fn is_execute_watched(&mut self, at: Gpa) -> Result<bool> {
        Ok(self.execute_watches > 0 && !self.watchers(&fetch_of(Gva(0), at))?.is_empty())
    }

    /// Queues the execute watches on the instruction at `at`. Returns whether there are any.
    pub(super) fn enter_watched(&mut self, id: VcpuId, at: Gpa) -> Result<bool> {
        if self.execute_watches == 0 {
            return Ok(false);
        }
        let rip = self.registers(id).ip();
        let watchers = self.watchers(&fetch_of(rip, at))?;
        if watchers.is_empty() {
            return Ok(false);
        }
        let due = watchers.into_iter().map(|(anchor, access)| Due {
            anchor,
            rip,
            access: Some(Box::new(access)),
        });
        self.vcpus[id.index()].due.extend(due);
        if !self.sites.contains_key(&at) {
            self.count(id);
        }
        Ok(true)
    }
}

fn fetch_of(address: Gva, at: Gpa) -> Touch {
    Touch {
        address,
        at,
        length: 1,
        access: Rights::EXECUTE,
        marked: true,
    }
}

/// Learns what a store would write.
struct Stored(Option<Vec<u8>>);

impl Bus for Stored {
    fn load(&mut self, _: Gva, _: &mut [u8]) -> bool {
        false
    }

    fn store(&mut self, _: Gva, bytes: &[u8]) -> bool {
        self.0 = Some(bytes.to_vec());
        true
    }
}
