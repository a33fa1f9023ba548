//! Guest physical memory, reached only by copying.

use crate::{AddressSpace, Gpa, Gva, Result, Walk};

/// Guest physical memory. It can change at any moment, so it is copied and never borrowed.
pub trait GuestMemory {
    /// Copies out `buffer.len()` bytes, which may cross frames. An aligned read of 2, 4 or 8 bytes
    /// is one access. What is not RAM fails with [`Unreadable`](crate::ErrorKind::Unreadable).
    fn read(&mut self, at: Gpa, buffer: &mut [u8]) -> Result<()>;

    /// Copies `bytes` in, whatever the frames' rights. An aligned write of 2, 4 or 8 bytes is one
    /// access.
    fn write(&mut self, at: Gpa, bytes: &[u8]) -> Result<()>;

    /// Reads a little-endian 64-bit value.
    #[inline(always)]
    fn read_u64(&mut self, at: Gpa) -> Result<u64> {
        let mut bytes = [0; 8];
        self.read(at, &mut bytes)?;
        Ok(u64::from_le_bytes(bytes))
    }

    /// Translates `address`. A cache of translations overrides this.
    fn walk(&mut self, space: AddressSpace, address: Gva) -> Result<Walk> {
        space.walk_uncached(self, address)
    }
}

/// How often a cache had the answer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CacheCounts {
    /// Look-ups that it answered.
    pub hits: u64,
    /// Look-ups that it could not answer.
    pub misses: u64,
}

impl CacheCounts {
    /// The share of look-ups answered, from 0 to 1, if there were any.
    pub fn hit_rate(self) -> Option<f64> {
        let all = self.hits + self.misses;
        (all > 0).then(|| self.hits as f64 / all as f64)
    }
}
