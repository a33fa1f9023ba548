//! Finds out which kernel a guest runs.

use std::sync::Arc;

use hbp_core::{Error, ErrorKind, GuestMemory, Registers, Result};

use crate::{Os, Profile};

/// Finds the guest's kernel from its vCPUs' registers. The guest may be running meanwhile.
///
/// Fails with [`ErrorKind::NotFound`] until a kernel has finished booting, so it can be polled.
pub fn detect(
    memory: &mut dyn GuestMemory,
    vcpus: &[Registers],
    profile: Option<&Profile>,
) -> Result<Arc<dyn Os>> {
    if let Some(os) = crate::linux::detect(memory, vcpus, profile)? {
        return Ok(os);
    }
    if let Some(os) = crate::windows::detect(memory, vcpus, profile)? {
        return Ok(os);
    }
    Err(Error::new(
        ErrorKind::NotFound,
        "no 64-bit Linux or Windows kernel is running in the guest",
    )
    .cure("wait until it has booted"))
}
