//! The commands that the model host has.

use hbp_core::{ErrorKind, Gfn, Gpa, Rights, VcpuId, ViewId};

use crate::kernel::{End, Kernel, require};
use crate::layout::{self, Bytes};

const NO_SUCH_PAGE: i32 = -2;
const NO_MEMORY: i32 = -12;
const INVALID: i32 = -22;
const UNSUPPORTED: i32 = -95;
const UNKNOWN: i32 = -1000;

const VM_COMMANDS: [u16; 9] = [2, 3, 4, 5, 8, 17, 18, 21, 29];
const VCPU_COMMANDS: [u16; 6] = [7, 9, 10, 13, 14, 63];
const VM_VIEW_COMMANDS: [u16; 2] = [43, 44];
const VCPU_VIEW_COMMANDS: [u16; 4] = [32, 41, 42, 60];

enum Failure {
    Status(i32),
    End(End),
}

impl From<hbp_core::Error> for Failure {
    fn from(error: hbp_core::Error) -> Self {
        match error.kind() {
            ErrorKind::GuestGone => Self::End(End::Guest),
            ErrorKind::Unreadable => Self::Status(NO_SUCH_PAGE),
            ErrorKind::Unsupported => Self::Status(UNSUPPORTED),
            _ => Self::Status(NO_MEMORY),
        }
    }
}

type Outcome = Result<Vec<u8>, Failure>;

fn check(holds: bool, status: i32) -> Result<(), Failure> {
    holds.then_some(()).ok_or(Failure::Status(status))
}

fn set_bit(bits: &mut u64, request: &Bytes, offset: usize) -> Result<(), Failure> {
    let (event, on) = (request.get(offset, 2), request.get(offset + 2, 1));
    check(event < 14 && request.get(offset + 3, 5) == 0, INVALID)?;
    *bits = *bits & !(1 << event) | u64::from(on != 0) << event;
    Ok(())
}

impl Kernel<'_> {
    fn knows(&self, id: u16) -> bool {
        let for_views = VM_VIEW_COMMANDS.contains(&id) || VCPU_VIEW_COMMANDS.contains(&id);
        VM_COMMANDS.contains(&id)
            || VCPU_COMMANDS.contains(&id)
            || (for_views && self.guest.info().capabilities.views)
    }

    pub(crate) fn take_command(&mut self, id: u16, seq: u32, request: &Bytes) -> Result<(), End> {
        {
            let traffic = &mut self.shared.lock().traffic;
            traffic.commands += 1;
            traffic.reads += u64::from(id == 17);
        }
        let outcome = if !self.knows(id) {
            Err(Failure::Status(UNKNOWN))
        } else if VCPU_COMMANDS.contains(&id) || VCPU_VIEW_COMMANDS.contains(&id) {
            require(request.get(2, 6) == 0, "padding in a vCPU's number")?;
            self.vcpu_command(id, request)
        } else {
            let whole = id != 18 || request.get(8, 8).saturating_add(16) <= request.0.len() as u64;
            require(whole, "a write that is shorter than it claims")?;
            self.vm_command(id, request)
        };
        let (status, data) = match outcome {
            Ok(data) => (0, data),
            Err(Failure::Status(status)) => (status, Vec::new()),
            Err(Failure::End(end)) => return Err(end),
        };
        self.send(id, seq, [&u64::from(status as u32).to_le_bytes(), &data]);
        Ok(())
    }

    fn vm_command(&mut self, id: u16, request: &Bytes) -> Outcome {
        let words = |words: &[u64]| Ok(Bytes::words(words).0);
        let views = self.guest.info().capabilities.views;
        match id {
            2 => return words(&[1, u64::from(views) << 16 | 1 << 32]),
            3 => check(
                request.get(2, 6) == 0 && self.knows(request.get(0, 2) as u16),
                INVALID,
            )?,
            4 => check(request.get(0, 8) < 14, INVALID)?,
            5 => return words(&[self.vcpus.len() as u64, 0]),
            8 => set_bit(&mut self.vm_events, request, 0)?,
            17 | 18 => return self.access_memory(id == 18, request),
            21 => self.set_page_access(request)?,
            29 => return words(&[self.guest.find_spare_frames(1)?.start.0]),
            43 => return words(&[self.guest.create_views(1)?[0].0.into()]),
            // The machine can only destroy all its views at once.
            _ => {
                self.rights.retain(|key, _| key.0 == ViewId::HOST);
                self.guest.destroy_views()?;
            }
        }
        Ok(Vec::new())
    }

    fn access_memory(&mut self, write: bool, request: &Bytes) -> Outcome {
        let (at, size) = (Gpa(request.get(0, 8)), request.get(8, 8) as usize);
        check((1..=at.left_in_page()).contains(&size), INVALID)?;
        if write {
            self.guest.write(at, &request.0[16..16 + size])?;
            return Ok(Vec::new());
        }
        let mut data = vec![0; size];
        self.guest.read(at, &mut data)?;
        Ok(data)
    }

    fn set_page_access(&mut self, request: &Bytes) -> Result<(), Failure> {
        let (view, count) = (ViewId(request.get(0, 2) as u16), request.get(2, 2) as usize);
        check(
            request.get(4, 4) == 0 && request.0.len() >= 8 + 16 * count,
            INVALID,
        )?;
        for entry in (8..).step_by(16).take(count) {
            let (at, access) = (Gpa(request.get(entry, 8)), request.get(entry + 8, 8));
            check(access <= 7, INVALID)?;
            // An address outside the guest's memory is ignored, and reported as done.
            if self.machine.read_physical(at, &mut [0]).is_ok() {
                let rights = Rights::from_bits(access as u8);
                self.guest.set_rights(view, &[(at.frame(), rights)])?;
                self.rights.insert((view, at.frame()), rights);
            }
        }
        Ok(())
    }

    fn vcpu_command(&mut self, id: u16, request: &Bytes) -> Outcome {
        let number = VcpuId(request.get(0, 2) as u16);
        let vcpu = self
            .vcpus
            .get_mut(number.index())
            .ok_or(Failure::Status(INVALID))?;
        // The machine takes registers, a view of one vCPU's own and the start of a step only with
        // a reply. KVM takes them in a pause too.
        let trapped = vcpu.pending.as_ref().is_some_and(|it| it.event.is_some());
        let argument = request.get(8, 8);
        match id {
            7 => {
                check(argument <= 1, INVALID)?;
                vcpu.pauses_due += 1;
                self.machine.stall(number, true)?;
            }
            9 => set_bit(&mut vcpu.events, request, 8)?,
            10 => {
                check(request.get(9, 3) == 0 && request.get(12, 4) == 3, INVALID)?;
                vcpu.reports_cr3 = request.get(8, 1) != 0;
                let any = self.vcpus.iter().any(|vcpu| vcpu.reports_cr3);
                self.guest.report_root_switches(any.then_some(0))?;
            }
            13 => return self.get_registers(number, request),
            14 => {
                check(trapped, UNSUPPORTED)?;
                vcpu.next_registers = Some(layout::read_regs(request, 8));
            }
            32 if trapped => vcpu.next_view = Some(ViewId(argument as u16)),
            32 => self.guest.switch_view(ViewId(argument as u16))?,
            41 | 42 => self.back_frame(Gfn(argument), id == 41)?,
            60 => {
                let (frame, to) = (Gfn(request.get(16, 8)), Gfn(request.get(24, 8)));
                let view = ViewId(argument as u16);
                self.guest
                    .remap(view, frame, Some(to).filter(|&to| to != frame))?;
            }
            _ => {
                check(argument <= 1, INVALID)?;
                check(trapped || argument == 0, UNSUPPORTED)?;
                vcpu.stepping = argument == 1;
            }
        }
        Ok(Vec::new())
    }

    fn get_registers(&mut self, vcpu: VcpuId, request: &Bytes) -> Outcome {
        let count = request.get(8, 2) as usize;
        check(
            request.get(10, 6) == 0 && request.0.len() >= 16 + 4 * count,
            INVALID,
        )?;
        let registers = self.guest.registers(vcpu)?;
        let mut data = Bytes::zeroed(472 + 16 * count);
        layout::put_state(&mut data, 0, &registers);
        data.put(464, (count as u32).to_le_bytes());
        for index in 0..count {
            let number = request.get(16 + 4 * index, 4);
            let entry = Bytes::words(&[number, layout::msr(&registers, number)]);
            data.put(472 + 16 * index, entry.0);
        }
        Ok(data.0)
    }

    /// KVM has no memory limit, so the machine's follows along.
    fn back_frame(&mut self, frame: Gfn, backed: bool) -> Result<(), Failure> {
        let is_backed = self.machine.read_physical(frame.at(0), &mut [0]).is_ok();
        check(is_backed != backed, INVALID)?;
        let (limit, frames) = (self.guest.memory_limit()?, frame..Gfn(frame.0 + 1));
        if backed {
            self.guest.set_memory_limit(limit + 1)?;
            Ok(self.guest.add_frames(frames)?)
        } else {
            self.guest.remove_frames(frames)?;
            Ok(self.guest.set_memory_limit(limit - 1)?)
        }
    }
}
