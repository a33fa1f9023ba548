//! Folders of benchmark results, and the reports made of them.

use std::fs;

use crate::{Target, assert_printable, scratch, shown};

const FILES: [&str; 4] = [
    "study.json",
    "emulate+emulate/timing_overhead.csv",
    "emulate+emulate/exec_bp.csv",
    "auto+auto/exec_bp.csv",
];
const INDEX: &str = r#"{"version":1,"unit":"ticks",
"machine":{"name":"<script>","emulated":true,"facts":[["cpu","\u001b<script>"]],"warnings":["\u202e\n"]},
"series":[{"strategy":"emulate","hiding":"emulate","workload":"timer","events":0},
{"strategy":"emulate","hiding":"emulate","workload":"exec_bp","events":3},
{"strategy":"auto","hiding":"auto","workload":"exec_bp","events":4,
"shares":[{"name":"<script>","part":199,"whole":200}]}]}"#;
const SAMPLES: &str = "\x0020\n\x002100\n2000\n1900\n1950\n18446744073709551615\n\x001500\n0\n";

/// The input is [`FILES`], parted by NULs. Without the first, the folders are read as bpbench's.
pub(crate) fn target() -> Target {
    let folder = scratch("results");
    let paths = FILES.map(|name| folder.join(name));
    for path in &paths {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
    }
    let seeds = vec![[INDEX, SAMPLES].concat().into(), SAMPLES.into()];
    Target::new(seeds, move |input| {
        let mut parts = input.splitn(FILES.len(), |&byte| byte == 0);
        for path in &paths {
            let _ = fs::remove_file(path);
            if let Some(part) = parts.next().filter(|part| !part.is_empty()) {
                fs::write(path, part).unwrap();
            }
        }
        let Some(results) = shown(hbp_bench::read(&[&folder])) else {
            return;
        };
        let (table, page) = (hbp_bench::table(&results), hbp_bench::html(&results));
        table
            .split('\n')
            .chain(page.split('\n'))
            .for_each(assert_printable);
        assert!(!page.contains("<script"));
        // Quotes in names are escaped, so these can only be coordinates.
        assert!(
            !["\"NaN", "\"MNaN", "\"inf", "\"Minf"]
                .iter()
                .any(|it| page.contains(it))
        );
    })
}
