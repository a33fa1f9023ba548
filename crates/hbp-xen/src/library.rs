//! Opening the libraries of the running release, and checking the devices that they use.

use std::fs::File;
use std::io::ErrorKind::{NotFound, PermissionDenied};
use std::mem;
use std::path::Path;
use std::sync::OnceLock;

use hbp_core::Finding;
use libloading::Library;

use crate::release::Release;
use crate::sys::Functions;

/// Checks that this process may open Xen's devices under `root`.
pub(crate) fn check_devices(root: &Path) -> Result<(), Finding> {
    for device in ["privcmd", "evtchn"] {
        let path = root.join("dev/xen").join(device);
        if let Err(error) = File::options().read(true).write(true).open(path) {
            let cure = match error.kind() {
                PermissionDenied => "run hbp as root".into(),
                NotFound => format!("run `modprobe xen-{device}`"),
                _ => "look for the reason in `dmesg`".into(),
            };
            let cause = format!("cannot open /dev/xen/{device}: {error}");
            return Err(Finding::fault("privileges", cause, cure));
        }
    }
    Ok(())
}

/// The functions of `release`'s libraries, which stay loaded for good.
pub(crate) fn load(release: Release) -> Result<&'static Functions, Finding> {
    static LOADED: OnceLock<Functions> = OnceLock::new();
    if let Some(functions) = LOADED.get() {
        return Ok(functions);
    }
    let fault = |cause: String| {
        let cure = format!(
            "install the libraries of Xen {release} (Debian: `apt-get install xen-utils-{release}`), or name their directory in LD_LIBRARY_PATH"
        );
        Finding::fault("libraries", cause, cure)
    };
    // libxenctrl brings in the libraries for event channels, mappings and injection.
    let control = open(&format!("libxenctrl.so.{release}")).map_err(|cause| {
        let mut others = (5..40).filter(|&minor| minor != release.minor);
        fault(match others.find(|minor| open(&format!("libxenctrl.so.4.{minor}")).is_ok()) {
            Some(minor) => format!(
                "the hypervisor is Xen {release} but libxenctrl is from 4.{minor}, which Xen answers with \"Permission denied\""
            ),
            None => cause,
        })
    })?;
    let libraries = [control, open("libxenstore.so.4").map_err(fault)?];
    let functions = Functions::find(&libraries)
        .map_err(|name| fault(format!("the libraries of Xen {release} lack {name}")))?;
    mem::forget(libraries);
    Ok(LOADED.get_or_init(|| functions))
}

fn open(name: &str) -> Result<Library, String> {
    // SAFETY: Xen's libraries do nothing when they are loaded or unloaded.
    unsafe { Library::new(name) }.map_err(|error| format!("cannot load {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_device_names_its_module() {
        let fault = check_devices(tempfile::tempdir().unwrap().path()).unwrap_err();
        assert_eq!(fault.cure.unwrap(), "run `modprobe xen-privcmd`");
    }
}
