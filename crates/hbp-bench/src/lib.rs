//! The measurement study behind `hbp bench` and `hbp report`.
//!
//! Start `hbp-workload` in the guest. A [`Study`] then measures any [`Strategy`](hbp::Strategy) and
//! [`Hiding`](hbp::Hiding), or any other [`Monitor`], and [`table`] and [`html`] show the results.
//!
//! ```no_run
//! use std::sync::Arc;
//! use hbp_bench::{Options, Study, Workload};
//!
//! # async fn study(mine: impl hbp::Strategy) -> hbp::Result<()> {
//! let connect = || Ok(hbp::attach("web01"));
//! let mut study = Study::open(connect, "results", Options::default()).await?;
//! let hiding = hbp::hiding::named("auto")?;
//! study.pairs(&[(Arc::new(mine), hiding)], &[Workload::ExecBp]).await?;
//! print!("{}", hbp_bench::table(&[study.finish().await?]));
//! # Ok(()) }
//! ```

mod report;
mod results;
mod study;

pub use hbp_workload::Workload;
pub use report::{html, table};
pub use results::{Machine, Results, Series, Share, Statistics, Unit, read};
pub use study::{Monitor, Options, Progress, Study, Tally};
