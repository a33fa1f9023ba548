//! Answering a read of a trapped page, as its hiding mode says.

use hbp_core::{Action, GuestMemory, LoadData, Result, VcpuId, Violation};
use hbp_strategy::Stopped;
use hbp_strategy::hiding::{Answer, Read};
use hbp_views::View;

use super::Engine;
use super::insight::Insight;
use super::retries::fingerprint;
use super::touches::Touches;
use super::way::Way;

/// A vCPU that flips this often with the same registers is interrupted each time, and is stepped.
const FRUITLESS_FLIPS: u8 = 4;

impl Engine {
    pub(super) fn hide(
        &mut self,
        id: VcpuId,
        way: &Way,
        violation: &Violation,
        touches: &Touches,
    ) -> Result<()> {
        let mut read = Read::default();
        read.earlier_reads = self.vcpus[id.index()].earlier_reads;
        read.can_flip = self.can_flip(id, touches);
        self.vcpus[id.index()].earlier_reads = read.earlier_reads.saturating_add(1);

        let mut stopped = Insight::new(self, id, Some(touches));
        let answer = way.mechanism.hiding.answer(&mut stopped, &read);
        if stopped.is_past() {
            return self.run(id);
        }
        match answer {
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
                if let Some(load) = self.lone_load(id, touches) {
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

    fn can_flip(&mut self, id: VcpuId, touches: &Touches) -> bool {
        if !self.info.capabilities.views || !self.runs_in(id, View::Flip) {
            return false;
        }
        let vcpu = &mut self.vcpus[id.index()];
        if vcpu.last_flip.1 >= FRUITLESS_FLIPS {
            vcpu.last_flip.1 = 0;
            return false;
        }
        self.allows(View::Flip, touches)
    }
}
