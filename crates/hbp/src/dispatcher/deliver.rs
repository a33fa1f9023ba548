//! Giving a notice to its handler, and the handler's changes to the engine.

use hbp_core::{Error, ErrorKind, Result};

use super::parked::Wait;
use super::{Dispatcher, Handler, contain};
use crate::engine::{Engine, Notice, Occasion};
use crate::hit::Stop;
use crate::{AsyncHit, End, Hit};

impl Dispatcher {
    #[inline]
    pub(super) fn stop_for(&mut self, engine: &Engine, notice: Notice) -> Box<Stop> {
        let (registers, convention) = (engine.registers(notice.vcpu), engine.convention());
        let Some(mut stop) = self.spare.take() else {
            return Box::new(Stop {
                registers: registers.clone(),
                convention,
                notice,
                changed: false,
                denied: false,
            });
        };
        stop.registers.clone_from(registers);
        (stop.notice, stop.convention) = (notice, convention);
        (stop.changed, stop.denied) = (false, false);
        stop
    }

    /// Returns the stop if its vCPU can go on at once.
    #[inline]
    pub(super) fn deliver(&mut self, mut stop: Box<Stop>) -> Result<Option<Box<Stop>>> {
        let probe = stop.notice.probe;
        let Some(sensor) = self.sensors.get_mut(&probe) else {
            return Ok(Some(stop));
        };
        if sensor.overheats() {
            self.link
                .with_engine(|engine| engine.end(probe, End::TooHot))?;
            return Ok(Some(stop));
        }
        let returning = matches!(stop.notice.occasion, Occasion::Return { .. });
        let link = &*self.link;
        let outcome = match (
            sensor.on_return.as_mut().filter(|_| returning),
            &mut sensor.handler,
        ) {
            (Some(handler), _) | (None, Handler::Sync(handler)) => link.turn.take(|| {
                contain(|| {
                    handler(&mut Hit {
                        link,
                        stop: &mut stop,
                    })
                })
            }),
            (None, Handler::Async(handler)) => {
                let ticket = self.last_ticket.advance();
                let hit = AsyncHit {
                    link: self.link.clone(),
                    ticket,
                };
                match link.turn.take(|| contain(|| handler(hit))) {
                    Some(Ok(future)) => return self.spawn(ticket, stop, future).map(|()| None),
                    failed => failed.map(|begun| begun.map(|_| Ok(()))),
                }
            }
        };
        match outcome.ok_or_else(confiscated)? {
            Ok(Ok(())) => {}
            Ok(Err(error)) => sensor.outlet.fail(stop.spoil(error)),
            Err(panic) => sensor.outlet.fail(stop.blame(panic)),
        }
        if sensor.lossless && sensor.outlet.holds_back() {
            self.park(stop, Wait::Room);
            return Ok(None);
        }
        Ok(Some(stop))
    }

    #[inline]
    pub(super) fn hand_back(&mut self, engine: &mut Engine, stop: Option<Box<Stop>>) -> Result<()> {
        let Some(stop) = stop else {
            return Ok(());
        };
        let vcpu = stop.notice.vcpu;
        if stop.changed {
            engine.set_registers(vcpu, &stop.registers);
        }
        if let (true, Occasion::Access(access)) = (stop.denied, &stop.notice.occasion) {
            engine.deny(vcpu, access)?;
        }
        engine.resume(vcpu);
        self.spare = Some(stop);
        Ok(())
    }
}

impl Stop {
    /// A handler that fails may have left the registers half changed.
    pub(super) fn spoil(&mut self, error: Error) -> Error {
        self.changed = false;
        error
    }

    pub(super) fn blame(&mut self, fault: Error) -> Error {
        let error = fault.context(format_args!("the handler of {}", self.notice.target));
        tracing::warn!(%error);
        self.spoil(error)
    }
}

pub(super) fn confiscated() -> Error {
    Error::new(ErrorKind::Handler, "the watchdog has taken the guest away")
}
