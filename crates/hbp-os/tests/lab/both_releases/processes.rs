use std::collections::BTreeSet;

use hbp_core::Transport;
use hbp_lab::{config, guest};

use crate::monitor::{Monitor, registers};

#[test]
#[ignore = "needs the lab"]
fn processes_are_those_that_ps_shows() {
    let mut sleeper = guest().spawn("exec su user -s /bin/sh -c 'exec threads'");
    let pid: u32 = sleeper.read_line().parse().unwrap();
    let mut monitor = Monitor::open();
    let task = monitor.task(pid);
    let Monitor { mut xen, os } = monitor;
    // Workers come and go, and `ps` adds their work to their names.
    let lasts = |name: &str| !name.starts_with("kworker") && !["ps", "sh"].contains(&name);
    let ps = guest().sh("exec ps -o pid,ppid,comm");
    let rows = ps
        .lines()
        .skip(1)
        .map(|row| row.split_whitespace().collect::<Vec<_>>());
    let theirs: BTreeSet<_> = rows
        .filter(|row| lasts(row[2]))
        .map(|row| row.join(" "))
        .collect();
    let tasks = os.processes(&mut xen).unwrap();
    let all = tasks
        .iter()
        .map(|&task| os.process(&mut xen, task).unwrap());
    let ours = all
        .filter(|p| lasts(&p.name))
        .map(|p| format!("{} {} {}", p.pid, p.ppid, p.name));
    assert_eq!(ours.collect::<BTreeSet<_>>(), theirs);

    let threads = os.threads(&mut xen, task).unwrap();
    let mut tids = BTreeSet::new();
    for &thread in &threads {
        let process = os.process(&mut xen, thread).unwrap();
        assert_eq!(
            (process.pid, process.uid, &*process.name),
            (pid, Some(1000), "threads")
        );
        tids.insert(process.tid.to_string());
    }
    let listed = guest().sh(&format!("ls /proc/{pid}/task"));
    assert_eq!(tids, listed.split_whitespace().map(String::from).collect());
    assert_eq!(
        os.roots(&mut xen, task).unwrap().len(),
        1 + usize::from(config().kpti)
    );
    assert_eq!(
        os.roots(&mut xen, tasks[1]).unwrap(),
        [],
        "kthreadd has no address space"
    );
}

#[test]
#[ignore = "needs the lab"]
fn the_kernel_and_the_thread_are_found_from_user_mode() {
    let mut spinner = guest().spawn("echo $$; while :; do :; done");
    let pid: u32 = spinner.read_line().parse().unwrap();
    let mut xen = hbp_xen::Xen::open("guest").unwrap();
    let mut samples = (0..1000).flat_map(|_| {
        std::thread::sleep(std::time::Duration::from_millis(2));
        registers(&mut xen)
    });
    let vcpu = samples.find(|vcpu| vcpu.cpl == 3).unwrap();
    xen.pause().unwrap();
    let found = hbp_os::detect(&mut xen, std::slice::from_ref(&vcpu), None).and_then(|os| {
        let task = os.current_task(&mut xen, &vcpu)?;
        Ok((
            os.ids(&mut xen, task)?.pid,
            os.roots(&mut xen, task)?,
            os.ignored_root_bits(),
        ))
    });
    xen.unpause().unwrap();
    let (current, roots, ignored) = found.unwrap();
    assert_eq!((current, roots.last()), (pid, Some(&vcpu.root())));
    assert_eq!(vcpu.cr3 & !ignored, roots[0].table().0);
}
