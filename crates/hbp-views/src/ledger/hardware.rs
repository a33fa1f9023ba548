//! Claims on the hypervisor's own breakpoints. They end with the monitoring, so the journal has none.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use hbp_core::{Error, ErrorKind, Gpa, Gva, Result};

use super::Ledger;

/// QEMU searches a list of them at every hit.
const MAX_INT3S: usize = 4096;

#[derive(Default)]
pub(super) struct Breakpoints {
    claims: BTreeMap<Gva, Claims>,
    pub changed: bool,
}

#[derive(Default)]
struct Claims {
    hidden: u32,
    /// How many would accept an int3, and where that goes.
    visible: u32,
    at: Gpa,
}

impl Ledger {
    /// Claims a breakpoint at `address`, unless all are taken. An int3 at `int3` will do, if that is given.
    pub fn file_breakpoint(&mut self, address: Gva, int3: Option<Gpa>) -> Result<()> {
        let known = self.breakpoints.claims.get(&address);
        let is_full = match int3 {
            Some(_) => known.is_none() && self.breakpoints.claims.len() >= MAX_INT3S,
            None => known.is_none_or(|it| it.hidden == 0) && self.free_breakpoints() == 0,
        };
        if is_full {
            return Err(self.too_many_breakpoints(int3.is_some()));
        }
        let claims = self.breakpoints.claims.entry(address).or_default();
        match int3 {
            Some(at) => (claims.visible, claims.at) = (claims.visible + 1, at),
            None => claims.hidden += 1,
        }
        self.breakpoints.changed = true;
        Ok(())
    }

    /// Takes back a claim that was filed, with or without an `int3`.
    pub fn withdraw_breakpoint(&mut self, address: Gva, int3: bool) {
        if let Entry::Occupied(mut entry) = self.breakpoints.claims.entry(address) {
            let claims = entry.get_mut();
            *(if int3 {
                &mut claims.visible
            } else {
                &mut claims.hidden
            }) -= 1;
            if claims.hidden + claims.visible == 0 {
                entry.remove();
            }
            self.breakpoints.changed = true;
        }
    }

    /// How many more addresses can have a hidden breakpoint.
    pub fn free_breakpoints(&self) -> usize {
        let taken = self.breakpoints.claims.values().filter(|it| it.hidden > 0);
        self.capabilities
            .hardware
            .map_or(0, |it| it.count.saturating_sub(taken.count()))
    }

    /// Whether the breakpoint at `address` is in a debug register.
    pub fn is_in_debug_register(&self, address: Gva) -> bool {
        self.capabilities.uses_debug_registers()
            && self
                .breakpoints
                .claims
                .get(&address)
                .is_some_and(|it| it.hidden > 0)
    }

    /// See [`HardwareBreakpoints::has_moved`](hbp_core::HardwareBreakpoints::has_moved).
    pub fn has_moved(&mut self) -> Result<bool> {
        (self.transport.hardware_breakpoints()).map_or(Ok(false), |part| part.has_moved())
    }

    /// See [`HardwareBreakpoints::is_contended`](hbp_core::HardwareBreakpoints::is_contended).
    pub fn is_contended(&mut self) -> bool {
        (self.transport.hardware_breakpoints()).is_some_and(|part| part.is_contended())
    }

    /// The refusal of one breakpoint too many.
    pub fn too_many_breakpoints(&self, int3: bool) -> Error {
        if int3 || !self.capabilities.uses_debug_registers() {
            return Error::new(
                ErrorKind::Unsupported,
                format!("QEMU is given at most {MAX_INT3S} breakpoints"),
            )
            .cure("trace fewer functions");
        }
        let cause = "it needs more than KVM's four debug registers: each target takes one, and so do returns, \
            a process, its children and each of hbp's hooks for modules and libraries";
        Error::new(ErrorKind::Unsupported, cause).cure(
            "trace less; or use `--hiding none`, which puts int3s that the guest can read in the text of a Linux kernel without KPTI",
        )
    }

    pub(super) fn commit_breakpoints(&mut self) -> Result<()> {
        let claims = self.breakpoints.claims.iter();
        let wanted = claims.map(|(&address, it)| (address, (it.hidden == 0).then_some(it.at)));
        (self.transport.require_hardware_breakpoints()?).set_breakpoints(&wanted.collect())?;
        self.breakpoints.changed = false;
        Ok(())
    }
}
