//! The guest's kernel patches a function that is trapped.

use hbp::strategy;
use hbp_lab::guest;

const TRACING: &str = "/sys/kernel/tracing";
const OPENS: usize = 10;

/// What to enable, and what the guest's own trace then shows for each call. A kprobe on the entry
/// is a call that ftrace patches in. One after it is an int3, and later a jump.
const PROBES: [(&str, &str); 2] = [("entry", " entry: "), ("inside", " inside: ")];

#[tokio::test]
#[ignore = "needs the lab"]
async fn ftrace_and_kprobes_patch_and_unpatch_a_trapped_function_and_hits_go_on() {
    let tracing = |command: &str| guest().sh(&format!("cd {TRACING} && {command}"));
    guest().sh(&format!(
        "grep -q tracefs /proc/mounts || mount -t tracefs none {TRACING}"
    ));
    let complaints = || guest().sh(r"dmesg | grep -i 'ftrace.*fail\|WARNING:\|BUG:' || true");
    let complaints_before = complaints();
    tracing("echo 16 >buffer_size_kb");
    tracing(r"printf 'p:entry do_sys_openat2\np:inside do_sys_openat2+5\n' >kprobe_events");
    let hbp = hbp::attach("guest").await.unwrap();
    for name in ["repair", "auto"] {
        let builder = hbp.breakpoint("do_sys_openat2").and("do_sys_openat2+0x5");
        let builder = builder.strategy(strategy::named(name).unwrap());
        let hits = builder.capture_some(|hit| {
            let ours = hit
                .read_c_string(hit.arg(1))
                .is_ok_and(|path| path == "/patched");
            Ok(ours.then(|| hit.target().to_owned()))
        });
        let mut hits = hits.await.unwrap();
        let mut every_open_is_seen = |when: &str| {
            guest().sh(&format!("opens /patched {OPENS}"));
            let seen = std::iter::from_fn(|| hits.try_next()).map(Result::unwrap);
            let expected = ["do_sys_openat2", "do_sys_openat2+0x5"].repeat(OPENS);
            assert_eq!(Vec::from_iter(seen), expected, "{name}, {when}");
        };
        for (probe, mark) in PROBES {
            tracing(&format!(": >trace; echo 1 >events/kprobes/{probe}/enable"));
            let by_ftrace = tracing("cat enabled_functions").contains("do_sys_openat2");
            assert_eq!(by_ftrace, probe == "entry");
            every_open_is_seen(probe);
            tracing(&format!("echo 0 >events/kprobes/{probe}/enable"));
            let traced = tracing("cat trace").matches(mark).count();
            assert!(traced >= OPENS, "the guest's own probe saw {traced} calls");
            every_open_is_seen("unpatched");
        }
        hits.remove().await;
    }
    hbp.detach().await.unwrap();
    tracing(&format!(": >kprobe_events; opens /patched {OPENS}"));
    assert_eq!(complaints(), complaints_before);
}
