//! How many samples to order, and when to stop.

use hbp_workload::Workload;
use hbp_workload::mailbox::CAPACITY;

/// A workload whose samples cost more than this many ticks gets fewer, in proportion.
const SLOW_SAMPLE: u64 = 500_000;
/// So do those that sleep between samples.
const SLEEPY_DIVISOR: usize = 200;
/// Two of each way in which `robustness` disturbs its page.
const FEWEST_VARIED: usize = 6;
/// Short orders keep progress fresh, and lose little to an interruption.
const ORDERS_PER_SECOND: u64 = 4;

/// The course of one series.
pub(super) struct Pace {
    fewest: usize,
    most: usize,
    /// Ticks for the whole series, and for one order.
    budget: u64,
    order_budget: u64,
    taken: usize,
    spent: u64,
}

impl Pace {
    pub(super) fn new(workload: Workload, samples: usize, ticks_per_second: u64) -> Self {
        let sleeps = matches!(workload, Workload::Idle | Workload::Light);
        let varies = sleeps || workload == Workload::Robustness;
        Self {
            fewest: if varies {
                FEWEST_VARIED.min(samples)
            } else {
                1
            },
            most: if sleeps {
                samples / SLEEPY_DIVISOR
            } else {
                samples
            },
            budget: SLOW_SAMPLE.saturating_mul(samples as u64),
            order_budget: ticks_per_second / ORDERS_PER_SECOND,
            taken: 0,
            spent: 0,
        }
    }

    pub(super) fn record(&mut self, ticks: &[u64]) {
        self.taken += ticks.len();
        self.spent = ticks
            .iter()
            .fold(self.spent, |sum, &sample| sum.saturating_add(sample));
    }

    /// How many samples the series will have, if the rest cost what these did.
    pub(super) fn goal(&self) -> usize {
        let left = self.budget.saturating_sub(self.spent);
        self.taken
            .saturating_add(self.affordable(left))
            .min(self.most)
            .max(self.fewest)
    }

    /// The size of the next order, or `None` at the end. The first sample sizes the others.
    pub(super) fn next_order(&self) -> Option<usize> {
        let left = self
            .goal()
            .checked_sub(self.taken)
            .filter(|&left| left > 0)?;
        let size = if self.taken == 0 {
            1
        } else {
            self.affordable(self.order_budget)
        };
        Some(size.clamp(1, CAPACITY).min(left))
    }

    fn affordable(&self, ticks: u64) -> usize {
        let each = self.spent.checked_div(self.taken as u64).unwrap_or(0);
        (ticks / each.max(1)) as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn samples_taken(workload: Workload, wanted: usize, each: u64) -> usize {
        let mut pace = Pace::new(workload, wanted, 3_000_000_000);
        while let Some(count) = pace.next_order() {
            assert!(count <= CAPACITY);
            pace.record(&vec![each; count]);
        }
        pace.taken
    }

    #[test]
    fn slow_workloads_get_fewer_samples_but_never_none() {
        assert_eq!(samples_taken(Workload::Timer, 200_000, 0), 200_000);
        assert_eq!(samples_taken(Workload::ExecBp, 200_000, 250_000), 200_000);
        assert_eq!(samples_taken(Workload::ReadPage, 200_000, 250_000_000), 400);
        assert_eq!(samples_taken(Workload::Idle, 200_000, 100), 1000);
        assert_eq!(samples_taken(Workload::ReadPage, 30, u64::MAX), 1);
        assert_eq!(samples_taken(Workload::Robustness, 30, u64::MAX), 6);
    }
}
