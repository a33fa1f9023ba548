//! The kernel's pool, its lists and strings, and the mapping of images.

use hbp_core::{AddressSpace, Error, ErrorKind, Gpa, Gva, PAGE_SIZE, Result, Root};

use super::code::INVALID_BIT;
use super::image::{Image, Linked};
use super::kernel::{Kernel, Process};
use super::layout::*;
use crate::{PAGE, Page, invalid};

const TRANSITION: u64 = 1 << 11;
const POOL: Gva = Gva(0xffff_c000_0000_0000);
const DRIVERS: Gva = Gva(0xffff_f800_4000_0000);
const LIBRARIES: Gva = Gva(0x7ff8_0000_0000);
const HEAP: Gva = Gva(0x1_0000_0000);

/// An image in memory.
#[derive(Clone)]
pub(super) struct Module {
    pub(super) base: Gva,
    pub(super) symbols: Vec<(String, u64)>,
}

impl Module {
    pub(super) fn symbol(&self, name: &str) -> Result<Gva> {
        let found = self.symbols.iter().find(|(known, _)| known == name);
        let missing = || Error::new(ErrorKind::NotFound, format!("the image has no `{name}`"));
        Ok(self.base + found.ok_or_else(missing)?.1)
    }
}

/// Addresses are handed out in order, and never twice.
#[derive(Debug, Default)]
pub(super) struct Allocations {
    used: u64,
    /// Each library's bytes, address and frames, which all processes share.
    libraries: Vec<(Vec<u8>, Gva, Gpa)>,
}

impl Allocations {
    fn take(&mut self, region: Gva, size: usize) -> Gva {
        let at = region + self.used;
        self.used += (size as u64 + PAGE).next_multiple_of(16 * PAGE);
        at
    }
}

/// The entry of a page that is still in RAM but in no working set.
pub(super) fn transition_entry(frame: Gpa) -> u64 {
    frame.page().0 | TRANSITION | INVALID_BIT
}

impl Kernel {
    /// Puts bytes in fresh pages of the kernel's pool.
    pub(super) fn pool(&self, bytes: &[u8]) -> Result<Gva> {
        let at = self.allocations().take(POOL, bytes.len());
        self.machine
            .load(self.machine.kernel_space(), at, bytes, Page::DATA.used())?;
        Ok(at)
    }

    /// A structure in the pool, zero but for these 64-bit fields.
    pub(super) fn record(&self, size: usize, fields: &[(u64, u64)]) -> Result<Gva> {
        let at = self.pool(&vec![0; size])?;
        fields
            .iter()
            .try_for_each(|&(offset, value)| self.set(at + offset, value))?;
        Ok(at)
    }

    pub(super) fn put(&self, at: Gva, bytes: &[u8]) -> Result<()> {
        self.machine.write(self.machine.kernel_space(), at, bytes)
    }

    pub(super) fn set(&self, at: Gva, value: u64) -> Result<()> {
        self.put(at, &value.to_le_bytes())
    }

    pub(super) fn get(&self, at: Gva) -> Result<u64> {
        let mut bytes = [0; 8];
        self.machine
            .read(self.machine.kernel_space(), at, &mut bytes)?;
        Ok(u64::from_le_bytes(bytes))
    }

    pub(super) fn empty_list(&self, head: Gva) -> Result<()> {
        self.put(head, &[head.0.to_le_bytes(); 2].concat())
    }

    pub(super) fn append(&self, head: Gva, links: Gva) -> Result<()> {
        let _alone = self.allocations();
        let last = self.get(head + 8)?;
        self.put(links, &[head.0.to_le_bytes(), last.to_le_bytes()].concat())?;
        self.set(Gva(last), links.0)?;
        self.set(head + 8, links.0)
    }

    /// A structure in the pool that ends with a `UNICODE_STRING` at `offset`.
    pub(super) fn named_record(&self, offset: u64, text: &str) -> Result<Gva> {
        let (lengths, units) = counted(text)?;
        let fields = [(offset, lengths), (offset + 8, self.pool(&units)?.0)];
        self.record(offset as usize + 16, &fields)
    }

    /// Puts bytes in fresh pages of a process's own.
    pub(super) fn heap(&self, process: &Process, bytes: &[u8]) -> Result<Gva> {
        let at = self.allocations().take(HEAP, bytes.len());
        self.machine
            .load(process.space, at, bytes, Page::DATA.used())?;
        self.share_user_half(process)?;
        Ok(at)
    }

    /// A user-mode root that maps no more of the kernel than entering it needs.
    pub(super) fn shadow_space(&self) -> Result<AddressSpace> {
        let (machine, kernel) = (&self.machine, self.machine.kernel_space());
        let shadow = kernel.with_root(Root::from_cr3(machine.allocate(1)?.at(0).0));
        // The machine's own IDT and idle loop have a top-level entry to themselves.
        let slot = (crate::layout::caller(false).0 >> 39 & 511) * 8;
        self.copy(
            kernel.root().table() + slot,
            shadow.root().table() + slot,
            8,
        )?;
        let entry = (self.image.symbol("SwapContext")?.page(), Page::CODE);
        let blocks = self
            .processors
            .iter()
            .map(|&kpcr| (kpcr + KPCR_SHADOW, Page::DATA));
        for (at, page) in blocks.chain([entry]) {
            machine.map(shadow, at, machine.translate(kernel, at)?, page.used())?;
        }
        Ok(shadow)
    }

    fn share_user_half(&self, process: &Process) -> Result<()> {
        self.copy(
            process.space.root().table(),
            process.user_root.table(),
            PAGE_SIZE / 2,
        )
    }

    fn copy(&self, from: Gpa, to: Gpa, size: usize) -> Result<()> {
        let mut bytes = vec![0; size];
        self.machine.read_physical(from, &mut bytes)?;
        self.machine.write_physical(to, &bytes)
    }

    /// Maps an image in the kernel, and lists it.
    pub(super) fn map_driver(
        &self,
        name: &str,
        linked: Linked,
        base: Option<Gva>,
    ) -> Result<Module> {
        let base = base.unwrap_or_else(|| self.allocations().take(DRIVERS, linked.bytes.len()));
        let space = self.machine.kernel_space();
        let (code, data) = linked.bytes.split_at(linked.code_end);
        self.machine.load(space, base, code, Page::CODE.used())?;
        self.machine
            .load(space, base + code.len() as u64, data, Page::DATA.used())?;
        let list = self.image.symbol("PsLoadedModuleList")?;
        if self.get(list)? == 0 {
            self.empty_list(list)?;
        }
        let entry = self.named_record(MODULE_NAME, name)?;
        self.set(entry + MODULE_BASE, base.0)?;
        self.append(list, entry)?;
        let symbols = linked.symbols;
        Ok(Module { base, symbols })
    }

    /// Maps an image's code in a process. As in a process that has not touched them yet, its
    /// header and tables are reached only through the prototype entries.
    pub(super) fn map_image(&self, process: &Process, image: &Image) -> Result<Module> {
        let Linked {
            bytes,
            symbols,
            code_end,
        } = image.link();
        let (base, frames) = self.library(&bytes)?;
        let mut prototypes = Vec::new();
        for at in (0..bytes.len() as u64).step_by(PAGE_SIZE) {
            let entry = match at {
                0 => transition_entry(frames),
                _ => Page::CODE.entry(base + at, frames + at),
            };
            prototypes.extend(entry.to_le_bytes());
            if (PAGE..code_end as u64).contains(&at) {
                self.machine
                    .map(process.space, base + at, frames + at, Page::CODE.used())?;
            }
        }
        self.share_user_half(process)?;

        const REFERENCES: u64 = 5;
        let file = self.named_record(FILE_NAME, &format!(r"\Windows\System32\{}", image.name))?;
        let control_area = self.record(0x80, &[(CONTROL_AREA_FILE, file.0 | REFERENCES)])?;
        let fields = [
            (VAD_FIRST_PAGE, base.0 >> 12 & 0xffff_ffff),
            (VAD_FIRST_PAGE_HIGH, base.0 >> 44),
            (VAD_FLAGS, VAD_IS_IMAGE),
            (VAD_SUBSECTION, self.record(0x38, &[(0, control_area.0)])?.0),
            (VAD_PROTOTYPES, self.pool(&prototypes)?.0),
        ];
        let vad = self.record(VAD_SIZE, &fields)?;
        let mut link = process.record + VAD_ROOT;
        while let node @ 1.. = self.get(link)? {
            let goes_right = self.get(Gva(node) + VAD_FIRST_PAGE)? < fields[0].1;
            link = Gva(node) + 8 * u64::from(goes_right);
        }
        self.set(link, vad.0)?;
        Ok(Module { base, symbols })
    }

    fn library(&self, bytes: &[u8]) -> Result<(Gva, Gpa)> {
        let mut allocations = self.allocations();
        if let Some((_, base, frames)) = allocations.libraries.iter().find(|known| known.0 == bytes)
        {
            return Ok((*base, *frames));
        }
        let base = allocations.take(LIBRARIES, bytes.len());
        let frames = self.machine.allocate(bytes.len() as u64 / PAGE)?.at(0);
        self.machine.write_physical(frames, bytes)?;
        allocations.libraries.push((bytes.to_vec(), base, frames));
        Ok((base, frames))
    }
}

/// The first word of a `UNICODE_STRING`, and its text.
pub(super) fn counted(text: &str) -> Result<(u64, Vec<u8>)> {
    let units: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let length = u16::try_from(units.len())
        .map_err(|_| invalid("a UNICODE_STRING holds 32,767 characters at most"))?;
    Ok((u64::from(length) * 0x1_0001, units))
}
