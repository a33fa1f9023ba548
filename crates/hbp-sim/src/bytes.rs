//! Writing the little-endian tables of kernels and their files.

/// Appends `bytes` at the next multiple of `alignment`, and returns where that is.
pub(crate) fn append(to: &mut Vec<u8>, alignment: usize, bytes: &[u8]) -> u64 {
    let at = to.len().next_multiple_of(alignment);
    to.resize(at, 0);
    to.extend_from_slice(bytes);
    at as u64
}

pub(crate) fn words(values: impl IntoIterator<Item = u32>) -> Vec<u8> {
    values.into_iter().flat_map(u32::to_le_bytes).collect()
}

pub(crate) fn quads(values: impl IntoIterator<Item = u64>) -> Vec<u8> {
    values.into_iter().flat_map(u64::to_le_bytes).collect()
}
