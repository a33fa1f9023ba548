//! vCPUs that wait for an async handler or for room in a lossless queue, while the others go on.

use std::thread;
use std::time::{Duration, Instant};

use hbp_core::{Error, ErrorKind, Result};
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;
use tokio::task::AbortHandle;

use super::deliver::confiscated;
use super::sensor::Pending;
use super::{Command, Dispatcher, Visitor, contain, panicked};
use crate::Hit;
use crate::engine::Engine;
use crate::hit::Stop;

/// Names one call of an async handler.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Ticket(u64);

impl Ticket {
    pub(super) fn advance(&mut self) -> Self {
        self.0 += 1;
        *self
    }
}

pub(super) struct Parked {
    stop: Box<Stop>,
    wait: Wait,
}

pub(super) enum Wait {
    Handler {
        ticket: Ticket,
        until: Instant,
        task: AbortHandle,
    },
    Room,
    Nothing,
}

impl Drop for Wait {
    fn drop(&mut self) {
        if let Self::Handler { task, .. } = self {
            task.abort();
        }
    }
}

/// Async handlers have a thread of their own, so one that blocks stalls no other vCPU.
pub(super) struct Runtime {
    handle: Handle,
    _stops_when_dropped: oneshot::Sender<()>,
}

impl Runtime {
    fn start() -> Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let (handle, (stop, stopped)) = (runtime.handle().clone(), oneshot::channel());
        thread::Builder::new()
            .name("hbp-handlers".into())
            .spawn(move || runtime.block_on(stopped))?;
        Ok(Self {
            handle,
            _stops_when_dropped: stop,
        })
    }
}

impl Dispatcher {
    pub(super) fn park(&mut self, stop: Box<Stop>, wait: Wait) {
        self.parked.push(Parked { stop, wait });
    }

    pub(super) fn spawn(&mut self, ticket: Ticket, stop: Box<Stop>, future: Pending) -> Result<()> {
        let runtime = match &mut self.runtime {
            Some(runtime) => runtime,
            none => none.insert(Runtime::start()?),
        };
        let (link, running) = (self.link.clone(), runtime.handle.spawn(future));
        let task = running.abort_handle();
        runtime.handle.spawn(async move {
            let outcome = match running.await.map_err(|failed| failed.try_into_panic()) {
                Ok(outcome) => outcome,
                Err(Ok(panic)) => Err(panicked(panic).context("an async handler")),
                Err(Err(_cancelled)) => return,
            };
            link.send(Command::Finished(ticket, outcome));
        });
        let until = Instant::now() + self.settings.deadline;
        self.park(
            stop,
            Wait::Handler {
                ticket,
                until,
                task,
            },
        );
        Ok(())
    }

    fn position(&self, wanted: Ticket) -> Option<usize> {
        self.parked.iter().position(
            |parked| matches!(parked.wait, Wait::Handler { ticket, .. } if ticket == wanted),
        )
    }

    pub(super) fn visit(&mut self, ticket: Ticket, visitor: Visitor) -> Result<()> {
        let Some(index) = self.position(ticket) else {
            return Ok(());
        };
        let (link, stop) = (&*self.link, &mut *self.parked[index].stop);
        link.with_engine(|engine| {
            engine.refresh();
            Ok(())
        })?;
        let visited = link
            .turn
            .take(|| contain(|| visitor(&mut Hit { link, stop })));
        if let Err(panic) = visited.ok_or_else(confiscated)? {
            let error = self.parked[index].stop.blame(panic);
            self.handler_finished(ticket, Err(error));
        }
        Ok(())
    }

    pub(super) fn handler_finished(&mut self, ticket: Ticket, outcome: Result<()>) {
        let Some(index) = self.position(ticket) else {
            return;
        };
        let Parked { stop, wait } = &mut self.parked[index];
        *wait = Wait::Nothing;
        if let (Err(error), Some(sensor)) = (outcome, self.sensors.get(&stop.notice.probe)) {
            sensor.outlet.fail(stop.spoil(error));
        }
    }

    /// Before hbp leaves, what finished handlers have changed or denied has to take effect.
    pub(super) fn hand_back_finished(&mut self, engine: &mut Engine) -> Result<()> {
        std::mem::take(&mut self.parked)
            .into_iter()
            .filter(|parked| !matches!(parked.wait, Wait::Handler { .. }))
            .try_for_each(|parked| self.hand_back(engine, Some(parked.stop)))
    }

    /// Lets those vCPUs go on that have waited enough. Returns how long the others may wait.
    pub(super) fn release_parked(&mut self, engine: &mut Engine) -> Result<Option<Duration>> {
        let (now, mut timeout) = (Instant::now(), None::<Duration>);
        for mut parked in std::mem::take(&mut self.parked) {
            let sensor = self.sensors.get(&parked.stop.notice.probe);
            let waits =
                match (&parked.wait, sensor) {
                    (Wait::Room, Some(sensor)) => sensor.outlet.holds_back(),
                    (&Wait::Handler { until, .. }, Some(_)) if until > now => {
                        timeout =
                            Some(timeout.map_or(until - now, |shortest| shortest.min(until - now)));
                        true
                    }
                    (Wait::Handler { .. }, Some(sensor)) => {
                        let late = Error::new(
                            ErrorKind::Handler,
                            format!("missed its deadline of {:?}", self.settings.deadline),
                        );
                        sensor.outlet.fail(parked.stop.blame(
                            late.cure("do slow work after the hit, or set a longer deadline"),
                        ));
                        false
                    }
                    // Its breakpoint was removed while it was halfway.
                    (Wait::Handler { .. }, None) => {
                        parked.stop.changed = false;
                        false
                    }
                    _ => false,
                };
            match waits {
                true => self.parked.push(parked),
                false => self.hand_back(engine, Some(parked.stop))?,
            }
        }
        Ok(timeout)
    }
}
