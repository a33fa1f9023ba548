//! What a transport can do, found out at run time.

/// The optional abilities of a hypervisor and its CPU. Every transport can trap int3, restrict
/// frames and single-step.
///
/// Start from [`NONE`](Self::NONE), [`XEN`](Self::XEN) or [`KVMI`](Self::KVMI) and set fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// Each vCPU can be put in its own view, with its own rights and remapped frames (altp2m).
    pub views: bool,
    /// A single step can switch views back by itself, with no event.
    pub fast_step: bool,
    /// The hypervisor's emulator can be handed an instruction's bytes.
    pub emulate_instruction: bool,
    /// The hypervisor's emulator can carry out a forbidden access, with data of our choice.
    pub emulate_access: bool,
    /// A frame can be executable and unreadable at once.
    pub execute_only: bool,
    /// The other vCPUs can be stopped while one runs.
    pub hold_vcpus: bool,
    /// The CPU can update accessed and dirty bits in a write-protected page table.
    pub paging_write: bool,
}

impl Capabilities {
    /// No optional ability.
    pub const NONE: Self = Self {
        views: false,
        fast_step: false,
        emulate_instruction: false,
        emulate_access: false,
        execute_only: false,
        hold_vcpus: false,
        paging_write: false,
    };

    /// Xen with altp2m on an Intel CPU.
    pub const XEN: Self = Self {
        views: true,
        fast_step: true,
        emulate_instruction: true,
        emulate_access: true,
        execute_only: true,
        ..Self::NONE
    };

    /// KVM-VMI without its optional views.
    pub const KVMI: Self = Self {
        emulate_access: true,
        execute_only: true,
        hold_vcpus: true,
        ..Self::NONE
    };
}
