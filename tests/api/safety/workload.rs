//! Guest work whose results do not depend on the order in which vCPUs run.

use hbp::{Gva, VcpuId};
use hbp_sim::{Call, Job, Machine};

/// `push rbp; lea rax, [rdi + rdi]; pop rbp; ret`
const DOUBLE: (u64, &[u8]) = (0x00, &[0x55, 0x48, 0x8d, 0x04, 0x3f, 0x5d, 0xc3]);
/// `lock inc qword [rdi]; ret`
const COUNT_SHARED: (u64, &[u8]) = (0x08, &[0xf0, 0x48, 0xff, 0x07, 0xc3]);
/// `inc qword [rdi]; ret`, which must not happen twice.
const COUNT_OWN: (u64, &[u8]) = (0x10, &[0x48, 0xff, 0x07, 0xc3]);
/// `mov eax, 7; ret`, which the guest replaces.
const PATCHED: (u64, &[u8]) = (0x18, &[0xb8, 7, 0, 0, 0, 0xc3]);
const FUNCTIONS: [(u64, &[u8]); 4] = [DOUBLE, COUNT_SHARED, COUNT_OWN, PATCHED];
const FAR_OFF: u64 = 0x800;

pub(super) struct Workload {
    machine: Machine,
    vcpus: u16,
    code: Gva,
    counters: Gva,
    pub watched: Gva,
    jobs: Vec<Job>,
}

impl Workload {
    pub(super) fn new(machine: &Machine, vcpus: u16) -> Self {
        let mut code = [0; 0x20];
        for (offset, bytes) in FUNCTIONS {
            code[offset as usize..][..bytes.len()].copy_from_slice(bytes);
        }
        Self {
            machine: machine.clone(),
            vcpus,
            code: machine.add(&code).unwrap(),
            counters: machine.add(&[0; 64]).unwrap(),
            watched: machine.add(&[0; 64]).unwrap(),
            jobs: Vec::new(),
        }
    }

    pub(super) fn sites(&self) -> [Gva; 4] {
        FUNCTIONS.map(|(offset, _)| self.code + offset)
    }

    /// Has every vCPU call each site, read and write the sites' page, and use the watched words.
    pub(super) fn start_round(&mut self, round: u8) {
        let [double, count_shared, count_own, patched] = self.sites();
        let ids = (0..self.vcpus).map(VcpuId);
        ids.clone()
            .for_each(|id| self.machine.stall(id, true).unwrap());
        for id in ids.clone() {
            let (own, value) = (8 * (u64::from(id.0) + 1), u64::from(round) + 1);
            let mut calls = vec![
                Call::new(double).args([own + value]),
                Call::load(double),
                Call::new(count_shared).args([self.counters.0]),
                Call::store(self.code + FAR_OFF + own, value),
                Call::new(count_own).args([(self.counters + own).0]),
                Call::store(self.watched + own, value),
                Call::load(self.watched + own),
            ];
            if id.0 == 0 {
                // `push ROUND; pop rax; ret`
                let code = u64::from_le_bytes([0x6a, round, 0x58, 0xc3, 0, 0, 0, 0]);
                calls.extend([Call::store(patched, code), Call::new(patched)]);
            }
            let started = calls
                .into_iter()
                .map(|call| self.machine.start(call.on(id)));
            self.jobs.extend(started);
        }
        ids.for_each(|id| self.machine.stall(id, false).unwrap());
    }

    /// Runs the vCPUs as far as they get, and returns every call's result.
    pub(super) fn results(&self) -> Result<Vec<u64>, hbp_sim::Failure> {
        self.jobs.iter().map(Job::wait).collect()
    }
}
