//! The [`Hiding`] trait and the built-in hiding modes.

use std::sync::Arc;

use hbp_core::{GuestInfo, Result};

use crate::{Stopped, needs};

/// A way to keep int3s from the guest's sight. Writes are not its business: they always land as if
/// hbp were not there.
///
/// Give one to a breakpoint's `hiding`, and test it with `hbp::testing::Suite`.
///
/// ```
/// # mod hbp { pub use {hbp_core::*, hbp_strategy::*}; }
/// use hbp::hiding::{Answer, Cover, Read};
/// use hbp::{Capabilities, GuestInfo, Hiding, Result, Stopped};
///
/// /// Emulates a few reads, and flips only for what looks like a scan.
/// struct FlipLate;
///
/// impl Hiding for FlipLate {
///     fn name(&self) -> &str {
///         "flip-late"
///     }
///
///     fn cover(&self, _: &GuestInfo) -> Result<Cover> {
///         Ok(Cover::PreferShadow)
///     }
///
///     fn answer(&self, vcpu: &mut dyn Stopped, read: &Read) -> Answer {
///         if read.can_flip && read.earlier_reads >= 8 {
///             Answer::Flip
///         } else if vcpu.can_emulate() {
///             Answer::Emulate
///         } else {
///             Answer::Step
///         }
///     }
/// }
///
/// let guest = GuestInfo::new("web01".into(), "boot".into(), 1, Capabilities::KVMI);
/// assert_eq!(FlipLate.cover(&guest), Ok(Cover::PreferShadow));
/// ```
pub trait Hiding: Send + Sync + 'static {
    /// Its name in errors and benchmark results.
    fn name(&self) -> &str;

    /// Where it needs the int3s on this guest, or why it cannot work there.
    fn cover(&self, guest: &GuestInfo) -> Result<Cover>;

    /// How the instruction that `vcpu` waits at gets to read the original bytes. An answer that
    /// is not safe at that moment becomes [`Answer::Step`].
    fn answer(&self, vcpu: &mut dyn Stopped, read: &Read) -> Answer;
}

/// Where a hiding mode needs the int3s.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cover {
    /// It hides nothing, and reads are not reported.
    Nothing,
    /// In the guest's own frame.
    InPlace,
    /// In a shadow frame.
    Shadow,
    /// In either.
    Anywhere,
    /// In a shadow frame if the strategy and the guest allow, and else in place.
    PreferShadow,
}

/// A read of a trapped page.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Read {
    /// How many such reads this vCPU has made since it last ran into a trap.
    pub earlier_reads: u32,
    /// Whether [`Answer::Flip`] would let it go on.
    pub can_flip: bool,
}

/// How a read gets the original bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Answer {
    /// [`Stopped::interpret`] has carried it out, and the vCPU goes on with the registers.
    SetRegisters,
    /// The hypervisor's emulator is handed them.
    Emulate,
    /// It is stepped in the clean view, with no event afterwards.
    FastStep,
    /// It is stepped in the clean view, or with the bytes restored. Always safe.
    Step,
    /// The vCPU moves to a view where trapped pages are original and readable, and stays there
    /// until it executes one.
    Flip,
}

/// Hides nothing: a read sees the int3. Its name is `none`.
#[derive(Clone, Copy, Debug)]
pub struct Visible;

impl Hiding for Visible {
    fn name(&self) -> &str {
        "none"
    }

    fn cover(&self, _: &GuestInfo) -> Result<Cover> {
        Ok(Cover::Nothing)
    }

    fn answer(&self, _: &mut dyn Stopped, _: &Read) -> Answer {
        Answer::Step
    }
}

/// Emulates simple loads with the original bytes, and steps the rest.
#[derive(Clone, Copy, Debug)]
pub struct Emulate;

impl Hiding for Emulate {
    fn name(&self) -> &str {
        "emulate"
    }

    fn cover(&self, guest: &GuestInfo) -> Result<Cover> {
        needs::access_emulator(guest).map(|()| Cover::Anywhere)
    }

    fn answer(&self, vcpu: &mut dyn Stopped, _: &Read) -> Answer {
        if vcpu.can_emulate() {
            Answer::Emulate
        } else {
            Answer::Step
        }
    }
}

/// Steps the read in the clean view. Two round trips.
#[derive(Clone, Copy, Debug)]
pub struct Switch;

impl Hiding for Switch {
    fn name(&self) -> &str {
        "switch"
    }

    fn cover(&self, guest: &GuestInfo) -> Result<Cover> {
        needs::views(guest).map(|()| Cover::Shadow)
    }

    fn answer(&self, _: &mut dyn Stopped, _: &Read) -> Answer {
        Answer::Step
    }
}

/// Fast-steps the read in the clean view. One round trip.
#[derive(Clone, Copy, Debug)]
pub struct FastSwitch;

impl Hiding for FastSwitch {
    fn name(&self) -> &str {
        "fast-switch"
    }

    fn cover(&self, guest: &GuestInfo) -> Result<Cover> {
        needs::fast_step(guest).map(|()| Cover::Shadow)
    }

    fn answer(&self, vcpu: &mut dyn Stopped, _: &Read) -> Answer {
        fastest_step(vcpu)
    }
}

/// Steps the read with the bytes restored. Two round trips.
#[derive(Clone, Copy, Debug)]
pub struct Repair;

impl Hiding for Repair {
    fn name(&self) -> &str {
        "repair"
    }

    fn cover(&self, _: &GuestInfo) -> Result<Cover> {
        Ok(Cover::InPlace)
    }

    fn answer(&self, _: &mut dyn Stopped, _: &Read) -> Answer {
        Answer::Step
    }
}

/// Moves the reading vCPU to a readable view. A scan costs two events, however long it is.
#[derive(Clone, Copy, Debug)]
pub struct Flip;

impl Hiding for Flip {
    fn name(&self) -> &str {
        "flip"
    }

    fn cover(&self, guest: &GuestInfo) -> Result<Cover> {
        needs::views(guest).map(|()| Cover::Shadow)
    }

    fn answer(&self, vcpu: &mut dyn Stopped, read: &Read) -> Answer {
        if read.can_flip {
            Answer::Flip
        } else {
            fastest_step(vcpu)
        }
    }
}

/// One round trip for a lone read, and [`Flip`] for a run of them.
#[derive(Clone, Copy, Debug)]
pub struct Auto;

impl Hiding for Auto {
    fn name(&self) -> &str {
        "auto"
    }

    fn cover(&self, _: &GuestInfo) -> Result<Cover> {
        Ok(Cover::PreferShadow)
    }

    fn answer(&self, vcpu: &mut dyn Stopped, read: &Read) -> Answer {
        // A flip costs two round trips in all, so it pays from the second read on.
        if read.can_flip && read.earlier_reads > 0 {
            Answer::Flip
        } else if vcpu.interpret() {
            Answer::SetRegisters
        } else if vcpu.can_emulate() {
            Answer::Emulate
        } else {
            fastest_step(vcpu)
        }
    }
}

fn fastest_step(vcpu: &mut dyn Stopped) -> Answer {
    if vcpu.can_fast_step() {
        Answer::FastStep
    } else {
        Answer::Step
    }
}

impl Hiding for Arc<dyn Hiding> {
    fn name(&self) -> &str {
        (**self).name()
    }

    fn cover(&self, guest: &GuestInfo) -> Result<Cover> {
        (**self).cover(guest)
    }

    fn answer(&self, vcpu: &mut dyn Stopped, read: &Read) -> Answer {
        (**self).answer(vcpu, read)
    }
}

/// Every built-in hiding mode.
pub fn all() -> Vec<Arc<dyn Hiding>> {
    vec![
        Arc::new(Visible),
        Arc::new(Emulate),
        Arc::new(Switch),
        Arc::new(FastSwitch),
        Arc::new(Repair),
        Arc::new(Flip),
        Arc::new(Auto),
    ]
}

/// The built-in hiding mode of this name.
pub fn named(name: &str) -> Result<Arc<dyn Hiding>> {
    let all = all();
    let found = all.iter().find(|hiding| hiding.name() == name).cloned();
    let names = all.iter().map(|hiding| hiding.name());
    found.ok_or_else(|| needs::unknown("hiding mode", name, names))
}
