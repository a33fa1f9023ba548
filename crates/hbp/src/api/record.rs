//! Filling in a [`Recorded`] from a vCPU that waits.

use std::sync::Arc;
use std::time::SystemTime;

use hbp_core::Registers;
use rustc_hash::FxHashMap;

use super::{Evaluator, Hit};
use crate::types::record::{Extent, MAX_BYTES};
use crate::types::{Contents, Fields, Layout, Recorded};

/// The handler for the hits that the hypervisor does not record.
pub(super) fn capturer(
    fields: Fields,
    mut values: Vec<Evaluator>,
) -> impl FnMut(&mut Hit<'_>) -> Recorded + Send {
    let mut layouts = FxHashMap::<Arc<str>, Layout>::default();
    move |hit| {
        let layout = || {
            Layout::new(
                &fields,
                hit.kernel().ok().as_ref().map(|kernel| &*kernel.0),
                hit.target(),
            )
        };
        let mut recorded = layouts
            .entry(hit.state.event.target.clone())
            .or_insert_with(layout)
            .capture(hit);
        recorded.0.values = values.iter_mut().map(|it| it.evaluate(hit)).collect();
        recorded
    }
}

impl Layout {
    fn capture(&self, hit: &Hit<'_>) -> Recorded {
        let behind = |argument, extent| match extent {
            Extent::String => hit.read_until_nul(hit.try_arg(argument)?, MAX_BYTES),
            Extent::Bytes(length) => hit.read_bytes(hit.try_arg(argument)?, length),
        };
        let (all, mut registers) = (hit.registers(), Registers::default());
        registers.copy_general(all);
        (registers.rip, registers.rflags, registers.cr3) = (all.rip, all.rflags, all.cr3);
        (registers.cpl, registers.code64) = (all.cpl, all.code64);
        Recorded(Box::new(Contents {
            vcpu: hit.vcpu(),
            target: hit.state.event.target.clone(),
            time: SystemTime::now(),
            registers,
            convention: self.convention,
            stack: self
                .stack_arguments()
                .map(|index| hit.try_arg(index))
                .collect(),
            values: Vec::new(),
            process: self.process.then(|| hit.process()),
            behind: self
                .behind
                .iter()
                .map(|&(argument, extent)| (argument, behind(argument, extent)))
                .collect(),
        }))
    }
}
