//! Windows' counted strings.

use hbp_core::{AddressSpace, GuestMemory, Gva, Result, printable};

const BUFFER_OFFSET: u64 = 8;

/// Reads the 64-bit `UNICODE_STRING` at `at`, as text that is safe to print.
///
/// Its length field bounds it to 32,767 characters. An unpaired surrogate becomes U+FFFD.
pub fn read_unicode_string(
    memory: &mut dyn GuestMemory,
    space: AddressSpace,
    at: Gva,
) -> Result<String> {
    let mut length = [0; 2];
    space.read(memory, at, &mut length)?;
    let buffer = Gva(space.read_u64(memory, at + BUFFER_OFFSET)?);
    let mut bytes = vec![0; usize::from(u16::from_le_bytes(length) & !1)];
    space.read(memory, buffer, &mut bytes)?;
    let (text, _) = encoding_rs::UTF_16LE.decode_without_bom_handling(&bytes);
    Ok(printable(text.as_bytes()))
}

/// The last part of a path.
pub(super) fn file_name(path: &str) -> &str {
    path.rsplit('\\').next().unwrap_or(path)
}
