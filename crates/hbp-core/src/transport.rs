//! The seam between hbp and a hypervisor.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use crate::fast_path::FastPath;
use crate::{
    CacheCounts, Capabilities, Error, ErrorKind, Event, Gfn, GuestMemory, Registers, Reply, Result,
    Rights, VcpuId, ViewId,
};

/// Makes the current or the next [`Transport::next_event`] return, from any thread.
pub type Waker = Arc<dyn Fn() + Send + Sync>;

/// What does not change while a guest runs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GuestInfo {
    /// The guest's name, safe to print.
    pub name: String,
    /// Equal only for the same boot of the same guest on the same boot of the host.
    pub boot: String,
    /// How many vCPUs it can have.
    pub vcpus: u16,
    /// What can be done to it.
    pub capabilities: Capabilities,
}

impl GuestInfo {
    /// Describes a guest.
    pub fn new(name: String, boot: String, vcpus: u16, capabilities: Capabilities) -> Self {
        Self {
            name,
            boot,
            vcpus,
            capabilities,
        }
    }
}

/// Who receives a guest's events.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Monitoring {
    /// Nobody.
    Off,
    /// A living process: this one or another.
    Alive,
    /// A process that died without detaching.
    Abandoned,
}

/// A synchronous connection to one guest.
///
/// Opening one changes nothing in the guest, and dropping one only unmaps and closes: it undoes
/// nothing, just as a killed process would not. Every call that undoes something succeeds if there
/// is nothing to undo. Once the guest is gone, calls fail with [`ErrorKind::GuestGone`].
pub trait Transport: GuestMemory + Send {
    /// The guest's identity and capabilities.
    fn info(&self) -> &GuestInfo;

    /// A vCPU's registers at this moment. Fails for a vCPU that is offline.
    fn registers(&mut self, vcpu: VcpuId) -> Result<Registers>;

    /// Whether anybody has paused the whole guest.
    fn is_paused(&mut self) -> Result<bool>;

    /// Adds one to the guest's pause count, and returns once no vCPU runs.
    fn pause(&mut self) -> Result<()>;

    /// Takes one from the pause count.
    fn unpause(&mut self) -> Result<()>;

    /// Who receives the guest's events. Changes nothing.
    fn monitoring(&mut self) -> Result<Monitoring>;

    /// Starts to receive breakpoints, violations and steps. On failure nothing is left on.
    fn start_monitoring(&mut self) -> Result<()>;

    /// Turns stepping and every event off. Call it while paused, with every event answered and
    /// [`settled`](Self::settled).
    fn stop_monitoring(&mut self) -> Result<()>;

    /// Prepares this connection to [`release_abandoned`](Self::release_abandoned) later. A guard
    /// process calls it before the monitor starts.
    fn stand_by(&mut self) -> Result<()> {
        Ok(())
    }

    /// Turns off the events and stepping of a dead monitor, and lets the vCPUs that wait for it run
    /// on from their RIP with no register write lost. Call it unpaused, after its traps and rights
    /// are gone. Can be cut short and called again.
    fn release_abandoned(&mut self) -> Result<()>;

    /// Fills `event` with the next one and returns true, or returns false after the timeout, a
    /// [`Waker`]'s call or a signal. `None` waits without limit; the guest's end ends the wait too.
    fn next_event(&mut self, event: &mut Event, timeout: Option<Duration>) -> Result<bool>;

    /// Answers the event that `vcpu` waits on. Events may be answered in any order. After an error
    /// the event is still unanswered.
    fn reply(&mut self, vcpu: VcpuId, reply: &Reply<'_>) -> Result<()>;

    /// Whether `vcpu` has carried out its last reply. Xen applies registers, emulation and fast
    /// steps only when the vCPU next runs, and drops them if monitoring stops first.
    fn settled(&mut self, vcpu: VcpuId) -> Result<bool>;

    /// A handle that interrupts [`next_event`](Self::next_event).
    fn waker(&self) -> Waker;

    /// Starts reporting CR3 writes that change a bit outside `Some(ignored_bits)`, or stops.
    fn report_root_switches(&mut self, ignored_bits: Option<u64>) -> Result<()>;

    /// Sets what each frame allows in `view`. Without views that is [`ViewId::HOST`].
    fn set_rights(&mut self, view: ViewId, frames: &[(Gfn, Rights)]) -> Result<()>;

    /// Turns views on and creates `count` of them, all like the host's.
    fn create_views(&mut self, _count: usize) -> Result<Vec<ViewId>> {
        Err(lacking("views"))
    }

    /// Moves every vCPU to the host's view, destroys all others whoever made them, and turns views
    /// off.
    fn destroy_views(&mut self) -> Result<()> {
        Ok(())
    }

    /// Moves every vCPU to `view`.
    fn switch_view(&mut self, _view: ViewId) -> Result<()> {
        Err(lacking("views"))
    }

    /// Makes `frame` show the contents of `Some(other)` in `view`, or its own again. Its rights in
    /// that view are unspecified afterwards. `None` may reset the frame in every other view too.
    fn remap(&mut self, _view: ViewId, _frame: Gfn, _to: Option<Gfn>) -> Result<()> {
        Err(lacking("views"))
    }

    /// The guest's memory limit, in frames.
    fn memory_limit(&mut self) -> Result<u64> {
        Err(lacking("spare frames"))
    }

    /// Sets the guest's memory limit, in frames.
    fn set_memory_limit(&mut self, _frames: u64) -> Result<()> {
        Err(lacking("spare frames"))
    }

    /// Finds `count` consecutive frame numbers that the guest does not use, the same ones from run
    /// to run. Changes nothing.
    fn find_spare_frames(&mut self, _count: u64) -> Result<Range<Gfn>> {
        Err(lacking("spare frames"))
    }

    /// Backs spare frames with memory, which counts against the limit.
    fn add_frames(&mut self, _frames: Range<Gfn>) -> Result<()> {
        Err(lacking("spare frames"))
    }

    /// Frees those of these spare frames that are backed. This can reset views, so destroy them
    /// first.
    fn remove_frames(&mut self, _frames: Range<Gfn>) -> Result<()> {
        Err(lacking("spare frames"))
    }

    /// Keeps every vCPU but `vcpu`, which waits for a reply, from executing anything until
    /// [`release_others`](Self::release_others), even if it is answered meanwhile.
    fn hold_others(&mut self, _vcpu: VcpuId) -> Result<()> {
        Err(lacking("a way to hold vCPUs"))
    }

    /// Ends [`hold_others`](Self::hold_others).
    fn release_others(&mut self) -> Result<()> {
        Ok(())
    }

    /// The hypervisor's fast path, if it has one for this guest.
    fn fast_path(&mut self) -> Option<&mut dyn FastPath> {
        None
    }

    /// Polls for up to this long before each sleep in [`next_event`](Self::next_event).
    fn set_spin(&mut self, _limit: Duration) {}

    /// Turns the cache of frame mappings on (as it starts) or off, for measurements.
    fn cache_mappings(&mut self, _on: bool) {}

    /// How well the cache of frame mappings does.
    fn mapping_counts(&self) -> CacheCounts {
        CacheCounts::default()
    }
}

fn lacking(what: &str) -> Error {
    Error::new(
        ErrorKind::Unsupported,
        format!("this hypervisor does not offer {what}"),
    )
}
