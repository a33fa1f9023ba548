//! The layouts that the patch adds to Xen's `domctl.h`, and conversions to and from them.

use std::ops::Range;
use std::time::Duration;

use hbp_core::fast_path::{Base, Fetch, Record, RootSet, SiteTable};
use hbp_core::{Error, ErrorKind, Gva, Result};

pub(super) const VERSION: u32 = 1;
pub(super) const MONITOR_OP: u32 = 0x8000;
pub(super) const RESOURCE: u32 = 0x8000;
/// Of all vCPUs' buffers together.
pub(super) const MAX_FRAMES: u32 = 2048;
pub(super) const MAX_POLL: Duration = Duration::from_micros(200);
/// Where the monitor's index lies in a buffer's first frame. Xen's is at the start.
pub(super) const CONSUMED_OFFSET: usize = 64;

const FILTER_CR3: u32 = 1;
const SAME_VIEW: u16 = 0xffff;
const BASE_KERNEL_GS: u8 = 16;
const BASE_FETCH: u8 = 32;
const RECORD_WORDS: usize = 22;

/// The member of `xen_domctl_monitor_op`'s union for one command. It is valid with any bits.
pub(super) trait Command: Copy {
    const NUMBER: u32;
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct MonitorOp<T> {
    pub op: u32,
    pub command: u32,
    pub arguments: T,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(super) struct Info {
    pub version: u32,
    enabled: u32,
    pub now: u64,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Enable {
    pub frames: u32,
    pub delay_us: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Roots {
    count: u32,
    flags: u32,
    ignored_bits: u64,
    pub roots: u64,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Sites {
    site_count: u32,
    fetch_count: u32,
    step_view: u16,
    foreign_view: u16,
    padding: u32,
    kernel_root: u64,
    pub sites: u64,
    pub fetches: u64,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Poll {
    pub microseconds: u32,
}

impl Command for Info {
    const NUMBER: u32 = 0;
}
impl Command for Enable {
    const NUMBER: u32 = 1;
}
impl Command for Roots {
    const NUMBER: u32 = 2;
}
impl Command for Sites {
    const NUMBER: u32 = 3;
}
impl Command for Poll {
    const NUMBER: u32 = 4;
}

/// The command, less its address, and the array that it points to.
pub(super) fn roots(set: &RootSet) -> Result<(Roots, Vec<u64>)> {
    let mut roots = Vec::from_iter(
        set.roots
            .iter()
            .map(|root| root.table().0 & !set.ignored_bits),
    );
    roots.sort_unstable();
    roots.dedup();
    let command = Roots {
        count: at_most(RootSet::MAX_ROOTS, roots.len(), "roots")?,
        flags: if set.filter_switches { FILTER_CR3 } else { 0 },
        ignored_bits: set.ignored_bits,
        roots: 0,
    };
    Ok((command, roots))
}

/// The command, less its addresses, and its arrays of sites and fetches. Each element is two words.
pub(super) fn sites(table: &SiteTable) -> Result<(Sites, Vec<u64>, Vec<u64>)> {
    at_most(SiteTable::MAX_RECIPES, table.recipes.len(), "recipes")?;
    let (mut fetches, mut recipes) = (Vec::new(), Vec::<Range<usize>>::new());
    for recipe in &table.recipes {
        at_most(SiteTable::MAX_FETCHES, recipe.len(), "fetches in a recipe")?;
        let bytes = recipe.iter().map(|fetch| usize::from(fetch.length)).sum();
        at_most(SiteTable::MAX_BYTES, bytes, "bytes in a recipe")?;
        recipes.push(fetches.len()..fetches.len() + recipe.len());
        for fetch in recipe {
            fetches.push(fetch_words(fetch)?);
        }
    }
    let mut sites = Vec::new();
    for site in &table.sites {
        let recipe = site
            .recipe
            .map_or(Some(&(0..0)), |index| recipes.get(usize::from(index)));
        let recipe = recipe
            .ok_or_else(|| invalid(format!("the site at {} names no recipe", site.address)))?;
        let flags = u64::from(site.bound) | u64::from(site.recipe.is_some()) << 1;
        let rest = u64::from(site.tag)
            | (recipe.start as u64) << 32
            | (recipe.len() as u64) << 48
            | flags << 56;
        sites.push([site.address.0, rest]);
    }
    sites.sort_unstable();
    let command = Sites {
        site_count: at_most(SiteTable::MAX_SITES, sites.len(), "sites")?,
        fetch_count: fetches.len() as u32,
        step_view: table.step_view.0,
        foreign_view: table.foreign_view.map_or(SAME_VIEW, |view| view.0),
        padding: 0,
        kernel_root: table.kernel_root.map_or(0, |root| root.table().0),
        sites: 0,
        fetches: 0,
    };
    Ok((command, sites.into_flattened(), fetches.into_flattened()))
}

fn fetch_words(fetch: &Fetch) -> Result<[u64; 2]> {
    let base = match fetch.base {
        Base::Register(number @ ..16) => number,
        Base::KernelGs => BASE_KERNEL_GS,
        Base::Fetched(index) => BASE_FETCH.saturating_add(index),
        other => return Err(invalid(format!("a fetch cannot start from {other:?}"))),
    };
    let flags = u64::from(fetch.string) | u64::from(fetch.required) << 1;
    Ok([
        fetch.offset,
        u64::from(fetch.length) | u64::from(base) << 16 | flags << 24,
    ])
}

fn at_most(limit: usize, count: usize, what: &str) -> Result<u32> {
    if count <= limit {
        Ok(count as u32)
    } else {
        Err(invalid(format!(
            "Xen's fast path takes at most {limit} {what}, not {count}"
        )))
    }
}

fn invalid(cause: String) -> Error {
    Error::new(ErrorKind::InvalidInput, cause)
}

/// When the first of these records was made, by Xen's clock.
pub(super) fn time(records: &[u8]) -> Option<u64> {
    Some(u64::from_le_bytes(*records.get(8..)?.first_chunk()?))
}

/// Reads the first of these records, all but its vCPU and time, and returns its size.
pub(super) fn decode(records: &[u8], record: &mut Record) -> Option<usize> {
    let (size, tag) = halves(*records.first_chunk()?);
    let (head, rest) = records
        .get(..size as usize)?
        .split_at_checked(RECORD_WORDS * 8)?;
    let head = head.as_chunks::<8>().0;
    let word = |index: usize| u64::from_le_bytes(head[index]);
    let registers = &mut record.registers;
    for number in 0..16 {
        *registers.general_mut(number) = word(2 + number);
    }
    let (cpl, copies) = halves(head[21]);
    (registers.rip, registers.rflags, registers.cr3) = (word(18), word(19), word(20));
    (registers.cpl, registers.code64, record.tag) = (cpl as u8, true, tag);
    record.set_bytes(rest);
    let mut at = 0;
    for _ in 0..copies {
        let (address, after) = rest.get(at..)?.split_first_chunk()?;
        let (start, length) = (at + 16, halves(*after.first_chunk()?).0 as usize);
        record.mark_copy(Gva(u64::from_le_bytes(*address)), start..start + length);
        at = Some(start + length.next_multiple_of(8)).filter(|&end| end <= rest.len())?;
    }
    Some(size as usize)
}

fn halves(word: [u8; 8]) -> (u32, u32) {
    let word = u64::from_le_bytes(word);
    (word as u32, (word >> 32) as u32)
}

#[cfg(test)]
mod tests {
    use hbp_core::fast_path::Site;
    use hbp_core::{Gpa, Root};

    use super::*;

    fn record_with_a_copy() -> Vec<u8> {
        let mut words = Vec::from_iter(0..RECORD_WORDS as u64);
        (words[0], words[21]) = (7 << 32 | 200, 1 << 32 | 3);
        words.extend([0x1000, 3, u64::from_le_bytes(*b"ab\0junk!")]);
        words.into_iter().flat_map(u64::to_le_bytes).collect()
    }

    #[test]
    fn a_record_gives_its_registers_and_unpadded_copies() {
        let mut record = Record::default();
        assert_eq!(decode(&record_with_a_copy(), &mut record), Some(200));
        let registers = &record.registers;
        assert_eq!(
            (
                record.tag,
                registers.rax,
                registers.rdi,
                registers.rip,
                registers.cpl
            ),
            (7, 2, 9, 18, 3)
        );
        assert_eq!(
            (record.copy(0), record.copy(1)),
            (Some((Gva(0x1000), &b"ab\0"[..])), None)
        );
    }

    #[test]
    fn a_record_that_is_cut_short_anywhere_is_refused() {
        for length in 0..200 {
            let mut bytes = record_with_a_copy();
            assert_eq!(decode(&bytes[..length], &mut Record::default()), None);
            bytes[0] = length as u8;
            assert_eq!(decode(&bytes, &mut Record::default()), None);
        }
    }

    #[test]
    fn roots_are_masked_sorted_and_unique() {
        let mut set = RootSet::default();
        (set.roots, set.ignored_bits) =
            ([0x9000, 0x3000, 0x8000].map(Root::from_cr3).into(), 0x1000);
        assert_eq!(roots(&set).unwrap().1, [0x2000, 0x8000]);
    }

    #[test]
    fn a_table_beyond_a_limit_names_the_limit() {
        let refusal = |table: &SiteTable| sites(table).map(drop).unwrap_err().to_string();
        let mut table = SiteTable::default();
        table.sites = vec![Site::new(Gpa(0), 0); SiteTable::MAX_SITES + 1];
        assert!(refusal(&table).contains("at most 8192 sites"));
        table.sites[0].recipe = Some(0);
        assert!(refusal(&table).contains("names no recipe"));
        table.recipes = vec![vec![Fetch::new(Base::KernelGs, 0, 9000); 2]];
        assert!(refusal(&table).contains("at most 16384 bytes"));
    }
}
