//! Bounded walks of the kernel's circular lists.

use hbp_core::{AddressSpace, Error, ErrorKind, GuestMemory, Gva, Result};
use rustc_hash::FxHashSet;

/// The most records that one question may visit, over all its lists and trees.
const RECORD_LIMIT: usize = 1 << 17;

/// The records that one question has visited.
#[derive(Default)]
pub(super) struct Visited(FxHashSet<Gva>);

/// A place in a list of `LIST_ENTRY`.
pub(super) struct List {
    space: AddressSpace,
    what: &'static str,
    head: Gva,
    at: Gva,
    links: u64,
}

impl Visited {
    /// Fails unless `record` is new, in the kernel, and within the limit.
    pub(super) fn enter(&mut self, record: Gva, what: &str) -> Result<()> {
        let fault = if !record.is_kernel() {
            "leads out of the kernel".to_owned()
        } else if !self.0.insert(record) {
            "runs in a loop".to_owned()
        } else if self.0.len() > RECORD_LIMIT {
            format!("has more than {RECORD_LIMIT} entries")
        } else {
            return Ok(());
        };
        let cause = format!("the guest's list of {what} {fault}");
        Err(Error::new(ErrorKind::BadGuestData, cause).cure("try again with the guest paused"))
    }
}

impl List {
    /// The list of `what` at `head`, whose records keep their links at the offset `links`.
    pub(super) fn new(space: AddressSpace, what: &'static str, head: Gva, links: u64) -> Self {
        Self {
            space,
            what,
            head,
            at: head,
            links,
        }
    }

    pub(super) fn next(
        &mut self,
        memory: &mut dyn GuestMemory,
        visited: &mut Visited,
    ) -> Result<Option<Gva>> {
        self.at = Gva(self.space.read_u64(memory, self.at)?);
        if self.at == self.head {
            return Ok(None);
        }
        visited.enter(self.at, self.what)?;
        Ok(Some(self.at - self.links))
    }
}
