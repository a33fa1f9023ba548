//! hbp's transport for KVM-VMI.
#![allow(dead_code)]
mod options;
use hbp_core::*;
pub use options::Options;
use std::{path::Path, time::Duration};

/// A guest that has connected.
pub enum Kvmi {}
impl Kvmi {
    /// Waits for QEMU to connect to `socket`.
    pub fn listen(_socket: &Path, _options: &Options) -> Result<Self> {
        Err(Error::new(ErrorKind::Unsupported, "KVMi is not built yet"))
    }
}
impl GuestMemory for Kvmi {
    fn read(&mut self, _: Gpa, _: &mut [u8]) -> Result<()> {
        match *self {}
    }
    fn write(&mut self, _: Gpa, _: &[u8]) -> Result<()> {
        match *self {}
    }
}
impl Transport for Kvmi {
    fn info(&self) -> &GuestInfo {
        match *self {}
    }
    fn registers(&mut self, _: VcpuId) -> Result<Registers> {
        match *self {}
    }
    fn is_paused(&mut self) -> Result<bool> {
        match *self {}
    }
    fn pause(&mut self) -> Result<()> {
        match *self {}
    }
    fn unpause(&mut self) -> Result<()> {
        match *self {}
    }
    fn monitoring(&mut self) -> Result<Monitoring> {
        match *self {}
    }
    fn start_monitoring(&mut self) -> Result<()> {
        match *self {}
    }
    fn stop_monitoring(&mut self) -> Result<()> {
        match *self {}
    }
    fn release_abandoned(&mut self) -> Result<()> {
        match *self {}
    }
    fn next_event(&mut self, _: &mut Event, _: Option<Duration>) -> Result<bool> {
        match *self {}
    }
    fn reply(&mut self, _: VcpuId, _: &Reply<'_>) -> Result<()> {
        match *self {}
    }
    fn settled(&mut self, _: VcpuId) -> Result<bool> {
        match *self {}
    }
    fn waker(&self) -> Waker {
        match *self {}
    }
    fn report_root_switches(&mut self, _: Option<u64>) -> Result<()> {
        match *self {}
    }
    fn set_rights(&mut self, _: ViewId, _: &[(Gfn, Rights)]) -> Result<()> {
        match *self {}
    }
}
