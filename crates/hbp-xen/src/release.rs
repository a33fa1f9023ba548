//! Finding out whether this is a Xen control domain, and of which release.

use std::path::Path;
use std::{fmt, fs};

use hbp_core::Finding;

const OLDEST: (u32, u32) = (4, 17);
const FEATURE_DOM0: u64 = 1 << 11;

/// A release of Xen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Release {
    pub major: u32,
    pub minor: u32,
    pub patch: u32,
}

impl Release {
    /// The hypervisor that runs the machine whose files are under `root`.
    pub(crate) fn running(root: &Path) -> Result<Self, Finding> {
        let read = |name: &str| {
            let text = fs::read_to_string(root.join("sys/hypervisor").join(name));
            text.unwrap_or_default().trim().to_owned()
        };
        if read("type") != "xen" {
            return Err(Finding::fault(
                "xen",
                "this machine is not running under Xen",
                "boot it with the boot menu's Xen entry, or try hbp on an emulated Xen with `cargo xtask demo`",
            ));
        }
        let features = u64::from_str_radix(&read("properties/features"), 16);
        if features.is_ok_and(|features| features & FEATURE_DOM0 == 0) {
            let cause = "this machine is a Xen guest, not the control domain";
            return Err(Finding::fault("xen", cause, "run hbp in dom0"));
        }
        let number = |name| {
            let text = read(name);
            let mut runs = text
                .trim_start_matches('.')
                .split(|c: char| !c.is_ascii_digit());
            runs.next()
                .and_then(|digits| digits.parse().ok())
                .unwrap_or(0)
        };
        let release = Self {
            major: number("version/major"),
            minor: number("version/minor"),
            patch: number("version/extra"),
        };
        if (release.major, release.minor) < OLDEST {
            let cure = format!("install Xen {}.{} or later", OLDEST.0, OLDEST.1);
            return Err(Finding::fault(
                "xen",
                format!("Xen {release} is too old"),
                cure,
            ));
        }
        Ok(release)
    }

    /// Whether a fast step can be called off. In earlier releases its flag outlives the monitor,
    /// and swallows the next monitor's first step.
    pub(crate) fn cancels_fast_steps(self) -> bool {
        !matches!(
            (self.major, self.minor, self.patch),
            (4, 17, ..4) | (4, 18, 0)
        )
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn machine(files: &[(&str, &str)]) -> Result<Release, Finding> {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let path = root.path().join("sys/hypervisor").join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }
        Release::running(root.path())
    }

    fn xen(minor: &str, extra: &str, features: &str) -> Result<Release, Finding> {
        machine(&[
            ("type", "xen"),
            ("version/major", "4"),
            ("version/minor", minor),
            ("version/extra", extra),
            ("properties/features", features),
        ])
    }

    #[test]
    fn off_xen_the_cure_is_the_demo() {
        assert!(
            machine(&[])
                .unwrap_err()
                .to_string()
                .contains("cargo xtask demo")
        );
    }

    #[test]
    fn a_guest_and_an_old_release_are_told_apart() {
        assert!(
            xen("20", ".0", "00002705")
                .unwrap_err()
                .cause
                .contains("not the control domain")
        );
        assert!(
            xen("14", ".6", "000028f0")
                .unwrap_err()
                .cause
                .contains("4.14 is too old")
        );
    }

    #[test]
    fn fast_steps_need_a_release_that_can_call_them_off() {
        let cancels = |minor, extra| xen(minor, extra, "000028f0").unwrap().cancels_fast_steps();
        assert!(!cancels("17", ".3-pre") && !cancels("18", ".0") && !cancels("18", "-rc"));
        assert!(cancels("17", ".4") && cancels("18", ".1") && cancels("23", "-unstable"));
    }
}
