//! ELF symbols, from a file on this machine or from an image in the guest.

pub(crate) mod file;

use object::LittleEndian as LE;
use object::elf::{self, ProgramHeader64, Sym64};

use crate::executable::Segment;
use crate::table::Class;

/// What a symbol names, or `None` if it has no address of its own.
fn class(symbol: &Sym64<LE>) -> Option<Class> {
    if matches!(symbol.st_shndx.get(LE), elf::SHN_UNDEF | elf::SHN_ABS) {
        return None;
    }
    match symbol.st_type() {
        elf::STT_FUNC => Some(Class::Function),
        elf::STT_GNU_IFUNC => Some(Class::Indirect),
        elf::STT_OBJECT => Some(Class::Data),
        elf::STT_NOTYPE => Some(Class::Code),
        _ => None,
    }
}

/// The link-time address of the file's first byte, and its segments counted from there.
fn segments(headers: &[ProgramHeader64<LE>]) -> Option<(u64, Vec<Segment>)> {
    let loads = || headers.iter().filter(|h| h.p_type.get(LE) == elf::PT_LOAD);
    let first = loads().next()?;
    let origin = first.p_vaddr.get(LE).wrapping_sub(first.p_offset.get(LE));
    let segment = |header: &ProgramHeader64<LE>| Segment {
        address: header.p_vaddr.get(LE).wrapping_sub(origin),
        file_offset: header.p_offset.get(LE),
        file_size: header.p_filesz.get(LE),
        executable: header.p_flags.get(LE).contains(elf::PF_X),
    };
    Some((origin, loads().map(segment).collect()))
}
