//! Whatever becomes of hbp, the guest runs on and can be traced again.

use std::thread;
use std::time::Duration;

use hbp_lab::{Process, Qemu, Signal, run, sh};

use super::{armed, interrupt, is_unharmed, start_of_getppid};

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

/// All that hbp does to QEMU is a message, so strace kills it at each in turn. It has no guard.
pub(super) fn a_kill_at_each_message(qemu: &Qemu) {
    let site = qemu.symbol("do_sys_openat2");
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

/// strace holds each of hbp's messages back, so that QEMU can be stopped before it reads the step.
/// It then learns of the step and of hbp's death at once.
pub(super) fn a_kill_during_a_step(qemu: &Qemu) {
    let call = start_of_getppid(qemu).pop().unwrap();
    let mut trace = armed(qemu, "trace", &format!("{:#x} --hiding none", call.0));
    let (log, strace) = (qemu.path("messages"), hbp_lab::debian_program("strace"));
    let mut strace = hbp_lab::spawn(&format!(
        "exec {} -o {} -s 200 -e sendmsg -e inject=sendmsg:delay_enter=300ms -f -p {}",
        strace.join(" "),
        log.display(),
        trace.pid().unwrap()
    ));
    strace.wait_for_stderr("attached");
    let caller = qemu.spawn("exec taskset 2 caller getppid 1");
    let has_logged = |text: &str| {
        let log = std::fs::read_to_string(&log).unwrap();
        log.split_once("vCont;s:2")
            .is_some_and(|(_, rest)| rest.contains(text))
    };
    until(|| has_logged(""));
    sh(&format!("kill -STOP {}", qemu.pid()));
    until(|| has_logged("DELAYED"));
    trace.signal(Signal::KILL);
    thread::sleep(Duration::from_millis(200));
    sh(&format!("kill -CONT {}", qemu.pid()));
    trace.wait_for_stderr("has recovered the guest");
    strace.wait();
    caller.wait().into_text().unwrap();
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
