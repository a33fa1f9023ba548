//! The host's end of the workload's mailbox.

use std::time::{Duration, Instant};

use hbp::{Error, ErrorKind, Gpa, Guest, Gva, Location, Result};
use hbp_workload::layout::{MAILBOX, PAGE_SIZE};
use hbp_workload::mailbox::{CAPACITY, MAGIC, VERSION, Word};
use hbp_workload::{PROGRAM, Workload};

/// Each look disturbs one sample, so looks get rarer while an order lasts.
const FIRST_LOOK: Duration = Duration::from_millis(20);
const RAREST_LOOK: Duration = Duration::from_millis(320);
/// Orders are sized to take under a second, unless one sample takes longer.
const OVERDUE: Duration = Duration::from_secs(5);
const PATIENCE: Duration = Duration::from_secs(120);
const WORDS: usize = Word::Wrong as usize + 1;

/// A running workload.
pub(super) struct Mailbox {
    pub(super) pid: u32,
    pub(super) ticks_per_second: u64,
    /// Its locked pages. Using these spares the samples a search for the process at each look.
    pages: Vec<Gpa>,
}

/// What the guest reports of some samples.
#[derive(Default)]
pub(super) struct Answer {
    pub(super) ticks: Vec<u64>,
    pub(super) calls: u64,
    pub(super) wrong: u64,
}

impl Mailbox {
    /// Finds the one workload among the guest's processes.
    pub(super) async fn find(guest: &Guest) -> Result<Self> {
        let mut found = Vec::new();
        for process in guest.processes().await? {
            // The mailbox identifies it, since its file may have been renamed.
            let at = Location::Process(process.pid, Gva(Word::Magic.address()));
            match words(guest, at, WORDS).await {
                Ok(header) if header[Word::Magic as usize] == MAGIC => {
                    found.push((process.pid, header))
                }
                Err(error) if !is_absence(&error) => return Err(error),
                _ => {}
            }
        }
        let name = guest.info().name;
        match &found[..] {
            [(pid, header)] => Self::accept(*pid, header),
            [] => Err(Error::new(
                ErrorKind::NotFound,
                format!("{PROGRAM} is not running in {name}"),
            )
            .cure("start it there, and wait until it says that it is ready")),
            several => {
                let cause = format!(
                    "{} copies of {PROGRAM} are running in {name}",
                    several.len()
                );
                Err(Error::new(ErrorKind::InvalidInput, cause).cure("end all but one"))
            }
        }
    }

    fn accept(pid: u32, header: &[u64]) -> Result<Self> {
        let (version, ticks_per_second) = (
            header[Word::Version as usize],
            header[Word::TicksPerSecond as usize],
        );
        if version != VERSION {
            let cause = format!(
                "the guest's {PROGRAM} speaks version {version}, and this hbp version {VERSION}"
            );
            return Err(
                Error::new(ErrorKind::Unsupported, cause).cure("build both from one release")
            );
        }
        if ticks_per_second < 1_000_000 {
            return Err(broken(format!(
                "counts only {ticks_per_second} ticks a second"
            )));
        }
        Ok(Self {
            pid,
            ticks_per_second,
            pages: Vec::new(),
        })
    }

    /// Where an address of the workload's lies now.
    pub(super) async fn translate(&self, guest: &Guest, address: u64) -> Result<Gpa> {
        guest.translate(self.at(address)).await.map_err(ended)
    }

    /// Gets ready for a series of up to `samples`. An interrupted study can have left an order open.
    pub(super) async fn prepare(&mut self, guest: &Guest, samples: usize) -> Result<()> {
        let end = Word::Samples.address() + 8 * samples.min(CAPACITY) as u64;
        self.pages.clear();
        for page in (MAILBOX..end).step_by(PAGE_SIZE) {
            self.pages.push(self.translate(guest, page).await?);
        }
        self.settle(guest).await.map(drop)
    }

    /// Waits until no order is open. Returns the header.
    async fn settle(&self, guest: &Guest) -> Result<Vec<u64>> {
        let at = self.physical(MAILBOX);
        let (start, mut pause) = (Instant::now(), FIRST_LOOK);
        loop {
            let header = words(guest, at, WORDS).await?;
            if header[Word::Magic as usize] != MAGIC {
                return Err(broken("has ended"));
            }
            if header[Word::Ordered as usize] == header[Word::Answered as usize] {
                // The answer's words may have been copied before they were written.
                return words(guest, at, WORDS).await;
            }
            if start.elapsed() > PATIENCE {
                return Err(broken(format!("has not answered for {PATIENCE:?}")));
            }
            if start.elapsed() > OVERDUE {
                self.translate(guest, Word::Magic.address()).await?;
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(RAREST_LOOK);
        }
    }

    /// Has the guest take `count` samples, at most as many as it was prepared for.
    pub(super) async fn order(
        &self,
        guest: &Guest,
        workload: Workload,
        count: usize,
    ) -> Result<Answer> {
        let number = self.settle(guest).await?[Word::Ordered as usize].wrapping_add(1);
        let order = [
            (Word::Workload, workload as u64),
            (Word::Count, count as u64),
            (Word::Ordered, number),
        ];
        for (word, value) in order {
            guest
                .write(self.physical(word.address()), &value.to_le_bytes())
                .await
                .map_err(ended)?;
        }
        let header = self.settle(guest).await?;
        if header[Word::Failed as usize] != 0 {
            let cause = format!("{PROGRAM} could not run `{}`", workload.name());
            return Err(
                Error::new(ErrorKind::BadGuestData, cause).cure("see what it printed in the guest")
            );
        }
        let mut ticks = Vec::with_capacity(count);
        while ticks.len() < count {
            let at = self.physical(Word::Samples.address() + 8 * ticks.len() as u64);
            ticks.extend(words(guest, at, (count - ticks.len()).min(PAGE_SIZE / 8)).await?);
        }
        Ok(Answer {
            ticks,
            calls: header[Word::Calls as usize],
            wrong: header[Word::Wrong as usize],
        })
    }

    fn physical(&self, address: u64) -> Location {
        let page = self.pages[(address - MAILBOX) as usize / PAGE_SIZE];
        Location::Physical(page + Gva(address).offset() as u64)
    }

    fn at(&self, address: u64) -> Location {
        Location::Process(self.pid, Gva(address))
    }
}

async fn words(guest: &Guest, at: Location, count: usize) -> Result<Vec<u64>> {
    let bytes = guest.read(at, count * 8).await?;
    Ok(bytes
        .as_chunks()
        .0
        .iter()
        .map(|&word| u64::from_le_bytes(word))
        .collect())
}

fn is_absence(error: &Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::Unreadable | ErrorKind::NotFound | ErrorKind::BadGuestData
    )
}

fn ended(error: Error) -> Error {
    if is_absence(&error) {
        broken("has ended, or was paged out")
    } else {
        error
    }
}

fn broken(what: impl std::fmt::Display) -> Error {
    Error::new(
        ErrorKind::BadGuestData,
        format!("the guest's {PROGRAM} {what}"),
    )
    .cure("start it again")
}
