//! Results for people: a table for the terminal, and a page with pictures.

mod charts;
mod page;
mod table;

use hbp_core::printable;

pub use page::html;
pub use table::table;

use crate::{Results, Series, Unit};

/// 1234567 as `1,234,567`.
fn grouped(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}

/// A series' median over that of the same workload under `emulate`.
fn relative(results: &Results, series: &Series) -> Option<f64> {
    let baseline = results.baseline(&series.workload)?;
    Some(series.statistics.median as f64 / baseline.statistics.median as f64)
}

fn times(ratio: f64) -> String {
    match ratio {
        ..0.0001 => "<0.0001×".into(),
        ..0.01 => format!("{ratio:.4}×"),
        ..100.0 => format!("{ratio:.2}×"),
        _ => format!("{}×", grouped(ratio as u64)),
    }
}

/// The unit, in words that cannot be taken for hardware's when they are not.
fn unit(results: &Results) -> &'static str {
    match (results.machine.emulated, results.unit) {
        (false, Unit::Nanoseconds) => "ns",
        (false, Unit::Ticks) => "ticks",
        (true, Unit::Nanoseconds) => "emulated ns",
        (true, Unit::Ticks) => "emulated ticks",
    }
}

/// Any text as HTML that shows just that text.
fn escaped(text: &str) -> String {
    printable(text.as_bytes())
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;")
        .replace('\'', "&#39;")
}
