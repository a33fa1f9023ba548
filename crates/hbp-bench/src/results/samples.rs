//! bpbench's sample files: one integer a line.

use std::path::Path;

use hbp_core::Result;
use hbp_workload::Workload;

use super::{Statistics, invalid, read_file};

const MAX_MEBIBYTES: u64 = 256;

/// bpbench's name for a workload's file, without `.csv`.
pub(super) fn stem(workload: &str) -> &str {
    if workload == Workload::Timer.name() {
        "timing_overhead"
    } else {
        workload
    }
}

pub(super) fn format(samples: &[u64]) -> String {
    samples.iter().map(|sample| format!("{sample}\n")).collect()
}

/// `None` if the file has no samples. Blank lines are skipped.
pub(super) fn read(path: &Path) -> Result<Option<Statistics>> {
    let bytes = read_file(path, MAX_MEBIBYTES)?;
    let text = String::from_utf8_lossy(&bytes);
    let lines = text.lines().map(str::trim).zip(1u64..);
    let samples = lines.filter(|(line, _)| !line.is_empty()).map(|(line, number)| {
        line.parse().map_err(|_| {
            let start: String = line.chars().take(40).collect();
            invalid(path, format!("line {number}: `{start}` is not a sample"))
                .cure("each line holds one whole number from 0 up, in digits alone, and there is no header")
        })
    });
    Ok(Statistics::of(samples.collect::<Result<_>>()?))
}
