//! [`Vm`]: the guest as the engine sees it. It knows nothing of traps or probes.

mod accesses;
mod decode;
mod kernel;
mod memory;
mod retries;
mod successors;
#[cfg(test)]
pub(super) mod tests;
mod vcpu;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hbp_core::{
    Error, ErrorKind, Event, Gfn, Gpa, GuestInfo, GuestMemory, Registers, Result, VcpuId,
};
use hbp_os::Profile;
use hbp_views::{Claim, Journal, Ledger, Verified, View};

use crate::types::{Access, Caches, Stats};
pub(super) use accesses::{MemoryAccess, MemoryAccesses, needs_real_cpu};
use decode::DecodeCache;
use kernel::Kernel;
use retries::Retries;
pub(super) use retries::{Attempt, Cause, fingerprint};
pub(super) use successors::Successor;
use vcpu::Vcpus;
pub(super) use vcpu::{PendingHit, State, Stepper, WatchedRange};

pub(crate) struct Vm {
    pub(super) ledger: Ledger,
    pub info: GuestInfo,
    pub kernel: Kernel,
    pub(super) monitoring: Monitoring,
    pub(super) vcpus: Vcpus,
    pub(super) queue: RunQueue,
    pub(super) retries: Retries,
    successors: Vec<Successor>,
    pub(super) stats: Stats,
    /// Receives the next event, and is then swapped with its vCPU's, so that none is copied.
    inbox: Box<Event>,
    decode_cache: DecodeCache,
    reports_cr3_writes: bool,
    /// When the last complete check of the rights began, and when the current one did.
    verified: [Instant; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Monitoring {
    Off,
    /// The guest may have changes to undo, but sends no events.
    Partly,
    On,
}

/// The stopped vCPUs that wait for the engine rather than for a handler.
#[derive(Default)]
pub(super) struct RunQueue {
    pub ready: VecDeque<VcpuId>,
    /// The one vCPU whose step has frames exposed, and those that wait for that step to end.
    pub exposer: Option<VcpuId>,
    pub blocked: Vec<VcpuId>,
    pub cleared: Option<ClearedEntry>,
}

/// A page-table entry that one vCPU has cleared, and whose table the others cannot read for now.
pub(super) struct ClearedEntry {
    pub table: Gfn,
    pub writer: VcpuId,
    pub since: Instant,
    pub retries: u32,
}

impl Vm {
    /// `stats` are those of an earlier attachment, to count on from.
    pub(crate) fn new(ledger: Ledger, profile: Option<Arc<Profile>>, stats: Stats) -> Self {
        let info = ledger.info().clone();
        Self {
            vcpus: Vcpus::new(info.vcpus),
            ledger,
            info,
            kernel: Kernel::new(profile),
            monitoring: Monitoring::Off,
            queue: RunQueue::default(),
            retries: Retries::default(),
            successors: Vec::new(),
            stats,
            inbox: Box::default(),
            decode_cache: DecodeCache::default(),
            reports_cr3_writes: false,
            verified: [Instant::now(); 2],
        }
    }

    pub(crate) fn tune(&mut self, spin: Duration, caches: Caches) {
        if let Some(tuning) = self.ledger.tuning() {
            tuning.set_spin(spin);
            tuning.cache_mappings(caches.mappings);
        }
        self.ledger.cache_translations(caches.translations);
        self.decode_cache.enable(caches.instructions);
    }

    pub(crate) fn stats(&mut self) -> Stats {
        Stats {
            mappings: (self.ledger.tuning())
                .map_or_else(Default::default, |it| it.mapping_counts()),
            translations: self.ledger.translation_counts(),
            instructions: self.decode_cache.counts,
            ..self.stats
        }
    }

    pub(crate) fn waker(&self) -> hbp_core::Waker {
        self.ledger.waker()
    }

    pub(crate) fn is_monitored(&self) -> bool {
        self.monitoring != Monitoring::Off
    }

    pub(crate) fn keep_paused(&mut self, paused: bool) -> Result<()> {
        self.ledger.keep_paused(paused)
    }

    pub(crate) fn is_kept_paused(&mut self) -> Result<bool> {
        self.ledger.is_kept_paused()
    }

    pub(crate) fn use_journal(&mut self, journal: Journal) -> Result<()> {
        self.ledger.use_journal(journal)
    }

    /// Fails once the guest is gone.
    pub(crate) fn check_alive(&mut self) -> Result<()> {
        self.ledger.check_alive()
    }

    /// Waits for an event, and returns the vCPU that now has it.
    #[inline]
    pub(super) fn take_event(&mut self, timeout: Option<Duration>) -> Result<Option<VcpuId>> {
        if !self.ledger.next_event(&mut self.inbox, timeout)? {
            return Ok(None);
        }
        let id = self.inbox.vcpu;
        let vcpu = self.vcpus.get_mut(id).ok_or_else(|| {
            let cause = format!("an event came from vCPU {id}, which the guest does not have");
            Error::new(ErrorKind::Host, cause)
        })?;
        self.stats.count(&self.inbox.kind);
        vcpu.stopped(&mut self.inbox);
        Ok(Some(id))
    }

    /// Lets a vCPU go on whose handler is done.
    #[inline]
    pub(crate) fn resume(&mut self, id: VcpuId) {
        self.queue.ready.push_front(id);
    }

    /// The registers of a stopped vCPU.
    #[inline]
    pub(crate) fn registers(&self, id: VcpuId) -> &Registers {
        &self.vcpus[id].event.registers
    }

    /// Takes over those of `new` that a reply can change.
    pub(crate) fn set_registers(&mut self, id: VcpuId, new: &Registers) {
        self.vcpus[id].set_registers(new);
    }

    /// Denies a watched write that has been reported.
    pub(crate) fn deny(&mut self, id: VcpuId, access: &Access) -> Result<()> {
        let vcpu = &mut self.vcpus[id];
        if vcpu.state == State::AtWatchedAccess {
            vcpu.current.denied = true;
            return Ok(());
        }
        // The frame is still exposed to this vCPU alone, so no other has seen the write.
        self.ledger.write(access.physical, &access.before)
    }

    pub(super) fn release_cleared_entry(&mut self) {
        if let Some(cleared) = self.queue.cleared.take() {
            self.ledger.withdraw(cleared.table, Claim::Reads);
        }
    }

    pub(super) fn all_stopped(&self) -> bool {
        self.vcpus.iter().all(|vcpu| vcpu.state != State::Running)
    }

    /// Whether every vCPU has carried out its last reply, and none is stepping.
    pub(super) fn all_settled(&mut self) -> Result<bool> {
        for id in self.vcpus.ids() {
            if self.vcpus[id].last_reply.steps || !self.ledger.settled(id)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The hypervisor's emulator runs when its vCPU next does. If it then fetched an int3 of ours at
    /// `at`, it would deliver that to the guest.
    pub(super) fn awaits_emulator(&mut self, at: Gpa) -> Result<bool> {
        for id in self.vcpus.ids() {
            let vcpu = &self.vcpus[id];
            let emulates = vcpu.state == State::Running && vcpu.last_reply.emulates;
            if emulates && vcpu.current.code == Some(at) && !self.ledger.settled(id)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub(super) fn report_cr3_writes(&mut self, on: bool) -> Result<()> {
        if on != self.reports_cr3_writes {
            let ignored = on.then(|| self.kernel.ignored_root_bits());
            self.ledger.report_root_switches(ignored)?;
            self.reports_cr3_writes = on;
        }
        Ok(())
    }

    /// Checks that rights and views are as hbp set them. If not, returns when they last were for
    /// certain. `hypervisor_steps` says that vCPUs enter the step view without hbp.
    pub(super) fn lost_since(&mut self, hypervisor_steps: bool) -> Result<Option<Instant>> {
        const VIEWS: [View; 4] = [View::Armed, View::Unarmed, View::Flip, View::Step];
        if self.monitoring != Monitoring::On {
            return Ok(None);
        }
        let verified = self.ledger.verify()?;
        let mut lost = verified == Verified::Lost;
        for id in self.vcpus.ids() {
            let vcpu = &self.vcpus[id];
            if vcpu.state == State::Running && !vcpu.last_reply.steps {
                let may_fast_step = hypervisor_steps || !self.ledger.settled(id)?;
                let expected = if may_fast_step {
                    &VIEWS[..]
                } else {
                    &VIEWS[..3]
                };
                lost |= !self.ledger.is_in(id, expected)?;
            }
        }
        if verified == Verified::All && !lost {
            self.verified = [self.verified[1], Instant::now()];
        }
        Ok(lost.then_some(self.verified[0]))
    }
}
