//! Describes the host, and looks for what the papers found to spoil results.

use std::fs;
use std::process::{Command, Stdio};

use hbp_core::printable;

use crate::Machine;

/// What the host's tools say. A tool that is missing or fails says nothing.
#[derive(Default)]
struct Evidence {
    cpuinfo: String,
    /// `xl info`.
    xen: String,
    /// `xl vcpu-list`.
    vcpus: String,
    /// `xenpm get-cpufreq-para 0`.
    xen_frequency: String,
    /// This process's `status` in `/proc`.
    status: String,
    /// The rest are files under `/sys/devices/system/cpu`, which describe only vCPUs under Xen.
    smt_active: String,
    frequency_range: [String; 2],
    online: String,
}

/// The host of the guest called `guest`.
pub(super) fn inspect(guest: &str) -> Machine {
    let file = |path: &str| {
        fs::read_to_string(path)
            .unwrap_or_default()
            .trim()
            .to_owned()
    };
    let cpu = |path: &str| file(&format!("/sys/devices/system/cpu/{path}"));
    let evidence = Evidence {
        cpuinfo: file("/proc/cpuinfo"),
        xen: output("xl", &["info"]),
        vcpus: output("xl", &["vcpu-list"]),
        xen_frequency: output("xenpm", &["get-cpufreq-para", "0"]),
        status: file("/proc/self/status"),
        smt_active: cpu("smt/active"),
        frequency_range: ["min", "max"].map(|end| cpu(&format!("cpu0/cpufreq/scaling_{end}_freq"))),
        online: cpu("online"),
    };
    let mut machine = evidence.judge(guest);
    machine
        .facts
        .push(("host kernel".into(), file("/proc/sys/kernel/osrelease")));
    machine
}

fn output(program: &str, arguments: &[&str]) -> String {
    let output = Command::new(program)
        .args(arguments)
        .stdin(Stdio::null())
        .output();
    String::from_utf8_lossy(&output.map(|output| output.stdout).unwrap_or_default()).into_owned()
}

/// The value of the first `name : value` line.
fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    let mut lines = text.lines().filter_map(|line| line.split_once(':'));
    lines
        .find(|line| line.0.trim() == name)
        .map(|line| line.1.trim())
}

impl Evidence {
    fn judge(&self, guest: &str) -> Machine {
        let cpu = field(&self.cpuinfo, "model name").unwrap_or("unknown CPU");
        let facts = [
            ("CPU", Some(cpu)),
            ("host CPUs", field(&self.xen, "nr_cpus")),
            ("Xen", field(&self.xen, "xen_version")),
            ("Xen's arguments", field(&self.xen, "xen_commandline")),
            ("scheduler", field(&self.xen, "xen_scheduler")),
        ];
        let known =
            |(name, value): (&str, Option<&str>)| Some((name.into(), printable(value?.as_bytes())));
        let warnings = match field(&self.xen, "xen_version") {
            Some(_) => self.xen_warnings(guest),
            None => self.linux_warnings(),
        };
        let warnings = warnings.into_iter().filter(|(applies, _)| *applies);
        Machine {
            name: printable(cpu.as_bytes()),
            emulated: false,
            facts: facts.into_iter().filter_map(known).collect(),
            warnings: warnings.map(|(_, warning)| warning.into()).collect(),
        }
    }

    fn xen_warnings(&self, guest: &str) -> [(bool, &'static str); 3] {
        // "max [3401000] min [800000] cur [800000]"
        let range = field(&self.xen_frequency, "scaling frequency").unwrap_or_default();
        let ends: Vec<_> = range
            .split_whitespace()
            .skip(1)
            .step_by(2)
            .take(2)
            .collect();
        let turbo = field(&self.xen_frequency, "turbo mode") == Some("enabled");
        let governor = field(&self.xen_frequency, "current_governor");
        let fixed =
            ends.first() == ends.last() || matches!(governor, Some("performance" | "userspace"));
        // "NAME  ID  VCPU  CPU  STATE  TIME  HARD / SOFT"
        let roams = |line: &str| {
            let words: Vec<_> = line.split_whitespace().collect();
            let ours = words.first() == Some(&guest) || words.get(1) == Some(&"0");
            ours && words
                .iter()
                .rev()
                .nth(2)
                .is_some_and(|hard| hard.parse::<u32>().is_err())
        };
        let unpinned = field(&self.xen, "nr_cpus") != Some("1") && self.vcpus.lines().any(roams);
        [
            (
                field(&self.xen, "threads_per_core").is_some_and(|threads| threads != "1"),
                "SMT is on; turn it off in the firmware, or boot Xen with smt=0",
            ),
            (
                turbo || !fixed,
                "the CPU's frequency can change; run `xenpm set-scaling-governor performance` and `xenpm disable-turbo-mode`",
            ),
            (
                unpinned,
                "the guest's or dom0's vCPUs are not pinned; give each one CPU with `xl vcpu-pin`",
            ),
        ]
    }

    fn linux_warnings(&self) -> [(bool, &'static str); 3] {
        let [lowest, highest] = &self.frequency_range;
        let anywhere = field(&self.status, "Cpus_allowed_list") == Some(&self.online);
        [
            (
                self.smt_active == "1",
                "SMT is on; turn it off in the firmware, or boot with nosmt",
            ),
            (
                lowest != highest,
                "the CPU's frequency can change; fix it with `cpupower frequency-set`",
            ),
            (
                anywhere && self.online != "0",
                "hbp is not pinned; give it and the guest's vCPUs a CPU each with `taskset`",
            ),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn xen(threads: u32, lowest: u32, affinity: &str) -> Evidence {
        Evidence {
            cpuinfo: "model\t\t: 142\nmodel name\t: Core i5-7300U\n".into(),
            xen: format!("nr_cpus   : 4\nthreads_per_core  : {threads}\nxen_version  : 4.20.0\n"),
            vcpus: format!(
                "Name        ID  VCPU   CPU State   Time(s) Affinity (Hard / Soft)\n\
                 Domain-0     0     0    0   r--      12.0  0 / all\n\
                 other        1     0    2   -b-       1.0  all / all\n\
                 web01        2     0    3   -b-       3.5  {affinity} / all\n"
            ),
            xen_frequency: format!(
                "current_governor     : ondemand\n\
                 scaling frequency    : max [2600000] min [{lowest}] cur [800000]\n\
                 turbo mode           : disabled or n/a\n"
            ),
            ..Evidence::default()
        }
    }

    #[test]
    fn a_prepared_xen_host_gets_no_warning() {
        let machine = xen(1, 2600000, "3").judge("web01");
        assert_eq!(
            (machine.name.as_str(), machine.warnings),
            ("Core i5-7300U", vec![])
        );
    }

    #[test]
    fn each_spoiler_gets_its_own_warning() {
        let linux = Evidence {
            status: "Cpus_allowed_list:\t0-7".into(),
            online: "0-7".into(),
            ..Evidence::default()
        };
        for (evidence, wanted) in [
            (xen(2, 2600000, "3"), "SMT"),
            (xen(1, 800000, "3"), "frequency"),
            (xen(1, 2600000, "2-3"), "vcpu-pin"),
            (linux, "taskset"),
        ] {
            let warnings = evidence.judge("web01").warnings;
            assert!(
                warnings.len() == 1 && warnings[0].contains(wanted),
                "{warnings:?}"
            );
        }
    }
}
