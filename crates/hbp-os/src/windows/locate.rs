//! Finds the kernel's image from a vCPU's registers, with no help from a profile.

use hbp_core::{AddressSpace, GuestMemory, Gva, PAGE_SIZE, Registers, Result, Root};

use super::abi::KPCR_SELF;
use crate::bytes::if_present;
use crate::pe::Image;

const PAGE: u64 = PAGE_SIZE as u64;
/// How far below the entry point of `syscall` the kernel's header may lie: 32 MiB.
const SEARCH_PAGES: u64 = 8192;
/// How many such searches are tried.
const SEARCH_LIMIT: usize = 4;
/// More than any build's KPCR has.
const KPCR_PAGES: u64 = 16;

pub(super) struct Located {
    /// Maps the kernel now, but may belong to a process that is about to end.
    pub(super) space: AddressSpace,
    pub(super) base: Gva,
    pub(super) image: Image,
}

pub(super) fn kernel(memory: &mut dyn GuestMemory, vcpus: &[Registers]) -> Result<Option<Located>> {
    let mut searches = 0;
    for vcpu in vcpus.iter().filter(|vcpu| vcpu.long_mode()) {
        let (kpcr, entry) = (processor_block(vcpu), Gva(vcpu.lstar));
        if !kpcr.is_kernel() || !entry.is_kernel() {
            continue;
        }
        for space in spaces(memory, AddressSpace::of(vcpu), kpcr)? {
            if if_present(space.read_u64(memory, kpcr + KPCR_SELF))? != Some(kpcr.0) {
                continue;
            }
            let found = image_around(memory, space, entry)?;
            searches += 1;
            if found.is_some() || searches == SEARCH_LIMIT {
                return Ok(found);
            }
        }
    }
    Ok(None)
}

/// The vCPU's KPCR. In user mode, and in the kernel until `swapgs`, it is the other GS base.
pub(super) fn processor_block(registers: &Registers) -> Gva {
    match Gva(registers.gs_base) {
        base if registers.cpl == 0 && base.is_kernel() => base,
        _ => Gva(registers.kernel_gs_base),
    }
}

/// Spaces that may map the kernel. Under KVA shadowing a user-mode root does not, but it maps the
/// page of the KPCR that begins with the kernel-mode root. Which page that is depends on the build.
fn spaces(memory: &mut dyn GuestMemory, own: AddressSpace, kpcr: Gva) -> Result<Vec<AddressSpace>> {
    let mut spaces = vec![own];
    for page in 1..KPCR_PAGES {
        if let Some(root @ PAGE..) = if_present(own.read_u64(memory, kpcr + page * PAGE))? {
            spaces.push(own.with_root(Root::from_cr3(root)));
        }
    }
    Ok(spaces)
}

fn image_around(
    memory: &mut dyn GuestMemory,
    space: AddressSpace,
    inside: Gva,
) -> Result<Option<Located>> {
    for base in (0..SEARCH_PAGES).map(|pages| inside.page() - pages * PAGE) {
        let start = if_present(space.read_u32(memory, base))?;
        if !start.is_some_and(|start| start.to_le_bytes().starts_with(b"MZ")) {
            continue;
        }
        let image = Image::read(&mut |at, buffer| space.read(memory, base + at.into(), buffer))?;
        let holds_it = |image: &Image| image.section(inside.0.wrapping_sub(base.0)).is_some();
        if let Some(image) = image.filter(holds_it) {
            return Ok(Some(Located { space, base, image }));
        }
    }
    Ok(None)
}
