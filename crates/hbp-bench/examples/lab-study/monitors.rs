//! The rows that are not a plain strategy and hiding mode.

use std::time::{Duration, Instant};

use clap::ValueEnum;
use hbp::{Breakpoint, Error, ErrorKind, Gpa, Guest, Gva, Location, Result};
use hbp_bare::{Armed, Mechanism, Setup};
use hbp_bench::{Monitor, Tally};
use hbp_lab::{Process, Signal};
use hbp_workload::layout::{FIELD, PAGE_SIZE};

use crate::GUEST;

/// About as many as a page of a kernel has functions.
const BREAKPOINTS_PER_PAGE: usize = 16;

/// The bare ring loop, with reads emulated.
pub(crate) struct Bare {
    name: String,
    mechanism: Mechanism,
    spin: Duration,
    armed: Option<Armed>,
}

impl Bare {
    pub(crate) fn new(mechanism: Mechanism, spin: Duration) -> Self {
        let value = mechanism.to_possible_value().expect("none is skipped");
        let suffix = if spin.is_zero() { "" } else { "-spin" };
        Self {
            name: format!("bare-{}{suffix}", value.get_name()),
            mechanism,
            spin,
            armed: None,
        }
    }

    pub(crate) fn named(self, name: &str) -> Self {
        Self {
            name: name.into(),
            ..self
        }
    }
}

impl Monitor for Bare {
    fn names(&self) -> (String, String) {
        (self.name.clone(), "emulate".into())
    }

    async fn arm(&mut self, site: Gpa) -> Result<()> {
        let (mechanism, spin, hiding) = (self.mechanism, self.spin, hbp_bare::Hiding::Emulate);
        self.armed = Some(hbp_bare::arm(&Setup {
            guest: GUEST.into(),
            site,
            mechanism,
            hiding,
            spin,
        })?);
        Ok(())
    }

    async fn disarm(&mut self) -> Result<Tally> {
        let counts = self.armed.take().expect("it is armed").stop()?;
        Ok(Tally::new(counts.hits, counts.events))
    }
}

/// hbp's defaults, but spinning, or with more breakpoints that are never hit.
#[derive(Default)]
pub(crate) struct Sensor {
    name: String,
    spin: Duration,
    others: usize,
    attached: Option<(Guest, Breakpoint)>,
    /// How long the last arming took.
    pub(crate) arming: Duration,
}

impl Sensor {
    pub(crate) fn spinning(spin: Duration) -> Self {
        Self {
            name: "auto-spin".into(),
            spin,
            ..Self::default()
        }
    }

    pub(crate) fn with_breakpoints(count: usize) -> Self {
        Self {
            name: format!("auto-{count}"),
            others: count - 1,
            ..Self::default()
        }
    }
}

/// Sites in the workload that are never hit.
async fn other_sites(guest: &Guest, count: usize) -> Result<Vec<Gpa>> {
    let processes = guest.processes().await?;
    let workload = processes
        .iter()
        .find(|process| process.name == hbp_workload::PROGRAM);
    let pid = workload.expect("the study found it").pid;
    let mut sites = Vec::new();
    for page in 0..count.div_ceil(BREAKPOINTS_PER_PAGE) {
        let start = Gva(FIELD + (page * PAGE_SIZE) as u64);
        let start = guest.translate(Location::Process(pid, start)).await?;
        let offsets = (0..PAGE_SIZE as u64).step_by(PAGE_SIZE / BREAKPOINTS_PER_PAGE);
        sites.extend(offsets.map(|offset| start + offset));
    }
    sites.truncate(count);
    Ok(sites)
}

impl Monitor for Sensor {
    fn names(&self) -> (String, String) {
        (self.name.clone(), "auto".into())
    }

    async fn arm(&mut self, site: Gpa) -> Result<()> {
        let guest = hbp::attach(GUEST).spin(self.spin).await?;
        let others = other_sites(&guest, self.others).await?;
        let start = Instant::now();
        let builder = others
            .into_iter()
            .fold(guest.breakpoint(site), |builder, other| builder.and(other));
        let breakpoint = builder.on_hit(|_| Ok(())).await?;
        self.arming = start.elapsed();
        self.attached = Some((guest, breakpoint));
        Ok(())
    }

    async fn disarm(&mut self) -> Result<Tally> {
        let (guest, _breakpoint) = self.attached.take().expect("it is armed");
        let stats = guest.stats().await;
        guest.detach().await?;
        Ok(Tally::new(stats.hits, stats.events))
    }
}

/// `hbp trace`, writing JSON to a file. Its hits are the records in that file.
pub(crate) struct Trace {
    breakpoints: usize,
    process: Option<Process>,
    /// The most memory that it has had, with the guest frames that it has mapped.
    pub(crate) peak_kibibytes: u64,
}

impl Trace {
    const FILE: &str = "/tmp/trace.json";
    /// Many targets are too long for one shell command.
    const TARGETS: &str = "/tmp/trace.targets";

    pub(crate) fn with_breakpoints(breakpoints: usize) -> Self {
        Self {
            breakpoints,
            process: None,
            peak_kibibytes: 0,
        }
    }
}

fn peak_kibibytes(process: &Process) -> Result<u64> {
    let pid = process.pid().expect("it runs in dom0");
    let status = std::fs::read_to_string(format!("/proc/{pid}/status"))?;
    let peak = status.lines().find_map(|line| {
        line.strip_prefix("VmHWM:")?
            .strip_suffix("kB")?
            .trim()
            .parse()
            .ok()
    });
    peak.ok_or_else(|| Error::new(ErrorKind::Host, format!("no VmHWM in {status:?}")))
}

impl Monitor for Trace {
    fn names(&self) -> (String, String) {
        let name = match self.breakpoints {
            1 => "hbp-trace".into(),
            count => format!("hbp-trace-{count}"),
        };
        (name, "auto".into())
    }

    async fn arm(&mut self, site: Gpa) -> Result<()> {
        let guest = hbp::attach(GUEST).read_only().await?;
        let others = other_sites(&guest, self.breakpoints - 1).await?;
        guest.detach().await?;
        let targets = [site]
            .into_iter()
            .chain(others)
            .map(|site| format!("phys:{site}\n"));
        std::fs::write(Self::TARGETS, String::from_iter(targets))?;
        let command = format!(
            "exec hbp trace {GUEST} $(cat {}) --format json >{}",
            Self::TARGETS,
            Self::FILE
        );
        self.process
            .insert(hbp_lab::spawn(&command))
            .wait_for_stderr("armed");
        Ok(())
    }

    async fn disarm(&mut self) -> Result<Tally> {
        let trace = self.process.take().expect("it is armed");
        self.peak_kibibytes = peak_kibibytes(&trace)?;
        trace.signal(Signal::INT);
        let summary = trace.wait().stderr;
        let words: Vec<_> = summary.split_whitespace().collect();
        let events = words.windows(2).find(|pair| pair[1].starts_with("event"));
        let events = events.and_then(|pair| pair[0].replace(',', "").parse().ok());
        let events = events
            .ok_or_else(|| Error::new(ErrorKind::Host, format!("no summary in {summary:?}")))?;
        let records = std::fs::read_to_string(Self::FILE)?;
        Ok(Tally::new(
            records.matches(r#""kind":"hit""#).count() as u64,
            events,
        ))
    }
}
