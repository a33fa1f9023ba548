//! Filtering and recording inside the hypervisor, where it has hbp's patch.

use std::ops::Range;
use std::time::SystemTime;

use crate::{Gpa, Gva, Registers, Result, Root, VcpuId, ViewId};

/// Deals with hits and CR3 writes without an event. Use it while monitoring, whose end turns it
/// off. The last records can be drained after that, and after the guest's end.
///
/// The hypervisor finishes a hit or leaves it untouched. If the instruction would fault or violate
/// the step view, the vCPU is being stepped or debugged, or its buffer is full, there is no record
/// and the hit arrives as an ordinary [`Breakpoint`](crate::EventKind::Breakpoint).
pub trait FastPath {
    /// Replaces the set of roots that belong to bound processes.
    fn set_roots(&mut self, roots: &RootSet) -> Result<()>;

    /// Replaces the table of sites. A hit that is being stepped may still be recorded by the old
    /// one.
    fn set_sites(&mut self, table: &SiteTable) -> Result<()>;

    /// Hands every waiting record to `each`, oldest first, and returns how many there were. With
    /// none waiting it makes no hypercall.
    ///
    /// Call it whenever [`next_event`](crate::Transport::next_event) returns, and before handling
    /// its event: that keeps each vCPU's order. `next_event` returns false when records are due.
    fn drain(&mut self, each: &mut dyn FnMut(&Record)) -> Result<usize>;
}

/// The address spaces of the bound processes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RootSet {
    /// In any order, at most [`MAX_ROOTS`](Self::MAX_ROOTS).
    pub roots: Vec<Root>,
    /// The bits of a root's address that do not tell processes apart.
    pub ignored_bits: u64,
    /// Report only those root switches that leave or enter the set.
    pub filter_switches: bool,
}

impl RootSet {
    /// The most roots in a set.
    pub const MAX_ROOTS: usize = 512;
}

/// The int3s that the hypervisor may step over by itself.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct SiteTable {
    /// In any order, at most [`MAX_SITES`](Self::MAX_SITES), no address twice.
    pub sites: Vec<Site>,
    /// What records copy from memory. At most [`MAX_RECIPES`](Self::MAX_RECIPES), each of at most
    /// [`MAX_FETCHES`](Self::MAX_FETCHES) fetches and [`MAX_BYTES`](Self::MAX_BYTES) in all.
    pub recipes: Vec<Vec<Fetch>>,
    /// The view that shows the original instructions.
    pub step_view: ViewId,
    /// Where a vCPU goes on after a foreign hit, if not in the view that it came from.
    pub foreign_view: Option<ViewId>,
    /// Translates the kernel addresses that the loaded root does not map, as under KPTI.
    pub kernel_root: Option<Root>,
}

impl SiteTable {
    /// The most sites in a table.
    pub const MAX_SITES: usize = 8192;
    /// The most recipes in a table.
    pub const MAX_RECIPES: usize = 256;
    /// The most fetches in a recipe.
    pub const MAX_FETCHES: usize = 24;
    /// The most that a recipe's lengths add up to.
    pub const MAX_BYTES: usize = 16384;
}

/// An int3 in a shadow frame, over an instruction without a `rep` prefix.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Site {
    /// Where it is, before any remapping by a view.
    pub address: Gpa,
    /// Comes back in its records.
    pub tag: u32,
    /// Hits under a root outside the [`RootSet`] are foreign, and leave no event and no record.
    pub bound: bool,
    /// The recipe to record its other hits by. Without one they are ordinary events.
    pub recipe: Option<u16>,
}

impl Site {
    /// A site that is neither bound nor recorded.
    pub fn new(address: Gpa, tag: u32) -> Self {
        Self {
            address,
            tag,
            ..Self::default()
        }
    }
}

/// One copy from the guest's virtual memory. It injects no fault and sets no accessed bit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Fetch {
    /// What `offset` is added to.
    pub base: Base,
    /// Added to the base, wrapping.
    pub offset: u64,
    /// How many bytes to copy at most.
    pub length: u16,
    /// Stop after the first zero byte.
    pub string: bool,
    /// If memory is absent, take the ordinary path instead of recording a short copy.
    pub required: bool,
}

impl Fetch {
    /// Copies `length` bytes from `offset` past `base`.
    pub fn new(base: Base, offset: u64, length: u16) -> Self {
        Self {
            base,
            offset,
            length,
            string: false,
            required: false,
        }
    }
}

/// Where a [`Fetch`] starts from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Base {
    /// A general register, as [`Registers::general`] numbers them.
    Register(u8),
    /// The kernel's GS base, whether or not `swapgs` has loaded it.
    KernelGs,
    /// The pointer that this earlier fetch of the recipe copied. It must be eight bytes long and no
    /// string. If it came up short, this one copies nothing.
    Fetched(u8),
}

/// One execution of a site.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Record {
    /// The vCPU that ran it.
    pub vcpu: VcpuId,
    /// The site's tag.
    pub tag: u32,
    /// When, by this machine's clock.
    pub time: SystemTime,
    /// The general registers, RIP, RFLAGS, CR3 and the privilege level, before the instruction.
    pub registers: Registers,
    bytes: Vec<u8>,
    /// Each copy's address, and where it lies in `bytes`.
    copies: Vec<(Gva, Range<usize>)>,
}

impl Default for Record {
    fn default() -> Self {
        Self {
            vcpu: VcpuId::default(),
            tag: 0,
            time: SystemTime::UNIX_EPOCH,
            registers: Registers::default(),
            bytes: Vec::new(),
            copies: Vec::new(),
        }
    }
}

impl Record {
    /// Where the recipe's fetch number `index` read, and what it got before memory was absent. A
    /// string's copy includes its zero.
    #[inline]
    pub fn copy(&self, index: usize) -> Option<(Gva, &[u8])> {
        let (address, range) = self.copies.get(index)?;
        Some((*address, self.bytes.get(range.clone())?))
    }

    /// Adds the next fetch's copy.
    pub fn push_copy(&mut self, address: Gva, bytes: &[u8]) {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(bytes);
        self.mark_copy(address, start..self.bytes.len());
    }

    /// Drops the copies, and takes the bytes of all the next ones at once. One record serves a whole batch.
    pub fn set_bytes(&mut self, bytes: &[u8]) {
        bytes.clone_into(&mut self.bytes);
        self.copies.clear();
    }

    /// Adds the next fetch's copy, which is this part of those bytes.
    #[inline]
    pub fn mark_copy(&mut self, address: Gva, range: Range<usize>) {
        self.copies.push((address, range));
    }
}
