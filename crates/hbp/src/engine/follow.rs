//! Keeping anchors on their pages as the guest changes its page tables and its code.

use arrayvec::ArrayVec;
use hbp_core::{Gfn, Result};
use hbp_views::Claim;

use super::Engine;
use super::anchors::{AnchorId, Place, Role};

/// Each round guards one more level, unless the guest keeps changing its tables meanwhile.
const MOST_ROUNDS: usize = 16;

impl Engine {
    /// Brings anchors in line with what was written, and the guest in line with the claims.
    #[inline]
    pub(super) fn catch_up(&mut self) -> Result<()> {
        for _ in 0..MOST_ROUNDS {
            while let Some(frame) = self.ledger.next_written() {
                self.written(frame)?;
            }
            if !self.opened {
                return Ok(());
            }
            self.ledger.commit(self.all_stopped())?;
            if self.unfollowed.is_empty() {
                return self.update_fast_path();
            }
            // Their new tables could change unseen until that commit.
            for id in std::mem::take(&mut self.unfollowed) {
                self.follow_with_news(id)?;
            }
        }
        self.ledger.commit(self.all_stopped())?;
        self.update_fast_path()
    }

    fn written(&mut self, frame: Gfn) -> Result<()> {
        for id in self.followers.get(&frame).cloned().unwrap_or_default() {
            self.follow_with_news(id)?;
        }
        let traps = self.pages.get(&frame).map(|page| page.traps.clone());
        self.offload.stale |= traps.is_some();
        traps
            .unwrap_or_default()
            .into_iter()
            .try_for_each(|id| self.judge_again(id))
    }

    fn follow_with_news(&mut self, id: AnchorId) -> Result<()> {
        let before = self.anchors.get(&id).and_then(|anchor| anchor.at);
        self.follow(id)?;
        if let Some(anchor) = self.anchors.get(&id).filter(|anchor| anchor.makes_news())
            && anchor.at != before
        {
            self.news.push(anchor.whereabouts());
        }
        Ok(())
    }

    /// Walks to an anchor's address, watches the tables on the way, and moves it to where they lead.
    pub(super) fn follow(&mut self, id: AnchorId) -> Result<()> {
        let Some(anchor) = self.anchors.get(&id) else {
            return Ok(());
        };
        let Place::Followed(space, address) = anchor.place else {
            return Ok(());
        };
        let walk = space.walk_uncached(self.ledger.transport(), address)?;
        let data = matches!(anchor.role, Role::Watch(_));
        let at = walk
            .mapping
            .filter(|mapping| data || mapping.executable)
            .map(|mapping| mapping.gpa);
        let tables: ArrayVec<Gfn, 5> = walk.entries().iter().map(|entry| entry.frame()).collect();
        let moved = at != anchor.at;
        if tables != anchor.tables {
            self.watch_tables(id, tables);
            self.unfollowed.push(id);
        }
        if moved {
            self.lift(id);
            at.map_or(Ok(()), |at| self.land(id, at))?;
        }
        Ok(())
    }

    pub(super) fn watch_tables(&mut self, id: AnchorId, tables: ArrayVec<Gfn, 5>) {
        let Some(anchor) = self.anchors.get_mut(&id) else {
            return;
        };
        for table in std::mem::replace(&mut anchor.tables, tables) {
            self.ledger.withdraw(table, Claim::Table);
            if let Some(followers) = self.followers.get_mut(&table) {
                followers.remove(&id);
                if followers.is_empty() {
                    self.followers.remove(&table);
                }
            }
        }
        for &table in &anchor.tables {
            self.ledger.file(table, Claim::Table);
            self.followers.entry(table).or_default().insert(id);
        }
    }
}
