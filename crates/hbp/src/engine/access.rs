//! Reads and writes of guarded frames: hiding, watches, and the CPU's accessed and dirty bits.

use hbp_core::{
    Action, AddressSpace, Gpa, GuestMemory, Gva, LoadData, Result, Rights, VcpuId, Violation,
};
use hbp_emulate::Bus;
use hbp_strategy::Stopped;
use hbp_strategy::hiding::{Answer, Read};
use hbp_views::View;

use super::anchors::{AnchorId, Role};
use super::insight::Insight;
use super::notice::Due;
use super::retries::fingerprint;
use super::touches::Touch;
use super::vcpu::State;
use super::way::Way;
use super::{Engine, if_present};
use crate::Access;

const ACCESSED: u8 = 1 << 5;
const DIRTY: u8 = 1 << 6;

/// A vCPU that flips this often with the same registers is interrupted each time, and is stepped.
const FRUITLESS_FLIPS: u8 = 4;

impl Engine {
    pub(super) fn data_access(&mut self, id: VcpuId, violation: Violation) -> Result<()> {
        let frame = violation.gpa.frame();
        let summary = self.ledger.summary(frame);
        let touches = self.touches(id)?;
        let explained = touches.list.iter().any(|touch| explains(touch, &violation));
        if explained && violation.access == Rights::READ && !summary.watched.contains(Rights::READ)
        {
            if let Some(way) = self.pages.get(&frame).and_then(|page| page.hider()) {
                return self.hide(id, &way, &violation);
            }
        } else if let [only] = touches.list[..]
            && explained
            && touches.safe
            && !(summary.code || summary.table || summary.private)
            && self.announce_simple(id, only)?
        {
            self.vcpus[id.index()].state = State::Emulating;
            return Ok(());
        }
        self.step_over(id, Some(violation));
        Ok(())
    }

    fn hide(&mut self, id: VcpuId, way: &Way, violation: &Violation) -> Result<()> {
        let mut read = Read::default();
        read.earlier_reads = self.vcpus[id.index()].earlier_reads;
        read.can_flip = self.can_flip(id)?;
        self.vcpus[id.index()].earlier_reads = read.earlier_reads.saturating_add(1);

        let mut stopped = Insight::new(self, id, true);
        match way.mechanism.hiding.answer(&mut stopped, &read) {
            Answer::Flip if read.can_flip => {
                let vcpu = &mut self.vcpus[id.index()];
                let now = fingerprint(&vcpu.event.registers);
                let repeats = if vcpu.last_flip.0 == now {
                    vcpu.last_flip.1
                } else {
                    0
                };
                vcpu.last_flip = (now, repeats + 1);
                return self.answer(id, Action::Run, View::Flip);
            }
            Answer::FastStep if stopped.can_fast_step() => return self.fast_step(id),
            Answer::Emulate => {
                if let Some(load) = self.lone_load(id)? {
                    let mut bytes = [0; 8];
                    self.ledger.read(load.at, &mut bytes[..load.length])?;
                    let data = LoadData {
                        address: load.address,
                        length: load.length as u8,
                        bytes,
                    };
                    return self.answer(id, Action::EmulateLoad(data), self.vcpus[id.index()].home);
                }
            }
            _ => {}
        }
        self.step_over(id, Some(*violation));
        Ok(())
    }

    fn can_flip(&mut self, id: VcpuId) -> Result<bool> {
        if !self.info.capabilities.views || !self.runs_in(id, View::Flip) {
            return Ok(false);
        }
        let vcpu = &mut self.vcpus[id.index()];
        if vcpu.last_flip.1 >= FRUITLESS_FLIPS {
            vcpu.last_flip.1 = 0;
            return Ok(false);
        }
        let touches = self.touches(id)?;
        Ok(self.allows(View::Flip, &touches))
    }

    /// Tells the watches of a plain load or store before it happens, which spares the step.
    fn announce_simple(&mut self, id: VcpuId, touch: Touch) -> Result<bool> {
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

    pub(super) fn is_execute_watched(&mut self, at: Gpa) -> bool {
        self.execute_watches > 0
            && self
                .watchers(&fetch_of(Gva(0), at))
                .is_ok_and(|found| !found.is_empty())
    }

    /// Queues the execute watches on the instruction at `at`. Returns whether there are any.
    pub(super) fn enter_watched(&mut self, id: VcpuId, at: Gpa) -> bool {
        if self.execute_watches == 0 {
            return false;
        }
        let rip = self.registers(id).ip();
        let watchers = self.watchers(&fetch_of(rip, at)).unwrap_or_default();
        if watchers.is_empty() {
            return false;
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
        true
    }

    /// Sets the bit that the CPU was about to set in a watched table, if that is certain.
    pub(super) fn update_accessed_or_dirty(
        &mut self,
        id: VcpuId,
        violation: &Violation,
    ) -> Result<bool> {
        let summary = self.ledger.summary(violation.gpa.frame());
        let only_a_table = summary.table && !summary.code && summary.watched == Rights::NONE;
        let Some(address) = violation.gva.filter(|_| only_a_table) else {
            return Ok(false);
        };
        self.stats.accessed_dirty_updates += 1;
        let space = AddressSpace::of(self.registers(id));
        let walk = space.walk_uncached(self.ledger.transport(), address)?;
        let in_frame = |entry: &&Gpa| entry.frame() == violation.gpa.frame();
        let Some(&entry) = walk.entries().iter().find(in_frame) else {
            return Ok(false);
        };
        let last = walk.entries().last() == Some(&entry);
        let mut flags = [0];
        if last && walk.mapping.is_none()
            || if_present(self.ledger.read(entry, &mut flags))?.is_none()
        {
            return Ok(false);
        }
        let written = |touch: &Touch| touch.writes() && touch.address.page() == address.page();
        let touches = self.touches(id)?;
        let dirties = last && touches.safe && touches.list.iter().any(written);
        let wanted = flags[0] | ACCESSED | if dirties { DIRTY } else { 0 };
        if wanted == flags[0] {
            return Ok(false);
        }
        // Every other vCPU is kept from writing this table, so one byte needs no lock.
        self.ledger.transport().write(entry, &[wanted])?;
        self.ledger.flush_translations();
        Ok(true)
    }
}

/// Xen reports every write as a read and a write.
pub(super) fn explains(touch: &Touch, violation: &Violation) -> bool {
    let kind = if violation.access.contains(Rights::WRITE) {
        Rights::WRITE
    } else {
        Rights::READ
    };
    let data = !violation.in_walk && !violation.access.contains(Rights::EXECUTE);
    data && touch.at.frame() == violation.gpa.frame() && touch.access.contains(kind)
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
