//! The measurement study behind `hbp bench` and `hbp report`.

mod report;
mod results;

pub use report::{html, table};
pub use results::{Machine, Results, Series, Share, Statistics, Unit, read};
