//! Runs in the guest and times what `hbp bench` orders through its mailbox.
#![allow(
    unsafe_code,
    reason = "it runs code and reads memory at fixed addresses"
)]

#[cfg(not(all(target_arch = "x86_64", any(target_os = "linux", windows))))]
compile_error!("hbp-workload runs in x86-64 Linux and Windows guests only");

mod clock;
#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(windows, path = "windows.rs")]
mod os;
mod pages;
mod partner;
mod workloads;

use std::io;
use std::process::ExitCode;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use hbp_workload::mailbox::{CAPACITY, MAGIC, VERSION, Word};
use hbp_workload::{PROGRAM, Workload};

use pages::Pages;
use workloads::Batch;

const USAGE: &str = "usage: hbp-workload
Start it in the guest and leave it running; `hbp bench GUEST` on the host finds and drives it.";

const POLL: Duration = Duration::from_millis(10);

fn main() -> ExitCode {
    let argument = std::env::args_os().nth(1);
    let outcome = match argument.as_ref().map(|text| text.to_str()) {
        None => serve(),
        Some(Some(partner::ARGUMENT)) => partner::serve(),
        Some(Some("-h" | "--help")) => {
            println!("{USAGE}");
            Ok(())
        }
        Some(_) => {
            eprintln!("{USAGE}");
            return ExitCode::from(2);
        }
    };
    if let Err(error) = outcome {
        eprintln!("{PROGRAM}: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn serve() -> io::Result<()> {
    let mut pages = Pages::new()?;
    let set = |word, value| pages.word(word).store(value, Release);
    set(Word::Version, VERSION);
    set(Word::TicksPerSecond, clock::ticks_per_second());
    set(Word::Magic, MAGIC);
    println!("{PROGRAM} is ready: run `hbp bench` on the host");
    loop {
        let order = pages.word(Word::Ordered).load(Acquire);
        if order == pages.word(Word::Answered).load(Acquire) {
            std::thread::sleep(POLL);
            continue;
        }
        let failure = carry_out(&mut pages).err();
        if let Some(error) = &failure {
            eprintln!("{PROGRAM}: {error}");
        }
        let failed = u64::from(failure.is_some());
        pages.word(Word::Failed).store(failed, Release);
        pages.word(Word::Answered).store(order, Release);
    }
}

fn carry_out(pages: &mut Pages) -> io::Result<()> {
    let number = pages.word(Word::Workload).load(Acquire) as usize;
    let count = pages.word(Word::Count).load(Acquire) as usize;
    let (Some(&workload), 0..=CAPACITY) = (Workload::ALL.get(number), count) else {
        return Err(io::Error::other(format!(
            "cannot take {count} samples of workload {number}"
        )));
    };
    let samples = &pages.samples()[..count];
    let mut batch = Batch::new(pages);
    for sample in samples {
        sample.store(batch.sample(workload)?, Release);
    }
    let (calls, wrong) = (batch.calls, batch.wrong);
    drop(batch);
    pages.word(Word::Calls).store(calls, Release);
    pages.word(Word::Wrong).store(wrong, Release);
    Ok(())
}
