//! Turning the hypervisor's records into the values that their hits would have given.

use hbp_core::fast_path::{Fetch, Record};
use hbp_core::{Gpa, Result};
use hbp_os::{Os, Process};

use super::anchors::{Anchor, AnchorId, Place};
use super::scope::Scope;
use super::{Engine, ProbeId};
use crate::Recorded;
use crate::record::Layout;

/// What one site records, and for whom.
pub(super) struct Reading {
    pub at: Gpa,
    pub recipe: Vec<Fetch>,
    pub anchors: Vec<AnchorId>,
    layout: Layout,
    /// How many of the fetches describe the process. They come first.
    for_process: usize,
}

impl Reading {
    /// `None` if no recipe can do it. A scope tells its hits by process, whatever is declared.
    pub(super) fn new(
        at: Gpa,
        anchors: &[AnchorId],
        layout: Layout,
        scoped: bool,
        os: Option<&dyn Os>,
    ) -> Option<Self> {
        let process = match scoped || layout.has_process() {
            true => os?.process_recipe()?,
            false => Vec::new(),
        };
        Some(Self {
            at,
            for_process: process.len(),
            recipe: layout.extend(process, os)?,
            anchors: anchors.to_vec(),
            layout,
        })
    }

    pub(super) fn needs_process(&self) -> bool {
        self.for_process > 0
    }

    pub(super) fn reads_like(&self, other: &Self) -> bool {
        self.layout == other.layout && self.recipe == other.recipe
    }
}

impl Engine {
    /// Hands on what the hypervisor has recorded. Call it before each event or command is handled,
    /// since those change who is bound, and a vCPU's records are older than its event.
    #[inline]
    pub(crate) fn drain(&mut self, each: &mut dyn FnMut(ProbeId, Recorded)) -> Result<()> {
        let Some(fast_path) = self.ledger.transport().fast_path() else {
            return Ok(());
        };
        let drained = fast_path.drain(&mut |record| {
            let Some(reading) = self.offload.readings.get(&record.tag) else {
                return;
            };
            // Its first try was an event, and has been counted.
            if self.retries.take(&record.registers) {
                return;
            }
            let os = self
                .kernel
                .as_ref()
                .ok()
                .filter(|_| reading.needs_process());
            let process = os.and_then(|os| os.recorded_process(record));
            for anchor in reading.anchors.iter().filter_map(|id| self.anchors.get(id)) {
                let scope = self
                    .probes
                    .get(&anchor.probe)
                    .and_then(|probe| probe.scope.as_ref());
                if anchor.scoped
                    && !scope
                        .zip(process.as_ref())
                        .is_some_and(|(scope, process)| concerns(scope, anchor, record, process))
                {
                    self.stats.foreign_hits += 1;
                    continue;
                }
                self.stats.hits += 1;
                self.stats.recorded += 1;
                each(
                    anchor.probe,
                    reading.layout.read(
                        record,
                        reading.for_process,
                        anchor.name.clone(),
                        process.clone(),
                    ),
                );
            }
        });
        drained.map(drop)
    }

    #[inline]
    pub(crate) fn may_have_records(&self) -> bool {
        self.offload.had_sites
    }

    /// The probes whose hits are events for the time being.
    pub(crate) fn throttled(&self) -> impl Iterator<Item = ProbeId> {
        self.offload.throttled.iter().copied()
    }

    /// Stops recording a probe's hits in the hypervisor, or starts again.
    pub(crate) fn throttle(&mut self, probe: ProbeId, on: bool) -> Result<()> {
        let throttled = &mut self.offload.throttled;
        self.offload.stale |= if on {
            throttled.insert(probe)
        } else {
            throttled.remove(&probe)
        };
        self.update_fast_path()
    }
}

/// What [`Engine::concerns`] asks of a vCPU that waits.
fn concerns(scope: &Scope, anchor: &Anchor, record: &Record, process: &Process) -> bool {
    let member = scope.members.get(&process.pid);
    !matches!(anchor.place, Place::Followed(_, address) if address != record.registers.ip())
        && anchor.process.is_none_or(|pid| pid == process.pid)
        && member.is_some_and(|member| member.roots.contains(&record.registers.root()))
}
