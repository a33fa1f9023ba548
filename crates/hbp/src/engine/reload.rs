//! Finding a member's goals again as it maps more code. A library that it has unloaded can come
//! back at another address, and another library can take its place.

use hbp_core::Result;
use hbp_os::Task;
use rustc_hash::FxHashSet;

use super::anchors::AnchorId;
use super::{Engine, ProbeId};
use crate::News;

impl Engine {
    /// A member has mapped code. Unloading leaves all of a module's pages absent, so only goals
    /// without a single page are looked up again.
    pub(super) fn code_mapped(&mut self, probe: ProbeId, task: Task, pid: u32) -> Result<()> {
        let request = self.probes[&probe].request.clone();
        let Some(member) = self.member(probe, pid) else {
            return Ok(());
        };
        let goals = std::mem::take(&mut member.resolved);
        let is_absent = |id: &AnchorId| self.anchors.get(id).is_none_or(|found| found.at.is_none());
        let (doubted, kept): (Vec<_>, Vec<_>) = goals.into_iter().partition(|(index, anchors)| {
            request.goals[*index].is_symbolic() && anchors.iter().all(is_absent)
        });
        if let Some(member) = self.member(probe, pid) {
            member.resolved = kept;
            member.unresolved.extend(doubted.iter().map(|goal| goal.0));
        }
        let mut pending = FxHashSet::default();
        for id in doubted.into_iter().flat_map(|(_, anchors)| anchors) {
            pending.extend(self.anchors.get(&id).map(|anchor| anchor.name.clone()));
            self.remove_anchor(id);
        }

        let told = self.news.len();
        self.resolve_for(probe, task, pid, false)?;
        let is_old = |news: &mut News| matches!(news, News::Pending { target, .. } if pending.contains(&**target));
        self.news.extract_if(told.., is_old).for_each(drop);
        Ok(())
    }
}
