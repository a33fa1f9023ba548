//! Folders that the original bpbench wrote. Each holds one configuration, known only by its name.

use std::path::Path;

use hbp_core::{Result, printable};
use hbp_strategy::strategy::PRESETS;
use hbp_workload::Workload;

use super::{Results, SPOILING_TIMER, Series, samples, shown};

/// The names that bpbench's releases gave to two files before.
const OLDER: &[(Workload, &str)] = &[
    (Workload::ExecBp, "exec_bp_only"),
    (Workload::ReadBp, "read_byte"),
];

/// How the published study ends its folders' names, and the presets that they stand for.
const PUBLISHED: &[(&str, &str)] = &[
    ("ept", "drakvuf"),
    ("ept-fast", "drakvuf-fss"),
    ("repair", "smartvmi"),
    ("emul", "smartvmi-emul"),
];

/// The files that may hold a workload's samples, the preferred one first.
fn files(folder: &Path, workload: Workload) -> impl Iterator<Item = std::path::PathBuf> {
    let older = OLDER
        .iter()
        .filter(move |older| older.0 == workload)
        .map(|older| older.1);
    let stems = std::iter::once(samples::stem(workload.name())).chain(older);
    stems
        .map(|stem| folder.join(format!("{stem}.csv")))
        .filter(|path| path.exists())
}

pub(super) fn is_one(folder: &Path) -> bool {
    Workload::ALL
        .iter()
        .any(|&workload| files(folder, workload).next().is_some())
}

/// Adds the folder's series to its machine's.
pub(super) fn read_into(results: &mut Results, folder: &Path) -> Result<()> {
    let name = printable(folder.file_name().unwrap_or_default().as_encoded_bytes());
    let is_new = |&(strategy, hiding): &(&str, &str)| {
        let same = |series: &Series| series.strategy == strategy && series.hiding == hiding;
        !results.series.iter().any(same)
    };
    let (strategy, hiding) = configuration(&name)
        .filter(is_new)
        .unwrap_or((&name, "unknown"));
    for &workload in Workload::ALL {
        let mut files = files(folder, workload);
        let Some(path) = files.next() else { continue };
        let ignored =
            files.map(|older| format!("{} is ignored in favour of its newer name", shown(&older)));
        results.machine.warnings.extend(ignored);
        let Some(statistics) = samples::read(&path)? else {
            results
                .machine
                .warnings
                .push(format!("{} has no samples", shown(&path)));
            continue;
        };
        let series = Series {
            strategy: strategy.into(),
            hiding: hiding.into(),
            workload: workload.name().into(),
            events: None,
            shares: Vec::new(),
            statistics,
        };
        results
            .machine
            .warnings
            .extend(results.slow_timer(&series, SPOILING_TIMER));
        results.series.push(series);
    }
    Ok(())
}

/// The strategy and hiding mode that a name such as `run_emul`, `drakvuf` or `switch+flip` means.
fn configuration(name: &str) -> Option<(&str, &str)> {
    let ending = name.rsplit('_').next()?;
    let published = PUBLISHED.iter().find(|pair| pair.0 == ending);
    let wanted = published.map_or(ending, |pair| pair.1);
    let preset = PRESETS.iter().find(|preset| preset.name == wanted);
    preset
        .map(|preset| (preset.strategy, preset.hiding))
        .or_else(|| name.split_once('+'))
}
