//! Safe forms of the hypercalls that concern one domain.

use std::sync::Arc;

use hbp_core::{Gfn, Rights, VcpuId, ViewId};

use crate::host::{Called, Failure, Host, call};
use crate::mapping::Mapping;
use crate::sys::{self, Domctl, Padded};

const KIB_PER_FRAME: u64 = 4;

/// Calls a libxenctrl function whose first arguments are the handle and the domain.
macro_rules! xc {
    ($control:ident.$function:ident($($argument:expr),*)) => {
        call!($control.host, $function($control.host.control, $control.id $(, $argument)*)).map(drop)
    };
}

/// Defines methods for the calls that take no pointers.
macro_rules! plain_calls {
    ($($name:ident($($parameter:ident: $type:ty),*) = $function:ident($($argument:expr),*);)*) => {$(
        pub(crate) fn $name(&self $(, $parameter: $type)*) -> Called {
            // SAFETY: the handle is open, and the other arguments are plain values.
            unsafe { xc!(self.$function($($argument),*)) }
        }
    )*};
}

/// Defines methods for the calls whose last argument receives one number.
macro_rules! queries {
    ($($name:ident($($parameter:ident: $type:ty),*) -> $result:ty = $function:ident;)*) => {$(
        pub(crate) fn $name(&self $(, $parameter: $type)*) -> Called<$result> {
            let mut result = Default::default();
            // SAFETY: the handle is open, and the call writes one value of the result's type.
            unsafe { xc!(self.$function($($parameter,)* &mut result)) }?;
            Ok(result)
        }
    )*};
}

/// One domain on an open host.
#[derive(Clone)]
pub(crate) struct Control {
    pub host: Arc<Host>,
    pub id: u32,
}

impl Control {
    plain_calls! {
        pause() = xc_domain_pause();
        unpause() = xc_domain_unpause();
        set_limit(frames: u64) = xc_domain_setmaxmem(frames.saturating_mul(KIB_PER_FRAME));
        disable_ring() = xc_monitor_disable();
        take_replies() = xc_monitor_resume();
        need_no_listener() = xc_domain_set_access_required(0);
        report_breakpoints(on: bool) = xc_monitor_software_breakpoint(on);
        report_steps(on: bool) = xc_monitor_singlestep(on);
        report_cr3(on: bool, ignored: u64) = xc_monitor_write_ctrlreg(sys::VM_EVENT_X86_CR3 as u16, on, true, ignored, true);
        stop_stepping(vcpu: VcpuId) = xc_domain_debug_control(sys::XEN_DOMCTL_DEBUG_OP_SINGLE_STEP_OFF, vcpu.0.into());
        turn_views(on: bool) = xc_altp2m_set_domain_state(on);
        switch_view(view: ViewId) = xc_altp2m_switch_to_view(view.0);
        remap(view: ViewId, frame: Gfn, to: Option<Gfn>) = xc_altp2m_change_gfn(view.0, frame.0, to.map_or(!0, |to| to.0));
    }

    queries! {
        parameter(number: u32) -> u64 = xc_hvm_param_get;
        monitor_events() -> u32 = xc_monitor_get_capabilities;
        paging_pool_bytes() -> u64 = xc_get_paging_mempool_size;
        views_are_on() -> bool = xc_altp2m_get_domain_state;
        view_of(vcpu: u32) -> u16 = xc_altp2m_get_vcpu_p2m_idx;
        new_view(rights: u32) -> u16 = xc_altp2m_create_view;
        access(frame: u64) -> u32 = xc_get_mem_access;
    }

    /// Xen's record of the domain, if it still has one.
    pub(crate) fn status(&self) -> Called<Option<sys::xc_domaininfo_t>> {
        let first = self.host.first_domain_from(self.id)?;
        Ok(first.filter(|info| u32::from(info.domain) == self.id))
    }

    /// Issues a domctl that libxenctrl has no function for, and returns `operation` as Xen left it.
    ///
    /// # Safety
    /// `T` is the member of `xen_domctl` that `command` uses, and valid with any bits. Addresses in
    /// it are ones that Xen may use.
    pub(crate) unsafe fn domctl<T: Copy>(&self, command: u32, operation: T) -> Called<T> {
        let mut domctl = Domctl {
            command,
            interface_version: 0,
            domain: self.id as u16,
            padding: [0; 3],
            operation: Padded { room: [0; 16] },
        };
        domctl.operation.value = operation;
        // SAFETY: `Domctl` has the layout of `xen_domctl`, and the caller vouches for the rest.
        unsafe {
            call!(
                self.host,
                xc_domctl(self.host.control, (&raw mut domctl).cast())
            )?;
            Ok(domctl.operation.value)
        }
    }

    /// Makes the ring's frame the monitor ring, and returns the guest's port for it.
    pub(crate) fn enable_ring(&self) -> Called<u32> {
        // SAFETY: the operation is all numbers, and is the one for this command.
        unsafe {
            let operation = sys::xen_domctl_vm_event_op {
                op: sys::XEN_VM_EVENT_ENABLE,
                mode: sys::XEN_DOMCTL_VM_EVENT_OP_MONITOR,
                ..std::mem::zeroed()
            };
            let done = self.domctl(sys::XEN_DOMCTL_vm_event_op, operation);
            Ok(done
                .map_err(|failure| Failure {
                    call: "enabling the ring",
                    ..failure
                })?
                .u
                .enable
                .port)
        }
    }

    /// The state of one of the guest's event channels, as an `EVTCHNSTAT_` number.
    pub(crate) fn port_state(&self, port: u32) -> Called<u32> {
        match self.host.port(self.id, port) {
            // Some releases of Xen 4.17 and 4.18 keep quiet about the ports that Xen itself serves,
            // so look for the other end among ours.
            Err(Failure {
                errno: libc::EACCES,
                ..
            }) => {}
            status => return Ok(status?.status),
        }
        for ours in 1.. {
            let status = match self.host.port(sys::DOMID_SELF, ours) {
                // That was past the last one.
                Err(Failure {
                    errno: libc::EINVAL,
                    ..
                }) => break,
                status => status?,
            };
            // SAFETY: every member of the union is plain numbers.
            let far = unsafe { status.u.interdomain };
            if status.status == sys::EVTCHNSTAT_interdomain
                && (far.dom.into(), far.port) == (self.id, port)
            {
                return Ok(status.status);
            }
        }
        Ok(sys::EVTCHNSTAT_unbound)
    }

    pub(crate) fn vcpu(&self, vcpu: VcpuId) -> Called<sys::xc_vcpuinfo_t> {
        let mut info = Padded::<sys::xc_vcpuinfo_t, 16> { room: [0; 16] };
        // SAFETY: there is room for the record even if it grows, and any bits are a valid one.
        unsafe {
            xc!(self.xc_vcpu_getinfo(vcpu.0.into(), &raw mut info.value))?;
            Ok(info.value)
        }
    }

    pub(crate) fn cpu(&self, vcpu: VcpuId) -> Called<sys::hvm_hw_cpu> {
        let mut cpu = Padded::<sys::hvm_hw_cpu, 256> { room: [0; 256] };
        let size = size_of_val(&cpu) as u32;
        // SAFETY: the call writes at most `size` bytes, and any bits are a valid record.
        unsafe {
            xc!(self.xc_domain_hvm_getcontext_partial(
                sys::HVM_SAVE_CODE_CPU,
                vcpu.0,
                (&raw mut cpu).cast(),
                size
            ))?;
            Ok(cpu.value)
        }
    }

    /// Has the vCPU take a #BP when it next runs. It has room for one such event.
    pub(crate) fn inject_breakpoint(&self, vcpu: VcpuId, length: u8) -> Called {
        const VECTOR: u8 = 3;
        const NO_ERROR_CODE: u32 = !0;
        let (host, kind) = (&self.host, sys::XEN_DMOP_EVENT_sw_exc as u8);
        // SAFETY: the handle is open, and the other arguments are plain values.
        unsafe {
            call!(
                host,
                xendevicemodel_inject_event(
                    host.devices,
                    self.id as u16,
                    vcpu.0.into(),
                    VECTOR,
                    kind,
                    NO_ERROR_CODE,
                    length,
                    0
                )
            )
        }
        .map(drop)
    }

    /// Xen numbers its kinds of access as [`Rights::bits`] does, up to all three.
    pub(crate) fn set_rights(&self, view: ViewId, frames: &[(Gfn, Rights)]) -> Called {
        const AT_ONCE: usize = 256;
        for batch in frames.chunks(AT_ONCE) {
            let (mut numbers, mut rights) = ([0; AT_ONCE], [0; AT_ONCE]);
            for (index, (frame, allowed)) in batch.iter().enumerate() {
                (numbers[index], rights[index]) = (frame.0, allowed.bits());
            }
            let (numbers, rights, count) = (
                numbers.as_mut_ptr(),
                rights.as_mut_ptr(),
                batch.len() as u32,
            );
            // SAFETY: both arrays have at least `count` entries.
            unsafe {
                match view {
                    ViewId::HOST => xc!(self.xc_set_mem_access_multi(rights, numbers, count)),
                    _ => xc!(self.xc_altp2m_set_mem_access_multi(view.0, rights, numbers, count)),
                }
            }?;
        }
        Ok(())
    }

    /// Whether anything is at `frame`: memory, or a device that is passed through.
    pub(crate) fn is_backed(&self, frame: u64) -> Called<bool> {
        match self.access(frame) {
            Err(Failure {
                errno: libc::ESRCH, ..
            }) => Ok(false),
            // Xen answers only while the ring is on. A mapping costs more, and misses devices.
            Err(Failure {
                errno: libc::ENODEV,
                ..
            }) => Ok(Mapping::new(self, Gfn(frame), 1)?.page(0).is_ok()),
            found => found.map(|_| true),
        }
    }

    pub(crate) fn populate(&self, frames: &mut [u64]) -> Called {
        // SAFETY: the call reads and writes as many numbers as it is told.
        unsafe {
            xc!(self.xc_domain_populate_physmap_exact(frames.len() as _, 0, 0, frames.as_mut_ptr()))
        }
    }

    pub(crate) fn depopulate(&self, frames: &mut [u64]) -> Called {
        // SAFETY: the call reads as many numbers as it is told.
        unsafe {
            xc!(self.xc_domain_decrease_reservation_exact(
                frames.len() as _,
                0,
                frames.as_mut_ptr()
            ))
        }
    }

    /// How many more frames the guest has been promised than Xen has set aside for it.
    pub(crate) fn unbacked_promises(&self) -> Called<u64> {
        let (mut total, mut set_aside, mut promised) = (0, 0, 0);
        // SAFETY: the call writes one number through each pointer.
        unsafe { xc!(self.xc_domain_get_pod_target(&mut total, &mut set_aside, &mut promised)) }?;
        Ok(promised.saturating_sub(set_aside))
    }
}
