use std::fs::File;
use std::io::{BufRead, BufReader};
use std::process::Child;

use hbp_lab::Signal;
use rustix::process::{Pid, kill_process};

use crate::{Ran, hbp, run};

const TRACE: &str = "trace sim: do_sys_openat2";

fn after_its_first_record() -> Child {
    let mut child = hbp(TRACE).spawn().unwrap();
    BufReader::new(child.stdout.as_mut().unwrap())
        .read_line(&mut String::new())
        .unwrap();
    child
}

#[test]
fn a_signal_ends_it_in_good_order_however_often_it_comes() {
    for signal in [Signal::INT, Signal::TERM] {
        let child = after_its_first_record();
        (0..2).for_each(|_| kill_process(Pid::from_child(&child), signal).unwrap());
        let ran = Ran::from(child.wait_with_output().unwrap());
        assert_eq!(ran.status, Some(0));
        assert!(ran.sums_up(), "{}", ran.notes);
    }
}

#[test]
fn a_closed_pipe_is_a_stop_and_a_full_disk_a_failure() {
    let mut child = after_its_first_record();
    drop(child.stdout.take());
    assert_eq!(child.wait().unwrap().code(), Some(0));

    let full = Ran::from(
        hbp(TRACE)
            .stdout(File::create("/dev/full").unwrap())
            .output()
            .unwrap(),
    );
    assert_eq!(full.status, Some(1));
    assert!(full.notes.contains("No space left"), "{}", full.notes);
}

#[test]
fn a_duration_ends_a_run_that_waits_for_a_process() {
    let ran = run("trace sim: vfs_read --process absent --duration 100ms");
    assert_eq!(ran.status, Some(0));
    assert!(ran.out.contains("vfs_read is pending"), "{}", ran.out);
}

#[test]
fn a_breakpoint_that_is_too_hot_is_disarmed_and_says_so() {
    let ran = run("trace sim: do_sys_openat2 vfs_read --rate-limit 1 --format json");
    assert_eq!(ran.status, Some(1));
    assert!(
        ran.out
            .lines()
            .last()
            .unwrap()
            .contains(r#""reason":"too-hot""#),
        "{}",
        ran.out
    );
}
