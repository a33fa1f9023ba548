//! Identifies a kernel that has been found, and joins it with its profile.

use std::sync::Arc;

use hbp_core::{AddressSpace, Error, ErrorKind, GuestMemory, Gva, Registers, Result, Root};
use rustc_hash::FxHashSet;

use super::layout::{self, Layout, VadLayout};
use super::locate::{self, Located};
use super::{Windows, abi};
use crate::bytes::if_present;
use crate::pe::{Export, Image};
use crate::profile::PdbId;
use crate::table::{SymbolTable, TableBuilder};
use crate::{Os, Profile};

/// A transition entry's frame, below the bit that L1TF's mitigation sets on most servers. Where
/// the bit is lower and no profile says so, the frame lies beyond RAM and counts as absent.
const TRANSITION_FRAME_BITS: u64 = (1 << 45) - 1;

/// `None` if the guest does not run Windows.
pub(crate) fn detect(
    memory: &mut dyn GuestMemory,
    vcpus: &[Registers],
    profile: Option<&Profile>,
) -> Result<Option<Arc<dyn Os>>> {
    let Some(Located { space, base, image }) = locate::kernel(memory, vcpus)? else {
        return Ok(None);
    };
    let space = space.with_transitions(TRANSITION_FRAME_BITS);
    let mut read = |at: u32, buffer: &mut [u8]| space.read(memory, base + at.into(), buffer);
    let context = |error: Error| error.context("cannot read the Windows kernel's image");
    let pdb = image.pdb(&mut read).map_err(context)?;
    let functions = if_present(image.functions(&mut read)).map_err(context)?;
    // The exports are pageable, and a profile has them too.
    let exports = match image.exports(&mut read) {
        exports if profile.is_some() => if_present(exports).map(Option::unwrap_or_default),
        exports => exports,
    };
    let exports = exports.map_err(|error| context(error).cure(how_to_get(pdb.as_ref())))?;

    let matching = profile.filter(|p| pdb.as_ref().is_some_and(|pdb| p.pdb_id() == Some(pdb.1)));
    let table = symbols(&image, &exports, &functions.unwrap_or_default(), matching);
    let variable = |name| table.address(name).map(|address| base + address);
    let build = match variable("NtBuildNumber") {
        Some(at) => if_present(space.read_u32(memory, at))?.map(|number| number & 0xffff),
        None => None,
    };
    let identity = identity(build, pdb.as_ref());
    if build.is_some_and(|build| build < abi::FIRST_WINDOWS_10_BUILD) {
        let cause = format!("the guest runs {identity}, which is older than Windows 10");
        return Err(Error::new(ErrorKind::Unsupported, cause).cure("use Windows 10 or later"));
    }
    let cure = how_to_get(pdb.as_ref());
    if let (Some(profile), None) = (profile, matching) {
        return Err(profile.mismatch(&identity).cure(cure));
    }

    let space = permanent_space(memory, space, base, variable("PsInitialSystemProcess"))?;
    let invalid_bit = match profile.and_then(layout::invalid_pte_mask) {
        Some(at) => if_present(space.read_u64(memory, base + at))?,
        None => None,
    };
    let frame_bits = match invalid_bit {
        Some(bit) if bit.is_power_of_two() && bit >> 32 != 0 => bit - 1,
        _ => TRANSITION_FRAME_BITS,
    };
    let needed = Error::new(
        ErrorKind::NotFound,
        format!("this needs the profile of {identity}"),
    );
    let profile = profile.cloned().ok_or(needed.cure(cure));
    Ok(Some(Arc::new(Windows {
        identity,
        space: space.with_transitions(frame_bits),
        frame_bits,
        base,
        image,
        table,
        layout: profile.clone().and_then(|profile| Layout::new(&profile)),
        vads: profile.clone().and_then(|profile| VadLayout::new(&profile)),
        profile,
        exiting: Default::default(),
    })))
}

fn identity(build: Option<u32>, pdb: Option<&(String, PdbId)>) -> String {
    let build = build.map_or(String::new(), |build| format!(" build {build}"));
    let pdb = pdb.map_or(String::new(), |(name, id)| format!(" with {name} {id}"));
    format!("Windows{build}{pdb}")
}

fn how_to_get(pdb: Option<&(String, PdbId)>) -> String {
    match pdb {
        Some((name, id)) => format!(
            "download https://msdl.microsoft.com/download/symbols/{name}/{id}/{name} and give it, \
             or Volatility 3's {:032X}-{}.json.xz, as the profile (--profile)",
            id.guid, id.age
        ),
        None => "this kernel names no PDB, so only its exports can be used".to_owned(),
    }
}

/// The exports, and what the profile adds to them.
fn symbols(
    image: &Image,
    exports: &[Export],
    functions: &[u32],
    profile: Option<&Profile>,
) -> SymbolTable {
    let mut table = TableBuilder::default();
    for export in exports {
        image.add_export(&mut table, export);
    }
    let exported: FxHashSet<_> = exports.iter().map(|export| &*export.name).collect();
    for (name, address, letter) in profile.into_iter().flat_map(Profile::symbols) {
        if !exported.contains(name.as_bytes()) && address < image.size.into() {
            let is_function = letter == b'T' || functions.binary_search(&(address as u32)).is_ok();
            table.push_printable(name, address, 0, image.class(address, is_function));
        }
    }
    table.finish()
}

/// The System process's space, which lasts as long as the boot does.
fn permanent_space(
    memory: &mut dyn GuestMemory,
    space: AddressSpace,
    base: Gva,
    system: Option<Gva>,
) -> Result<AddressSpace> {
    let mut find = |system| {
        let process = Gva(space.read_u64(memory, system)?);
        let root = space.read_u64(memory, process + abi::KPROCESS_ROOT)?;
        let found = space.with_root(Root::from_cr3(root));
        let same = found.translate(memory, base)? == space.translate(memory, base)?;
        Ok((process.is_kernel() && same).then_some(found))
    };
    let found = system.map(|system| if_present(find(system))).transpose()?;
    found.flatten().flatten().ok_or_else(|| {
        Error::new(ErrorKind::NotFound, "Windows has no System process yet")
            .cure("wait until it has booted")
    })
}
