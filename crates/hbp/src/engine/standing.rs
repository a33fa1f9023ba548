//! Whether an instruction begins at an anchor. An int3 inside an instruction would change it.

use std::hash::{BuildHasher, Hash};

use hbp_core::{Gpa, GuestMemory, PAGE_SIZE, Result, VcpuId};
use rustc_hash::FxBuildHasher;

use super::Engine;
use super::anchors::{AnchorId, Role};
use super::vcpu::State;
use crate::News;

/// An instruction that covers a byte begins at most this far before it.
const REACH: usize = 14;

/// What is known of the code at an anchor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Trust {
    /// A kernel function begins here for good, whatever is patched around it.
    Entry,
    /// An instruction begins here in the code that the anchor first finds.
    Boundary,
    /// One does while the bytes before it have this hash.
    Proven(u64),
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Standing {
    Planted,
    /// It has no int3. Its page is stepped until an instruction is seen to begin here or cover it.
    Suspect,
    /// It lies inside an instruction while the bytes around it have this hash.
    Dormant(u64),
}

impl Engine {
    /// The standing of an anchor if it lay at `at`.
    pub(super) fn judge(&mut self, id: AnchorId, at: Gpa) -> Result<Standing> {
        let anchor = &self.anchors[&id];
        if !anchor.way.has_int3() || matches!(anchor.role, Role::Watch(_)) {
            return Ok(Standing::Planted);
        }
        Ok(match self.judge_code(id, at)? {
            Standing::Planted if self.awaits_emulator(at)? => Standing::Suspect,
            standing => standing,
        })
    }

    /// The hypervisor's emulator runs when its vCPU next does. If it then fetched an int3 of ours,
    /// it would hand that to the guest.
    fn awaits_emulator(&mut self, at: Gpa) -> Result<bool> {
        for (id, vcpu) in (0..).map(VcpuId).zip(&self.vcpus) {
            let here = vcpu.state == State::Running && vcpu.emulating && vcpu.code == Some(at);
            if here && !self.ledger.transport().settled(id)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn judge_code(&mut self, id: AnchorId, at: Gpa) -> Result<Standing> {
        let anchor = &self.anchors[&id];
        let (trust, standing) = (anchor.trust, anchor.standing);
        if trust == Trust::Entry {
            return Ok(Standing::Planted);
        }
        let before = self.hash_around(at, 0)?;
        if trust == Trust::Boundary {
            self.set_trust(id, Trust::Proven(before));
        }
        Ok(
            if trust == Trust::Boundary || trust == Trust::Proven(before) {
                Standing::Planted
            } else if standing == Standing::Dormant(self.hash_around(at, REACH)?) {
                standing
            } else {
                Standing::Suspect
            },
        )
    }

    /// The guest has written to an anchor's frame.
    pub(super) fn judge_again(&mut self, id: AnchorId) -> Result<()> {
        if let Some(at) = self.anchors.get(&id).and_then(|anchor| anchor.at) {
            let standing = self.judge(id, at)?;
            self.set_standing(id, standing);
        }
        Ok(())
    }

    /// A vCPU is about to execute an instruction that begins at this anchor.
    pub(super) fn prove(&mut self, id: AnchorId) -> Result<()> {
        self.set_trust(id, Trust::Boundary);
        self.judge_again(id)?;
        self.catch_up()
    }

    /// Lets the suspects inside the vCPU's instruction rest.
    pub(super) fn disprove_covered(&mut self, vcpu: VcpuId) -> Result<()> {
        let Some(fetched) = self.vcpus[vcpu.index()].fetched else {
            return Ok(());
        };
        let bytes = fetched
            .spans()
            .flat_map(|(at, length)| (0..length as u64).map(move |n| at + n));
        for at in bytes.skip(1) {
            for id in self.sites.get(&at).cloned().unwrap_or_default() {
                if self.anchors[&id].standing == Standing::Suspect {
                    let around = self.hash_around(at, REACH)?;
                    self.set_standing(id, Standing::Dormant(around));
                }
            }
        }
        self.catch_up()
    }

    fn set_trust(&mut self, id: AnchorId, trust: Trust) {
        if let Some(anchor) = self.anchors.get_mut(&id) {
            anchor.trust = trust;
        }
    }

    fn set_standing(&mut self, id: AnchorId, standing: Standing) {
        if self
            .anchors
            .get(&id)
            .is_none_or(|anchor| anchor.standing == standing)
        {
            return;
        }
        self.claim(id, false);
        if let Some(anchor) = self.anchors.get_mut(&id) {
            anchor.standing = standing;
            if matches!(standing, Standing::Dormant(_)) && anchor.makes_news() {
                let (target, pid) = (anchor.name.to_string(), anchor.process);
                self.news.push(News::Dormant { target, pid });
            }
        }
        self.claim(id, true);
    }

    /// Hashes the bytes of its frame that lead up to `at`, and `after` more.
    fn hash_around(&mut self, at: Gpa, after: usize) -> Result<u64> {
        let (start, end) = (
            at.offset().saturating_sub(REACH),
            PAGE_SIZE.min(at.offset() + after),
        );
        let mut bytes = [0; 2 * REACH];
        self.ledger
            .read(at.frame().at(start), &mut bytes[..end - start])?;
        Ok(hash(bytes))
    }
}

fn hash(value: impl Hash) -> u64 {
    FxBuildHasher.hash_one(value)
}
