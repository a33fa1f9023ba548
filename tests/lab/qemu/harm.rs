//! Whatever becomes of hbp, the guest runs on and can be traced again.

use std::thread;
use std::time::Duration;

use hbp_lab::{Process, Qemu, Signal, run, sh};
use serde_json::{Value, json};

use super::{armed, interrupt, is_unharmed};

/// Keeps both vCPUs coming to `do_sys_openat2`.
fn load(qemu: &Qemu) -> Process {
    let each = "taskset $cpu sh -c 'while :; do read line </etc/passwd; usleep 50000; done'";
    qemu.spawn(&format!("for cpu in 1 2; do {each} & done; wait"))
}

fn until(done: impl Fn() -> bool) {
    let is_done = (0..600).any(|_| {
        thread::sleep(Duration::from_millis(50));
        done()
    });
    assert!(is_done);
}

fn until_it_reports(trace: &mut Process, path: &str) {
    while !trace.read_line().contains(path) {}
}

#[track_caller]
fn has_not_panicked(qemu: &Qemu) {
    let console = qemu.console();
    assert!(!console.contains("Kernel panic"), "{console}");
}

fn known_opens(records: &[Value]) -> usize {
    let is_known = |it: &&Value| it["params"]["filename"] == "/known";
    records.iter().filter(is_known).count()
}

/// All that hbp does to QEMU is a message, so strace kills it at each in turn. It has no guard.
pub(super) fn a_kill_at_each_message(qemu: &Qemu) {
    let symbol = qemu.sh("grep -m 1 ' do_sys_openat2$' /proc/kallsyms");
    let site = u64::from_str_radix(&symbol[..16], 16).unwrap();
    let (_load, strace) = (load(qemu), hbp_lab::debian_program("strace").join(" "));
    let is_killed = |number: &u32| {
        let inject =
            format!("-f -o /dev/null -e sendmsg -e inject=sendmsg:signal=KILL:when={number}");
        let sensor = format!("lab-sensor {} {site} auto brief", qemu.name());
        let output = run(&format!("exec {strace} {inject} {sensor}"));
        assert!(
            matches!(output.status, 0 | 137),
            "message {number}: {output:?}"
        );
        qemu.sh("read line </etc/passwd");
        output.status != 0
    };
    let kills = (1..).take_while(is_killed).count();
    assert!(kills > 20, "{kills}");
    is_unharmed(qemu);

    let mut sensor = hbp_lab::spawn(&format!(
        "exec lab-sensor {} {site} auto plain",
        qemu.name()
    ));
    sensor.read_line();
    sensor.signal(Signal::KILL);
    sensor.wait();
    assert!(sh(&format!("hbp doctor {}", qemu.name())).contains("a monitor has died"));
    sh(&format!("hbp recover {}", qemu.name()));
    is_unharmed(qemu);
}

pub(super) fn a_kill_with_int3s_in_the_kernel(qemu: &Qemu) {
    let _load = load(qemu);
    let mut trace = armed(qemu, "trace", "do_sys_openat2 vfs_read --hiding none");
    until_it_reports(&mut trace, "/etc/passwd");
    trace.signal(Signal::KILL);
    trace.wait_for_stderr("has recovered the guest");
    is_unharmed(qemu);
}

pub(super) fn sigstop(qemu: &Qemu) {
    let _load = load(qemu);
    let mut trace = armed(qemu, "trace", "do_sys_openat2");
    until_it_reports(&mut trace, "/etc/passwd");
    trace.signal(Signal::STOP);
    qemu.sh("opens /meanwhile 50");
    let status = format!("/proc/{}/status", trace.pid().unwrap());
    until(|| {
        std::fs::read_to_string(&status)
            .unwrap()
            .contains("\nState:\tT")
    });
    is_unharmed(qemu);
    trace.signal(Signal::CONT);
    until_it_reports(&mut trace, r#""gap""#);
    qemu.sh("opens /afterwards 1");
    until_it_reports(&mut trace, "/afterwards");
    interrupt(trace);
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

pub(super) fn a_reset(qemu: &Qemu) {
    let mut trace =
        armed(qemu, "trace", "do_sys_openat2 --reattach").within(Duration::from_secs(120));
    let _load = load(qemu);
    until_it_reports(&mut trace, "/etc/passwd");
    qemu.reset();
    until_it_reports(&mut trace, r#""gap""#);
    qemu.sh("opens /afterwards 1");
    until_it_reports(&mut trace, "/afterwards");
    interrupt(trace);
}
