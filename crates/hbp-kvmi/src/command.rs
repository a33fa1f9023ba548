//! The commands that hbp sends.

use hbp_core::{Gfn, Gpa, Registers, Rights, VcpuId, ViewId};

use crate::registers;
use crate::wire::words;

/// How many entries one SET_PAGE_ACCESS has room for.
pub(crate) const MOST_RIGHTS: usize = 511;

/// A command's number, and its name in KVMi's documentation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Id(pub u16, pub &'static str);

pub(crate) const GET_VERSION: Id = Id(2, "GET_VERSION");
pub(crate) const CHECK_COMMAND: Id = Id(3, "CHECK_COMMAND");
pub(crate) const CHECK_EVENT: Id = Id(4, "CHECK_EVENT");
pub(crate) const GET_GUEST_INFO: Id = Id(5, "GET_GUEST_INFO");
pub(crate) const PAUSE_VCPU: Id = Id(7, "PAUSE_VCPU");
pub(crate) const CONTROL_VM_EVENTS: Id = Id(8, "CONTROL_VM_EVENTS");
pub(crate) const CONTROL_EVENTS: Id = Id(9, "CONTROL_EVENTS");
pub(crate) const CONTROL_CR: Id = Id(10, "CONTROL_CR");
pub(crate) const GET_REGISTERS: Id = Id(13, "GET_REGISTERS");
pub(crate) const SET_REGISTERS: Id = Id(14, "SET_REGISTERS");
pub(crate) const READ_PHYSICAL: Id = Id(17, "READ_PHYSICAL");
pub(crate) const WRITE_PHYSICAL: Id = Id(18, "WRITE_PHYSICAL");
pub(crate) const SET_PAGE_ACCESS: Id = Id(21, "SET_PAGE_ACCESS");
pub(crate) const GET_MAX_GFN: Id = Id(29, "GET_MAX_GFN");
pub(crate) const SET_EPT_VIEW: Id = Id(32, "SET_EPT_VIEW");
pub(crate) const ALLOC_GFN: Id = Id(41, "ALLOC_GFN");
pub(crate) const FREE_GFN: Id = Id(42, "FREE_GFN");
pub(crate) const CREATE_EPT_VIEW: Id = Id(43, "CREATE_EPT_VIEW");
pub(crate) const DESTROY_EPT_VIEW: Id = Id(44, "DESTROY_EPT_VIEW");
pub(crate) const CHANGE_GFN: Id = Id(60, "CHANGE_GFN");
pub(crate) const CONTROL_SINGLESTEP: Id = Id(63, "CONTROL_SINGLESTEP");

#[derive(Clone, Copy, Debug)]
pub(crate) enum Command<'a> {
    GetVersion,
    Check(Id),
    CheckEvent(u8),
    GetGuestInfo,
    Pause(VcpuId),
    ControlVmEvent(u8, bool),
    ControlEvent(VcpuId, u8, bool),
    ControlCr3(VcpuId, bool),
    GetRegisters(VcpuId),
    SetRegisters(VcpuId, &'a Registers),
    Read(Gpa, usize),
    Write(Gpa, &'a [u8]),
    SetRights(ViewId, &'a [(Gfn, Rights)]),
    GetMaxFrame,
    SetView(VcpuId, ViewId),
    AllocateFrame(Gfn),
    FreeFrame(Gfn),
    CreateView,
    DestroyView(ViewId),
    Remap(ViewId, Gfn, Gfn),
    ControlStep(VcpuId, bool),
}

impl Command<'_> {
    pub(crate) fn id(&self) -> Id {
        match self {
            Self::GetVersion => GET_VERSION,
            Self::Check(..) => CHECK_COMMAND,
            Self::CheckEvent(..) => CHECK_EVENT,
            Self::GetGuestInfo => GET_GUEST_INFO,
            Self::Pause(..) => PAUSE_VCPU,
            Self::ControlVmEvent(..) => CONTROL_VM_EVENTS,
            Self::ControlEvent(..) => CONTROL_EVENTS,
            Self::ControlCr3(..) => CONTROL_CR,
            Self::GetRegisters(..) => GET_REGISTERS,
            Self::SetRegisters(..) => SET_REGISTERS,
            Self::Read(..) => READ_PHYSICAL,
            Self::Write(..) => WRITE_PHYSICAL,
            Self::SetRights(..) => SET_PAGE_ACCESS,
            Self::GetMaxFrame => GET_MAX_GFN,
            Self::SetView(..) => SET_EPT_VIEW,
            Self::AllocateFrame(..) => ALLOC_GFN,
            Self::FreeFrame(..) => FREE_GFN,
            Self::CreateView => CREATE_EPT_VIEW,
            Self::DestroyView(..) => DESTROY_EPT_VIEW,
            Self::Remap(..) => CHANGE_GFN,
            Self::ControlStep(..) => CONTROL_SINGLESTEP,
        }
    }

    /// Appends the body.
    pub(crate) fn encode(&self, output: &mut Vec<u8>) {
        // For what concerns the whole guest, but is sent to a vCPU.
        const BOOT_VCPU: u64 = 0;
        let switch = |event: u8, on: bool| u64::from(event) | u64::from(on) << 16;
        match *self {
            Self::GetVersion | Self::GetGuestInfo | Self::GetMaxFrame | Self::CreateView => {}
            Self::Check(id) => words(output, [id.0.into()]),
            Self::CheckEvent(event) => words(output, [event.into()]),
            // `wait` stays zero: only the event proves that the vCPU has stopped.
            Self::Pause(vcpu) => words(output, [vcpu.0.into(), 0]),
            Self::ControlVmEvent(event, on) => words(output, [switch(event, on)]),
            Self::ControlEvent(vcpu, event, on) => {
                words(output, [vcpu.0.into(), switch(event, on)]);
            }
            Self::ControlCr3(vcpu, on) => words(output, [vcpu.0.into(), u64::from(on) | 3 << 32]),
            Self::GetRegisters(vcpu) => {
                words(output, [vcpu.0.into(), registers::WANTED_MSRS.len() as u64]);
                output.extend(
                    registers::WANTED_MSRS
                        .iter()
                        .flat_map(|msr| msr.to_le_bytes()),
                );
            }
            Self::SetRegisters(vcpu, values) => {
                words(output, [vcpu.0.into()]);
                registers::encode(output, values);
            }
            Self::Read(at, length) => words(output, [at.0, length as u64]),
            Self::Write(at, bytes) => {
                words(output, [at.0, bytes.len() as u64]);
                output.extend_from_slice(bytes);
            }
            Self::SetRights(view, frames) => {
                words(output, [u64::from(view.0) | (frames.len() as u64) << 16]);
                for (frame, rights) in frames {
                    words(output, [frame.at(0).0, rights.bits().into()]);
                }
            }
            Self::SetView(vcpu, view) => words(output, [vcpu.0.into(), view.0.into()]),
            Self::AllocateFrame(frame) | Self::FreeFrame(frame) => {
                words(output, [BOOT_VCPU, frame.0]);
            }
            Self::DestroyView(view) => words(output, [view.0.into()]),
            Self::Remap(view, frame, to) => {
                words(output, [BOOT_VCPU, view.0.into(), frame.0, to.0]);
            }
            Self::ControlStep(vcpu, on) => words(output, [vcpu.0.into(), on.into()]),
        }
    }
}
