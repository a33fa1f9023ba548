//! The user's side of one breakpoint: its handlers, its queue and its limits.

use std::pin::Pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hbp_core::Result;

use crate::engine::Request;
use crate::queue::Outlet;
use crate::{AsyncHit, Hit, Recorded};

pub(crate) type SyncHandler = Box<dyn FnMut(&mut Hit<'_>) -> Result<()> + Send>;
pub(crate) type RecordSink = Box<dyn Fn(Recorded) + Send>;
pub(crate) type Pending = Pin<Box<dyn Future<Output = Result<()>> + Send>>;

pub(crate) enum Handler {
    Sync(SyncHandler),
    Async(Box<dyn FnMut(AsyncHit) -> Pending + Send>),
}

pub(crate) struct Sensor {
    pub request: Arc<Request>,
    pub handler: Handler,
    pub on_return: Option<SyncHandler>,
    pub outlet: Arc<dyn Outlet>,
    /// Puts the hypervisor's records into the same queue.
    pub records: Option<RecordSink>,
    pub lossless: bool,
    rate: Option<Rate>,
}

struct Rate {
    limit: u32,
    second_began: Instant,
    hits: u32,
}

impl Sensor {
    pub(crate) fn new(request: Request, handler: Handler, outlet: Arc<dyn Outlet>) -> Self {
        Self {
            request: Arc::new(request),
            handler,
            on_return: None,
            outlet,
            records: None,
            lossless: false,
            rate: None,
        }
    }

    pub(crate) fn limit_rate(&mut self, limit: Option<u32>) {
        self.rate = limit.map(|limit| Rate {
            limit,
            second_began: Instant::now(),
            hits: 0,
        });
    }

    /// Counts a hit, and says whether it is one too many.
    #[inline]
    pub(super) fn overheats(&mut self) -> bool {
        let Some(rate) = &mut self.rate else {
            return false;
        };
        let now = Instant::now();
        if rate.hits == 0 || now - rate.second_began >= Duration::from_secs(1) {
            (rate.second_began, rate.hits) = (now, 0);
        }
        rate.hits = rate.hits.saturating_add(1);
        rate.hits > rate.limit
    }
}
