//! vCPUs that really run at the same time as the monitor.

use std::time::Duration;

use hbp_core::{Action, EventKind, Transport};

use crate::support::*;
use crate::tiny::{self, SITE};

#[test]
#[ignore = "needs the lab"]
fn two_vcpus_hit_exactly_as_often_as_they_call() {
    let (_guest, mut xen) = monitored(2);
    let (armed, clean) = plant_in_shadow(&mut xen);
    for spin in [Duration::ZERO, Duration::from_micros(200)] {
        xen.set_spin(spin);
        tiny::order(&mut xen, SITE, 300);
        let mut hits = [0, 0];
        let (_, sum) = serve(&mut xen, 300, |_, event| {
            if event.kind == EventKind::Stepped {
                return reply(Action::Run, Some(armed));
            }
            hits[event.vcpu.index()] += 1;
            match hits[event.vcpu.index()] % 3 {
                0 => emulate_site(),
                1 => reply(Action::Step, Some(clean)),
                _ => reply(Action::FastStep { then: armed }, Some(clean)),
            }
        });
        assert!(hits[0] > 0 && hits[1] > 0);
        assert_eq!((hits[0] + hits[1], sum), (300, 1500));
    }
    stop(&mut xen);
}
