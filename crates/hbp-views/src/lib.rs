//! The one ledger of changes to a guest.
//!
//! Breakpoints, watches, tripwires and page followers file [`Claim`]s on frames. The [`Ledger`]
//! derives each view's bytes and rights from all the claims, writes to a [`Journal`] what it is
//! about to do, and alone does it. [`recover`] undoes the journal of a monitor that died.
//!
//! This crate is a part of `hbp`, which re-exports what sensors need from here.

mod claim;
mod journal;
mod ledger;
mod undo;

pub use claim::{Claim, Placement, Summary, View};
pub use journal::Journal;
pub use ledger::Ledger;
pub use undo::{Recovery, recover};

/// The one-byte breakpoint instruction.
pub const INT3: u8 = 0xcc;
