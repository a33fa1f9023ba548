//! Declared captures and bindings, on stock Xen and on one with the patch.

use hbp::{Captures, Fields, Guest, Recorded};
use hbp_lab::guest;

const OPEN: &str = "do_sys_openat2";
const AT_FDCWD: i32 = -100;

async fn attached() -> Guest {
    hbp::attach("guest").await.unwrap()
}

/// Removes the breakpoint, and returns all that it saw.
async fn all(mut records: Captures<Recorded>) -> Vec<Recorded> {
    records.remove().await;
    std::iter::from_fn(|| records.try_next())
        .map(Result::unwrap)
        .collect()
}

fn opens_of<'a>(records: &'a [Recorded], path: &str) -> Vec<&'a Recorded> {
    Vec::from_iter(
        records
            .iter()
            .filter(|record| record.string(1).is_ok_and(|opened| opened == path)),
    )
}

/// Returns how many events the 200 opens took.
async fn opens_are_recorded_with_path_and_process() -> u64 {
    let hbp = attached().await;
    let records = hbp
        .breakpoint(OPEN)
        .record(Fields::new().process().typed_arguments())
        .await
        .unwrap();
    let output = guest().sh("su user -c 'echo $$; opens /some/path 200; true'");
    let [parent, pid] =
        [0, 1].map(|line| output.lines().nth(line).unwrap().parse::<u32>().unwrap());
    let records = all(records).await;
    let opens = opens_of(&records, "/some/path");
    assert_eq!(opens.len(), 200);
    for open in &opens {
        let process = open.process().unwrap();
        assert_eq!(
            (process.pid, process.tid, process.ppid, process.uid),
            (pid, pid, parent, Some(1000))
        );
        assert_eq!(
            (open.target(), &*process.name, open.arg(0) as i32),
            (OPEN, "opens", AT_FDCWD)
        );
    }
    assert!(opens.is_sorted_by_key(|open| open.time()));
    let stats = hbp.stats().await;
    assert_eq!(stats.hits, records.len() as u64);
    hbp.detach().await.unwrap();
    stats.breakpoints
}

mod both_releases {
    #[tokio::test]
    #[ignore = "needs the lab"]
    async fn stock_xen_records_by_events() {
        assert!(super::opens_are_recorded_with_path_and_process().await >= 200);
    }
}

mod patched {
    use hbp::{Binding, End, Gva, strategy};
    use hbp_lab::Process;

    use super::*;

    /// The guest's `sites` program, its process id, and its `plain` and `store` sites.
    fn sites() -> (Process, u32, [Gva; 2]) {
        let mut program = guest().spawn("exec sites");
        let [pid, plain, store, ..] = [(); 5].map(|()| {
            program
                .read_line()
                .split(' ')
                .next()
                .unwrap()
                .parse()
                .unwrap()
        });
        (program, pid as u32, [Gva(plain), Gva(store)])
    }

    fn order(program: &mut Process, command: &str) {
        program.send_line(command);
        program.read_line();
    }

    fn numbers(records: &[Recorded]) -> Vec<u64> {
        records.iter().map(|record| record.arg(1)).collect()
    }

    #[tokio::test]
    #[ignore = "needs the lab"]
    async fn xen_records_without_events() {
        assert_eq!(opens_are_recorded_with_path_and_process().await, 0);
    }

    #[tokio::test]
    #[ignore = "needs the lab"]
    async fn xen_and_hbp_record_the_same() {
        let (hbp, (mut program, pid, [plain, _])) = (attached().await, sites());
        let mut seen = Vec::new();
        for strategy in ["switch", "auto"] {
            let builder = hbp
                .breakpoint(plain)
                .pid(pid)
                .strategy(strategy::named(strategy).unwrap());
            let records = builder
                .record(Fields::new().process().bytes(0, 4).string(1).arguments(7))
                .await
                .unwrap();
            order(&mut program, "plain 3");
            let facts = |record: &Recorded| {
                let registers = record.registers();
                let stable = (
                    registers.rip,
                    registers.rsp,
                    registers.rsi,
                    registers.root(),
                    registers.cpl,
                );
                format!(
                    "{stable:?} {:?}",
                    (
                        record.process(),
                        record.bytes(0),
                        record.string(1),
                        record.try_arg(6).is_ok()
                    )
                )
            };
            seen.push((
                Vec::from_iter(all(records).await.iter().map(facts)),
                hbp.stats().await.recorded,
            ));
        }
        assert_eq!((seen[0].0.len(), seen[0].1, seen[1].1), (3, 0, 3));
        assert_eq!(seen[0].0, seen[1].0);
    }

    #[tokio::test]
    #[ignore = "needs the lab"]
    async fn an_instruction_that_faults_is_recorded_once() {
        let (hbp, (mut program, pid, [_, store])) = (attached().await, sites());
        let records = hbp
            .breakpoint(store)
            .pid(pid)
            .record(Fields::new())
            .await
            .unwrap();
        order(&mut program, "fault 20");
        order(&mut program, "store 20");
        assert!(
            numbers(&all(records).await)
                .into_iter()
                .eq((0..20).chain(0..20))
        );
    }

    #[tokio::test]
    #[ignore = "needs the lab"]
    async fn a_handler_on_the_same_site_turns_records_into_events_and_back() {
        let (hbp, (mut program, pid, [plain, _])) = (attached().await, sites());
        let records = hbp
            .breakpoint(plain)
            .pid(pid)
            .record(Fields::new())
            .await
            .unwrap();
        order(&mut program, "plain 5");
        let mut handled = hbp
            .breakpoint(plain)
            .pid(pid)
            .capture(|hit| Ok(hit.arg(1)))
            .await
            .unwrap();
        order(&mut program, "plain 5");
        handled.remove().await;
        order(&mut program, "plain 5");
        assert_eq!(std::iter::from_fn(|| handled.try_next()).count(), 5);
        assert!(
            numbers(&all(records).await)
                .into_iter()
                .eq((0..15).map(|index| index % 5))
        );
        assert_eq!(hbp.stats().await.recorded, 10);
    }

    #[tokio::test]
    #[ignore = "needs the lab"]
    async fn a_full_lossless_queue_holds_the_guest_back() {
        let (hbp, (mut program, pid, [plain, _])) = (attached().await, sites());
        let mut records = hbp
            .breakpoint(plain)
            .pid(pid)
            .queue(100)
            .lossless()
            .record(Fields::new())
            .await
            .unwrap();
        program.send_line("plain 3000");
        std::thread::sleep(std::time::Duration::from_millis(500));
        assert!((100..3000).contains(&hbp.stats().await.hits));
        for number in 0..3000 {
            assert_eq!(records.next().await.unwrap().unwrap().arg(1), number);
        }
    }

    #[tokio::test]
    #[ignore = "needs the lab"]
    async fn records_count_against_a_rate_limit() {
        let (hbp, (mut program, pid, [plain, _])) = (attached().await, sites());
        let mut records = hbp
            .breakpoint(plain)
            .pid(pid)
            .rate_limit(50)
            .record(Fields::new())
            .await
            .unwrap();
        order(&mut program, "plain 1000");
        for _ in 0..50 {
            records.next().await.unwrap().unwrap();
        }
        assert!(records.next().await.is_none());
        assert_eq!(records.ended(), Some(End::TooHot));
    }

    #[tokio::test]
    #[ignore = "needs the lab"]
    async fn every_binding_sees_the_same_hits_and_others_cause_no_events() {
        const NOISE: &str = "for i in 1 2 3 4; do opens /theirs 50; done";
        for binding in [
            Binding::Filter,
            Binding::Tripwire,
            Binding::Prefilter,
            Binding::Cr3,
        ] {
            let (hbp, mut shell) = (attached().await, guest().spawn("echo $$; exec sh"));
            let bound = hbp
                .breakpoint(OPEN)
                .pid(shell.read_line().parse().unwrap())
                .follow()
                .binding(binding);
            let records = bound.record(Fields::new().string(1)).await.unwrap();
            order(&mut shell, "opens /ours 30 >/dev/null; echo ended");
            let before = hbp.stats().await;
            guest().sh(NOISE);
            let after = hbp.stats().await;
            order(&mut shell, "opens /ours 30 >/dev/null; echo ended");
            let records = all(records).await;
            assert_eq!(
                (
                    opens_of(&records, "/ours").len(),
                    opens_of(&records, "/theirs").len()
                ),
                (60, 0),
                "{binding}"
            );
            let (switches, breakpoints) = (
                after.root_switches - before.root_switches,
                after.breakpoints - before.breakpoints,
            );
            println!(
                "{binding}: {} events, {switches} of them root switches",
                after.events - before.events
            );
            // A vCPU may still have had the shell's root loaded.
            assert_eq!(
                switches > 4,
                binding == Binding::Cr3,
                "{binding}: {switches}"
            );
            assert_eq!(breakpoints, 0, "{binding}");
            hbp.detach().await.unwrap();
        }
    }
}
