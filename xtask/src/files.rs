//! Files on their way into dom0 or a guest.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use cpio::NewcBuilder;

/// Contents by absolute path. All are executable.
#[derive(Clone, Default)]
pub(crate) struct Files(pub(crate) BTreeMap<String, Vec<u8>>);

impl Files {
    pub(crate) fn add(&mut self, path: impl Into<String>, bytes: impl Into<Vec<u8>>) {
        self.0.insert(path.into(), bytes.into());
    }

    /// Adds a file of the host, or all the files under a directory.
    pub(crate) fn copy(&mut self, path: &str, from: &Path) -> Result<()> {
        let unreadable = || format!("cannot read {}", from.display());
        if !from.is_dir() {
            self.add(path, fs::read(from).with_context(unreadable)?);
            return Ok(());
        }
        for entry in fs::read_dir(from).with_context(unreadable)? {
            let entry = entry?;
            self.copy(
                &format!(
                    "{}/{}",
                    path.trim_end_matches('/'),
                    entry.file_name().display()
                ),
                &entry.path(),
            )?;
        }
        Ok(())
    }

    /// Adds a file of the host to `directory`, under its own name.
    pub(crate) fn copy_into(&mut self, directory: &str, from: &Path) -> Result<String> {
        let name = from
            .file_name()
            .with_context(|| format!("{} has no name", from.display()))?;
        let path = format!("{directory}/{}", name.display());
        self.copy(&path, from).map(|()| path)
    }

    /// An uncompressed initramfs of the files under `root`: emulated decompression is slow.
    pub(crate) fn initramfs(&self, root: &str) -> Result<Vec<u8>> {
        const DIRECTORY: u32 = 0o040_755;
        const EXECUTABLE: u32 = 0o100_755;
        let inside = self
            .0
            .iter()
            .filter_map(|(path, bytes)| Some((path.strip_prefix(root)?.strip_prefix('/')?, bytes)));
        let parents = inside
            .clone()
            .flat_map(|(path, _)| path.match_indices('/').map(|(end, _)| &path[..end]));
        let directories = BTreeSet::from_iter(parents)
            .into_iter()
            .map(|path| (path, DIRECTORY, &[][..]));
        let entries = directories
            .chain(inside.map(|(path, bytes)| (path, EXECUTABLE, bytes.as_slice())))
            .map(|(path, mode, bytes)| {
                (
                    NewcBuilder::new(path).mode(mode),
                    std::io::Cursor::new(bytes),
                )
            });
        Ok(cpio::write_cpio(entries, Vec::new())?)
    }
}
