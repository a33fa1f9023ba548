//! Sleeping on files until a deadline.

use std::io;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;

/// When a wait ends, if ever.
#[derive(Clone, Copy)]
pub(crate) struct Deadline(Option<Instant>);

impl Deadline {
    pub(crate) fn after(limit: Duration) -> Self {
        Self(Instant::now().checked_add(limit))
    }

    pub(crate) fn left(self) -> Duration {
        self.0.map_or(Duration::MAX, |end| {
            end.saturating_duration_since(Instant::now())
        })
    }

    pub(crate) fn passed(self) -> bool {
        self.left().is_zero()
    }

    /// This deadline, or `limit` from now if that is sooner.
    pub(crate) fn within(self, limit: Duration) -> Self {
        Self::after(self.left().min(limit))
    }
}

/// Sleeps until one of `files` is ready. False means the deadline or a signal.
pub(crate) fn poll(files: &mut [PollFd<'_>], deadline: Deadline) -> io::Result<bool> {
    let timeout = Timespec::try_from(deadline.left()).ok();
    match rustix::event::poll(files, timeout.as_ref()) {
        Err(Errno::INTR) => Ok(false),
        ready => Ok(ready? > 0),
    }
}

pub(crate) fn readable(file: BorrowedFd<'_>) -> PollFd<'_> {
    PollFd::from_borrowed_fd(file, PollFlags::IN)
}
