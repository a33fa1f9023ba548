//! The current thread's description, as fetches for the hypervisor to make at a hit.

use hbp_core::fast_path::{Base, Fetch, Record};
use hbp_core::printable;

use super::Linux;
use crate::Process;
use crate::bytes::until_nul;

/// The fetches' places in the recipe. Those from one structure are together, which spares walks.
const TASK: u8 = 0;
const PID: u8 = 1;
const TID: u8 = 2;
const LEADER: u8 = 3;
const PARENT: u8 = 4;
const CRED: u8 = 5;
const NAME: u8 = 6;
const PPID: u8 = 7;
const UID: u8 = 8;

impl Linux {
    pub(super) fn recipe(&self) -> Option<Vec<Fetch>> {
        // Without CONFIG_SMP the variable is not found through GS.
        self.symbols.address("__per_cpu_offset")?;
        let current = self
            .symbols
            .address("pcpu_hot")
            .or_else(|| self.symbols.address("current_task"))?;
        let field = |holder, structure, field, length| {
            Some(Fetch::new(
                Base::Fetched(holder),
                self.types.offset(structure, field).ok()?,
                length,
            ))
        };
        let task = |holder, name, length| field(holder, "task_struct", name, length);
        let mut recipe = vec![
            Fetch::new(Base::KernelGs, current.0, 8),
            task(TASK, "tgid", 4)?,
            task(TASK, "pid", 4)?,
            task(TASK, "group_leader", 8)?,
            task(TASK, "real_parent", 8)?,
            task(TASK, "real_cred", 8)?,
            task(LEADER, "comm", 15)?,
            task(PARENT, "tgid", 4)?,
            field(CRED, "cred", "uid", 4)?,
        ];
        recipe.iter_mut().for_each(|fetch| fetch.required = true);
        Some(recipe)
    }
}

pub(super) fn process(record: &Record) -> Option<Process> {
    let bytes = |index: u8| Some(record.copy(index.into())?.1);
    let number = |index| Some(u32::from_le_bytes(*bytes(index)?.first_chunk()?));
    Some(Process {
        pid: number(PID)?,
        tid: number(TID)?,
        ppid: number(PPID)?,
        uid: Some(number(UID)?),
        name: printable(until_nul(bytes(NAME)?)),
    })
}
