//! From the records of stubs to the values that their hits would have given.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use hbp_core::{Gfn, Gpa, Result, printable};
use hbp_detour::{Buffer, Capture, Captured, Entry, Reader, Record};
use hbp_expr::program::{Input, Output};
use hbp_expr::{Expression, Program};
use hbp_os::inspect::Datum;
use hbp_os::{Os, Process};
use hbp_views::{Claim, Ledger};

use crate::engine::probes::{Probe, Probes};
use crate::engine::traps::{Trap, Traps};
use crate::engine::vm::Vm;
use crate::types::record::{Extent, MAX_BYTES};
use crate::types::{Contents, Layout, ProbeId, Recorded, TrapId};

/// The guest chooses the TSC and its rate, and must not get a time that cannot be printed.
const MAX_DISTANCE: Duration = Duration::from_secs(24 * 3600);

pub(in crate::engine) struct Records {
    start: Gpa,
    reader: Reader,
    /// By their tags.
    recorders: Vec<Recorder>,
    clock: Clock,
    values: Vec<Captured>,
}

/// What one stub records, and for whom.
pub(super) struct Recorder {
    trap: TrapId,
    entry: Entry,
    layout: Layout,
    programs: Vec<Program>,
    has_process: bool,
    pub captures: Vec<Capture>,
}

/// Turns the guest's TSC into this machine's time. All that is known of a record is that it was made
/// between two looks at the buffer, so each batch narrows the offset down.
struct Clock {
    khz: u32,
    anchor: (u64, SystemTime),
    last_look: SystemTime,
}

impl Clock {
    fn time(&self, tsc: u64) -> SystemTime {
        let ticks = tsc.wrapping_sub(self.anchor.0).cast_signed();
        let distance = Duration::from_nanos(
            ticks.unsigned_abs().saturating_mul(1_000_000) / u64::from(self.khz),
        )
        .min(MAX_DISTANCE);
        if ticks < 0 {
            self.anchor.1 - distance
        } else {
            self.anchor.1 + distance
        }
    }

    fn look(&mut self, newest: Option<u64>, began: SystemTime) {
        if let Some(tsc) = newest {
            self.anchor = (
                tsc,
                self.time(tsc).max(self.last_look).min(SystemTime::now()),
            );
        }
        self.last_look = began;
    }
}

impl Records {
    pub(super) fn new(ledger: &mut Ledger, buffer: Buffer, khz: u32) -> Self {
        let (frames, now) = (buffer.frames(), SystemTime::now());
        (frames.start.0..frames.end.0).for_each(|frame| ledger.file(Gfn(frame), Claim::Buffer));
        Self {
            start: frames.start.at(0),
            reader: Reader::new(buffer),
            recorders: Vec::new(),
            clock: Clock {
                khz,
                anchor: (0, now),
                last_look: now,
            },
            values: Vec::new(),
        }
    }

    pub(super) fn next_tag(&self) -> u32 {
        self.recorders.len() as u32
    }

    pub(super) fn add(&mut self, recorder: Recorder) {
        self.recorders.push(recorder);
    }

    pub(in crate::engine) fn drain(
        &mut self,
        vm: &mut Vm,
        traps: &Traps,
        probes: &Probes,
        each: &mut dyn FnMut(ProbeId, Recorded),
    ) -> Result<()> {
        let began = SystemTime::now();
        let mut read = |offset, bytes: &mut [u8]| vm.ledger.read_buffer(self.start + offset, bytes);
        for (offset, word) in self.reader.fetch(&mut read)? {
            vm.ledger.write_buffer(self.start + offset, word)?;
        }
        self.clock
            .look(self.reader.records().next_back().map(|it| it.tsc), began);
        for record in self.reader.records() {
            let Some((recorder, trap)) = (self.recorders.get(record.tag as usize))
                .and_then(|it| Some((it, traps.get(it.trap)?)))
            else {
                continue;
            };
            let (mut recorded, pid) = recorder.read(&record, trap, &mut self.values)?;
            // Its first try was an event, and has been counted.
            if vm.retries.take(&recorded.0.registers, || false) {
                continue;
            }
            let root = recorded.0.registers.root();
            if trap.scoped
                && !probes
                    .get(trap.probe)
                    .is_some_and(|it| it.covers(trap, pid, root))
            {
                vm.stats.foreign_hits += 1;
                continue;
            }
            recorded.0.time = self.clock.time(record.tsc);
            vm.stats.hits += 1;
            vm.stats.recorded += 1;
            each(trap.probe, recorded);
        }
        Ok(())
    }
}

impl Recorder {
    /// `None` if a record cannot hold one of the probe's values.
    pub(super) fn new(
        os: &Arc<dyn Os>,
        trap: &Trap,
        id: TrapId,
        probe: &Probe,
        entry: Entry,
    ) -> Option<Self> {
        let layout = Layout::new(probe.request.fields.as_ref()?, Some(&**os), &trap.name);
        let scope = super::plan::scope(os, &trap.name);
        let compile = |text: &Arc<str>| text.parse::<Expression>().ok()?.compile(&scope).ok();
        let programs = layout
            .values
            .iter()
            .map(compile)
            .collect::<Option<Vec<_>>>()?;
        let (has_process, mut captures) = (layout.process || trap.scoped, Vec::new());
        if has_process {
            captures.extend([Input::Pid, Input::Tid, Input::Ppid, Input::Uid].map(Capture::input));
            captures.push(Capture::name());
        }
        captures.extend(
            layout
                .stack_arguments()
                .map(Input::Argument)
                .map(Capture::input),
        );
        captures.extend(
            layout
                .behind
                .iter()
                .map(|&(argument, extent)| match extent {
                    Extent::String => Capture::string(argument, MAX_BYTES),
                    Extent::Bytes(length) => Capture::bytes(argument, length),
                }),
        );
        for program in &programs {
            captures.push(Capture::value(program)?);
        }
        Some(Self {
            trap: id,
            entry,
            layout,
            programs,
            has_process,
            captures,
        })
    }

    /// Also gives the id of the process, if that was recorded.
    fn read(
        &self,
        record: &Record<'_>,
        trap: &Trap,
        values: &mut Vec<Captured>,
    ) -> Result<(Recorded, u32)> {
        let mut registers = record.decode(&self.captures, values)?;
        registers.rip = self.entry.address.0;
        let values = &mut values.drain(..);
        let process = self.has_process.then(|| {
            let [pid, tid, ppid, uid] = [(); 4].map(|()| number(values.next()) as u32);
            Process::new(pid, tid, ppid, Some(uid), printable(&bytes(values.next())))
        });
        let pid = process.as_ref().map_or(0, |it| it.pid);
        let recorded = Recorded(Box::new(Contents {
            vcpu: record.vcpu,
            target: trap.name.clone(),
            time: SystemTime::UNIX_EPOCH,
            registers,
            convention: self.layout.convention,
            process: process.filter(|_| self.layout.process).map(Ok),
            stack: (self
                .layout
                .stack_arguments()
                .map(|_| Ok(number(values.next()))))
            .collect(),
            behind: (self
                .layout
                .behind
                .iter()
                .map(|&(argument, _)| (argument, Ok(bytes(values.next())))))
            .collect(),
            values: (self
                .programs
                .iter()
                .map(|program| Ok(datum(program, values.next()))))
            .collect(),
        }));
        Ok((recorded, pid))
    }
}

fn number(value: Option<Captured>) -> u64 {
    match value {
        Some(Captured::Number(number)) => number,
        _ => 0,
    }
}

fn bytes(value: Option<Captured>) -> Vec<u8> {
    match value {
        Some(Captured::Bytes(bytes)) => bytes,
        _ => Vec::new(),
    }
}

fn datum(program: &Program, value: Option<Captured>) -> Datum {
    match program.output() {
        Output::Number(ty) => Datum::of_number(ty, number(value)),
        Output::Text => Datum::Text(printable(&bytes(value))),
        _ => Datum::Bytes(bytes(value)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forged_tsc_gives_a_time_near_the_last_look() {
        let now = SystemTime::now();
        let clock = Clock {
            khz: 1,
            anchor: (0, now),
            last_look: now,
        };
        assert_eq!(clock.time(5), now + Duration::from_millis(5));
        assert_eq!(clock.time(1 << 63), now - MAX_DISTANCE);
    }
}
