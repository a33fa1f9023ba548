//! Files that users name on the monitoring machine.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// A regular file's bytes, or `None` if it has more than `limit`.
pub(crate) fn read(path: &Path, limit: u64) -> io::Result<Option<Vec<u8>>> {
    // Opening a FIFO would wait for a writer.
    let metadata = path.metadata()?;
    if !metadata.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    if metadata.len() > limit {
        return Ok(None);
    }
    let mut bytes = Vec::with_capacity(metadata.len() as usize);
    let mut file = File::open(path)?.take(metadata.len());
    file.read_to_end(&mut bytes)?;
    Ok(Some(bytes))
}
