//! hbp's transport for Xen.
#![allow(missing_docs)]
use hbp_core::*;

pub struct Xen(std::convert::Infallible);
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Domain {
    pub id: u32,
    pub name: String,
    pub vcpus: u16,
    pub memory: u64,
    pub state: State,
}
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum State {
    Running,
    Paused,
    ShutDown,
    Rebooting,
    Suspended,
    Crashed,
    Dying,
}
impl std::fmt::Display for State {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{self:?}")
    }
}
fn unfinished() -> Error {
    Error::new(ErrorKind::Unsupported, "the Xen transport is only outlined")
}
pub fn domains() -> Result<Vec<Domain>> {
    Err(unfinished())
}
pub fn diagnose(_guest: Option<&str>) -> Vec<Finding> {
    vec![Finding::from_error("xen", &unfinished())]
}
impl Xen {
    pub fn open(_name_or_id: &str) -> Result<Self> {
        Err(unfinished())
    }
}
impl GuestMemory for Xen {
    fn read(&mut self, _: Gpa, _: &mut [u8]) -> Result<()> {
        match self.0 {}
    }
    fn write(&mut self, _: Gpa, _: &[u8]) -> Result<()> {
        match self.0 {}
    }
}
impl Transport for Xen {
    fn info(&self) -> &GuestInfo {
        match self.0 {}
    }
    fn registers(&mut self, _: VcpuId) -> Result<Registers> {
        match self.0 {}
    }
    fn is_paused(&mut self) -> Result<bool> {
        match self.0 {}
    }
    fn pause(&mut self) -> Result<()> {
        match self.0 {}
    }
    fn unpause(&mut self) -> Result<()> {
        match self.0 {}
    }
    fn monitoring(&mut self) -> Result<Monitoring> {
        match self.0 {}
    }
    fn start_monitoring(&mut self) -> Result<()> {
        match self.0 {}
    }
    fn stop_monitoring(&mut self) -> Result<()> {
        match self.0 {}
    }
    fn release_abandoned(&mut self) -> Result<()> {
        match self.0 {}
    }
    fn next_event(&mut self, _: &mut Event, _: Option<std::time::Duration>) -> Result<bool> {
        match self.0 {}
    }
    fn reply(&mut self, _: VcpuId, _: &Reply<'_>) -> Result<()> {
        match self.0 {}
    }
    fn settled(&mut self, _: VcpuId) -> Result<bool> {
        match self.0 {}
    }
    fn waker(&self) -> Waker {
        match self.0 {}
    }
    fn report_root_switches(&mut self, _: Option<u64>) -> Result<()> {
        match self.0 {}
    }
    fn set_rights(&mut self, _: ViewId, _: &[(Gfn, Rights)]) -> Result<()> {
        match self.0 {}
    }
}
