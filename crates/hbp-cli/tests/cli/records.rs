use serde_json::Value;

use crate::{records, run};

fn of_kind<'a>(records: &'a [Value], kind: &str) -> Vec<&'a Value> {
    records
        .iter()
        .filter(|record| record["kind"] == kind)
        .collect()
}

#[test]
fn a_json_hit_has_every_promised_field() {
    let hits = records("trace sim: do_sys_openat2 --count 3");
    assert_eq!(hits.len(), 3);
    for hit in &hits {
        assert_eq!(
            (&hit["kind"], &hit["target"]),
            (&"hit".into(), &"do_sys_openat2".into())
        );
        assert!(
            ["vcpu", "pid", "tid", "ppid", "uid"]
                .iter()
                .all(|field| hit[field].is_u64()),
            "{hit}"
        );
        assert!(
            hit["guest"].is_string() && hit["process"].is_string(),
            "{hit}"
        );
        assert!(
            hit["address"].as_str().unwrap().starts_with("0xffff"),
            "{hit}"
        );
        assert!(hit["args"][1].as_str().unwrap().starts_with("0x"), "{hit}");
        assert!(
            hit["params"]["filename"].as_str().unwrap().starts_with('/'),
            "{hit}"
        );
        humantime::parse_rfc3339(hit["time"].as_str().unwrap()).unwrap();
    }
}

#[test]
fn text_shows_arguments_by_name_and_type_and_the_rest_goes_to_standard_error() {
    let ran = run("trace sim: do_sys_openat2 --count 1");
    assert!(
        ran.out
            .contains("do_sys_openat2(int dfd = -100, const char *filename = \"/"),
        "{}",
        ran.out
    );
    assert_eq!(ran.out.lines().count(), 1);
    assert_eq!(
        ran.notes
            .lines()
            .filter(|line| line.contains("armed"))
            .count(),
        1
    );
    assert!(ran.sums_up(), "{}", ran.notes);
}

#[test]
fn a_return_follows_its_hit_in_one_process_and_news_keep_their_place() {
    let all = records("trace sim: do_sys_openat2 vfs_r* --returns --process nginx --count 3");
    assert_eq!(all[0]["kind"], "bound");
    let (hits, returns) = (of_kind(&all, "hit"), of_kind(&all, "return"));
    assert_eq!((hits.len(), returns.len()), (3, 3));
    assert!(hits.iter().all(|hit| hit["process"] == "nginx"));
    assert!(hits.iter().any(|hit| hit["target"] == "vfs_read"));
    assert!(
        hits.iter()
            .zip(returns)
            .all(|(hit, end)| hit["call"] == end["call"])
    );
}

#[test]
fn every_strategy_and_preset_traces() {
    let names = "repair emulate interpret switch fast-switch no-exec auto drakvuf drakvuf-fss smartvmi smartvmi-emul";
    std::thread::scope(|scope| {
        for name in names.split(' ') {
            scope.spawn(move || {
                assert_eq!(
                    records(&format!("trace sim: vfs_read --count 1 --strategy {name}")).len(),
                    1
                )
            });
        }
    });
}

#[test]
fn an_execute_watch_reports_its_offset() {
    let accesses = records("watch sim: vfs_read,1 --access x --count 1");
    assert_eq!(
        (&accesses[0]["access"], &accesses[0]["offset"]),
        (&"execute".into(), &0.into())
    );
}

#[test]
fn ps_and_doctor_describe_the_guest() {
    assert!(
        records("ps sim:")
            .iter()
            .any(|process| process["process"] == "nginx" && process["ppid"] == 1)
    );
    let findings = records("doctor sim:");
    let strategies = findings
        .iter()
        .find(|finding| finding["check"] == "strategies")
        .unwrap();
    assert!(
        strategies["cause"]
            .as_str()
            .unwrap()
            .contains("fast-switch")
    );
}

#[test]
fn the_man_page_and_completions_know_every_option() {
    assert!(run("man").out.contains(r"\-\-rate\-limit"));
    assert!(run("completions bash").out.contains("--rate-limit"));
}

#[test]
fn a_system_call_has_its_arguments_and_shares_a_number_with_its_return() {
    let records = records("syscalls sim: --only openat --count 2");
    let (entry, end) = (&records[0], &records[1]);
    assert_eq!(
        [&entry["kind"], &end["kind"]],
        ["syscall", "syscall-return"]
    );
    assert_eq!([&entry["name"], &entry["abi"]], ["openat", "x86-64"]);
    assert_eq!(entry["params"]["dirfd"], "AT_FDCWD");
    assert_eq!(
        (&entry["call"], &end["result"]),
        (&end["call"], &"0x3".into())
    );

    let text = run("syscalls sim: --only close --count 2").out;
    assert!(text.contains("] close(3) = 0 #1\n"), "{text}");
    assert!(text.ends_with("] close(3) = 0 #2\n"), "{text}");
}
