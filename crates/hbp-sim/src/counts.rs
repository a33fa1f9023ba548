//! What has happened on a machine so far.

use std::collections::BTreeMap;

/// Running totals, over all connections and boots.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// Breakpoint events.
    pub breakpoints: u64,
    /// Violation events.
    pub violations: u64,
    /// Events that ended a step.
    pub steps: u64,
    /// CR3 events.
    pub root_switches: u64,
    /// Instructions that vCPUs began, retries included.
    pub instructions: u64,
    /// Transport calls that can fail, reads and writes of memory included.
    pub calls: u64,
    pub(crate) by_name: BTreeMap<&'static str, u64>,
}

impl Counts {
    /// Events of all kinds, which is the number of round trips.
    pub fn events(&self) -> u64 {
        self.breakpoints + self.violations + self.steps + self.root_switches
    }

    /// Calls of the transport's method of this name, such as `"set_rights"`.
    pub fn calls_to(&self, method: &str) -> u64 {
        self.by_name.get(method).copied().unwrap_or(0)
    }
}
