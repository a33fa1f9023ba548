//! The patched Xen's fast path: the table of hits that it can deal with alone, and its records.

use std::sync::Arc;

use hbp_core::fast_path::{Fetch, RootSet, Site, SiteTable};
use hbp_core::{ErrorKind, Gpa, GuestMemory, Gva, Result, VcpuId};
use hbp_emulate::Instruction;
use hbp_views::{Placement, View};
use rustc_hash::FxHashMap;

use super::probes::Probes;
use super::traps::{Role, TrapState, Traps};
use super::vm::Vm;
use crate::types::{Binding, Layout, ProbeId, Recorded, TrapId, if_present};

/// Past `endbr64`, the system call entry still runs on the GS base that the process chose.
const BEFORE_SWAPGS: u64 = 4;

/// What the hypervisor was last told. All of it is derived from the traps at a commit.
#[derive(Default)]
pub(super) struct FastPath {
    available: bool,
    /// Whether it has ever been given a site.
    used: bool,
    roots: RootSet,
    table: SiteTable,
    /// How to read the records of each tag.
    recorders: FxHashMap<u32, Arc<Recorder>>,
    last_tag: u32,
}

/// What one site records, and for whom.
struct Recorder {
    at: Gpa,
    traps: Vec<TrapId>,
    layout: Layout,
    recipe: Vec<Fetch>,
    /// How many of the recipe's fetches describe the process. They come first.
    process_fetches: usize,
}

impl FastPath {
    pub(super) fn new(available: bool) -> Self {
        Self {
            available,
            ..Self::default()
        }
    }

    pub(super) fn is_available(&self) -> bool {
        self.available
    }

    #[inline]
    pub(super) fn was_used(&self) -> bool {
        self.used
    }

    /// Call it after the ledger's commit, and before the vCPU that caused the change runs on.
    pub(super) fn update(&mut self, vm: &mut Vm, traps: &Traps, probes: &Probes) -> Result<()> {
        if !self.available {
            return Ok(());
        }
        let sent = self.send(vm, traps, probes);
        let unused = self.table.sites.is_empty() && self.roots == RootSet::default();
        match sent {
            // It only saves time, so a host without the memory for it does without.
            Err(error) if unused && error.kind() == ErrorKind::Host => {
                tracing::warn!(%error, "the fast path is not used");
                *self = Self::default();
                Ok(())
            }
            sent => sent,
        }
    }

    fn send(&mut self, vm: &mut Vm, traps: &Traps, probes: &Probes) -> Result<()> {
        let roots = root_set(vm, traps, probes);
        let table = self.site_table(vm, traps, probes, roots.is_some())?;
        let any_bound = table.sites.iter().any(|site| site.bound);
        let roots = roots.filter(|roots| roots.filter_switches || any_bound);
        // No listed site may ever go by a set that lacks one of its roots.
        if let Some(roots) = roots.as_ref().filter(|&roots| *roots != self.roots) {
            vm.ledger.set_fast_path_roots(roots)?;
            self.roots = roots.clone();
        }
        if table != self.table {
            vm.ledger.set_fast_path_sites(&table)?;
            (self.table, self.used) = (table, true);
        }
        if roots.is_none() && self.roots != RootSet::default() {
            vm.ledger.set_fast_path_roots(&RootSet::default())?;
            self.roots = RootSet::default();
        }
        Ok(())
    }

    fn site_table(
        &mut self,
        vm: &mut Vm,
        traps: &Traps,
        probes: &Probes,
        knows_roots: bool,
    ) -> Result<SiteTable> {
        let mut sites = Vec::from_iter(traps.sites());
        sites.sort_unstable();
        let tagged = self.recorders.iter();
        let earlier = FxHashMap::from_iter(tagged.map(|(&tag, old)| (old.at, (tag, old))));
        let (mut table, mut recorders) = (SiteTable::default(), FxHashMap::default());
        let mut syscall_entry = None;
        for (at, ids) in sites {
            let mut site = Site::new(at, 0);
            site.bound = knows_roots && ids.iter().all(|&id| traps[id].scoped);
            let old = earlier.get(&at);
            let recorder = match old {
                Some((_, old)) if old.traps == ids => Some(Arc::clone(old)),
                _ => Recorder::new(vm, traps, probes, at, ids).map(Arc::new),
            };
            let recorder = recorder.filter(|recorder| {
                recorder.process_fetches == 0
                    || (syscall_entry.get_or_insert_with(|| find_syscall_entry(vm)))
                        .is_some_and(|entry| at.0.wrapping_sub(entry.0) > BEFORE_SWAPGS)
            });
            if !site.bound && recorder.is_none()
                || table.sites.len() == SiteTable::MAX_SITES
                || !hypervisor_can_step(vm, traps, at, ids)?
            {
                continue;
            }
            if let Some(recorder) = recorder {
                let is_throttled = |&id| probes.get(traps[id].probe).is_some_and(|it| it.throttled);
                site.recipe = recipe_number(&mut table, &recorder.recipe)
                    .filter(|_| !ids.iter().any(is_throttled));
                // A hit that is being stepped will be recorded under the tag that it began with.
                site.tag = match old {
                    Some((tag, old)) if old.records_like(&recorder) => *tag,
                    _ => {
                        self.last_tag = self.last_tag.wrapping_add(1);
                        self.last_tag
                    }
                };
                recorders.insert(site.tag, recorder);
            }
            table.sites.push(site);
        }
        self.recorders = recorders;
        if !table.sites.is_empty() {
            table.step_view = vm.ledger.id(View::Step);
            table.foreign_view = (traps.roots.any_bound()).then(|| vm.ledger.id(View::Unarmed));
            table.kernel_root = vm.kernel.os().ok().map(|os| os.kernel_space().root());
        }
        Ok(table)
    }

    /// Turns the hypervisor's records into the values that their hits would have given.
    pub(super) fn drain(
        &self,
        vm: &mut Vm,
        traps: &Traps,
        probes: &Probes,
        each: &mut dyn FnMut(ProbeId, Recorded),
    ) -> Result<()> {
        let mut reported = Vec::new();
        vm.ledger.drain_records(&mut |record| {
            let Some(recorder) = self.recorders.get(&record.tag) else {
                return;
            };
            // Its first try was an event, and has been counted.
            if vm.retries.take(&record.registers, || false) {
                return;
            }
            let os = vm.kernel.os().ok().filter(|_| recorder.process_fetches > 0);
            let mut process = os.and_then(|os| os.recorded_process(record));
            let (rip, root) = (record.registers.ip(), record.registers.root());
            reported.clear();
            for trap in recorder.traps.iter().filter_map(|&id| traps.get(id)) {
                // A probe's targets may overlap.
                if reported.contains(&trap.probe) {
                    continue;
                }
                let is_ours = |pid| {
                    trap.applies_at(rip)
                        && (probes.get(trap.probe)).is_some_and(|it| it.covers(trap, pid, root))
                };
                if trap.scoped && !process.as_ref().is_some_and(|process| is_ours(process.pid)) {
                    vm.stats.foreign_hits += 1;
                    continue;
                }
                reported.push(trap.probe);
                vm.stats.hits += 1;
                vm.stats.recorded += 1;
                let (first, target) = (recorder.process_fetches, trap.name.clone());
                let is_only = recorder.traps.len() == 1;
                let process = if is_only {
                    process.take()
                } else {
                    process.clone()
                };
                each(
                    trap.probe,
                    recorder.layout.read(record, first, target, process),
                );
            }
        })
    }
}

impl Recorder {
    /// `None` unless all that the site's traps want is the same fields, and a recipe can fetch those.
    fn new(vm: &Vm, traps: &Traps, probes: &Probes, at: Gpa, ids: &[TrapId]) -> Option<Self> {
        let os = vm.kernel.os().ok().map(|os| &**os);
        let mut layouts = ids.iter().map(|&id| {
            let (trap, request) = (&traps[id], &probes.get(traps[id].probe)?.request);
            let fields = request.fields.as_ref()?;
            let only_observes = trap.role == Role::Entry
                && trap.target.other_versions.is_empty()
                && trap.target.library.is_none()
                && request.condition.is_none()
                && !request.fails
                && request.strategy.allows_fast_path();
            only_observes.then(|| Layout::new(fields, os, &trap.name))
        });
        let layout = layouts.next()??;
        if !layouts.all(|other| other.as_ref() == Some(&layout)) {
            return None;
        }
        // A bound probe tells its hits by their process, whatever fields it declares.
        let process = if layout.process || ids.iter().any(|&id| traps[id].scoped) {
            os?.process_recipe()?
        } else {
            Vec::new()
        };
        Some(Self {
            at,
            traps: ids.to_vec(),
            process_fetches: process.len(),
            recipe: layout.extend(process, os)?,
            layout,
        })
    }

    fn records_like(&self, other: &Self) -> bool {
        self.layout == other.layout && self.recipe == other.recipe
    }
}

/// The roots of every traced process, unless there are too many.
fn root_set(vm: &Vm, traps: &Traps, probes: &Probes) -> Option<RootSet> {
    let mut set = RootSet::default();
    set.roots = traps.roots.all().collect();
    set.roots.sort_unstable();
    set.ignored_bits = vm.kernel.ignored_root_bits();
    set.filter_switches =
        probes.use_binding(Binding::Prefilter) && !probes.use_binding(Binding::Cr3);
    (set.roots.len() <= RootSet::MAX_ROOTS).then_some(set)
}

fn find_syscall_entry(vm: &mut Vm) -> Option<Gpa> {
    let entry = Gva(vm.ledger.registers(VcpuId(0)).ok()?.lstar);
    vm.kernel_space()
        .ok()?
        .translate(&mut vm.ledger, entry)
        .ok()
}

fn hypervisor_can_step(vm: &mut Vm, traps: &Traps, at: Gpa, ids: &[TrapId]) -> Result<bool> {
    let is_lasting_int3 = |&id: &TrapId| {
        let trap = &traps[id];
        trap.state == TrapState::Inserted && trap.config.has_int3() && trap.role != Role::Return
    };
    if vm.ledger.summary(at.frame()).placement != Some(Placement::Shadow)
        || !ids.iter().all(is_lasting_int3)
    {
        return Ok(false);
    }
    let bytes = &mut [0; 16][..at.left_in_page().min(16)];
    let instruction =
        if_present(vm.ledger.read(at, bytes))?.and_then(|()| Instruction::decode(bytes));
    Ok(instruction.is_some_and(|it| {
        let length = it.length();
        let may_be_trapped =
            length == bytes.len() || traps.is_trapped(&vm.ledger, at + length as u64);
        // The hypervisor may carry out any that is not plain, and its step then runs one more.
        (it.is_plain() || !may_be_trapped)
            && !it.repeats()
            && !it.leaves_guest()
            && !it.is_breakpoint()
    }))
}

fn recipe_number(table: &mut SiteTable, recipe: &[Fetch]) -> Option<u16> {
    let known = table.recipes.iter().position(|other| other == recipe);
    if known.is_none() && table.recipes.len() < SiteTable::MAX_RECIPES {
        table.recipes.push(recipe.to_vec());
        return Some(table.recipes.len() as u16 - 1);
    }
    known.map(|number| number as u16)
}
