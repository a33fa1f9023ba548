//! Keeping goals with their kernel module. One that is unloaded can come back at another address,
//! and another can take its place.

use std::collections::BTreeMap;
use std::sync::Arc;

use hbp_core::Result;
use hbp_os::Symbol;

use super::anchors::{AnchorId, Role};
use super::{Engine, ProbeId, is_hosts_fault};
use crate::News;
use crate::target::Goal;

/// A probe's goals in kernel modules, by their text. They are the same for all its processes.
pub(super) type ModuleGoals = BTreeMap<Arc<str>, ModuleGoal>;

#[derive(Clone)]
pub(super) struct ModuleGoal {
    goal: Goal,
    /// What it came to when it was last looked up.
    symbols: Result<Option<Vec<Symbol>>>,
    anchors: Vec<AnchorId>,
}

impl Engine {
    pub(super) fn can_follow_modules(&self) -> bool {
        (self.kernel.as_ref()).is_ok_and(|os| !os.module_hooks().is_empty())
    }

    /// Anchors a goal whose `symbols` lie in a kernel module, unless that is done.
    pub(super) fn follow_module(
        &mut self,
        probe: ProbeId,
        goal: &Goal,
        symbols: Vec<Symbol>,
    ) -> Result<()> {
        let followed = &self.probes[&probe].modules;
        if followed.contains_key(&goal.text) {
            return Ok(());
        }
        let is_first = followed.is_empty();
        let anchors = self.anchor_symbols(probe, goal, &symbols, None)?;
        if is_first {
            for address in self.kernel.clone()?.module_hooks() {
                self.hook_at(probe, address, Role::Modules, false)?;
            }
        }
        self.note_module_goal(probe, goal, Ok(Some(symbols)), anchors);
        Ok(())
    }

    /// Looks a probe's goals up again, and moves those that have changed.
    #[inline(never)]
    pub(super) fn modules_changed(&mut self, probe: ProbeId) -> Result<()> {
        for old in self.probes[&probe].modules.clone().into_values() {
            let symbols = match self.look_up(&old.goal, None) {
                Err(error) if is_hosts_fault(&error) => return Err(error),
                symbols if symbols == old.symbols => continue,
                symbols => symbols,
            };
            (old.anchors.into_iter()).for_each(|anchor| self.remove_anchor(anchor));
            let anchors = self.anchor_anew(probe, &old.goal, &symbols)?;
            self.note_module_goal(probe, &old.goal, symbols, anchors);
        }
        self.catch_up()
    }

    /// Whatever comes of it is news.
    fn anchor_anew(
        &mut self,
        probe: ProbeId,
        goal: &Goal,
        symbols: &Result<Option<Vec<Symbol>>>,
    ) -> Result<Vec<AnchorId>> {
        let (target, pid) = (goal.text.to_string(), None);
        let anchors = match symbols {
            Ok(Some(symbols)) => self.anchor_symbols(probe, goal, symbols, None),
            Ok(None) => {
                self.news.push(News::Pending { target, pid });
                return Ok(Vec::new());
            }
            Err(error) => Err(error.clone()),
        };
        match anchors {
            Ok(anchors) => {
                let present = (anchors.iter().map(|id| &self.anchors[id]))
                    .filter(|anchor| anchor.at.is_some() && anchor.makes_news());
                self.news.extend(present.map(|anchor| anchor.whereabouts()));
                Ok(anchors)
            }
            Err(error) if is_hosts_fault(&error) => Err(error),
            Err(error) => {
                self.news.push(News::Refused { target, pid, error });
                Ok(Vec::new())
            }
        }
    }

    fn note_module_goal(
        &mut self,
        probe: ProbeId,
        goal: &Goal,
        symbols: Result<Option<Vec<Symbol>>>,
        anchors: Vec<AnchorId>,
    ) {
        let noted = ModuleGoal {
            goal: goal.clone(),
            symbols,
            anchors,
        };
        (self.probes.get_mut(&probe)).and_then(|it| it.modules.insert(goal.text.clone(), noted));
    }
}
