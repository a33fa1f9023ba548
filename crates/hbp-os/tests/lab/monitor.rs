//! The default guest's memory and kernel.

use std::sync::Arc;

use hbp_core::{Registers, Transport, VcpuId};
use hbp_os::{Os, Task};
use hbp_xen::Xen;

pub(crate) struct Monitor {
    pub(crate) xen: Xen,
    pub(crate) os: Arc<dyn Os>,
}

impl Monitor {
    pub(crate) fn open() -> Self {
        let mut xen = Xen::open(hbp_lab::guest().name()).unwrap();
        let vcpus = registers(&mut xen);
        let os = hbp_os::detect(&mut xen, &vcpus, None).unwrap();
        Self { xen, os }
    }

    pub(crate) fn task(&mut self, pid: u32) -> Task {
        let tasks = self.os.processes(&mut self.xen).unwrap();
        let is_it = |&task: &Task| self.os.ids(&mut self.xen, task).unwrap().pid == pid;
        tasks.into_iter().find(is_it).unwrap()
    }
}

pub(crate) fn registers(xen: &mut Xen) -> Vec<Registers> {
    let vcpus = (0..xen.info().vcpus).map(VcpuId);
    vcpus.map(|vcpu| xen.registers(vcpu).unwrap()).collect()
}

pub(crate) fn hex(text: &str) -> u64 {
    u64::from_str_radix(text, 16).unwrap()
}
