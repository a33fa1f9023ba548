//! `qemu:`, on KVM and on QEMU's own emulator. A boot on KVM is slow, so each test does many things.

mod harm;
mod resumes;
mod tcg;
mod tracing;

use hbp::{Gva, Location};
use hbp_lab::{Hypervisor, Output, Process, Qemu, Signal};
use serde_json::{Value, json};

mod kvm_and_tcg {
    use super::*;

    #[test]
    #[ignore = "needs the lab"]
    fn a_hardened_guest_is_traced_exactly() {
        let qemu = Qemu::builder().hardened().boot();
        let flags = qemu.sh("grep -m 1 ^flags /proc/cpuinfo");
        assert!(flags.contains(" pti") && (is_kvm() || flags.contains(" la57")));
        assert!(qemu.sh("cat /proc/iomem").contains("100000000-"));
        tracing::ps_and_the_doctor_change_nothing(&qemu);
        tracing::forty_opens_on_two_vcpus_are_forty_hits(&qemu);
        tracing::a_process_has_its_calls_and_their_returns(&qemu);
        tracing::system_calls_have_their_results(&qemu);
        tracing::a_function_of_a_program_is_hit_in_that_process_only(&qemu);
        tracing::what_cannot_be_exact_is_refused(&qemu);
        let only = if is_kvm() {
            "exec,file"
        } else {
            "exec,file,net,module,creds"
        };
        crate::sensor::events::a_script_gives_its_own_events(
            &qemu.name(),
            &|line| qemu.sh(line),
            only,
        );
        crate::sensor::check::is_clean(&qemu.name());
        is_unharmed(&qemu);
    }

    #[test]
    #[ignore = "needs the lab"]
    fn the_guest_outlives_whatever_becomes_of_hbp() {
        let qemu = Qemu::builder()
            .args(&["-gdb", "unix:gdb,server=on,wait=off"])
            .boot();
        tracing::many_targets_need_visible_int3s_on_kvm(&qemu);
        tracing::the_benchmark_counts_one_stop_for_a_hit(&qemu);
        harm::a_kill_at_each_message(&qemu);
        harm::a_kill_with_int3s_in_the_kernel(&qemu);
        // The step may still end before QEMU notices the death, and rounds are slow on KVM.
        for _ in 0..if is_kvm() { 1 } else { 5 } {
            harm::a_kill_during_a_step(&qemu);
        }
        harm::sigstop(&qemu);
        resumes::a_pause_by_somebody_else(&qemu);
        resumes::a_resume_by_somebody_else_during_a_hit(&qemu);
        if is_kvm() {
            resumes::resumes_that_overtake_a_write_on_kvm(&qemu);
        }
        resumes::a_flood_of_pauses_and_resumes(&qemu);
        harm::a_reset(&qemu);
        is_unharmed(&qemu);
        assert!(stubs(&qemu)[0]["filename"].to_string().contains("unix:gdb"));
    }
}

pub(crate) fn is_kvm() -> bool {
    hbp_lab::config().hypervisor == Hypervisor::Kvm
}

/// Starts `hbp COMMAND GUEST REST`, and waits until it is armed.
#[track_caller]
pub(crate) fn armed(qemu: &Qemu, command: &str, rest: &str) -> Process {
    let line = format!("exec hbp {command} {} --format json {rest}", qemu.name());
    let mut process = hbp_lab::spawn(&line);
    process.wait_for_stderr("armed");
    process
}

/// The records of a command that has ended well.
#[track_caller]
pub(crate) fn records(output: &Output) -> Vec<Value> {
    assert_eq!(output.status, 0, "{}", output.stderr);
    let lines = output.stdout.lines();
    lines.map(crate::schema::parse).collect()
}

#[track_caller]
pub(crate) fn interrupt(process: Process) -> Vec<Value> {
    process.signal(Signal::INT);
    records(&process.wait())
}

/// The addresses of up to four instructions at the start of `getppid`, as far as its first call. There is a NOP among them,
/// and a store to the stack.
#[tokio::main(flavor = "current_thread")]
async fn start_of_getppid(qemu: &Qemu) -> Vec<Gva> {
    let start = Gva(qemu.symbol("__x64_sys_getppid"));
    let guest = hbp::attach(qemu.name()).await.unwrap();
    let code = guest.read(Location::Kernel(start), 80).await.unwrap();
    guest.detach().await.unwrap();
    let next = |&at: &Gva| {
        let next = hbp_emulate::successor(&code[(at.0 - start.0) as usize..], at)?;
        (next.0.wrapping_sub(at.0) < 16).then_some(next)
    };
    Vec::from_iter(std::iter::successors(Some(start), next).take(4))
}

/// The character devices of gdb stubs.
fn stubs(qemu: &Qemu) -> Vec<Value> {
    let devices = qemu.qmp("query-chardev", json!({}));
    let all = devices.as_array().unwrap().iter();
    let is_stub = |it: &&Value| it["label"].as_str().unwrap().contains("gdb");
    all.filter(is_stub).cloned().collect()
}

/// It runs, its kernel has not complained, and hbp has left no stub.
#[track_caller]
fn is_unharmed(qemu: &Qemu) {
    assert_eq!(
        qemu.sh("opens /alive 2 >/dev/null; cat /proc/sys/kernel/tainted"),
        "0"
    );
    let left = stubs(qemu);
    assert!(left.iter().all(|it| it["label"] == "gdb"), "{left:?}");
}
