//! Signals, in a process of their own.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::time::Duration;
use std::{env, thread};

use hbp::{End, OnSignal};
use hbp_sim::Machine;
use signal_hook::consts::SIGTERM;
use signal_hook::low_level::raise;

use super::{physical, quick_attach};
use crate::DOUBLE;

const CHILD: &str = "HBP_TEST_CHILD";
const LEFT: &str = "the guest is as it was found";

#[tokio::test]
async fn a_signal_that_only_detaches_lets_the_next_one_end_the_process() {
    if env::var_os(CHILD).is_none() {
        let child = Command::new(env::current_exe().unwrap())
            .args([
                "--exact",
                "--nocapture",
                "safety::signals::a_signal_that_only_detaches_lets_the_next_one_end_the_process",
            ])
            .env(CHILD, "1")
            .output()
            .unwrap();
        assert!(
            String::from_utf8_lossy(&child.stdout).contains(LEFT),
            "{child:?}"
        );
        return assert_eq!(child.status.signal(), Some(SIGTERM));
    }
    let machine = Machine::new();
    let site = physical(&machine, machine.add(&DOUBLE).unwrap());
    let guest = quick_attach(&machine)
        .on_signal(OnSignal::Detach)
        .await
        .unwrap();
    let mut hits = guest.breakpoint(site).capture(|_| Ok(())).await.unwrap();
    raise(SIGTERM).unwrap();
    assert_eq!(
        (hits.next().await, hits.ended()),
        (None, Some(End::Detached))
    );
    assert_eq!(machine.snapshot().leftovers(), [""; 0]);
    println!("{LEFT}");
    raise(SIGTERM).unwrap();
    thread::sleep(Duration::from_secs(20));
}
