//! The time-stamp counter.

use std::arch::asm;
use std::time::{Duration, Instant};

/// Reads the counter. Neither the CPU nor the compiler moves other work across this.
#[inline(always)]
fn now() -> u64 {
    let (low, high): (u32, u32);
    // SAFETY: every x86-64 CPU has these instructions, and they change only the two outputs.
    unsafe { asm!("lfence", "rdtsc", "lfence", out("eax") low, out("edx") high, options(nostack)) };
    u64::from(high) << 32 | u64::from(low)
}

/// The ticks that `work` takes, and its result.
#[inline(always)]
pub(crate) fn time<T>(work: impl FnOnce() -> T) -> (u64, T) {
    let start = now();
    let result = work();
    (now().saturating_sub(start), result)
}

/// The counter's rate by the system's clock: the median of three, in case one was preempted.
pub(crate) fn ticks_per_second() -> u64 {
    let mut rates = [(); 3].map(|()| {
        let start = Instant::now();
        let (ticks, ()) = time(|| std::thread::sleep(Duration::from_millis(50)));
        (ticks as f64 / start.elapsed().as_secs_f64()) as u64
    });
    rates.sort_unstable();
    rates[1]
}
