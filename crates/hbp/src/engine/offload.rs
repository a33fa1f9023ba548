//! Telling a hypervisor with a fast path which hits and root switches it can deal with alone.

use std::collections::BTreeSet;
use std::sync::Arc;

use hbp_core::fast_path::{RootSet, Site, SiteTable};
use hbp_core::{ErrorKind, Gpa, GuestMemory, Gva, Result, Transport, VcpuId};
use hbp_emulate::Instruction;
use hbp_views::{Placement, View};
use rustc_hash::{FxHashMap, FxHashSet};

use super::anchors::{AnchorId, Role};
use super::records::Reading;
use super::standing::Standing;
use super::{Engine, ProbeId, if_present};
use crate::Binding;
use crate::record::Layout;

/// Past `endbr64`, the system call entry still runs on the GS base that the process chose.
const BEFORE_SWAPGS: u64 = 4;

#[derive(Default)]
pub(super) struct Offload {
    /// Whether the hypervisor has a fast path.
    pub available: bool,
    /// Whether it has ever been given a site.
    pub had_sites: bool,
    /// Whether anchors, roots or trapped code have changed since the hypervisor was told.
    pub stale: bool,
    /// What it was told.
    roots: RootSet,
    table: SiteTable,
    /// How to read the records of each tag.
    pub readings: FxHashMap<u32, Arc<Reading>>,
    last_tag: u32,
    /// Probes whose lossless queue is full. Their hits have to be events, which can be held back.
    pub throttled: FxHashSet<ProbeId>,
}

impl Offload {
    pub(super) fn new(transport: &mut dyn Transport) -> Self {
        Self {
            available: transport.fast_path().is_some(),
            ..Self::default()
        }
    }
}

impl Engine {
    /// Return sites come and go with every call, and are never worth listing by themselves.
    pub(super) fn note_claim(&mut self, role: Role, at: Gpa) {
        let shared = || {
            self.sites
                .get(&at)
                .is_some_and(|site| site.iter().any(|id| self.anchors[id].role != Role::Return))
        };
        self.offload.stale |= self.offload.available && (role != Role::Return || shared());
    }

    /// Call it after a commit, and before the vCPU that caused the change runs on.
    #[inline]
    pub(super) fn update_fast_path(&mut self) -> Result<()> {
        if !(self.offload.stale && self.offload.available && self.opened) {
            return Ok(());
        }
        let told = self.tell_fast_path();
        let unused =
            self.offload.table.sites.is_empty() && self.offload.roots == RootSet::default();
        match told {
            // It only saves time, so a host without the memory for it does without.
            Err(error) if unused && error.kind() == ErrorKind::Host => {
                tracing::warn!(%error, "the fast path is not used");
                self.offload = Offload::default();
                Ok(())
            }
            told => told,
        }
    }

    fn tell_fast_path(&mut self) -> Result<()> {
        let roots = self.root_set();
        let table = self.site_table(roots.is_some())?;
        let needed =
            |roots: &RootSet| roots.filter_switches || table.sites.iter().any(|site| site.bound);
        let roots = roots.filter(needed);
        let Some(fast_path) = self.ledger.transport().fast_path() else {
            return Ok(());
        };
        // No listed site may ever go by a set that lacks one of its roots.
        if let Some(roots) = roots.as_ref().filter(|&roots| *roots != self.offload.roots) {
            fast_path.set_roots(roots)?;
            self.offload.roots = roots.clone();
        }
        if table != self.offload.table {
            fast_path.set_sites(&table)?;
            (self.offload.table, self.offload.had_sites) = (table, true);
        }
        if roots.is_none() && self.offload.roots != RootSet::default() {
            fast_path.set_roots(&RootSet::default())?;
            self.offload.roots = RootSet::default();
        }
        self.offload.stale = false;
        Ok(())
    }

    /// The roots of every scope's members, unless there are too many.
    fn root_set(&self) -> Option<RootSet> {
        let scopes = || {
            self.probes
                .values()
                .filter_map(|probe| probe.scope.as_ref())
        };
        let uses = |binding| scopes().any(|scope| scope.binding == binding);
        let members = scopes().flat_map(|scope| scope.members.values());
        let mut set = RootSet::default();
        set.roots = Vec::from_iter(BTreeSet::from_iter(
            members.flat_map(|member| member.roots.iter().copied()),
        ));
        set.ignored_bits = self.kernel.as_ref().map_or(0, |os| os.ignored_root_bits());
        set.filter_switches = uses(Binding::Prefilter) && !uses(Binding::Cr3);
        (set.roots.len() <= RootSet::MAX_ROOTS).then_some(set)
    }

    fn site_table(&mut self, knows_roots: bool) -> Result<SiteTable> {
        let mut sites = Vec::from_iter(
            self.sites
                .iter()
                .map(|(&at, anchors)| (at, anchors.clone())),
        );
        sites.sort_unstable();
        let tags = FxHashMap::from_iter(
            self.offload
                .readings
                .iter()
                .map(|(&tag, reading)| (reading.at, tag)),
        );
        let (mut table, mut readings, mut entry) =
            (SiteTable::default(), FxHashMap::default(), None);
        for (at, anchors) in sites {
            let mut site = Site::new(at, 0);
            site.bound = knows_roots && anchors.iter().all(|id| self.anchors[id].scoped);
            let old = tags
                .get(&at)
                .map(|tag| (*tag, self.offload.readings[tag].clone()));
            let mut reading = match &old {
                Some((_, old)) if old.anchors == anchors => Some(old.clone()),
                _ => self.reading(at, &anchors).map(Arc::new),
            };
            if reading
                .as_ref()
                .is_some_and(|reading| reading.needs_process())
            {
                let entry = *entry.get_or_insert_with(|| self.system_call_entry());
                reading = reading.filter(|_| {
                    entry.is_some_and(|entry| at.0.wrapping_sub(entry.0) > BEFORE_SWAPGS)
                });
            }
            let wanted = site.bound || reading.is_some();
            if !wanted
                || table.sites.len() == SiteTable::MAX_SITES
                || !self.hypervisor_can_step(at, &anchors)?
            {
                continue;
            }
            if let Some(reading) = reading {
                site.recipe = recipe_number(&mut table, &reading);
                // A hit that is being stepped will be recorded under the tag that it began with.
                let kept = old.filter(|(_, old)| old.reads_like(&reading));
                site.tag = kept.map(|(tag, _)| tag).unwrap_or_else(|| {
                    self.offload.last_tag = self.offload.last_tag.wrapping_add(1);
                    self.offload.last_tag
                });
                readings.insert(site.tag, reading);
            }
            table.sites.push(site);
        }
        self.offload.readings = readings;
        for site in &mut table.sites {
            let throttled =
                |id: &AnchorId| self.offload.throttled.contains(&self.anchors[id].probe);
            site.recipe = site
                .recipe
                .filter(|_| !self.sites[&site.address].iter().any(throttled));
        }
        if !table.sites.is_empty() {
            table.step_view = self.ledger.id(View::Step);
            table.foreign_view = (self.bound_probes > 0).then(|| self.ledger.id(View::Unarmed));
            table.kernel_root = self.kernel.as_ref().ok().map(|os| os.kernel_space().root());
        }
        Ok(table)
    }

    /// How to record a site, if all that its anchors want is the same declared fields.
    fn reading(&self, at: Gpa, anchors: &[AnchorId]) -> Option<Reading> {
        let os = self.kernel.as_deref().ok();
        let mut layouts = anchors.iter().map(|id| {
            let anchor = &self.anchors[id];
            let request = &self.probes.get(&anchor.probe)?.request;
            // Whoever names a strategy gets that strategy.
            let only_observes = anchor.role == Role::Entry && request.strategy.name() == "auto";
            request
                .fields
                .as_ref()
                .filter(|_| only_observes)
                .map(|fields| Layout::new(fields, os, &anchor.name))
        });
        let layout = layouts.next()??;
        let scoped = anchors.iter().any(|id| self.anchors[id].scoped);
        let agreed = layouts.all(|other| other.as_ref() == Some(&layout));
        agreed.then(|| Reading::new(at, anchors, layout, scoped, os))?
    }

    fn system_call_entry(&mut self) -> Option<Gpa> {
        let entry = Gva(self.ledger.transport().registers(VcpuId(0)).ok()?.lstar);
        self.kernel_space()
            .ok()?
            .translate(&mut self.ledger, entry)
            .ok()
    }

    fn hypervisor_can_step(&mut self, at: Gpa, anchors: &[AnchorId]) -> Result<bool> {
        let settled = |id| {
            let anchor = &self.anchors[id];
            anchor.standing == Standing::Planted
                && anchor.way.has_int3()
                && anchor.role != Role::Return
        };
        if self.ledger.summary(at.frame()).placement != Some(Placement::Shadow)
            || !anchors.iter().all(settled)
        {
            return Ok(false);
        }
        let bytes = &mut [0; 16][..at.left_in_page().min(16)];
        let instruction =
            if_present(self.ledger.read(at, bytes))?.and_then(|()| Instruction::decode(bytes));
        Ok(instruction.is_some_and(|found| {
            !found.repeats() && !found.leaves_guest() && !found.is_breakpoint()
        }))
    }
}

fn recipe_number(table: &mut SiteTable, reading: &Reading) -> Option<u16> {
    let known = table
        .recipes
        .iter()
        .position(|recipe| *recipe == reading.recipe);
    if known.is_none() && table.recipes.len() < SiteTable::MAX_RECIPES {
        table.recipes.push(reading.recipe.clone());
        return Some(table.recipes.len() as u16 - 1);
    }
    known.map(|number| number as u16)
}
