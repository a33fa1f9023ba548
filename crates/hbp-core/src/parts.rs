//! The optional parts of a [`Transport`](crate::Transport): what only some hypervisors have.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use crate::{CacheCounts, Gfn, Gpa, Gva, Result, Rights, VcpuId, ViewId};

/// Restricting access to frames, through EPT.
pub trait PageRights {
    /// Sets what each frame allows in `view`. Without views that is [`ViewId::HOST`].
    fn set_rights(&mut self, view: ViewId, frames: &[(Gfn, Rights)]) -> Result<()>;

    /// Whether `frame` still has the `rights` that were set. Where the guest has no way to reset
    /// them, it always does.
    fn has_rights(&mut self, _view: ViewId, _frame: Gfn, _rights: Rights) -> Result<bool> {
        Ok(true)
    }
}

/// Alternative views of the guest's memory: altp2m on Xen.
pub trait Views {
    /// Turns views on and creates `count` of them, all like the host's.
    fn create_views(&mut self, count: usize) -> Result<Vec<ViewId>>;

    /// Moves every vCPU to the host's view, destroys all others whoever made them, and turns views
    /// off.
    fn destroy_views(&mut self) -> Result<()>;

    /// Moves every vCPU to `view`.
    fn switch_view(&mut self, view: ViewId) -> Result<()>;

    /// Makes `frame` show the contents of `Some(other)` in `view`, or its own again. Its rights in
    /// that view are unspecified afterwards. `None` may reset the frame in every other view too.
    fn remap(&mut self, view: ViewId, frame: Gfn, to: Option<Gfn>) -> Result<()>;

    /// The view that `vcpu` is in, where something other than hbp can change it.
    fn current_view(&mut self, _vcpu: VcpuId) -> Result<Option<ViewId>> {
        Ok(None)
    }
}

/// Frames outside the guest's RAM, for shadows.
pub trait SpareFrames {
    /// The guest's memory limit, in frames.
    fn memory_limit(&mut self) -> Result<u64>;

    /// Sets the guest's memory limit, in frames.
    fn set_memory_limit(&mut self, frames: u64) -> Result<()>;

    /// Finds `count` consecutive frame numbers that the guest does not use, the same ones from run
    /// to run. Changes nothing.
    fn find_spare_frames(&mut self, count: u64) -> Result<Range<Gfn>>;

    /// Backs spare frames with memory, which counts against the limit.
    fn add_frames(&mut self, frames: Range<Gfn>) -> Result<()>;

    /// Clears and frees those of these spare frames that are backed. This can reset views, so
    /// destroy them first.
    fn remove_frames(&mut self, frames: Range<Gfn>) -> Result<()>;
}

/// The memory that the hypervisor builds a guest's EPT from. If it runs out, the guest crashes.
pub trait PagingPool {
    /// Its size in bytes.
    fn pool_size(&mut self) -> Result<u64>;

    /// The size that holds the host's view and `views` more, however they are filled.
    fn pool_size_for(&self, views: usize) -> u64;

    /// Sets its size in bytes.
    fn set_pool_size(&mut self, bytes: u64) -> Result<()>;
}

/// Live migration, which copies memory while the guest runs and cannot see hbp's writes.
pub trait Migration {
    /// Makes the hypervisor refuse a live migration until the spare frame `marker` is removed.
    fn block_live_migration(&mut self, marker: Gfn) -> Result<()>;
}

/// Events for writes to CR3.
pub trait Cr3Events {
    /// Starts reporting CR3 writes that change a bit outside `Some(ignored_bits)`, or stops.
    fn report_root_switches(&mut self, ignored_bits: Option<u64>) -> Result<()>;
}

/// Breakpoints by virtual address, which fire in every address space. They end with the monitoring,
/// even if the monitor dies.
pub trait HardwareBreakpoints {
    /// Replaces all of them. One with a physical address is an int3 there, which the guest can read
    /// and this transport's reads do not show.
    fn set_breakpoints(&mut self, wanted: &BTreeMap<Gva, Option<Gpa>>) -> Result<()>;

    /// Whether the vCPU that waits for a reply has run on, since somebody else has resumed the guest. Its thread
    /// then comes back to its breakpoint, and gets the registers of the reply there.
    fn has_moved(&mut self) -> Result<bool>;

    /// Whether somebody else has resumed the guest lately, and so may again at any moment.
    fn is_contended(&self) -> bool;
}

/// Stopping every vCPU but one.
pub trait VcpuHold {
    /// Whether the guest has to be paused during the call of [`hold_others`](Self::hold_others).
    fn needs_pause(&self) -> bool {
        false
    }

    /// Keeps every vCPU but `vcpu`, which waits for a reply, from executing anything until
    /// [`release_others`](Self::release_others), even if it is answered meanwhile.
    fn hold_others(&mut self, vcpu: VcpuId) -> Result<()>;

    /// Ends [`hold_others`](Self::hold_others).
    fn release_others(&mut self) -> Result<()>;
}

/// Settings and counters that affect only speed.
pub trait Tuning {
    /// Polls for up to this long before each sleep for an event.
    fn set_spin(&mut self, limit: Duration);

    /// Turns the cache of frame mappings on (as it starts) or off, for measurements.
    fn cache_mappings(&mut self, _on: bool) {}

    /// How well the cache of frame mappings does.
    fn mapping_counts(&self) -> CacheCounts {
        CacheCounts::default()
    }
}
