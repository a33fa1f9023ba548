//! What a handler that awaits sees.

use std::sync::Arc;

use hbp_core::{Error, ErrorKind, Result};

use crate::Hit;
use crate::dispatcher::{Command, Link, Ticket};

/// A vCPU that waits for an [`on_hit_async`](crate::Builder::on_hit_async) handler, until that
/// handler's future ends.
pub struct AsyncHit {
    pub(crate) link: Arc<Link>,
    pub(crate) ticket: Ticket,
}

impl AsyncHit {
    /// Runs `work` on the hit, on hbp's own thread. Fails once the vCPU has run on.
    pub async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Hit<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let visit = self.link.request(|done| {
            let visitor = move |hit: &mut Hit<'_>| drop(done.send(work(hit)));
            Command::Visit(self.ticket, Box::new(visitor))
        });
        visit.await.map_err(|_| {
            Error::new(
                ErrorKind::Handler,
                "the vCPU no longer waits for this handler",
            )
            .cure("finish with a hit before the handler's future ends, and within the deadline")
        })?
    }
}
