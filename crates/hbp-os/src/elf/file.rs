//! The symbols and build id of an ELF file.

use hbp_core::Result;
use object::read::elf::{ElfFile64, Sym};
use object::{Architecture, LittleEndian as LE, Object};

use crate::Family;
use crate::executable::{Contents, check_names, invalid};

pub(crate) fn parse(bytes: &[u8]) -> Result<Contents> {
    let damaged = |error| invalid(format!("not a whole 64-bit ELF file ({error})"));
    let file = ElfFile64::<LE>::parse(bytes).map_err(damaged)?;
    if file.architecture() != Architecture::X86_64 {
        return Err(invalid("not built for x86-64"));
    }
    let (origin, segments) = super::segments(file.elf_program_headers())
        .ok_or_else(|| invalid("not a linked program or library"))?;
    let versions = file.elf_section_table().versions(LE, bytes);
    let versions = versions.map_err(damaged)?.unwrap_or_default();
    let (dynamic, full) = (file.elf_dynamic_symbol_table(), file.elf_symbol_table());
    let is_old = |index| versions.version_index(LE, index).is_hidden();
    for table in [dynamic, full] {
        let name = |symbol| table.symbol_name(LE, symbol).unwrap_or_default();
        check_names(bytes, table.iter().map(name))?;
    }
    let dynamic = dynamic
        .enumerate()
        .map(|(index, symbol)| (symbol, symbol.name(LE, dynamic.strings()), is_old(index)));
    let full = full
        .iter()
        .map(|symbol| (symbol, symbol.name(LE, full.strings()), false));

    let named = dynamic.chain(full);
    let named = named.filter_map(|(symbol, name, is_old)| Some((symbol, name.ok()?, is_old)));
    Ok(Contents {
        family: Family::Linux,
        build: file.build_id().map_err(damaged)?.unwrap_or(&[]).to_vec(),
        table: super::table(named, origin, &segments),
        segments,
    })
}
