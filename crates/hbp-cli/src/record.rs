//! What goes to standard output. `docs/command-line.md` describes each kind.

use std::io::{self, Write};
use std::time::SystemTime;

use hbp::{End, Error, Hit, News, Process, Recorded};
use serde::Serialize;

use crate::aggregate::{Sample, Totals};
use crate::event::Event;
use crate::json;
use crate::options::Format;
use crate::printed::Printed;
use crate::syscall::Call;
use crate::values::{Bytes, Hex, Parameters, Value};

pub(crate) struct Record {
    pub time: SystemTime,
    pub body: Body,
}

#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub(crate) enum Body {
    Hit {
        #[serde(flatten)]
        site: Site,
        #[serde(flatten)]
        arguments: Arguments,
        #[serde(skip_serializing_if = "Option::is_none")]
        call: Option<u64>,
        #[serde(flatten)]
        printed: Printed,
    },
    Return {
        #[serde(flatten)]
        site: Site,
        call: u64,
        result: Hex,
        #[serde(skip)]
        typed: Option<Value>,
        #[serde(skip)]
        is_void: bool,
        /// The name of the `errno` that it has set.
        #[serde(skip_serializing_if = "Option::is_none")]
        error: Option<String>,
        /// Only if its entry has no record.
        #[serde(flatten)]
        arguments: Option<Arguments>,
        #[serde(flatten)]
        printed: Printed,
    },
    /// It goes into the totals, and is not written.
    #[serde(skip)]
    Sample(Sample),
    Counts(Totals),
    Histogram(Totals),
    Access {
        #[serde(flatten)]
        site: Site,
        access: &'static str,
        at: Hex,
        physical: Hex,
        offset: u64,
        before: Bytes,
        after: Bytes,
        denied: bool,
    },
    Syscall(Call),
    SyscallReturn(Call),
    Lost {
        count: u64,
    },
    Error {
        message: String,
    },
    Pending {
        target: String,
        pid: Option<u32>,
    },
    Live {
        target: String,
        pid: Option<u32>,
        physical: Hex,
    },
    Dormant {
        target: String,
        pid: Option<u32>,
    },
    Refused {
        target: String,
        pid: Option<u32>,
        message: String,
    },
    Bound {
        pid: u32,
        process: String,
    },
    Exit {
        pid: u32,
        status: u32,
    },
    Stats {
        hits: u64,
        events: u64,
        lost: u64,
    },
    Gap {
        seconds: f64,
    },
    End {
        reason: &'static str,
        message: String,
    },
    /// It names its own kind.
    #[serde(untagged)]
    Security(Box<Event>),
}

#[derive(Default, Serialize)]
pub(crate) struct Arguments {
    pub args: Vec<Hex>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub params: Option<Parameters>,
}

/// Where a vCPU stopped, and whose code it ran.
#[derive(Serialize)]
pub(crate) struct Site {
    pub vcpu: u16,
    pub target: String,
    pub address: Hex,
    #[serde(flatten)]
    pub who: ProcessInfo,
    /// How many traced calls its thread is in.
    #[serde(skip)]
    pub depth: usize,
}

/// All null if the guest's kernel does not tell.
#[derive(Default, Serialize)]
pub(crate) struct ProcessInfo {
    pub pid: Option<u32>,
    pub tid: Option<u32>,
    pub ppid: Option<u32>,
    pub uid: Option<u32>,
    pub process: Option<String>,
}

impl From<Process> for ProcessInfo {
    fn from(process: Process) -> Self {
        Self {
            pid: Some(process.pid),
            tid: Some(process.tid),
            ppid: Some(process.ppid),
            uid: process.uid,
            process: Some(process.name),
        }
    }
}

impl Site {
    pub(crate) fn of_recorded(hit: &Recorded) -> Self {
        Self {
            vcpu: hit.vcpu().0,
            target: hit.target().into(),
            address: Hex(hit.address().0),
            who: hit
                .process()
                .cloned()
                .map(ProcessInfo::from)
                .unwrap_or_default(),
            depth: 0,
        }
    }

    pub(crate) fn of(hit: &Hit<'_>) -> Self {
        Self {
            vcpu: hit.vcpu().0,
            target: hit.target().into(),
            address: Hex(hit.address().0),
            who: hit.process().map(ProcessInfo::from).unwrap_or_default(),
            depth: 0,
        }
    }
}

impl Body {
    /// Whether it counts towards `--count`.
    pub(crate) fn is_hit(&self) -> bool {
        matches!(
            self,
            Self::Hit { .. }
                | Self::Access { .. }
                | Self::Syscall(_)
                | Self::Sample(_)
                | Self::Security(_)
        )
    }

    /// Whether `--quiet` lets it through.
    pub(crate) fn is_problem(&self) -> bool {
        matches!(
            self,
            Self::Lost { .. }
                | Self::Error { .. }
                | Self::Refused { .. }
                | Self::Dormant { .. }
                | Self::Gap { .. }
                | Self::End { .. }
        )
    }

    /// The number that pairs an entry with its return.
    pub(crate) fn call(&self) -> Option<u64> {
        match self {
            Self::Hit { call, .. } => *call,
            Self::Return { call, .. } => Some(*call),
            Self::Syscall(syscall) | Self::SyscallReturn(syscall) => Some(syscall.0.call),
            _ => None,
        }
    }

    /// Whether it is the return of the system call that `before` entered.
    pub(crate) fn repeats(&self, before: &Self) -> bool {
        matches!((before, self), (Self::Syscall(entry), Self::SyscallReturn(end)) if entry.0.call == end.0.call)
    }

    pub(crate) fn error(error: &Error) -> Self {
        Self::Error {
            message: error.to_string(),
        }
    }

    pub(crate) fn end(end: &End) -> Self {
        let reason = match end {
            End::Detached => "detached",
            End::Rebooted => "rebooted",
            End::Destroyed => "destroyed",
            End::ProcessExited => "process-exited",
            End::TooHot => "too-hot",
            _ => "failed",
        };
        Self::End {
            reason,
            message: end.to_string(),
        }
    }

    pub(crate) fn news(news: News) -> Option<Self> {
        Some(match news {
            News::Pending { target, pid, .. } => Self::Pending { target, pid },
            News::Armed {
                target,
                pid,
                physical,
                ..
            } => Self::Live {
                target,
                pid,
                physical: Hex(physical.0),
            },
            News::Dormant { target, pid, .. } => Self::Dormant { target, pid },
            News::Refused {
                target, pid, error, ..
            } => Self::Refused {
                target,
                pid,
                message: error.to_string(),
            },
            News::Bound { pid, name, .. } => Self::Bound { pid, process: name },
            News::Exited { pid, status, .. } => Self::Exit { pid, status },
            News::Gone { why, .. } => Self::end(&why),
            News::Gap { duration, .. } => Self::Gap {
                seconds: duration.as_secs_f64(),
            },
            _ => return None,
        })
    }
}

impl From<Body> for Record {
    fn from(body: Body) -> Self {
        Self {
            time: SystemTime::now(),
            body,
        }
    }
}

impl Record {
    pub(crate) fn write(&self, out: &mut Vec<u8>, format: Format, guest: &str) -> io::Result<()> {
        match format {
            Format::Json => json::write_record(out, guest, self.time, &self.body),
            Format::Text => match &self.body {
                Body::Counts(totals) | Body::Histogram(totals) => write!(out, "{totals}"),
                _ => writeln!(out, "{self}"),
            },
        }
    }
}
