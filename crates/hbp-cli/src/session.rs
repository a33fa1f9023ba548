//! The life of a command that streams records: attach, arm, write records, detach, print a summary.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant, SystemTime};

use hbp::{Captures, End, ErrorKind, Guest, GuestEnd, News, Result, Stats, printable};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use tokio::time::{sleep, timeout};

use crate::aggregate::Aggregate;
use crate::backlog::Chunk;
use crate::count::Count;
use crate::failure::{FAILED, Failure, GUEST_GONE, LOST, Outcome};
use crate::options::{Format, GuestOptions, RunOptions};
use crate::output::Output;
use crate::record::{Body, Record};
use crate::screen::Screen;
use crate::summary::{cpu_time, summary};
use crate::text::counted;

/// Records are taken in batches, so that a hit does not have to wake another thread.
const BATCH_INTERVAL: Duration = Duration::from_millis(50);
/// A batch ends here, so that output flows and signals are noticed under load.
const MAX_CHUNK: usize = 64 << 10;
/// How long output may be stuck after the user has asked to stop.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

struct Session<'a, T> {
    run_options: &'a RunOptions,
    name: String,
    records: Captures<T>,
    describe: Box<dyn FnMut(T) -> Record>,
    news: Captures<(SystemTime, News)>,
    /// The next of each stream, so that the two are merged in order of time. Boxes are cheap to move.
    next_hit: Option<Box<Record>>,
    next_news: Option<Box<Record>>,
    out: Output,
    /// With the terminal on which its totals are redrawn, if the output is one.
    aggregate: Option<(Aggregate, Option<Screen>)>,
    count: Count,
    losses: Losses,
    /// The last target that was refused in a process or module that came later.
    refused: Option<String>,
}

/// Counts of records that will never be written.
#[derive(Default)]
struct Losses {
    /// In the library's two queues.
    hits: u64,
    news: u64,
    /// Here, for lack of room or of a reader, and how many of those no `lost` record stands for yet.
    output: u64,
    unreported: u64,
}

/// Runs until the count, the duration, a signal, a write error or the guest's end.
pub(crate) async fn run<T: Into<Record> + 'static>(
    guest_options: &GuestOptions,
    run_options: &RunOptions,
    arm: impl AsyncFnOnce(&Guest) -> Result<Captures<T>>,
) -> Outcome {
    run_describing(guest_options, run_options, None, async |guest| {
        Ok((arm(guest).await?, T::into))
    })
    .await
}

/// Like [`run`], for values that are turned into records only when they are written. Those that
/// are samples go into `aggregate`.
pub(crate) async fn run_describing<T, D: FnMut(T) -> Record + 'static>(
    guest_options: &GuestOptions,
    run_options: &RunOptions,
    aggregate: Option<Aggregate>,
    arm: impl AsyncFnOnce(&Guest) -> Result<(Captures<T>, D)>,
) -> Outcome {
    let mut streams = Streams::open(None)?;
    // Flame-graph tools would take any other line for a stack.
    if run_options.format == Format::Text && aggregate.as_ref().is_some_and(Aggregate::is_folded) {
        streams.out = streams.stderr.clone();
    }
    match attach(guest_options, run_options, &streams.stop).await? {
        Some(guest) => follow(&guest, run_options, &streams, aggregate, arm).await,
        None => Ok(()),
    }
}

/// Where the runs of one command write, and what stops them.
pub(crate) struct Streams {
    pub out: Output,
    pub stderr: Output,
    pub stop: Arc<AtomicBool>,
    /// How often a service writes a `stats` record. It also ends every run with an `end` record.
    heartbeat: Option<Duration>,
}

impl Streams {
    pub(crate) fn open(heartbeat: Option<Duration>) -> io::Result<Self> {
        Ok(Self {
            out: Output::new(io::stdout())?,
            stderr: Output::new(io::stderr())?,
            stop: stop_on_signals()?,
            heartbeat,
        })
    }
}

/// Arms an attached guest and writes its records. A failure that has a message came before any record.
pub(crate) async fn follow<T, D: FnMut(T) -> Record + 'static>(
    guest: &Guest,
    run_options: &RunOptions,
    streams: &Streams,
    aggregate: Option<Aggregate>,
    arm: impl AsyncFnOnce(&Guest) -> Result<(Captures<T>, D)>,
) -> Outcome {
    let Streams {
        stderr,
        stop,
        heartbeat,
        ..
    } = streams;
    let news = guest.dated_news();
    let (records, describe) = arm(guest).await?;
    let (out, is_text) = (streams.out.clone(), run_options.format == Format::Text);
    let screen = if aggregate.as_ref().is_some_and(Aggregate::is_folded) {
        Screen::of(io::stderr())
    } else {
        Screen::of(io::stdout())
    };
    let mut session = Session {
        run_options,
        name: guest.info().name,
        records,
        describe: Box::new(describe),
        news,
        next_hit: None,
        next_news: None,
        out,
        aggregate: aggregate.map(|aggregate| (aggregate, screen.filter(|_| is_text))),
        count: Count::new(run_options.count, run_options.has_only_returns()),
        losses: Losses::default(),
        refused: None,
    };
    let (began, cpu_before) = (Instant::now(), cpu_time());
    if guest.info().capabilities.uses_debug_registers() {
        stderr.say("hbp: the guest's own hardware breakpoints and watchpoints do not fire while it is traced\n".into());
    }
    stderr.say(format!("hbp: armed in {}\n", session.name));

    let (mut failure, mut last_beat, mut is_idle) = (None, began, true);
    while failure.is_none() && !session.count.is_over() && session.records.ended().is_none() {
        let left = run_options.duration.map_or(BATCH_INTERVAL, |duration| {
            duration.saturating_sub(began.elapsed())
        });
        if left.is_zero() || stop.load(Ordering::Relaxed) {
            break;
        }
        if is_idle {
            sleep(left.min(BATCH_INTERVAL)).await;
        } else {
            // Other guests' sessions may share this thread.
            tokio::task::yield_now().await;
        }
        is_idle = session.copy_records()?;
        session.redraw();
        if heartbeat.is_some_and(|interval| last_beat.elapsed() >= interval) {
            last_beat = Instant::now();
            session.write_stats(&guest.stats().await)?;
        }
        failure = session.out.failure();
    }
    let (ended, cpu) = (session.records.ended(), cpu_time() - cpu_before);
    let _ = guest.detach().await;
    let end = match (guest.ended().await, ended) {
        (End::Detached, Some(earlier)) => earlier,
        (end, _) => end,
    };

    if failure.is_none() {
        let last_stats = heartbeat.and(Some(guest.stats().await));
        session.flush(&end, last_stats, stop).await?;
    }
    let mut stats = guest.stats().await;
    stats.lost += session.losses.news + session.losses.output;
    stderr.say(summary(&stats, cpu, &session.records.never_live()));
    let outcome = match (
        &end,
        failure.or_else(|| session.out.failure()),
        session.refused,
    ) {
        (End::Rebooted | End::Destroyed, ..) => Err(Failure::new(GUEST_GONE, &end)),
        (End::Failed(error), ..) if error.guest_end() == Some(GuestEnd::Killed) => {
            Err(Failure::new(GUEST_GONE, &end))
        }
        (End::Failed(_) | End::TooHot, ..) => Err(Failure::new(FAILED, &end)),
        (_, Some(error), _) => Err(error.into()),
        (.., Some(refusal)) => Err(Failure::new(FAILED, refusal)),
        _ if stats.lost > 0 => {
            let lost = counted(stats.lost, "record");
            Err(Failure::new(
                LOST,
                format!("lost {lost}; write to a file or a faster reader, or trace less"),
            ))
        }
        _ => Ok(()),
    };
    let outcome = outcome.map_err(|failure| {
        if let Some(message) = &failure.message {
            stderr.say(format!("hbp: {message}\n"));
        }
        Failure::silent(failure.status)
    });
    drain(stderr, &AtomicBool::new(true)).await;
    outcome
}

/// `None` if the user gave up waiting.
pub(crate) async fn attach(
    guest_options: &GuestOptions,
    run_options: &RunOptions,
    stop: &AtomicBool,
) -> std::result::Result<Option<Guest>, Failure> {
    let mut attach = guest_options.attach()?;
    attach = attach.spin(run_options.spin.unwrap_or_default());
    if run_options.reattach {
        attach = attach.reattach();
    }
    let (mut attaching, began) = (attach.into_future(), Instant::now());
    let longest_wait = run_options.duration.filter(|_| run_options.reattach);
    while !stop.load(Ordering::Relaxed) {
        if let Ok(attached) = timeout(BATCH_INTERVAL, &mut attaching).await {
            return Ok(Some(attached?));
        }
        if let Some(wait) = longest_wait.filter(|&wait| began.elapsed() >= wait) {
            let name = printable(guest_options.guest.as_bytes());
            let wait = humantime::format_duration(wait);
            return Err(Failure::new(
                FAILED,
                format!(
                    "{name} did not come up within {wait}; start it, or give a longer --duration"
                ),
            ));
        }
    }
    Ok(None)
}

/// The library handles Ctrl-Z. SIGHUP stays ignored under `nohup`.
pub(crate) fn stop_on_signals() -> io::Result<Arc<AtomicBool>> {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    let hang_up = (ignored.unwrap_or(0) >> (SIGHUP - 1) & 1 == 0).then_some(SIGHUP);
    let stop = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM, SIGQUIT].into_iter().chain(hang_up) {
        signal_hook::flag::register(signal, stop.clone())?;
    }
    Ok(stop)
}

/// Waits until all is written. Gives up on a stuck reader after `stop`.
pub(crate) async fn drain(output: &Output, stop: &AtomicBool) {
    let mut progress = (output.unwritten(), Instant::now());
    while output.unwritten() > 0 {
        if output.unwritten() != progress.0 || !stop.load(Ordering::Relaxed) {
            progress = (output.unwritten(), Instant::now());
        } else if progress.1.elapsed() > FLUSH_TIMEOUT {
            return;
        }
        sleep(Duration::from_millis(5)).await;
    }
}

impl<T> Session<'_, T> {
    /// Moves a batch of records to the output. Returns whether both streams are now empty.
    fn copy_records(&mut self) -> io::Result<bool> {
        let (mut bytes, mut records) = (Vec::with_capacity(2 * MAX_CHUNK), 0);
        let (mut all, mut last) = (false, None::<(usize, Box<Record>)>);
        // How many `lost` records the chunk has, and how many losses they stand for.
        let (mut markers, mut marked) = (0, 0);
        while !all && bytes.len() < MAX_CHUNK {
            let Some(record) = self.next_record() else {
                all = true;
                continue;
            };
            // In text, a system call that returns at once takes one line.
            if let Some((start, before)) = &last
                && self.run_options.format == Format::Text
                && record.body.repeats(&before.body)
            {
                bytes.truncate(*start);
                records -= 1;
            }
            let start = bytes.len();
            record.write(&mut bytes, self.run_options.format, &self.name)?;
            records += 1;
            match &record.body {
                Body::Lost { count } => (markers, marked) = (markers + 1, marked + count),
                Body::Refused {
                    target, message, ..
                } => {
                    self.refused = Some(format!("{target} was refused: {message}"));
                }
                _ => {}
            }
            last = Some((start, record));
        }
        if records > 0 {
            self.erase();
        }
        // If the chunk is dropped, the next `lost` record also stands for those in it.
        if records > 0 && !self.out.send(Chunk { bytes, records }) {
            self.losses.output += records - markers;
            self.losses.unreported += records - markers + marked;
        }
        Ok(all)
    }

    fn next_record(&mut self) -> Option<Box<Record>> {
        if self.losses.unreported > 0 {
            let count = std::mem::take(&mut self.losses.unreported);
            return Some(Box::new(Body::Lost { count }.into()));
        }
        while !self.count.is_complete() {
            let record = self.take_earliest()?;
            if !self.count.should_print(&record.body) {
                continue;
            }
            if record.body.is_problem() || self.aggregate.is_none() && !self.run_options.quiet {
                return Some(record);
            }
            if let (Body::Sample(sample), Some((aggregate, _))) = (record.body, &mut self.aggregate)
            {
                aggregate.add(sample);
            }
        }
        None
    }

    fn stats(&self, stats: &Stats) -> Body {
        Body::Stats {
            hits: stats.hits,
            events: stats.events,
            lost: stats.lost + self.losses.news + self.losses.output,
        }
    }

    fn write_stats(&self, stats: &Stats) -> io::Result<()> {
        let (record, mut bytes) = (Record::from(self.stats(stats)), Vec::new());
        record.write(&mut bytes, self.run_options.format, &self.name)?;
        self.out.send(Chunk { bytes, records: 1 });
        Ok(())
    }

    fn redraw(&mut self) {
        if let Some((aggregate, Some(screen))) = &mut self.aggregate
            && self.out.unwritten() == 0
            && screen.is_due()
        {
            self.out
                .say(screen.draw(&aggregate.totals(screen.rows()).table()));
        }
    }

    fn erase(&mut self) {
        if let Some((_, Some(screen))) = &mut self.aggregate {
            self.out.say(screen.erase());
        }
    }

    async fn write_totals(&mut self, stop: &AtomicBool) -> io::Result<()> {
        let Some((aggregate, _)) = &self.aggregate else {
            return Ok(());
        };
        let (totals, mut bytes) = (aggregate.totals(usize::MAX), Vec::new());
        if aggregate.is_folded() && self.run_options.format == Format::Text {
            self.out.say(totals.notes());
            drain(&self.out, stop).await;
            self.out = Output::new(io::stdout())?;
        }
        Record::from(Body::from(totals)).write(&mut bytes, self.run_options.format, &self.name)?;
        self.out.say(String::from_utf8_lossy(&bytes).into());
        Ok(())
    }

    fn take_earliest(&mut self) -> Option<Box<Record>> {
        self.next_hit = self
            .next_hit
            .take()
            .or_else(|| self.take_hit().map(Box::new));
        self.next_news = self
            .next_news
            .take()
            .or_else(|| self.take_news().map(Box::new));
        let hit_time = self.next_hit.as_ref().map(|hit| hit.time);
        let earlier = |news: &mut Box<Record>| hit_time.is_none_or(|time| news.time <= time);
        self.next_news
            .take_if(earlier)
            .or_else(|| self.next_hit.take())
    }

    fn take_news(&mut self) -> Option<Record> {
        loop {
            let Ok((time, news)) = self.news.try_next()? else {
                return Some(newly_lost(&self.news, &mut self.losses.news));
            };
            if let Some(body) = Body::news(news) {
                return Some(Record { time, body });
            }
        }
    }

    fn take_hit(&mut self) -> Option<Record> {
        Some(match self.records.try_next()? {
            Ok(value) => (self.describe)(value),
            Err(error) if error.kind() == ErrorKind::Lost => {
                newly_lost(&self.records, &mut self.losses.hits)
            }
            Err(error) => Record::from(Body::error(&error)),
        })
    }

    /// Writes what is left, and counts what no reader takes.
    async fn flush(
        &mut self,
        end: &End,
        last_stats: Option<Stats>,
        stop: &AtomicBool,
    ) -> io::Result<()> {
        while !self.copy_records()? {}
        drain(&self.out, stop).await;
        if self.out.unwritten() == 0 {
            // The backlog now has room for the last records.
            let count = self.losses.unreported;
            let lost = (count > 0).then_some(Body::Lost { count });
            let mut last = Vec::new();
            for body in lost
                .into_iter()
                .chain(last_stats.as_ref().map(|stats| self.stats(stats)))
                .chain((*end != End::Detached || last_stats.is_some()).then(|| Body::end(end)))
            {
                Record::from(body).write(&mut last, self.run_options.format, &self.name)?;
            }
            self.erase();
            self.out.say(String::from_utf8_lossy(&last).into());
            self.write_totals(stop).await?;
            drain(&self.out, stop).await;
        }
        self.losses.output += self.out.unwritten();
        Ok(())
    }
}

/// The record for what `stream` has lost since `known` was last brought up to date.
fn newly_lost<T>(stream: &Captures<T>, known: &mut u64) -> Record {
    let count = stream.lost() - std::mem::replace(known, stream.lost());
    Body::Lost { count }.into()
}
