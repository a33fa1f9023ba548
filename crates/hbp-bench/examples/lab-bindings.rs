//! What tracing one idle shell costs the rest of the guest, by binding: `lab-bindings [ROUNDS]`.
//!
//! It runs in the lab's dom0, and prints a Markdown table for each load.

use anyhow::{Result, ensure};
use hbp::{Binding, Captures, ErrorKind, Guest, Stats};
use hbp_lab::{Process, config, guest};

const CALLS: [&str; 5] = ["read", "write", "openat", "close", "execve"];
const FILES: u32 = 20;
const LINES: u32 = 60;
/// Each load's name, and the program that it runs on every file.
const LOADS: [(&str, &str); 2] = [("compress", "gzip"), ("look up", "lookup")];

#[derive(Clone, Copy)]
enum Tracing {
    Nothing,
    Everything,
    Shell(Binding),
}

const ROWS: [Tracing; 6] = [
    Tracing::Nothing,
    Tracing::Everything,
    Tracing::Shell(Binding::Filter),
    Tracing::Shell(Binding::Cr3),
    Tracing::Shell(Binding::Tripwire),
    Tracing::Shell(Binding::Prefilter),
];

struct Shell {
    process: Process,
    pid: u32,
}

impl Shell {
    fn start() -> Result<Self> {
        let mut process = guest().spawn("echo $$; exec sh");
        let pid = process.read_line().parse()?;
        Ok(Self { process, pid })
    }

    /// The microseconds that the load took, by the guest's clock.
    fn run(&mut self, program: &str) -> Result<u64> {
        let load = format!(
            "cd /tmp; rm -rf files; tar xzf files.tgz && ls files/* | xargs -n 1 {program}"
        );
        self.process
            .send_line(&format!("lookup time sh -c '{load}'"));
        Ok(self.process.read_line().parse()?)
    }
}

impl Tracing {
    fn name(self) -> String {
        match self {
            Self::Nothing => "none".into(),
            Self::Everything => "everything".into(),
            Self::Shell(binding) => format!("`{binding}`"),
        }
    }

    async fn arm(self, hbp: &Guest, shell: &Shell) -> hbp::Result<Option<Captures<u32>>> {
        let [first, others @ ..] = CALLS.map(|call| format!("__x64_sys_{call}"));
        let calls = (others.into_iter()).fold(hbp.breakpoint(first), hbp::Builder::and);
        let calls = match self {
            Self::Nothing => return Ok(None),
            Self::Everything => calls,
            Self::Shell(binding) => calls.pid(shell.pid).binding(binding),
        };
        calls.capture(|hit| Ok(hit.process()?.pid)).await.map(Some)
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let rounds = std::env::args().nth(1).map_or(Ok(5), |text| text.parse())?;
    ensure!(rounds > 0, "there has to be at least one round");
    guest().sh(&format!(
        "cd /tmp; rm -rf files; mkdir files
         for n in $(seq {FILES}); do seq $n $((n + {LINES} - 1)) >files/$n; done
         tar czf files.tgz files"
    ));
    let mut server = guest().spawn("exec lookup serve");
    server.read_line();
    let (mut shell, hbp) = (Shell::start()?, hbp::attach("guest").await?);
    println!("Emulated: {:?}", config());
    for (name, program) in LOADS {
        println!("\n{name}: {FILES} files of {LINES} lines; median of {rounds} rounds\n");
        table(&hbp, &mut shell, program, rounds).await?;
    }
    Ok(hbp.detach().await?)
}

async fn table(hbp: &Guest, shell: &mut Shell, program: &str, rounds: usize) -> Result<()> {
    println!("| Tracing | ms | Range | Overhead | Hits | Events | int3 | CR3 | Wires |");
    println!("|---|--:|--:|--:|--:|--:|--:|--:|--:|");
    shell.run(program)?;
    let mut baseline = None;
    for tracing in ROWS {
        let mut armed = match tracing.arm(hbp, shell).await {
            // Stock Xen has no prefilter.
            Err(error) if error.kind() == ErrorKind::Unsupported => continue,
            armed => armed?,
        };
        let before = hbp.stats().await;
        let mut times = Result::<Vec<_>>::from_iter((0..rounds).map(|_| shell.run(program)))?;
        // The shell has yet to read its next command.
        std::thread::sleep(std::time::Duration::from_millis(50));
        let after = hbp.stats().await;
        if let Some(captures) = &mut armed {
            captures.remove().await;
        }
        times.sort_unstable();
        let [least, median, most] = [0, rounds / 2, rounds - 1].map(|n| times[n] as f64 / 1e3);
        let overhead = 100.0 * (median / *baseline.get_or_insert(median) - 1.0);
        let counts = counters(&after).into_iter().zip(counters(&before));
        let counts =
            counts.map(|(now, then)| format!(" {:.0} |", (now - then) as f64 / rounds as f64));
        println!(
            "| {} | {median:.0} | {least:.0}–{most:.0} | {overhead:+.1}% |{}",
            tracing.name(),
            String::from_iter(counts)
        );
    }
    Ok(())
}

fn counters(stats: &Stats) -> [u64; 5] {
    [
        stats.hits,
        stats.events,
        stats.breakpoints,
        stats.root_switches,
        stats.wires_tripped,
    ]
}
