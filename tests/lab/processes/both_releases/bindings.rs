use hbp::{Binding, End, Guest, ProcessStep};

use crate::processes::{CHILD, OWN, Subject, in_file, taken};

const GETPGID: &str = "__x64_sys_getpgid";

pub(super) async fn all_report_the_hits_that_the_program_counted(hbp: &Guest) {
    for binding in [Binding::Filter, Binding::Cr3, Binding::Tripwire] {
        let mut subject = Subject::start();
        let both = hbp.breakpoint(GETPGID).and(in_file("subject_tick"));
        let both = both.pid(subject.pid).binding(binding);
        let capture = both.capture(|hit| Ok((hit.process()?.pid, hit.target() == GETPGID)));
        let mut hits = capture.await.unwrap();

        let mut stranger = Subject::start();
        stranger.ask("tick 20");
        for command in ["tick 5", "threads 5", "child 5", "converse 5"] {
            subject.ask(command);
        }
        let before_exec = subject.ask("tick 1");
        let mut subject = subject.exec();
        stranger.ask("tick 5");
        let (counted, pid) = (before_exec + subject.ask("tick 3"), subject.pid);
        subject.exit(0);

        let mut seen = taken(&mut hits);
        seen.sort_unstable();
        let expected = [false, true].map(|in_kernel| vec![(pid, in_kernel); counted as usize]);
        assert_eq!((counted, seen), (24, expected.concat()), "{binding}");
        assert_eq!(hits.next().await, None);
        assert_eq!(hits.ended(), Some(End::ProcessExited));
        stranger.exit(0);
    }
}

pub(super) async fn children_are_followed_from_their_first_call(hbp: &Guest) {
    let ticks = hbp.breakpoint(in_file("subject_tick"));
    let ticks = ticks.process("subject").follow();
    let mut marks = ticks.capture(|hit| Ok(hit.arg(0))).await.unwrap();
    let events = hbp.process_events().process("subject").follow();
    let mut events = events.stream().await.unwrap();

    let mut subject = Subject::start();
    subject.ask("child 2");
    subject.ask("threads 1");
    let pid = subject.pid;
    subject.exit(3);

    assert_eq!(taken(&mut marks), [CHILD, CHILD, OWN, OWN]);
    let events = taken(&mut events).into_iter().map(|event| {
        let whose = [event.process.pid, event.process.ppid].map(|id| id == pid);
        match (whose, event.step) {
            ([true, _], ProcessStep::Executed) => "exec".into(),
            ([_, true], ProcessStep::Started) => "child".into(),
            (_, ProcessStep::Exited { status, .. }) => format!("exit {}", status >> 8),
            other => format!("{other:?}"),
        }
    });
    assert_eq!(
        Vec::from_iter(events),
        ["exec", "child", "exit 0", "exit 3"]
    );
}
