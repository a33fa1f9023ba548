//! The study and `hbp bench` on real Xen, with few samples.

use hbp_bench::Workload::{ContextSwitch, ExecBp, ReadBp};
use hbp_bench::{Options, Study};
use hbp_lab::{Process, Signal, guest, run, sh, spawn};
use tempfile::TempDir;

const PATIENCE: std::time::Duration = std::time::Duration::from_secs(120);

fn workload() -> Process {
    // It ends with its standard input, and so with the test.
    let mut workload = guest().spawn("hbp-workload & read line; kill $!");
    workload.read_line();
    workload
}

fn bench(out: &TempDir, options: &str) -> Process {
    spawn(&format!(
        "exec hbp bench guest --emulated --out {} {options}",
        out.path().display()
    ))
    .within(PATIENCE)
}

#[test]
#[ignore = "needs the lab"]
fn the_study_finds_the_workload_and_counts_every_event() {
    let (workload, out) = (workload(), TempDir::new().unwrap());
    let options = "--samples 6 --strategy auto --hiding auto \
                   --workload exec_bp,read_page,alternate,robustness,context_switch,light";
    bench(&out, options).wait().into_text().unwrap();
    workload.wait();

    let results = hbp_bench::read(&[out.path()]).unwrap().remove(0);
    let series = |strategy, workload| results.find(strategy, "auto", workload).unwrap();
    let events_each = |strategy, workload| {
        let series = series(strategy, workload);
        series.events.unwrap() as f64 / series.statistics.samples as f64
    };
    assert_eq!(events_each("auto", "exec_bp"), 1.0);
    assert_eq!(events_each("auto", "alternate"), 2.0);
    assert!(events_each("auto", "read_page") <= 4.0);
    assert!(events_each("cr3-events", "context_switch") >= 2.0);
    assert_eq!(series("auto", "robustness").statistics.samples, 6);
    assert!(series("auto", "light").shares[0].whole > 0);
    let table = sh(&format!(
        "hbp report {0} --out {0}/report.html",
        out.path().display()
    ));
    assert!(
        table.contains("in emulated ticks") && table.contains("robustness"),
        "{table}"
    );
}

#[test]
#[ignore = "needs the lab"]
fn an_interrupted_study_keeps_what_it_has() {
    let (workload, out) = (workload(), TempDir::new().unwrap());
    let mut bench = bench(
        &out,
        "--samples 10000 --strategy drakvuf --workload exec_bp",
    );
    bench.wait_for_stderr("switch + switch, timer");
    bench.signal(Signal::INT);
    bench.wait().into_text().unwrap();
    workload.wait();

    let results = hbp_bench::read(&[out.path()]).unwrap().remove(0);
    assert_eq!(
        results
            .find("none", "none", "exec_bp")
            .unwrap()
            .statistics
            .samples,
        10_000
    );
    assert!(
        results
            .find("switch", "switch", "exec_bp")
            .is_none_or(|cut| cut.events.is_none())
    );
    let refusal = run("hbp bench guest --out /tmp/unused").stderr;
    assert!(
        refusal.contains("hbp-workload is not running in guest"),
        "{refusal}"
    );
}

#[tokio::test]
#[ignore = "needs the lab"]
async fn a_row_can_be_measured_in_parts_and_a_repeated_workload_runs_once() -> hbp::Result<()> {
    let (workload, out) = (workload(), TempDir::new()?);
    let mut options = Options::default();
    options.samples = 2;
    let mut study = Study::open(|| Ok(hbp::attach("guest")), out.path(), options).await?;
    study.unmonitored(&[ExecBp]).await?;
    study.unmonitored(&[ReadBp]).await?;
    study.costs(&[ContextSwitch, ContextSwitch]).await?;
    let results = study.finish().await?;
    workload.wait();

    let measured = Vec::from_iter(results.series.iter().map(|series| &series.workload));
    assert_eq!(measured, ["timer", "exec_bp", "read_bp", "context_switch"]);
    Ok(())
}
