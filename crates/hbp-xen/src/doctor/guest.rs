//! What a guest's configuration allows.

use hbp_core::{Finding, PAGE_SIZE};

use crate::control::Control;
use crate::host::Called;
use crate::sys;

const FRAMES_PER_MIB: u64 = 256;

/// The facts about a guest that the checks go by.
#[derive(Clone, Default)]
pub(crate) struct Guest {
    pub name: String,
    pub vcpus: u16,
    /// Its `maxmem`.
    pub most_frames: u64,
    /// Its `memory`, or what it has been ballooned to.
    target_frames: u64,
    /// Frames that it may touch at any time, and that Xen does not have for it.
    unbacked_frames: u64,
    hvm: bool,
    hap: bool,
    steps: bool,
    altp2m: u32,
}

impl Guest {
    pub(crate) fn survey(
        control: &Control,
        name: String,
        status: &sys::xc_domaininfo_t,
    ) -> Called<Self> {
        let frames = |key: &str| {
            let kib = control
                .host
                .stored(&format!("/local/domain/{}/memory/{key}", control.id))?;
            kib.parse::<u32>().ok().map(|kib| u64::from(kib) / 4)
        };
        let most_frames = frames("static-max").unwrap_or(status.max_pages);
        let mut guest = Self {
            name,
            vcpus: status.max_vcpu_id.wrapping_add(1) as u16,
            most_frames,
            // The target leaves video memory out.
            target_frames: frames("target").map_or(most_frames, |target| {
                target + frames("videoram").unwrap_or(0)
            }),
            hvm: status.flags & sys::XEN_DOMINF_hvm_guest != 0,
            hap: status.flags & sys::XEN_DOMINF_hap != 0,
            ..Self::default()
        };
        if guest.has_ept() {
            guest.steps =
                control.monitor_events()? >> sys::XEN_DOMCTL_MONITOR_EVENT_SINGLESTEP & 1 != 0;
            guest.altp2m = control.parameter(sys::HVM_PARAM_ALTP2M)? as u32;
            guest.unbacked_frames = control.unbacked_promises()?;
        }
        Ok(guest)
    }

    pub(crate) fn has_ept(&self) -> bool {
        self.hvm && self.hap
    }

    pub(crate) fn has_altp2m(&self) -> bool {
        self.altp2m != sys::XEN_ALTP2M_disabled
    }

    /// The checks without which nothing may be done to it, not even reading.
    pub(crate) fn essentials(&self) -> Vec<Finding> {
        let mut findings = vec![self.kind()];
        if self.has_ept() {
            findings.extend([self.stepping(), self.memory()]);
        }
        findings
    }

    fn kind(&self) -> Finding {
        let name = &self.name;
        let fault = |cause, line| Finding::fault("guest type", cause, set(line, name));
        match (self.hvm, self.hap) {
            (false, _) => fault(
                format!("{name} is a PV guest, which Xen cannot monitor"),
                "type = \"pvh\"",
            ),
            (_, false) => fault(
                format!("{name} runs on shadow page tables instead of EPT"),
                "hap = 1",
            ),
            _ => Finding::fine("guest type", format!("{name} runs on EPT")),
        }
    }

    fn stepping(&self) -> Finding {
        if self.steps {
            return Finding::fine("single-step", "its vCPUs can be stepped");
        }
        Finding::fault(
            "single-step",
            "the processor has no monitor trap flag, so Xen cannot step a vCPU",
            "run Xen on Intel hardware, or under a hypervisor that passes the flag on",
        )
    }

    fn memory(&self) -> Finding {
        let (name, most) = (&self.name, self.most_frames / FRAMES_PER_MIB);
        let cure = set(&format!("memory = {most}"), name);
        if self.unbacked_frames > 0 {
            let missing = self.unbacked_frames.div_ceil(FRAMES_PER_MIB);
            let cause = format!(
                "{name} started with `memory` below `maxmem` and is {missing} MiB short, so reading its memory could crash it"
            );
            Finding::fault("guest memory", cause, cure)
        } else if self.target_frames < self.most_frames {
            let cause = format!(
                "{name} has `memory` below `maxmem`, and Xen resets a frame's views when the balloon moves it"
            );
            Finding::warning(
                "guest memory",
                cause,
                format!("run `xl mem-set {name} {most}m`, or {cure}"),
            )
        } else {
            Finding::fine("guest memory", format!("it has all of its {most} MiB"))
        }
    }

    pub(crate) fn views(&self) -> Finding {
        let name = &self.name;
        let warning =
            |cause| Finding::warning("guest altp2m", cause, set("altp2m = \"external\"", name));
        match self.altp2m {
            sys::XEN_ALTP2M_disabled => warning(format!(
                "altp2m is missing from {name}'s configuration, so only the strategies that work in place can be used"
            )),
            sys::XEN_ALTP2M_mixed => warning(format!(
                "{name} has altp2m in mixed mode, so it can see and change hbp's views"
            )),
            _ => Finding::fine("guest altp2m", "its views are out of its reach"),
        }
    }
}

/// Whether a pool of `bytes` holds the tables of the host's view and `views` more, all filled.
pub(crate) fn paging_pool(
    name: &str,
    frames: u64,
    vcpus: u16,
    bytes: u64,
    views: usize,
) -> Finding {
    const ENTRIES: u64 = 512;
    /// Upper tables, and those for the frames outside RAM.
    const OTHER_TABLES: u64 = 16;
    let per_view = frames.div_ceil(ENTRIES) + frames.div_ceil(ENTRIES * ENTRIES) + OTHER_TABLES;
    let needed = per_view
        .saturating_mul((views as u64).saturating_add(1))
        .saturating_add(vcpus.into());
    let (has, needs) = (bytes >> 20, needed.div_ceil(FRAMES_PER_MIB));
    if bytes / PAGE_SIZE as u64 >= needed {
        return Finding::fine(
            "paging pool",
            format!("it has {has} MiB, and {views} views need {needs}"),
        );
    }
    Finding::fault(
        "paging pool",
        format!(
            "{name}'s paging pool has {has} MiB and {views} views need {needs}, so Xen would crash it as they fill"
        ),
        set(
            &format!("shadow_memory = {}", needs + needs / 4 + u64::from(vcpus)),
            name,
        ),
    )
}

fn set(line: &str, name: &str) -> String {
    format!("put `{line}` in {name}'s configuration file, then shut it down and create it again")
}

#[cfg(test)]
mod tests {
    use hbp_core::Verdict;

    use super::*;

    #[test]
    fn the_pool_that_the_cure_asks_for_is_enough() {
        for gib in [1, 4, 64, 1024] {
            let pool = |mib: u64| paging_pool("g", gib << 18, 4, mib << 20, 5);
            let by_default = pool(4 * gib + 4);
            let cure = by_default.cure.unwrap();
            let asked = cure
                .split(['=', '`'])
                .nth(2)
                .unwrap()
                .trim()
                .parse()
                .unwrap();
            assert_eq!(
                (by_default.verdict, pool(asked).verdict),
                (Verdict::Fault, Verdict::Fine)
            );
            assert!(asked >= 12 * gib, "{cure}");
        }
    }

    #[test]
    fn shadow_paging_is_told_apart_from_pv() {
        let cure = |hvm| {
            Guest {
                hvm,
                ..Guest::default()
            }
            .kind()
            .cure
            .unwrap()
        };
        assert!(cure(true).contains("`hap = 1`") && cure(false).contains("pvh"));
    }

    #[test]
    fn a_missing_trap_flag_is_a_fault_and_a_balloon_a_warning() {
        let guest = Guest {
            hvm: true,
            hap: true,
            most_frames: 512,
            target_frames: 256,
            ..Guest::default()
        };
        let verdicts: Vec<_> = guest
            .essentials()
            .iter()
            .map(|finding| finding.verdict)
            .collect();
        assert_eq!(verdicts, [Verdict::Fine, Verdict::Fault, Verdict::Warning]);
    }
}
