//! Somebody else pauses and resumes the guest. It runs on, and every hit is reported once.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use hbp_lab::{Process, Qemu, Signal};
use serde_json::{Value, json};

use super::{armed, interrupt, is_kvm, is_unharmed, start_of_getppid};

#[track_caller]
fn has_not_panicked(qemu: &Qemu) {
    let console = qemu.console();
    assert!(!console.contains("Kernel panic"), "{console}");
}

fn known_opens(records: &[Value]) -> usize {
    let is_known = |it: &&Value| it["params"]["filename"] == "/known";
    records.iter().filter(is_known).count()
}

pub(super) fn a_pause_by_somebody_else(qemu: &Qemu) {
    let status = || qemu.qmp("query-status", json!({}))["status"].clone();
    let trace = armed(qemu, "trace", "do_sys_openat2");
    qemu.qmp("stop", json!({}));
    thread::sleep(Duration::from_millis(500));
    assert_eq!(status(), "paused");
    qemu.qmp("cont", json!({}));

    // Now they come between hits and during them.
    let mut opens =
        qemu.spawn("taskset 1 opens /known 60 & taskset 2 opens /known 60; wait; echo done");
    opens = opens.within(Duration::from_millis(20));
    while opens.try_read_line().ok().is_none_or(|line| line != "done") {
        qemu.qmp("stop", json!({}));
        qemu.qmp("cont", json!({}));
        has_not_panicked(qemu);
    }

    // A guest that hbp leaves while it is paused stays so.
    qemu.sh(":");
    qemu.qmp("stop", json!({}));
    let all = interrupt(trace);
    assert_eq!(known_opens(&all), 120);
    assert_eq!(status(), "paused");
    qemu.qmp("cont", json!({}));
    is_unharmed(qemu);
}

/// The vCPU has a timer interrupt due by then, and so leaves its breakpoint for the handler.
#[tokio::main(flavor = "current_thread")]
pub(super) async fn a_resume_by_somebody_else_during_a_hit(qemu: &Qemu) {
    const SAVED_RDI: u64 = 112;
    let guest = hbp::attach(qemu.name()).await.unwrap();
    let mut hits = guest.breakpoint("__x64_sys_getpgid").hold().await.unwrap();
    let (caller, mut numbers) = (qemu.spawn("caller race 10"), Vec::new());
    for _ in 0..20 {
        let held = hits.next().await.unwrap().unwrap();
        numbers.push(
            held.with(|hit| hit.read_u64(hit.arg(0) + SAVED_RDI))
                .await
                .unwrap(),
        );
        for _ in 0..4 {
            qemu.qmp("cont", json!({}));
            thread::sleep(Duration::from_millis(5));
        }
    }
    numbers.sort_unstable();
    assert_eq!(numbers, Vec::from_iter(10_000_000..10_000_020));
    caller.wait().into_text().unwrap();
    guest.detach().await.unwrap();
    is_unharmed(qemu);
}

/// strace delays each of hbp's messages, so that resumes come between its last look at QMP and its write.
pub(super) fn resumes_that_overtake_a_write_on_kvm(qemu: &Qemu) {
    let trace = armed(qemu, "trace", "do_sys_openat2");
    let (strace, pid) = (
        hbp_lab::debian_program("strace").join(" "),
        trace.pid().unwrap(),
    );
    let delay = "-o /dev/null -e sendmsg -e inject=sendmsg:delay_enter=10ms";
    let mut strace = hbp_lab::spawn(&format!("exec {strace} {delay} -f -p {pid}"));
    strace.wait_for_stderr("attached");
    let opens =
        qemu.spawn("taskset 1 opens /known 15 & taskset 2 opens /known 15; wait; echo done");
    let mut opens = opens.within(Duration::from_millis(1));
    for pause in [3, 40, 7, 15, 60].into_iter().cycle() {
        qemu.qmp("cont", json!({}));
        thread::sleep(Duration::from_millis(pause));
        if opens.try_read_line().is_ok_and(|line| line == "done") {
            break;
        }
        has_not_panicked(qemu);
    }
    strace.signal(Signal::INT);
    strace.wait();
    assert_eq!(known_opens(&interrupt(trace)), 30);
    is_unharmed(qemu);
}

/// Repeats `commands` until `work` is done. The pauses between rounds vary from none to the length of a hit.
fn flood(qemu: &Qemu, commands: &[&str], work: impl FnOnce()) {
    struct Ends<'a>(&'a AtomicBool);
    impl Drop for Ends<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let (mut manager, is_done) = (qemu.manager(), &AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(move || {
            for round in (0_u64..).take_while(|_| !is_done.load(Ordering::Relaxed)) {
                for command in commands {
                    manager.call(command, json!({}));
                }
                let scale = [0, 1, 10, 40][(round / 16 % 4) as usize];
                thread::sleep(Duration::from_micros(round * 37 % 101 * scale));
            }
        });
        let _ends = Ends(is_done);
        work();
    });
}

/// Both vCPUs call `getppid` in a loop, so that calls differ in RSP at most, which Linux picks at random.
/// `HBP_FLOOD_CALLS` sets the number of calls.
pub(super) fn a_flood_of_pauses_and_resumes(qemu: &Qemu) {
    let usual = if is_kvm() { 15 } else { 150 };
    let calls = std::env::var("HBP_FLOOD_CALLS").map_or(usual, |it| it.parse().unwrap());
    let start = start_of_getppid(qemu);
    let mut callers = [1, 2].map(|cpu| {
        let caller = qemu.spawn(&format!("exec taskset {cpu} caller"));
        caller.within(Duration::from_secs(120 + calls as u64))
    });
    let mut call = |times: usize| {
        let ask = |caller: &mut Process| caller.send_line(&format!("getppid {times}"));
        callers.iter_mut().for_each(ask);
        for caller in &mut callers {
            let answer = caller.try_read_line();
            has_not_panicked(qemu);
            answer.unwrap();
        }
    };
    call(1);
    let instructions = Vec::from_iter(start.iter().map(|at| format!("{:#x}", at.0))).join(" ");
    let mut cases = vec![
        ("__x64_sys_getppid --returns", 2),
        ("__do_sys_getppid --fail EPERM", 1),
        (&instructions, start.len()),
    ];
    if is_kvm() {
        cases.push(("__x64_sys_getppid --hiding none", 1));
    }
    for (targets, records_for_a_call) in cases {
        for commands in [&["cont"][..], &["stop", "cont"]] {
            let trace = armed(qemu, "trace", targets);
            flood(qemu, commands, || call(calls));
            let records = interrupt(trace);
            let counts = [0, 1].map(|vcpu| records.iter().filter(|it| it["vcpu"] == vcpu).count());
            let expected = [calls * records_for_a_call; 2];
            assert_eq!(counts, expected, "{targets}, {commands:?}");
        }
    }
    is_unharmed(qemu);
}
