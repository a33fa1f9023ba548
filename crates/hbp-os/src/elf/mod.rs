//! ELF symbols, from a file on this machine or from an image in the guest.

pub(crate) mod file;
pub(crate) mod loaded;

use object::LittleEndian as LE;
use object::elf::{self, ProgramHeader64, Sym64};
use rustc_hash::FxHashSet;

use crate::executable::Segment;
use crate::table::{Class, SymbolTable, TableBuilder};

/// Where in the file the byte lies that is mapped `address` bytes after its first.
pub(crate) fn file_offset(segments: &[Segment], address: u64) -> Option<u64> {
    segments.iter().find_map(|segment| {
        let within = address.checked_sub(segment.address)?;
        (within < segment.file_size).then(|| segment.file_offset.wrapping_add(within))
    })
}

/// Takes each symbol with its name and whether it is an old version of that name.
fn table<'a>(
    symbols: impl Iterator<Item = (&'a Sym64<LE>, &'a [u8], bool)>,
    origin: u64,
    segments: &[Segment],
) -> SymbolTable {
    let (mut table, mut current, mut old) = (TableBuilder::default(), FxHashSet::default(), vec![]);
    for (symbol, name, is_old) in symbols {
        let Some(class) = class(symbol) else {
            continue;
        };
        let address = symbol.st_value.get(LE).wrapping_sub(origin);
        let in_code = segments
            .iter()
            .any(|s| s.executable && address.wrapping_sub(s.address) < s.file_size);
        let class = if in_code { class } else { Class::Data };
        if is_old {
            old.push((name, address, symbol.st_size.get(LE), class));
        } else {
            current.insert(name);
            table.push(name, address, symbol.st_size.get(LE), class);
        }
    }
    // A name means its default version. An older one often just calls that, and would hit twice.
    for (name, address, size, class) in old {
        if !current.contains(name) {
            table.push(name, address, size, class);
        }
    }
    table.finish()
}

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
