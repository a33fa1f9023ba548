//! Registers and two pages of data between holes: all that one instruction sees.

use std::ops::Range;

use hbp_core::{Gva, Registers};
use hbp_emulate::Bus;

/// Low, so that 32-bit addresses reach it and RIP-relative ones reach nothing of the test's own.
pub(crate) const CODE: u64 = 0x4000_0000;
pub(crate) const READABLE: Range<u64> = 0x4100_0000..0x4100_2000;
pub(crate) const WRITABLE: Range<u64> = 0x4100_1000..0x4100_2000;
pub(crate) const GS_BASE: u64 = 0x12_3458;

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Data(pub(crate) [u8; 0x2000]);

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct World {
    pub(crate) registers: Registers,
    pub(crate) data: Data,
}

/// Where an access lies in the data, if all of it is within `allowed`.
pub(crate) fn place(at: Gva, size: usize, allowed: Range<u64>) -> Option<Range<usize>> {
    let start = at.0.checked_sub(READABLE.start)? as usize;
    (allowed.contains(&at.0) && at.0 + size as u64 <= allowed.end).then(|| start..start + size)
}

impl Bus for Data {
    fn load(&mut self, at: Gva, into: &mut [u8]) -> bool {
        place(at, into.len(), READABLE)
            .map(|range| into.copy_from_slice(&self.0[range]))
            .is_some()
    }

    fn store(&mut self, at: Gva, bytes: &[u8]) -> bool {
        place(at, bytes.len(), WRITABLE)
            .map(|range| self.0[range].copy_from_slice(bytes))
            .is_some()
    }
}
