//! Page walks over tables that are laid out by hand.

use hbp_core::{
    AddressSpace, Error, ErrorKind, Gpa, GuestMemory, Gva, Mapping, PAGE_SIZE, Registers, Result,
};

const PRESENT: u64 = 1;
const WRITABLE: u64 = 1 << 1;
const USER: u64 = 1 << 2;
const ACCESSED: u64 = 1 << 5;
const DIRTY: u64 = 1 << 6;
/// In the last level this bit is PAT.
const LARGE: u64 = 1 << 7;
const LARGE_PAT: u64 = 1 << 12;
const NO_EXECUTE: u64 = 1 << 63;
const OPEN: u64 = PRESENT | WRITABLE | USER | ACCESSED;

const PAGE: u64 = PAGE_SIZE as u64;
const DATA: u64 = 8 * PAGE;
const END_OF_RAM: u64 = 16 * PAGE;

/// RAM in which frame `n` is the only table of level `n`.
#[derive(Clone, PartialEq)]
struct Ram {
    bytes: Vec<u8>,
    levels: u64,
}

impl Ram {
    fn new(levels: u64) -> Self {
        let bytes = vec![0; END_OF_RAM as usize];
        Self { bytes, levels }
    }

    fn space(&self) -> AddressSpace {
        let mut registers = Registers::default();
        // The low bits of CR3 are a PCID.
        registers.cr3 = self.levels * PAGE + 5;
        registers.cr4 = u64::from(self.levels == 5) << 12;
        AddressSpace::of(&registers)
    }

    fn set(&mut self, address: u64, level: u64, entry: u64) {
        self.write(slot(address, level), &entry.to_le_bytes())
            .unwrap();
    }

    /// Leads `address` through open tables to `entry`.
    fn map(&mut self, address: u64, level: u64, entry: u64) {
        for above in level + 1..=self.levels {
            self.set(address, above, ((above - 1) * PAGE) | OPEN);
        }
        self.set(address, level, entry);
    }

    fn mapping(&mut self, address: u64) -> Option<Mapping> {
        self.walk(self.space(), Gva(address)).unwrap().mapping
    }

    fn physical(&mut self, address: u64) -> Option<u64> {
        self.mapping(address).map(|mapping| mapping.gpa.0)
    }

    fn entries(&mut self, address: u64) -> Vec<Gpa> {
        self.walk(self.space(), Gva(address))
            .unwrap()
            .entries()
            .into()
    }

    fn part(&mut self, at: Gpa, length: usize) -> Result<&mut [u8]> {
        let part = self.bytes.get_mut(at.0 as usize..at.0 as usize + length);
        part.ok_or_else(|| Error::new(ErrorKind::Unreadable, "not RAM"))
    }
}

impl GuestMemory for Ram {
    fn read(&mut self, at: Gpa, buffer: &mut [u8]) -> Result<()> {
        buffer.copy_from_slice(self.part(at, buffer.len())?);
        Ok(())
    }

    fn write(&mut self, at: Gpa, bytes: &[u8]) -> Result<()> {
        self.part(at, bytes.len())?.copy_from_slice(bytes);
        Ok(())
    }
}

fn slot(address: u64, level: u64) -> Gpa {
    Gpa(level * PAGE + (address >> (3 + 9 * level)) % 512 * 8)
}

#[test]
fn a_walk_reads_one_entry_of_each_of_four_or_five_levels() {
    let indexes = 0x11 << 39 | 0x22 << 30 | 0x33 << 21 | 0x44 << 12;
    let slots = [0x5028, 0x4088, 0x3110, 0x2198, 0x1220].map(Gpa);
    for (levels, address, slots) in [
        (4, indexes, &slots[1..]),
        (5, 5 << 48 | indexes, &slots[..]),
    ] {
        let mut ram = Ram::new(levels);
        ram.map(address, 1, DATA | OPEN);
        assert_eq!(ram.physical(address + 0xabc), Some(DATA + 0xabc));
        assert_eq!(ram.entries(address), slots);
    }
}

#[test]
fn the_pat_bit_is_no_part_of_an_address_in_a_page_of_any_size() {
    for (level, pat, within) in [
        (1, 0, 0xabc),
        (2, LARGE_PAT, 0x1f_eabc),
        (3, LARGE_PAT, 0x3fff_eabc),
    ] {
        let mut ram = Ram::new(4);
        ram.map(0, level, 1 << 40 | pat | LARGE | OPEN);
        assert_eq!(ram.physical(within), Some(1 << 40 | within));
        assert_eq!(ram.entries(within).len() as u64, 5 - level);
    }
}

#[test]
fn no_page_is_larger_than_a_gibibyte() {
    for level in [4, 5] {
        let mut ram = Ram::new(5);
        ram.map(0, level, LARGE | OPEN);
        assert_eq!(ram.physical(0), None);
    }
}

#[test]
fn any_level_can_take_a_right_away() {
    for level in 1..=5 {
        for (index, bit) in [WRITABLE, USER, NO_EXECUTE, ACCESSED]
            .into_iter()
            .enumerate()
        {
            let mut ram = Ram::new(5);
            ram.map(0, 1, DATA | OPEN);
            let entry = ram.read_u64(slot(0, level)).unwrap();
            ram.set(0, level, entry ^ bit);
            let page = ram.mapping(0).unwrap();
            let rights = [page.writable, page.user, page.executable, page.accessed];
            assert_eq!(rights, [0, 1, 2, 3].map(|right| right != index));
            assert_eq!(page.gpa, Gpa(DATA));
        }
    }
}

#[test]
fn only_the_last_level_gives_the_dirty_bit_and_the_key() {
    let mut ram = Ram::new(4);
    ram.map(0, 1, DATA | OPEN);
    ram.map(PAGE, 1, 9 << 59 | DATA | DIRTY | OPEN);
    ram.set(0, 2, 6 << 59 | PAGE | DIRTY | OPEN);
    let pages = [0, PAGE].map(|address| ram.mapping(address).unwrap());
    assert_eq!(
        pages.map(|page| (page.dirty, page.key)),
        [(false, 0), (true, 9)]
    );
}

#[test]
fn an_address_that_is_not_canonical_is_not_walked() {
    for (levels, top_bit) in [(4, 1 << 47), (5, 1 << 56)] {
        let (mut ram, upper_half) = (Ram::new(levels), !(top_bit - 1));
        ram.map(upper_half, 1, DATA | OPEN);
        assert_eq!(ram.physical(upper_half), Some(DATA));
        for alias in [top_bit, upper_half ^ 1 << 63, upper_half ^ top_bit] {
            assert_eq!((ram.physical(alias), ram.entries(alias)), (None, vec![]));
        }
    }
}

#[test]
fn a_table_that_points_to_itself_is_mapped_as_a_page() {
    let mut ram = Ram::new(4);
    ram.set(0, 4, (4 * PAGE) | OPEN);
    assert_eq!(ram.physical(8), Some(4 * PAGE + 8));
    assert_eq!(ram.entries(8), [slot(0, 4); 4]);
}

#[test]
fn a_walk_ends_at_an_absent_entry_or_before_a_table_outside_ram() {
    for entry in [(2 * PAGE) | (OPEN ^ PRESENT), END_OF_RAM | OPEN] {
        let mut ram = Ram::new(4);
        ram.map(0, 1, DATA | OPEN);
        ram.set(0, 3, entry);
        assert_eq!(ram.entries(0), [slot(0, 4), slot(0, 3)]);
        let error = ram.space().translate(&mut ram, Gva(0)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unreadable);
    }
}

#[test]
fn a_write_follows_each_page_whatever_its_rights() {
    let mut ram = Ram::new(4);
    ram.map(0, 1, (DATA + PAGE) | OPEN);
    ram.map(PAGE, 1, DATA | PRESENT);
    let (space, at) = (ram.space(), Gva(PAGE - 2));
    space.write(&mut ram, at, b"abcd").unwrap();
    assert_eq!(ram.part(Gpa(DATA + 2 * PAGE - 2), 2).unwrap(), b"ab");
    assert_eq!(ram.part(Gpa(DATA), 2).unwrap(), b"cd");
    assert_eq!(space.read_until_nul(&mut ram, at, 9).unwrap(), b"abcd");
}

#[test]
fn a_write_changes_nothing_if_a_later_page_is_absent_or_not_ram() {
    for second in [0, END_OF_RAM | OPEN] {
        let mut ram = Ram::new(4);
        ram.map(0, 1, DATA | OPEN);
        ram.map(PAGE, 1, second);
        let before = ram.clone();
        let error = ram
            .space()
            .write(&mut ram, Gva(PAGE - 1), b"ab")
            .unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unreadable);
        assert!(ram == before, "{second:#x}");
    }
}
