//! Symbols from a profile, once the guest is known to run the build that it describes.

use hbp_core::{GuestMemory, Result, printable};

use super::image::{Image, KERNEL_MAP};
use super::{banner, kallsyms};
use crate::table::{SymbolTable, TableBuilder};
use crate::{Family, Profile};

/// The profile's symbols at their addresses in this boot. `None` if the guest is not Linux.
pub(super) fn symbols(
    memory: &mut dyn GuestMemory,
    image: &Image,
    profile: &Profile,
) -> Result<Option<SymbolTable>> {
    let start = profile
        .address("_text")
        .or_else(|| profile.address("_stext"));
    let start = start.filter(|_| profile.family() == Family::Linux);
    // KASLR moves the image by a multiple of 2 MiB.
    let slide = start.map(|start| image.start().wrapping_sub(start & !0x1f_ffff));
    let table = slide.map(|slide| moved(profile, slide));
    let found = match table
        .as_ref()
        .and_then(|table| table.address("linux_banner"))
    {
        Some(address) => banner::at(memory, image, address)?,
        None => None,
    };
    let stated = profile.banner().map(banner::first_line);
    if found.is_some() && found.as_deref() == stated {
        return Ok(table);
    }

    // A System.map does not name its build, and two builds can have their banners in one place.
    let own = kallsyms::read(memory, image)?;
    let difference = table
        .as_ref()
        .zip(own.as_ref())
        .and_then(|(table, own)| difference(table, own));
    if found.is_some() && stated.is_none() && difference.is_none() {
        return Ok(table);
    }
    let Some(running) = banner::find(memory, image, own.as_ref())? else {
        return Ok(None);
    };
    let running = printable(&running);
    Err(profile.mismatch(&difference.map_or(running.clone(), |how| format!("{running}, {how}"))))
}

fn moved(profile: &Profile, slide: u64) -> SymbolTable {
    let mut table = TableBuilder::default();
    for (name, address, letter) in profile.symbols() {
        // Per-CPU offsets do not move.
        let slide = if KERNEL_MAP.contains(&address) {
            slide
        } else {
            0
        };
        if !kallsyms::is_padding(name.as_bytes()) {
            table.push_printable(
                name,
                address.wrapping_add(slide),
                0,
                kallsyms::class_of(letter),
            );
        }
    }
    table.finish()
}

/// Describes the first function that the two tables put in different places.
fn difference(profile: &SymbolTable, own: &SymbolTable) -> Option<String> {
    let text = own.address("_stext")?..=own.address("_etext")?;
    own.iter()
        .filter(|(_, address)| text.contains(address))
        .find_map(|(name, _)| {
            let (stated, real) = (profile.address(name)?, own.address(name)?);
            (stated != real).then(|| format!("with `{name}` at {real:#x} instead of {stated:#x}"))
        })
}
