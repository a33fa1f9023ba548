//! The cache of translations.

use crate::{AddressSpace, CacheCounts, Gva, Walk};

const SLOTS: usize = 64;

/// Remembers page walks. The guest can change its tables at any moment, so a walk is trusted for
/// one event, unless its owner vouches that every table on it is watched.
pub struct Translations {
    slots: Box<[Option<Slot>; SLOTS]>,
    event: u64,
    counts: CacheCounts,
}

#[derive(Clone, Copy)]
struct Slot {
    space: AddressSpace,
    page: Gva,
    valid_through: u64,
    walk: Walk,
}

impl Default for Translations {
    fn default() -> Self {
        Self {
            slots: Box::new([None; SLOTS]),
            event: 0,
            counts: CacheCounts::default(),
        }
    }
}

impl Translations {
    /// The remembered walk for `address`.
    #[inline]
    pub fn get(&mut self, space: AddressSpace, address: Gva) -> Option<Walk> {
        let slot = self.slots[index(address)].as_ref().filter(|slot| {
            slot.valid_through >= self.event && slot.page == address.page() && slot.space == space
        });
        let Some(slot) = slot else {
            self.counts.misses += 1;
            return None;
        };
        self.counts.hits += 1;
        let mut walk = slot.walk;
        if let Some(mapping) = &mut walk.mapping {
            mapping.gpa = mapping.gpa.frame().at(address.offset());
        }
        Some(walk)
    }

    /// Remembers a walk: until [`flush`](Self::flush) if `watched`, else for this event.
    #[inline]
    pub fn insert(&mut self, space: AddressSpace, address: Gva, walk: Walk, watched: bool) {
        let valid_through = if watched { u64::MAX } else { self.event };
        self.slots[index(address)] = Some(Slot {
            space,
            page: address.page(),
            valid_through,
            walk,
        });
    }

    /// Forgets the walks that were good for one event.
    #[inline]
    pub fn end_event(&mut self) {
        self.event += 1;
    }

    /// Forgets every walk.
    pub fn flush(&mut self) {
        self.slots.fill(None);
    }

    /// How well the cache does.
    pub fn counts(&self) -> CacheCounts {
        self.counts
    }
}

fn index(address: Gva) -> usize {
    (address.0 >> 12 ^ address.0 >> 21) as usize % SLOTS
}
