//! The line with which a kernel names its build.

use hbp_core::{GuestMemory, Result};

use super::image::Image;
use crate::bytes::{if_present, until_nul};
use crate::table::SymbolTable;

const START: &[u8] = b"Linux version ";
const LENGTH_LIMIT: usize = 512;

/// The banner at `address`, if that is what lies there.
pub(super) fn at(
    memory: &mut dyn GuestMemory,
    image: &Image,
    address: u64,
) -> Result<Option<Vec<u8>>> {
    let bytes = if_present(image.read(memory, address, LENGTH_LIMIT))?.unwrap_or_default();
    let line = first_line(&bytes);
    Ok(version(line).map(|_| line.to_vec()))
}

/// The banner, by its symbol if there is one and else by its content.
pub(super) fn find(
    memory: &mut dyn GuestMemory,
    image: &Image,
    symbols: Option<&SymbolTable>,
) -> Result<Option<Vec<u8>>> {
    match symbols.and_then(|symbols| symbols.address("linux_banner")) {
        Some(address) => at(memory, image, address),
        None => image.search(memory, START, |memory, behind| {
            at(memory, image, behind.end())
        }),
    }
}

pub(super) fn first_line(bytes: &[u8]) -> &[u8] {
    until_nul(bytes)
        .split(|&byte| byte == b'\n')
        .next()
        .unwrap_or_default()
}

/// The first two numbers of the release.
pub(super) fn version(banner: &[u8]) -> Option<(u32, u32)> {
    let mut numbers = banner
        .strip_prefix(START)?
        .split(|byte| !byte.is_ascii_digit());
    let mut next = || str::from_utf8(numbers.next()?).ok()?.parse().ok();
    next().zip(next())
}
