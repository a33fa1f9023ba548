use hbp::{Binding, Guest};

use crate::processes::{Subject, in_file, taken};

/// While the subject sleeps in `read`, its child's reads and writes disarm the vCPU. The subject
/// resumes in the kernel, and has to trip a wire before it comes to the return.
pub(super) async fn a_blocking_call_returns_under_tripwire(hbp: &Guest) {
    let mut subject = Subject::start();
    let before = hbp.stats().await;
    let reads = hbp.breakpoint("vfs_read").pid(subject.pid).returns();
    let reads = reads.binding(Binding::Tripwire).capture_some(|hit| {
        Ok((hit.arg(2) == 7).then(|| (hit.call().unwrap(), hit.return_value())))
    });
    let mut reads = reads.await.unwrap();
    subject.ask("converse 10");

    let reads = taken(&mut reads);
    assert_eq!(reads.len(), 20, "{reads:?}");
    for pair in reads.chunks(2) {
        assert_eq!(pair, [(pair[0].0, None), (pair[0].0, Some(7))]);
    }
    let after = hbp.stats().await;
    assert!(after.wires_tripped - before.wires_tripped >= 10);
    assert!(after.foreign_hits - before.foreign_hits >= 10);
    subject.exit(0);
}

pub(super) async fn they_match_through_recursion_longjmp_and_fork(hbp: &Guest) {
    let mut subject = Subject::start();
    let calls = hbp.breakpoint(in_file("subject_recurse"));
    let calls = calls
        .and(in_file("subject_leap"))
        .and(in_file("subject_fork"));
    let calls = calls.pid(subject.pid).follow().returns().capture(|hit| {
        let call = hit.call().unwrap();
        Ok((call, hit.return_value().map(|value| value as u32)))
    });
    let mut calls = calls.await.unwrap();

    subject.ask("recurse 2");
    let seen = taken(&mut calls);
    let n = seen[0].0;
    let entries = [(n, None), (n + 1, None), (n + 2, None)];
    let returns = [(n + 2, Some(0)), (n + 1, Some(1)), (n, Some(2))];
    assert_eq!(seen, [entries, returns].concat());

    for command in ["leap 1", "leap 0", "leap 1"] {
        subject.ask(command);
    }
    let unwound_and_not = [
        (n + 3, None),
        (n + 4, None),
        (n + 4, Some(0)),
        (n + 5, None),
    ];
    assert_eq!(taken(&mut calls), unwound_and_not);

    subject.ask("child 0");
    let mut forks = taken(&mut calls);
    forks.sort_unstable();
    assert_eq!(forks[..2], [(n + 6, None), (n + 6, Some(0))]);
    assert!(matches!(forks[2..], [(call, Some(child))] if call == n + 6 && child > subject.pid));
    subject.exit(0);
}

pub(super) async fn a_forged_one_is_not_trapped_in_the_kernel(hbp: &Guest) {
    let mut subject = Subject::start();
    let callers = hbp.breakpoint("vfs_read").pid(subject.pid);
    let callers = callers.capture(|hit| hit.read_u64(hit.registers().rsp));
    let mut callers = callers.await.unwrap();
    subject.ask("tick 0");
    subject.ask("tick 0");
    let after_a_kernel_call = taken(&mut callers)[0];
    callers.remove().await;

    let calls = hbp.breakpoint(in_file("subject_forged")).pid(subject.pid);
    let mut calls = calls.returns().capture(|hit| Ok(hit.call())).await.unwrap();
    subject.ask(&format!("forge {after_a_kernel_call}"));
    assert_eq!(taken(&mut calls), [None]);
    subject.exit(0);
}
