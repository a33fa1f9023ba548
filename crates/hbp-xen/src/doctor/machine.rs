//! What the host has to offer.

use std::fs::File;
use std::io::Read;

use hbp_core::Finding;

use crate::host::{Called, Host};
use crate::sys;

/// Shadows for 1,000 pages.
const COMFORTABLE_MIB: u64 = 4;
const EDIT_COMMAND_LINE: &str =
    "GRUB_CMDLINE_XEN_DEFAULT in /etc/default/grub, run `update-grub` and reboot";

/// The facts about the host that the checks go by.
#[derive(Clone)]
pub(crate) struct Machine {
    pub altp2m: bool,
    amd: bool,
    hvm: bool,
    hap: bool,
    command_line: String,
    free_mib: u64,
}

impl Machine {
    pub(crate) fn survey(host: &Host) -> Called<Self> {
        let info = host.machine()?;
        let mut cpu = String::new();
        // Without the vendor, AMD still shows in a guest that cannot be stepped.
        let _ =
            File::open("/proc/cpuinfo").and_then(|file| file.take(256).read_to_string(&mut cpu));
        Ok(Self {
            altp2m: host.has_altp2m(),
            amd: cpu.contains("AuthenticAMD") || cpu.contains("HygonGenuine"),
            hvm: info.capabilities & sys::XEN_SYSCTL_PHYSCAP_hvm != 0,
            hap: info.capabilities & sys::XEN_SYSCTL_PHYSCAP_hap != 0,
            command_line: host.command_line().unwrap_or_default(),
            free_mib: (info.free_pages + info.scrub_pages).saturating_sub(info.outstanding_pages)
                >> 8,
        })
    }

    pub(crate) fn processor(&self) -> Finding {
        let fault = |cause, cure: &str| Finding::fault("processor", cause, cure);
        if self.amd {
            fault(
                "this is an AMD processor, on which Xen can neither restrict frames nor single-step",
                "use a host with an Intel processor, or try hbp on an emulated one with `cargo xtask demo`",
            )
        } else if !self.hvm {
            fault(
                "Xen has no VT-x",
                "turn VT-x on in the firmware, or nested virtualisation in the hypervisor beneath Xen",
            )
        } else if !self.hap && self.option("hap") == Some(false) {
            fault(
                "Xen's command line turns EPT off",
                &format!("remove `hap=0` from {EDIT_COMMAND_LINE}"),
            )
        } else if !self.hap {
            fault(
                "the processor has no EPT",
                "use a newer Intel processor, or have the hypervisor beneath Xen pass EPT on",
            )
        } else {
            Finding::fine("processor", "Xen uses VT-x with EPT")
        }
    }

    pub(crate) fn views(&self) -> Finding {
        const LOSS: &str = "so only the strategies that work in place can be used";
        match (self.altp2m, self.option("altp2m")) {
            (true, _) => Finding::fine("host altp2m", "Xen has altp2m"),
            (false, Some(true)) => Finding::warning(
                "host altp2m",
                format!("Xen was asked for altp2m but does not offer it, {LOSS}"),
                "it needs an Intel processor with EPT, and a Xen built with CONFIG_ALTP2M=y",
            ),
            (false, _) => Finding::warning(
                "host altp2m",
                format!("altp2m is missing from Xen's command line, {LOSS}"),
                format!("add `altp2m=1` to {EDIT_COMMAND_LINE}"),
            ),
        }
    }

    pub(crate) fn memory(&self) -> Finding {
        let free = format!("Xen has {} MiB free", self.free_mib);
        if self.free_mib >= COMFORTABLE_MIB {
            return Finding::fine("host memory", free);
        }
        Finding::warning(
            "host memory",
            format!("{free}, and each page with a breakpoint can need a shadow of 4 KiB"),
            format!(
                "shrink a domain with `xl mem-set`, or lower `dom0_mem=` in {EDIT_COMMAND_LINE}"
            ),
        )
    }

    /// A boolean on Xen's command line. The last mention counts.
    fn option(&self, name: &str) -> Option<bool> {
        self.command_line.split_whitespace().rev().find_map(|word| {
            let (key, value) = word.split_once('=').unwrap_or((word, "1"));
            let on = !matches!(value, "0" | "no" | "off" | "false" | "disable");
            (key.trim_start_matches("no-") == name).then_some(on != key.starts_with("no-"))
        })
    }
}

#[cfg(test)]
mod tests {
    use hbp_core::Verdict;

    use super::*;

    fn machine(command_line: &str) -> Machine {
        let command_line = command_line.into();
        Machine {
            altp2m: true,
            amd: false,
            hvm: true,
            hap: true,
            command_line,
            free_mib: 100,
        }
    }

    #[test]
    fn each_reason_for_lacking_ept_has_its_own_cure() {
        let cure = |machine: Machine| machine.processor().cure.unwrap_or_default();
        assert_eq!(cure(machine("")), "");
        assert!(
            cure(Machine {
                amd: true,
                ..machine("")
            })
            .contains("Intel")
        );
        assert!(
            cure(Machine {
                hvm: false,
                ..machine("")
            })
            .contains("firmware")
        );
        assert!(
            cure(Machine {
                hap: false,
                ..machine("no-hap")
            })
            .contains("remove `hap=0`")
        );
        assert!(
            cure(Machine {
                hap: false,
                ..machine("hap_1gb=0")
            })
            .contains("newer")
        );
    }

    #[test]
    fn altp2m_that_was_asked_for_is_not_asked_for_again() {
        let cure = |line| {
            Machine {
                altp2m: false,
                ..machine(line)
            }
            .views()
            .cure
            .unwrap()
        };
        assert!(cure("altp2m=1 altp2m=off").contains("add `altp2m=1`"));
        assert!(cure("dom0_mem=1G altp2m").contains("CONFIG_ALTP2M"));
    }

    #[test]
    fn a_full_host_is_a_warning() {
        assert_eq!(
            Machine {
                free_mib: 1,
                ..machine("")
            }
            .memory()
            .verdict,
            Verdict::Warning
        );
    }
}
