//! Telling from QMP's events when somebody else has resumed the guest.

use std::time::{Duration, Instant};

use hbp_core::Result;

use crate::qmp::Qmp;

/// For how long after a foreign resume more are expected.
const CONTENTION: Duration = Duration::from_secs(1);

pub(crate) struct Resumes {
    /// What QMP's count will be, if nobody but hbp resumes the guest.
    expected: u64,
    last_foreign: Option<Instant>,
}

impl Resumes {
    pub(crate) fn new(qmp: &Qmp) -> Self {
        Self {
            expected: qmp.events.resumes,
            last_foreign: None,
        }
    }

    pub(crate) fn count_own(&mut self) {
        self.expected += 1;
    }

    /// Whether QMP has yet to report hbp's last resume.
    pub(crate) fn awaits_own(&self, qmp: &Qmp) -> bool {
        qmp.events.resumes < self.expected
    }

    /// Whether somebody else has resumed the guest since the last call. The guest must have stopped since hbp's own.
    pub(crate) fn take_foreign(&mut self, qmp: &mut Qmp) -> Result<bool> {
        qmp.drain()?;
        let counted = qmp.events.resumes;
        let is_foreign = std::mem::replace(&mut self.expected, counted) != counted;
        if is_foreign {
            self.last_foreign = Some(Instant::now());
        }
        Ok(is_foreign)
    }

    pub(crate) fn is_contended(&self) -> bool {
        (self.last_foreign).is_some_and(|it| it.elapsed() < CONTENTION)
    }
}
