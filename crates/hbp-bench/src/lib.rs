//! The measurement study behind `hbp bench` and `hbp report`.
//!
//! Start `hbp-workload` in the guest. A [`Study`] then measures any [`Strategy`](hbp::Strategy) and
//! [`Hiding`](hbp::Hiding), or any other [`Monitor`], and [`table`] and [`html`] show the results.
//!
//! [`read`] loads the results again, and also those of the original bpbench:
//!
//! ```
//! # let machine = tempfile::tempdir()?;
//! let folder = machine.path().join("drakvuf");
//! std::fs::create_dir(&folder)?;
//! std::fs::write(folder.join("exec_bp.csv"), "61000\n60000\n75000\n")?;
//! std::fs::write(folder.join("timing_overhead.csv"), "100\n")?;
//!
//! let machines = hbp_bench::read(&[folder])?;
//! let hit = machines[0].find("switch", "switch", "exec_bp").unwrap();
//! assert_eq!(hit.statistics.median, 61_000);
//! assert_eq!(machines[0].corrected_median(hit), Some(60_900));
//!
//! assert!(hbp_bench::table(&machines).contains("60,900"));
//! std::fs::write(machine.path().join("report.html"), hbp_bench::html(&machines))?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod report;
mod results;
mod study;

pub use hbp_workload::Workload;
pub use report::{html, table};
pub use results::{Machine, Results, Series, Share, Statistics, Unit, read};
pub use study::{Monitor, Options, Progress, Study, Tally};
