//! A monitor that blocks on its own thread.

use std::thread;

use hbp_core::{ErrorKind, Event, VcpuId};
use hbp_sim::{Call, Machine};

use crate::rig::{FOREVER, Rig};

#[test]
fn jobs_from_other_threads_reach_a_sleeping_monitor() {
    let mut rig = Rig::of(Machine::builder().vcpus(2));
    let (machine, (code, _)) = (rig.machine.clone(), rig.add(&[0xcc, 0x89, 0xf8, 0xc3]));
    let monitor = thread::spawn(move || {
        let mut event = Event::default();
        loop {
            match rig.monitor.next_event(&mut event, None) {
                Ok(_) => rig.skip(event.clone()),
                Err(error) => return error.kind(),
            }
        }
    });
    thread::scope(|scope| {
        for vcpu in [0, 1].map(VcpuId) {
            let machine = &machine;
            scope.spawn(move || {
                (0..200).for_each(|n| {
                    assert_eq!(machine.call(Call::new(code).on(vcpu).args([n])), Ok(n))
                });
            });
        }
    });
    assert_eq!(machine.counts().breakpoints, 400);
    machine.destroy();
    assert_eq!(monitor.join().unwrap(), ErrorKind::GuestGone);
}

#[test]
fn a_waker_ends_the_wait_whether_the_guest_idles_or_spins() {
    for spins in [false, true] {
        let mut rig = Rig::new();
        if spins {
            rig.machine
                .start(Call::new(rig.add(FOREVER).0).limit(u64::MAX));
        }
        let (machine, wake) = (rig.machine.clone(), rig.monitor.waker());
        let monitor = thread::spawn(move || rig.monitor.next_event(&mut Event::default(), None));
        while machine.counts().calls_to("next_event") == 0 {
            thread::yield_now();
        }
        wake();
        assert_eq!(monitor.join().unwrap(), Ok(false));
    }
}
