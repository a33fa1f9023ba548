//! Finds results in and below the folders that the user names.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use hbp_core::{Result, printable};

use super::{Machine, Results, Unit, bpbench, folder, invalid};

/// Enough for a folder of machines, each with a folder for every configuration.
const DEPTH: usize = 2;

/// Reads the results in `folders`, and up to two levels below them: one entry for each machine.
///
/// A folder is either one that a study wrote, or one from the original bpbench. Those of bpbench
/// that share a parent count as one machine, named after the parent.
///
/// ```
/// # let root = tempfile::tempdir()?;
/// for run in ["nuc/drakvuf", "nuc/smartvmi", "x390/drakvuf"] {
///     std::fs::create_dir_all(root.path().join(run))?;
///     std::fs::write(root.path().join(run).join("exec_bp.csv"), "60000\n")?;
/// }
/// let machines = hbp_bench::read(&[root.path()])?;
/// let found = machines.iter().map(|one| (one.machine.name.as_str(), one.series.len()));
/// assert!(found.eq([("nuc", 2), ("x390", 1)]));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn read<P: AsRef<Path>>(folders: &[P]) -> Result<Vec<Results>> {
    let mut search = Search::default();
    for folder in folders.iter().map(AsRef::as_ref) {
        if !search.visit(folder, DEPTH)? {
            return Err(invalid(folder, "no results here").cure(
                "name a folder that `hbp bench --out` wrote, or one with bpbench's exec_bp.csv",
            ));
        }
    }
    Ok(search.found)
}

#[derive(Default)]
struct Search {
    found: Vec<Results>,
    read: HashSet<PathBuf>,
    /// Where in `found` the bpbench folders under a parent go.
    machines: HashMap<PathBuf, usize>,
}

impl Search {
    /// Returns whether there were results.
    fn visit(&mut self, path: &Path, depth: usize) -> Result<bool> {
        let real = path.canonicalize().map_err(|error| invalid(path, error))?;
        if !real.is_dir() {
            return Err(
                invalid(path, "not a folder").cure("name the folder that holds the results")
            );
        }
        let ours = folder::is_one(path);
        if !ours && !bpbench::is_one(path) {
            return if depth == 0 {
                Ok(false)
            } else {
                self.visit_children(path, depth - 1)
            };
        }
        if !self.read.insert(real.clone()) {
            return Ok(true);
        }
        if ours {
            self.found.push(folder::read(path)?);
        } else {
            let machine = self.machine(real.parent().unwrap_or(&real));
            bpbench::read_into(machine, &real)?;
        }
        Ok(true)
    }

    fn visit_children(&mut self, path: &Path, depth: usize) -> Result<bool> {
        let entries = fs::read_dir(path).map_err(|error| invalid(path, error))?;
        let paths = entries.flatten().map(|entry| entry.path());
        let mut children: Vec<_> = paths.filter(|child| child.is_dir()).collect();
        children.sort();
        children
            .iter()
            .try_fold(false, |any, child| Ok(self.visit(child, depth)? || any))
    }

    fn machine(&mut self, parent: &Path) -> &mut Results {
        let index = *self.machines.entry(parent.into()).or_insert_with(|| {
            let machine = Machine {
                name: printable(parent.file_name().unwrap_or_default().as_encoded_bytes()),
                facts: vec![("measured by".into(), "bpbench".into())],
                ..Machine::default()
            };
            self.found.push(Results {
                machine,
                unit: Unit::Nanoseconds,
                series: Vec::new(),
            });
            self.found.len() - 1
        });
        &mut self.found[index]
    }
}
