//! Where journals live, and who may have one open.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use hbp_core::{Error, ErrorKind, GuestInfo, Result};

use super::record::Header;

pub(super) fn default_directory() -> PathBuf {
    match (std::env::var_os("HBP_JOURNAL_DIR"), own_user()) {
        (Some(directory), _) => directory.into(),
        (None, Some(0)) => "/run/hbp".into(),
        (None, user) => std::env::temp_dir().join(format!("hbp-{}", user.unwrap_or(u32::MAX))),
    }
}

fn own_user() -> Option<u32> {
    fs::metadata("/proc/self").ok().map(|process| process.uid())
}

/// A journal is named for its boot, so that no other boot can come across it.
pub(super) fn path_for(directory: &Path, guest: &GuestInfo) -> PathBuf {
    let safe = |character: char| {
        if character.is_ascii_alphanumeric() {
            character
        } else {
            '-'
        }
    };
    directory.join(guest.boot.chars().take(200).map(safe).collect::<String>() + ".journal")
}

pub(super) fn failure(path: &Path, error: &io::Error) -> Error {
    Error::new(
        ErrorKind::Host,
        format!("cannot keep a journal at {}: {error}", path.display()),
    )
    .cure("make room there, or set HBP_JOURNAL_DIR to a directory of your own")
}

/// A journal tells hbp what to write into a guest, so only its user may be able to supply one.
pub(super) fn prepare_directory(directory: &Path) -> Result<()> {
    let made = DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(directory);
    let found = made
        .and_then(|()| fs::metadata(directory))
        .map_err(|error| failure(directory, &error))?;
    if own_user().is_some_and(|user| user != found.uid()) || found.mode() & 0o022 != 0 {
        let cause = format!(
            "other users can write to the journal directory {}",
            directory.display()
        );
        return Err(Error::new(ErrorKind::InvalidInput, cause)
            .cure("make it yours with mode 700, or set HBP_JOURNAL_DIR"));
    }
    Ok(())
}

/// Opens and locks a journal. `None` means that a living process holds it.
pub(super) fn lock(path: &Path, create: bool) -> io::Result<Option<File>> {
    loop {
        let file = OpenOptions::new()
            .read(true)
            .append(true)
            .create(create)
            .mode(0o600)
            .open(path)?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Ok(None),
            Err(TryLockError::Error(error)) => return Err(error),
        }
        // Its last holder may have replaced or removed it between our open and our lock.
        if file.metadata()?.nlink() > 0 {
            return Ok(Some(file));
        }
    }
}

/// Removes what dead monitors left for earlier boots of this guest.
pub(super) fn sweep(directory: &Path, guest: &GuestInfo) {
    let remove_if_stale = |path: PathBuf| {
        path.extension().filter(|end| *end == "journal")?;
        let mut line = String::new();
        BufReader::new(File::open(&path).ok()?.take(4096))
            .read_line(&mut line)
            .ok()?;
        let header = serde_json::from_str::<Header>(&line).ok()?;
        (header.guest == guest.name && header.boot != guest.boot).then_some(())?;
        let _nobody_has_it = lock(&path, false).ok()??;
        fs::remove_file(&path).ok()
    };
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    for entry in entries {
        remove_if_stale(entry.path());
    }
}
